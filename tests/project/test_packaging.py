"""Installs into fresh environments outside the checkout."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support.server import ROOT, Server

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, environment):
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    run(*pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    return environment / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "snapshot", cwd=copy)
    return copy


def test_a_server_installed_from_git_serves_and_a_wheel_holds_the_same_files(repository, tmp_path):
    scripts = install(f"git+file://{repository}", tmp_path / "environment")
    with Server("--example", command=[scripts / "tensorpier-server"], cwd=tmp_path) as server:
        assert "orange" in run(scripts / "python", ROOT / "examples/quickstart.py", server.url("http"), cwd=tmp_path)
        assert "colours" in run(scripts / "tensorpier", "models", "--url", server.url("grpc"), cwd=tmp_path)
    assert not list((tmp_path / "environment").glob("lib/*/site-packages/torch"))

    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    (installed,) = (tmp_path / "environment").glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    from_git = [path for path in installed.glob("tensorpier*/**/*") if path.is_file() and path.suffix != ".pyc"]
    names = {str(path.relative_to(installed)): path for path in from_git if ".dist-info/" not in str(path)}
    assert packed == {name: path.read_bytes() for name, path in names.items()}


def test_the_sdk_installs_alone(repository, server, tmp_path):
    scripts = install(f"git+file://{repository}#subdirectory=clients/python", tmp_path / "environment")
    for door in ("http", "grpc"):
        assert "grey" in run(scripts / "python", ROOT / "examples/many_at_once.py", server.url(door), cwd=tmp_path)
        assert "is ready" in run(scripts / "tensorpier", "status", "--url", server.url(door), cwd=tmp_path)
    installed = {path.name for path in (tmp_path / "environment").glob("lib/*/site-packages/*")}
    assert not installed & {"tensorpier_server", "onnxruntime", "fastapi", "torch"}


def test_the_full_package_needs_all_that_the_sdk_does():
    full, sdk = (
        set(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"])
        for folder in (ROOT, ROOT / "clients/python")
    )
    assert sdk < full
