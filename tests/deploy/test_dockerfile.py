"""What the Dockerfile's steps ask of pip, with a stand-in for it. No image is built."""

import re
import subprocess
import tomllib

import pytest

from tests.support.server import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
DEFAULTS = dict(re.findall(r"^ARG (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def calls(stage, program, folder, **arguments):
    """The calls of `program` that a stage's steps make."""
    for name in ("apt-get", "find", "ln", "pip", "python3", "rm", "tensorpier-server"):
        (folder / name).write_text('#!/bin/sh\necho "$@"\n' if name == program else "#!/bin/sh\n")
        (folder / name).chmod(0o755)
    steps = re.findall(r"^RUN +(?:--mount=\S+ +)*(.*)", DOCKERFILE.split(f" AS {stage}\n")[1].split("\nFROM ")[0], re.M)
    script = " && ".join(steps).replace("/source/", f"{ROOT}/")
    environment = {"PATH": f"{folder}:/usr/bin:/bin", **DEFAULTS, **arguments}
    return subprocess.check_output(["sh", "-c", script], env=environment, cwd=folder, text=True).splitlines()


@pytest.mark.parametrize("arguments", [{}, {"EXTRAS": "transformers", "CPU_TORCH_INDEX": ""}])
def test_the_cpu_image_asks_one_index_by_default(tmp_path, arguments):
    (only,) = calls("build-cpu", "pip", tmp_path, **arguments)
    assert only.endswith(f"/source[{arguments.get('EXTRAS', 's3')}]")


def test_the_cpu_image_gets_the_extra_on_torchs_cpu_build(tmp_path):
    torch, server = calls("build-cpu", "pip", tmp_path, EXTRAS="s3,transformers")
    assert torch.endswith(f"constraints.txt --no-deps --index-url {DEFAULTS['CPU_TORCH_INDEX']} torch")
    assert server.endswith("/source[s3,transformers]")


def test_the_nvidia_image_has_the_extra_and_a_compiler(tmp_path):
    install, headers, _, onnxruntime = calls("build-nvidia", "pip", tmp_path)
    (extras,) = re.findall(r" torch===2\.\S+ /source\[(.*)\]", install)
    assert {"transformers"} <= set(extras.split(",")) <= EXTRAS.keys()
    assert headers.endswith("install cuda-toolkit[cccl,crt]")
    assert "onnxruntime-gpu==1." in onnxruntime
    assert {"g++", "gcc", "libc6-dev", "python3-dev"} <= set(calls("nvidia", "apt-get", tmp_path)[-1].split())


def test_the_extra_is_pinned():
    pinned = {line.partition("==")[0].lower() for line in (ROOT / "constraints.txt").read_text().splitlines()}
    assert {re.match(r"[\w-]+", each)[0] for each in EXTRAS["transformers"]} - pinned == {"tensorpier"}
