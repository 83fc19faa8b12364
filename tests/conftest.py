import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Kernels in this process check their bounds. Servers run the kernels that users get.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
# Servers on fixed ports would leave their state in the home folder.
_STATE_HOME = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE_HOME.name
# A background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.support")

from tests.support import onnx_models  # noqa: E402
from tests.support.devices import DEVICES  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx_models.write_collection(folder)
    return folder


@pytest.fixture(scope="session")
def server(model_folder):
    """Shared by every test that leaves a server as it found it. With one lane, one run makes all others wait."""
    with Server("--models", model_folder, "--example", "--no-short-lane", "--system-shared-memory") as running:
        yield running


@pytest.fixture(scope="session")
def strict_server(model_folder):
    """Has limits low enough to reach."""
    limits = ["--max-request=1MiB", "--max-response=2MiB", "--max-queue=4", "--max-queue-bytes=1MiB"]
    with Server("--models", model_folder, "--no-short-lane", *limits) as running:
        yield running


@pytest.fixture(scope="session")
def server_on():
    """Gives a device's server, which has no models. It starts on first use, and must be left as it was found."""
    with ExitStack() as servers:
        yield cache(lambda device: servers.enter_context(Server("--device", device)))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def on_device(server_on, device):
    """A client of each backend in turn."""
    with server_on(device).client("http") as client:
        yield client


@pytest.fixture(params=["http", "grpc"])
def door(request):
    return request.param


@pytest.fixture
def stock(server, door):
    pytest.importorskip("tritonclient")  # which the interpreter of `make test-gpu` may lack
    from tests.support.stock_client import StockClient

    return StockClient(server, door)


@pytest.fixture
def pier(server, door):
    with server.client(door) as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


@pytest.fixture(scope="session")
def text_server(tmp_path_factory):
    """Has the tiny Hugging Face models chat, embedder and ranker. Only slow tests may use it."""
    from tests.support.text_server import TextServer

    with TextServer(tmp_path_factory.mktemp("text")) as running:
        assert len(running.frontends()) == 3
        yield running


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert found, "these tests need Chromium on PATH; on Debian, apt-get install chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=found) as launched:
        yield launched
