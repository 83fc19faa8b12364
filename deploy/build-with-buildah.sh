#!/usr/bin/env bash
# Builds the image with no Docker engine and no image registry, as root, in the storage that is named:
#   deploy/build-with-buildah.sh STORAGE_FOLDER TAG [--target nvidia] [--build-arg NAME=VALUE]
set -euo pipefail
storage=$(realpath --canonicalize-missing "$1") tag=$2
cd "$(dirname "$0")/.."
buildah() { command buildah --root "$storage/root" --runroot "$storage/run" --storage-driver vfs "$@"; }
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

# The base is left without what Debian's slim image leaves out.
if ! buildah inspect --type image localhost/minbase >/dev/null 2>&1; then
    debootstrap --variant=minbase bookworm "$work/base" >"$work/log" || { cat "$work/log"; exit 1; }
    rm -rf "$work"/base/var/{cache/apt,lib/apt/lists}/* "$work"/base/usr/share/{doc,info,locale,man}/*
    base=$(buildah from scratch)
    buildah add --quiet "$base" "$work/base" /
    buildah commit --quiet --rm "$base" localhost/minbase
fi

# This machine's way to its package index goes in as secrets, which no layer keeps.
pip_setting() {
    local variable=PIP_${1^^}
    printenv "${variable//-/_}" || python3 -m pip config get "global.$1" 2>/dev/null
}
echo "[global]" >"$work/pip.conf"
for name in index-url trusted-host proxy; do
    if value=$(pip_setting "$name"); then echo "$name = ${value//$'\n'/ }" >>"$work/pip.conf"; fi
done
secrets=(--secret "id=pip,src=$work/pip.conf")
if authorities=$(pip_setting cert); then secrets+=(--secret "id=ca,src=$authorities"); fi

# The OCI format has no place for a health check.
buildah bud --isolation chroot --format docker --pull-never --build-arg BASE_IMAGE=localhost/minbase \
    "${secrets[@]}" --tag "$tag" "${@:3}" .
buildah rm --all >/dev/null  # an interrupted build leaves its containers
buildah rmi --prune >/dev/null
