import pytest

from tests.support import onnx_models, streaming_models
from tests.support.either_client import KINDS, client_of
from tests.support.server import Server


@pytest.fixture(scope="session", params=[1, pytest.param(3, marks=pytest.mark.slow)], ids="frontends={}".format)
def streaming(request, tmp_path_factory):
    models = streaming_models.write_all(tmp_path_factory.mktemp("models"))
    onnx_models.save(onnx_models.scale(2), models / "scale.onnx")
    with Server("--models", models, f"--frontends={request.param}", "--max-response=8MiB") as server:
        yield server


@pytest.fixture(params=KINDS)
def pier(request, streaming, door):
    with client_of(request.param, streaming.url(door)) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    """While this file exists, the model `count` holds a response back."""
    (path := tmp_path / "gate").touch()
    yield path
    path.unlink(missing_ok=True)
