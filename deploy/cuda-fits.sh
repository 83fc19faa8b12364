#!/bin/sh
# Succeeds if this machine has an NVIDIA card that the pinned torch and onnxruntime-gpu can use. Both are built for
# CUDA 13. What nvidia-smi does not report is taken to be enough.

nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU ' || exit 1

unfit() {
    echo "The CUDA builds need $1, so they are not installed, and the CPU serves." >&2
    exit 1
}

# Not the driver's own number: NVIDIA's compatibility package lets an older driver run a newer CUDA.
cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9][0-9]*\)\..*/\1/p' | head -n 1)
[ "${cuda:-13}" -ge 13 ] || unfit "a driver for CUDA 13 (580 or newer), but this one is for CUDA $cuda"

capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -Ex -m 1 '[0-9]+\.[0-9]')
[ "$(echo "${capability:-7.5}" | tr -d .)" -ge 75 ] || unfit "compute capability 7.5, but this card has $capability"
