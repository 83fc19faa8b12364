"""Decoupled and sequence models on ModelStreamInfer, through stock tritonclient."""

import json

import numpy as np
import pytest

from tests.support.server import wait_until
from tests.support.stock_client import StockClient
from tests.support.stock_stream import StockStream
from tests.support.streaming_models import log_lines

X = {"x": np.ones((1, 2), np.float32)}


def count(stream, number, request_id="", final=False, **parameters):
    inputs = {"count": np.array([number], np.int32)}
    stream.send("count", inputs, request_id=request_id, enable_empty_final_response=final, parameters=parameters)


def seen(reply):
    response = reply.get_response()
    number = reply.as_numpy("number")
    return response.id, None if number is None else number[0], response.parameters["triton_final_response"].bool_param


def test_an_empty_final_response_is_sent_only_if_asked_for(streaming):
    with StockStream(streaming) as stream:
        count(stream, 0, "silent")
        count(stream, 2, "quiet")
        assert [seen(stream.reply()) for _ in range(2)] == [("quiet", 0, False), ("quiet", 1, False)]
        count(stream, 1, "a", final=True)
        assert [seen(stream.reply()) for _ in range(2)] == [("a", 0, False), ("a", None, True)]
        count(stream, 0, "b", final=True)
        assert seen(stream.reply()) == ("b", None, True)


def test_a_request_that_has_not_responded_holds_up_no_other(streaming, gate):
    with StockStream(streaming) as stream:
        count(stream, 1, "held", final=True, gate=str(gate), gate_at=0)
        stream.send("scale", X, request_id="plain")
        assert seen(stream.reply()) == ("plain", None, True)
        count(stream, 1, "later", final=True)
        assert [seen(stream.reply()) for _ in range(2)] == [("later", 0, False), ("later", None, True)]
        gate.unlink()
        assert [seen(stream.reply()) for _ in range(2)] == [("held", 0, False), ("held", None, True)]


def test_a_stream_reads_on_beside_an_endless_request_and_cancels_it(streaming, tmp_path):
    with StockStream(streaming) as stream:
        count(stream, -1, "endless", pause=0.005, log=str(log := tmp_path / "log"))
        for number in range(300):  # more than the stream reads ahead
            stream.send("scale", X, request_id=str(number))
        plain, endless = [], []
        while len(plain) < 300 or len(endless) < 3:
            request_id, number, _ = seen(stream.reply())
            endless.append(number) if request_id == "endless" else plain.append(int(request_id))
        assert (plain, endless) == ([*range(300)], [*range(len(endless))])
    wait_until(lambda: "ended" in log_lines(log))


@pytest.mark.parametrize("closes", [False, True])
def test_an_error_follows_the_responses_before_it(streaming, closes):
    with StockStream(streaming, triton_grpc_error=str(closes)) as stream:
        count(stream, 2, ending="error")
        assert [seen(stream.reply())[1] for _ in range(2)] == [0, 1]
        failure = stream.reply()
        assert ("out of words" in failure.message(), failure.status() is not None) == (True, closes)


def test_a_half_close_waits_for_every_response(streaming):
    with StockStream(streaming) as stream:
        count(stream, 3, pause=0.01)
        stream.client.stop_stream()
        assert [seen(stream.reply())[1] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("sequence_id", [7, 2**31 - 1])
def test_a_sequence_keeps_its_order_though_some_requests_are_slow_to_decode(streaming, sequence_id):
    with StockStream(streaming) as stream:
        for value in range(12):
            inputs = {"value": np.array([[value]], np.int32)}
            if value % 3 == 1:
                inputs["padding"] = np.full((1, 20_000), b"some text", object)
            flags = {"sequence_start": value == 0, "sequence_end": value == 11}
            stream.send("history", inputs, sequence_id=sequence_id, **flags)
        assert [stream.reply().as_numpy("history")[0].tolist() for _ in range(12)][-1] == [*range(12)]


def test_a_model_sees_each_requests_id_and_parameters(streaming, door):
    stock, inputs = StockClient(streaming, door), {"text_input": np.array([b"a"], object)}
    for request_id, parameters in ("1", {"top_k": 5, "greedy": True, "stop": "é"}), ("2", {"top_k": 6}), ("", {}):
        result = stock.infer("echo", inputs, request_id=request_id, parameters=parameters, priority=1)
        given = json.loads(result["seen"][0])
        assert (given["id"], given["parameters"]) == (request_id, parameters)


def test_parameters_are_bounded(streaming, door):
    stock = StockClient(streaming, door)
    with stock.refused(413, "parameters", "256"):
        stock.infer("scale", X, parameters={f"p{number}": 1 for number in range(300)})
    with stock.refused(413, "parameters", "65536"):
        stock.infer("scale", X, parameters={"long": "x" * 100_000})


def test_both_config_routes_carry_the_same_fields(streaming):
    grpc = StockClient(streaming, "grpc")
    for model, fields in ("count", ["instance_group", "model_transaction_policy"]), ("history", ["sequence_batching"]):
        config = streaming.http("GET", f"/v2/models/{model}/config").json()
        message = grpc.call("get_model_config", model).config
        assert config.keys() >= set(fields)
        assert message == type(message)(**config)
    assert grpc.call("get_model_config", "count").config.parameters["colour"].string_value == "red"
