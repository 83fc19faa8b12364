import pytest

from tests.support import onnx_models


@pytest.fixture(scope="session")
def few_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx_models.save(onnx_models.identity(), folder / "identity.onnx")
    onnx_models.save(onnx_models.spin(), folder / "spin.onnx")
    return folder
