"""`pier.stream`, and `parameters`."""

import itertools
import json
import time

import numpy as np
import pytest

from tensorpier import DeadlineError, InvalidRequestError, NotFoundError, OdlaError
from tests.support.server import wait_until
from tests.support.streaming_models import log_lines


def count(pier, number, timeout=None, **parameters):
    return pier.stream("count", {"count": [number]}, parameters=parameters, timeout=timeout)


@pytest.mark.parametrize(("number", "width"), [(0, 0), (50, 3), (3, 5_000_000)])
def test_every_response_comes_exactly(pier, number, width):
    responses = list(count(pier, number, width=width))
    assert [outputs["number"][0] for outputs in responses] == [*range(number)]
    for seed, outputs in enumerate(responses):
        assert np.array_equal(outputs["data"], np.random.default_rng(seed).integers(0, 256, width, np.uint8))


def test_a_plain_model_streams_its_one_response(pier):
    inputs, parameters = {"text_input": np.array([b"\xff\0", b""], object)}, {"k": np.int64(3), "p": 1.0, "s": "é"}
    (streamed,) = pier.stream("echo", inputs, parameters=parameters)
    for outputs in streamed, pier.infer("echo", inputs, parameters=parameters):
        assert outputs["text_output"].tolist() == [b"\xff\0", b""]
        assert json.loads(outputs["seen"][0])["parameters"] == parameters


def test_parameters_reach_the_model_beside_a_large_input(streaming, door):
    with streaming.client(door) as pier:
        inputs = {"text_input": ["a"], "grid": np.zeros((1, 400_000, 2), np.float32)}
        assert json.loads(pier.infer("echo", inputs, parameters={"k": 1})["seen"][0])["parameters"] == {"k": 1}


@pytest.mark.parametrize("parameters", [{"timeout": 1}, {"sequence_id": 1}, {"a": [1]}, {"a": np.nan}, {1: 1}, [1]])
def test_bad_parameters_are_refused(streaming, parameters):
    with streaming.client("http") as pier, pytest.raises(InvalidRequestError, match="parameter"):
        pier.infer("echo", {"text_input": ["a"]}, parameters=parameters)


def test_failures_are_raised_in_their_place(pier, gate):
    with pytest.raises(NotFoundError):
        next(pier.stream("absent", {}))
    responses = count(pier, 2, ending="error")
    assert [next(responses)["number"][0] for _ in range(2)] == [0, 1]
    with pytest.raises(OdlaError, match="out of words") as raised:
        next(responses)
    assert raised.value.request_id
    with pytest.raises(DeadlineError):
        list(count(pier, 2, timeout=0.2, gate=str(gate)))


def test_leaving_the_loop_cancels_the_request(pier, tmp_path):
    for _ in count(pier, -1, pause=0.005, log=str(log := tmp_path / "log")):
        break
    wait_until(lambda: "ended" in log_lines(log))


@pytest.mark.slow
def test_a_fast_model_waits_for_a_slow_reader(streaming, door, tmp_path):
    with streaming.client(door) as pier:
        responses = count(pier, 400, width=250_000, log=str(log := tmp_path / "log"))
        first, sent = next(responses), 0
        while sent != (sent := len(log_lines(log))):
            time.sleep(0.3)
        assert sent < 300  # the sockets' own buffers hold most of these
        assert [outputs["number"][0] for outputs in itertools.chain([first], responses)] == [*range(400)]


def test_a_map_fails_each_item_of_a_decoupled_model(streaming, door):
    with streaming.client(door) as pier:
        results = list(pier.map("count", [{"count": np.ones(1, np.int32)}] * 20, return_exceptions=True))
    assert all("decoupled" in str(result) for result in results)
