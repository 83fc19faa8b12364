"""Where a .pt2 file may come from: the operator's folder and flags, and never a client."""

import pickle
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import torch

from tensorpier import OdlaStatus
from tensorpier_server.registry.sources import Sources
from tensorpier_server.spec.backends import PYTORCH
from tensorpier_server.spec.model_settings import ModelTable
from tests.registry.test_hub import hub  # noqa: F401
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.torch_models import Function, Loaded, save

ASKS_FOR_TORCH = 'backend: "pytorch" default_model_filename: "model.onnx"'


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    module = Function(lambda x: x.cumsum(1))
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
    located = Sources([], {"name": ModelTable(source=str(tmp_path))}).locate("name", refresh=False)
    assert located.files == {"1": tmp_path / chosen}
    assert (located.config.backend == PYTORCH) == ("pytorch" in config)


def test_a_program_from_the_hub(hub, tmp_path, program, monkeypatch):  # noqa: F811
    path = "/owner/repo/resolve/v2/sums.pt2"
    hub.files[path], hub.commits[path] = program.read_bytes(), "c" * 40
    stand_in = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path / "cache"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **stand_in))
    (file,) = (
        Sources([], {"name": ModelTable(source="hf://owner/repo@v2/sums.pt2")})
        .locate("name", refresh=True)
        .files.values()
    )
    assert file.suffix == ".pt2"
    np.testing.assert_array_equal(Loaded(file)({"x": floats(3, 4)})["output0"], floats(3, 4).cumsum(1))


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
    before = uploader.models()
    refusal(status, uploader.upload, folder)
    assert not (tmp_path / "mark").exists()
    assert uploader.models() == before


@pytest.fixture(scope="module")
def uploader(server):
    with server.client("http") as client:
        yield client
        assert not any("libtorch" in region.path for region in server.worker().memory_maps())
