"""The server is told how long a call has left, whichever way its tensors travel."""

import re
import sys

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.either_client import KINDS, client_of
from tests.support.server import Server

# The real server, which prints what each request brings to the engine.
PRINTING = """
from tensorpier_server.cli import main
from tensorpier_server.engine.engine import Engine

def infer(self, request, context, *rest, original=Engine.infer):
    print("\\ntold", context.frontend, context.timeout, context.has_own_timeout, flush=True)
    return original(self, request, context, *rest)

Engine.infer = infer
main()
"""


@pytest.fixture(scope="module")
def printing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deadlines")
    onnx_models.save(onnx_models.identity(), folder / "echo.onnx")
    with Server("--models", folder, command=(sys.executable, "-P", "-c", PRINTING)) as running:
        yield running


def last_told(server):
    frontend, timeout, overrides = re.findall(r"^told (\S+) (\S+) (\S+)", server.log(), re.MULTILINE)[-1]
    assert overrides == "False"  # a model's queue timeout still applies
    return frontend, None if timeout == "None" else float(timeout)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "shared_memory"), [(1, False), (2**20, False), (2**20, True)])
def test_a_call(printing, kind, door, count, shared_memory):
    inputs, frontend = {"x": np.zeros(count, np.float32)}, "local" if shared_memory else door
    with client_of(kind, printing.url(door), shared_memory=shared_memory) as pier:
        pier.infer("echo", inputs, timeout=1000)
        assert last_told(printing) == (frontend, pytest.approx(1000, abs=100))
        pier.infer("echo", inputs, timeout=None)
        assert last_told(printing) == (frontend, None)


def test_the_first_item_of_a_pipeline(printing):
    with printing.client("grpc") as pier:
        list(pier.map("echo", [{"x": np.zeros(1, np.float32)}], timeout=500))
    assert last_told(printing) == ("grpc", 500)


@pytest.mark.parametrize("value", ["1.5", "-1", "9" * 5000])
def test_a_timeout_header_that_is_no_whole_number_is_refused(printing, value):
    reply = printing.http("POST", "/v2/models/echo/infer", {"inputs": []}, {"tensorpier-timeout": value})
    assert (reply.code, "tensorpier-timeout" in reply.json()["error"]) == (400, True)
