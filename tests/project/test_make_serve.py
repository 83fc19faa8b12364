"""What `make serve` installs and runs, with stand-ins for nvidia-smi and for Python."""

import os
import shutil
import subprocess

import pytest

from tests.support.server import ROOT

NVIDIA_SMI = """#!/bin/sh
case "$1" in
    --list-gpus) echo "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)" ;;
    --query-gpu=compute_cap) echo "{capability}" ;;
    *) echo "| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: {cuda}     |" ;;
esac
"""
NO_DRIVER = "#!/bin/sh\necho 'NVIDIA-SMI has failed because it could not communicate with the driver'; exit 9"
H100 = NVIDIA_SMI.format(cuda="13.0", capability="9.0")
# It records each call, and makes environments that hold copies of itself.
PYTHON = """#!/bin/sh
echo "$0 $*" >> calls
if [ "$2" = venv ]; then mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/tensorpier-server"; fi
"""


@pytest.fixture
def make(tmp_path):
    (tmp_path / "deploy").mkdir()
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "deploy/cuda-fits.sh"):
        shutil.copy2(ROOT / name, tmp_path / name)

    def run(nvidia_smi, *arguments):
        for name, script in (("nvidia-smi", nvidia_smi), ("python3", PYTHON)):
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        (tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(["make", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
        return (tmp_path / "calls").read_text().splitlines(), done.stderr

    return run


def test_a_card_gets_the_cuda_builds_once_and_the_tests_leave_them_alone(make):
    serve = ".venv-gpu/bin/python -P -m tensorpier_server --example --http-port 0"
    (*_, torch, uninstall, onnxruntime, last), _ = make(H100, "serve", "ARGS=--http-port 0")
    assert " torch===2." in torch
    assert torch.endswith("--editable .")
    assert uninstall.endswith("uninstall --yes onnxruntime onnxruntime-gpu")
    assert " onnxruntime-gpu==1." in onnxruntime
    assert last == serve
    calls, _ = make(H100, "install")
    assert {call.partition("/")[0] for call in calls} == {".venv"}
    assert make(H100, "ARGS=--http-port 0")[0] == [serve]


def test_the_gpu_tests_environment_also_serves(make):
    assert any(call.endswith("--editable .[test]") for call in make(H100, ".venv-gpu/.installed")[0])
    assert [call for call in make(H100, "serve")[0] if call.startswith(".venv-gpu") and " pip " in call] == []


@pytest.mark.parametrize(
    ("nvidia_smi", "arguments", "complaint"),
    [
        (NO_DRIVER, [], ""),
        (H100, ["CUDA=no"], ""),
        (NVIDIA_SMI.format(cuda="12.8", capability="9.0"), [], "this one is for CUDA 12"),
        (NVIDIA_SMI.format(cuda="13.0", capability="7.0"), [], "this card has 7.0"),
    ],
    ids=["no driver", "declined", "old driver", "old card"],
)
def test_otherwise_the_cpu_serves(make, nvidia_smi, arguments, complaint):
    calls, errors = make(nvidia_smi, "serve", *arguments)
    assert calls[-1] == ".venv/bin/tensorpier-server --example"
    assert not any("gpu" in call.partition(" ")[2] for call in calls)
    assert complaint in errors if complaint else not errors
