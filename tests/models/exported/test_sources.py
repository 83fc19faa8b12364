"""Where a .pt2 file may come from: the operator's folder and flags, and never a client."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from tensorpier import OdlaStatus
from tensorpier_server.models.description import PYTORCH
from tensorpier_server.models.sources import Sources
from tests.models.test_hub import hub  # noqa: F401
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.server import Server
from tests.support.torch_models import Function, save

ASKS_FOR_TORCH = 'backend: "pytorch" default_model_filename: "model.onnx"'


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Its rows are independent, but cannot be proved so."""
    module = Function(lambda x: x.t().cumsum(0).t())
    return save(tmp_path_factory.mktemp("program") / "sums.pt2", module, torch.ones(2, 4))


@pytest.mark.parametrize(
    ("files", "config", "chosen"),
    [
        (["1/model.pt2"], "", "1/model.pt2"),
        (["model.pt2"], 'platform: "pytorch_libtorch"', "model.pt2"),
        (["1/model.onnx", "1/model.pt2"], "", "1/model.onnx"),
        (["1/model.onnx", "1/model.pt2"], 'backend: "pytorch"', "1/model.pt2"),
        (["1/model.onnx", "1/net.pt2"], 'default_model_filename: "net.pt2"', "1/net.pt2"),
    ],
)
def test_which_file_of_a_folder_is_served(tmp_path, files, config, chosen):
    (tmp_path / "1" if "/" in chosen else tmp_path).mkdir(exist_ok=True)
    for file in files:
        (tmp_path / file).touch()
    (tmp_path / "config.pbtxt").write_text(config)
    located = Sources(None, {"name": str(tmp_path)}).locate("name", refresh=False)
    assert located.files == {"1": tmp_path / chosen}
    assert (located.declared.engine == PYTORCH) == ("pytorch" in config)


def test_by_path_from_the_hub_and_with_declared_rows(hub, tmp_path, program):  # noqa: F811
    shutil.copy(program, tmp_path / "hub/owner/repo/resolve/v2")
    (tmp_path / "declared").mkdir()
    shutil.copy(program, tmp_path / "declared/model.pt2")
    (tmp_path / "declared/config.pbtxt").write_text("max_batch_size: 8 dynamic_batching { }")
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
    sources = {"path": program, "fetched": "hf://owner/repo@v2/sums.pt2", "declared": tmp_path / "declared"}
    with Server(*(f"--model={name}={source}" for name, source in sources.items()), env=env) as server:
        with server.client("grpc") as pier:
            for name in sources:
                np.testing.assert_array_equal(pier.infer(name, {"x": floats(3, 4)})["output0"], floats(3, 4).cumsum(1))
        assert "requests run alone: node 't' (aten.t.default) is not known to keep rows apart" in server.log()
        assert "requests merge: its config declares" in server.log()


class Marks:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.parametrize(
    ("name", "content", "config", "status"),
    [
        ("1/model.pt2", "program", "", OdlaStatus.INVALID_PARAM),
        ("1/MODEL.PT2", "program", "", OdlaStatus.INVALID_PARAM),
        ("1/model.onnx", "program", "", OdlaStatus.INVALID_PARAM),
        ("1/model.onnx", "program", ASKS_FOR_TORCH, OdlaStatus.UNSUPPORTED_OP),
        ("1/model.onnx", "pickle", "", OdlaStatus.INVALID_PARAM),
        ("1/weights", "program", 'default_model_filename: "weights"', OdlaStatus.INVALID_PARAM),
    ],
)
def test_no_upload_is_read_by_torch(uploader, tmp_path, program, name, content, config, status):
    folder = tmp_path / "upload"
    onnx_models.save(onnx_models.scale(2), folder / "1/model.onnx")
    (folder / name).write_bytes(
        program.read_bytes() if content == "program" else pickle.dumps(Marks(tmp_path / "mark"))
    )
    (folder / "config.pbtxt").write_text(config)
    refusal(status, uploader.upload, folder)
    assert not (tmp_path / "mark").exists()
    assert uploader.models() == []


@pytest.fixture(scope="module")
def uploader():
    with Server() as server, server.client("http") as client:
        yield client
        assert not any("libtorch" in region.path for region in server.worker().memory_maps())
