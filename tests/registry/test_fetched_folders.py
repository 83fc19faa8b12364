"""A named source as KServe gives it: one folder, which holds whatever it fetched."""

import pytest

from tensorpier import OdlaError
from tensorpier_server.registry.sources import Sources
from tensorpier_server.spec.model_settings import ModelTable


def locate(folder, files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return Sources(None, {"ranker": ModelTable(source=str(folder))}).locate("ranker", refresh=False).files


@pytest.mark.parametrize(
    "files",
    [
        ["model.onnx", "ranker.onnx"],
        ["1/model.onnx", "ranker/1/model.onnx"],
        ["ranker/1/model.onnx", "other/1/model.onnx"],
        ["ranker.onnx", "other.onnx"],
        ["exported.onnx", "exported.onnx_data", "README.md"],
        ["other/1/model.onnx"],
    ],
)
def test_the_model_is_found(tmp_path, files):
    assert locate(tmp_path, files) == {"1": tmp_path / files[0]}


def test_among_models_of_other_names_none_is_guessed(tmp_path):
    with pytest.raises(OdlaError, match="holds no VERSION"):
        locate(tmp_path, ["one.onnx", "other.onnx"])
