"""A real server on the simulated accelerator: two batches in flight, and several responses to a request."""

import queue
import sys

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks.simulated import measure
from tensorpier import OdlaError
from tests.executor.streaming_worker import CRASHES
from tests.support.server import ROOT, Server, python_path_with

MODEL = measure.MODEL


def start(folder, *arguments, worker="benchmarks.simulated.worker"):
    measure.write_model(folder)
    command = (sys.executable, "-c", f"from benchmarks.simulated.server import main; main({worker!r})")
    return Server("--models", folder, *arguments, command=command, env={"PYTHONPATH": python_path_with(ROOT)})


def test_each_of_many_clients_gets_its_own_rows(tmp_path, threads):
    def call(seed):
        chance = np.random.default_rng(seed)
        with server.client(("http", "grpc")[seed % 2]) as pier:
            for _ in range(15):
                x = chance.standard_normal((chance.integers(1, 3), (8, 20_000)[seed % 3 == 0]), np.float32)
                assert pier.infer(MODEL, {"x": x})["y"].tolist() == x[:, :4].tolist()

    with start(tmp_path) as server:
        list(threads.map(call, range(24)))
        assert server.statistics(MODEL)["execution_count"] < 24 * 15


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    with start(tmp_path_factory.mktemp("models"), worker="tests.executor.streaming_worker") as server:
        yield server


def responses(server, *row):
    """Each response's first value, and last the error if there is one."""
    x, arrived = tritonclient.grpc.InferInput("x", [1, 4], "FP32"), queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
        client.start_stream(lambda result, error: arrived.put(error or result))
        client.async_stream_infer(MODEL, [x.set_data_from_numpy(np.array([row], np.float32))])
        while not isinstance(result := arrived.get(timeout=60), Exception):
            y = result.as_numpy("y")
            if result.get_response().parameters["triton_final_response"].bool_param:
                yield y.tolist()
                return
            assert (y == y[0, 0]).all()
            yield y[0, 0]
        yield result


@pytest.mark.parametrize("width", [4, 50_000], ids=["inline", "in shared memory"])
def test_a_stream_gets_every_response_in_order(streaming, width):
    assert list(responses(streaming, 20, width, 0, 9)) == [*range(20), [[20, width, 0, 9]]]


def test_a_call_that_takes_one_response_is_refused_a_second(streaming, door):
    with streaming.client(door) as pier, pytest.raises(OdlaError, match="more than one response"):
        pier.infer(MODEL, {"x": np.array([[1, 4, 0, 0]], np.float32)})


def test_a_request_that_has_responded_is_not_rerun_after_a_crash(streaming):
    *values, error = responses(streaming, 2, 4, CRASHES, 0)
    assert values == [0, 1]
    assert "is not rerun" in error.message()
    assert streaming.status()["worker_restarts"] == 1
