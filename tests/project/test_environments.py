"""Serves from a wheel on conda-forge's Pythons, at both ends of what pyproject.toml allows. It needs micromamba."""

import re
import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch

from tensorpier import OdlaStatus
from tests.project.test_packaging import run
from tests.support.keyed_server import refusal
from tests.support.server import ROOT, Server
from tests.support.torch_models import mlp, save, save_script, tensors

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEWEST_PYTHON = "3.14"  # for which ONNX Runtime has wheels


def lowest(*requirements):
    """Each lower bound as a pin, so that pip fails if they do not fit together."""
    return [re.sub(r">=([^,]+).*", r"==\1", each) for each in requirements if ">=" in each]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder := tmp_path_factory.mktemp("dist"), ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(wheel, tmp_path):
    """Gives the options of a `Server` that runs in the new environment."""
    prefix = tmp_path / "environment"

    def create(from_conda, from_pip):
        run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *from_conda)
        pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
        run(*pip, "install", "--quiet", "--no-compile", wheel, *from_pip)
        return {"command": [prefix / "bin/tensorpier-server"], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}

    yield create
    shutil.rmtree(prefix, ignore_errors=True)


def assert_serves_the_example(server, scripts):
    for door in ("http", "grpc"):
        assert "orange" in run(scripts / "python", "-I", ROOT / "examples/quickstart.py", server.url(door))
        assert "colours" in run(scripts / "python", "-I", scripts / "tensorpier", "models", "--url", server.url(door))
        with server.client(door) as pier:
            large = np.arange(2**20, dtype=np.float32)  # crosses in shared memory
            np.testing.assert_array_equal(pier.run_op("relu", [large])[0], large)
    assert server.http("GET", "/v2/models/colours/config").json()["input"][0]["name"] == "rgb"
    assert [server.http("GET", path).code for path in ("/", "/metrics", "/openapi.json")] == [200] * 3


def test_the_newest_python_with_the_newest_libraries(install):
    options = install([f"python={NEWEST_PYTHON}"], [])
    with Server("--example", **options) as server:
        assert_serves_the_example(server, options["command"][0].parent)


def test_the_oldest_python_with_the_oldest_libraries(install, tmp_path):
    python, oldest_torch = lowest(PROJECT["requires-python"], *PROJECT["optional-dependencies"]["torch"])
    from_conda = [python.replace("==", "python="), oldest_torch.replace("torch==", "pytorch=") + "=cpu*"]
    options = install(from_conda, lowest(*PROJECT["dependencies"]))
    models, rows = tmp_path / "models", torch.ones(2, 4)
    save(models / "program.pt2", mlp(), rows)
    save_script(models / "script/1/model.pt", mlp(), rows)
    config = tensors("input", "x", dims="-1, -1") + tensors("output", "y", dims="-1, 3")
    (models / "script/config.pbtxt").write_text(config + 'parameters { key: "a" value { string_value: "b" } }')

    with Server("--example", "--device=torch-cpu", "--models", models, **options) as server:
        assert_serves_the_example(server, options["command"][0].parent)
        assert server.http("GET", "/v2/models/script/config").json()["input"][0]["dims"] == [-1, -1]
        with server.client("grpc") as pier:
            assert "shapes" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "script", {"x": np.ones((2, 5), "f")})
            np.testing.assert_allclose(pier.infer("script", {"x": rows})["y"], mlp()(rows).detach(), atol=1e-6)
        assert server.status()["worker_restarts"] == 0
        assert "a program from torch.export needs torch 2.9 or later, and torch 2.7" in server.log()
