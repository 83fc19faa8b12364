"""ModelStreamInfer, through stock tritonclient and its stub."""

import signal
import time
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.server import Server, wait_until
from tests.support.stock_stream import StockStream


def row(value):
    return {"x": np.full((1, 4), value, np.float32)}


def message(model, name, array, datatype="FP32", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": array.shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[array.tobytes()], **fields
    )


def stream_of(channel, messages):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(messages), timeout=60)


def warm_up(stream):
    """A stream runs its requests together once it knows how large a reply is."""
    stream.send("rows", row(0))
    stream.reply()


def once_still(read):
    """What `read` gives once it has stopped changing."""
    before = None
    while (now := read()) != before or not now:
        before = now
        time.sleep(0.2)
    return now


def test_requests_merge_and_replies_keep_their_order(server):
    with StockStream(server) as stream:
        warm_up(stream)
        runs = server.statistics("rows")["execution_count"]
        with server.device_held():
            for number in range(40):
                # The later ones are more urgent, and some fail before any has run.
                model = "absent" if number % 10 == 5 else "rows"
                stream.send(model, row(number), request_id=str(number), priority=40 - number)
            server.wait_for_queue(36)
        for number in range(40):
            reply = stream.reply()
            if number % 10 == 5:
                assert "unknown model: 'absent'" in reply.message()
                continue
            response = reply.get_response()
            assert (response.id, response.model_name) == (str(number), "rows")
            assert response.parameters["triton_final_response"].bool_param
            assert reply.as_numpy("y").tolist() == [[number] * 4]
    assert server.statistics("rows")["execution_count"] - runs < 36


def test_a_failure_keeps_its_id_and_a_half_close_is_answered(strict_server):
    messages = [
        message("rows", "x", np.ones((1, 5), np.float32), id="shape"),
        message("rows", "x", np.ones((70_000, 4), np.float32), id="size"),
        message("rows", "x", row(1)["x"], id="sequence", parameters={"sequence_id": {"int64_param": -1}}),
        message("rows", "x", row(1)["x"], id="good"),
    ]
    with grpc.insecure_channel(strict_server.address("grpc")) as channel:
        call = stream_of(channel, messages)
        replies = list(call)
    assert [reply.infer_response.id for reply in replies] == ["shape", "size", "sequence", "good"]
    for reply, phrase in zip(replies, ["must have shape", "max_request", "sequence_id must be"], strict=False):
        assert phrase in reply.error_message
    assert replies[1].infer_response.parameters["odla_status"].string_param == "ODLA_MEM_ERROR"
    assert not replies[-1].error_message
    assert dict(call.trailing_metadata())["odla-status"] == "ODLA_SUCCESS"


def test_a_garbled_message_costs_only_itself(server):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        wires = call(iter([b"\xff\xff", message("rows", "x", row(1)["x"]).SerializeToString()]))
        bad, good = map(service_pb2.ModelStreamInferResponse.FromString, wires)
    assert "not a valid message" in bad.error_message
    assert good.infer_response.raw_output_contents == [row(1)["x"].tobytes()]


def test_triton_grpc_error_closes_with_a_status(server):
    with StockStream(server, triton_grpc_error="true") as stream:
        stream.send("rows", row(1))
        stream.send("absent", row(2))
        assert stream.reply().as_numpy("y")[0, 0] == 1
        failure = stream.reply()
    assert (failure.status(), "unknown model" in failure.message()) == ("StatusCode.NOT_FOUND", True)


def test_a_timeout_ends_only_its_own_request(server):
    with StockStream(server) as stream:
        with server.device_held():
            stream.send("rows", row(1), timeout=1000)
            stream.send("rows", row(2))
            assert "1000 microseconds" in stream.reply().message()
        assert stream.reply().as_numpy("y")[0, 0] == 2


def test_what_is_pending_is_dropped_when_the_client_goes(server):
    with StockStream(server) as stream:
        warm_up(stream)
        with server.device_held():
            for number in range(20):
                stream.send("rows", row(number))
            server.wait_for_queue(20)
            stream.client.stop_stream(cancel_requests=True)
            server.wait_for_queue(0)


@pytest.mark.parametrize("rows", [1, 25_000])
def test_long_streams_wait_instead_of_filling_the_queue(strict_server, rows):
    messages = [message("rows", "x", np.ones((rows, 4), np.float32))] * 30
    with grpc.insecure_channel(strict_server.address("grpc")) as channel:
        with strict_server.device_held():
            calls = [stream_of(channel, messages) for _ in range(2)]
            wait_until(lambda: strict_server.status()["queued"] >= 2)
        assert [reply.error_message for call in calls for reply in call] == [""] * 60


@pytest.mark.slow
def test_a_tenants_streams_together_take_half_of_its_queue(server):
    with ExitStack() as stack:
        streams = [stack.enter_context(StockStream(server)) for _ in range(3)]
        for stream in streams:
            warm_up(stream)
        with server.device_held():
            for stream, queued in zip(streams, (256, 512, 513), strict=True):
                for number in range(300):
                    stream.send("rows", row(number))
                server.wait_for_queue(queued)
        assert [stream.reply().as_numpy("y")[0, 0] for stream in streams for _ in range(300)] == [*range(300)] * 3


@pytest.mark.slow
def test_a_client_that_does_not_read_is_not_read(server):
    def answered():
        return server.statistics("fill")["inference_stats"]["success"]["count"] - before

    before = server.statistics("fill")["inference_stats"]["success"]["count"]
    large_reply = message("fill", "shape", np.array([10**6]), "INT64")
    with grpc.insecure_channel(server.address("grpc")) as channel:
        call = stream_of(channel, [large_reply] * 200)
        assert once_still(answered) < 40
        assert [next(call).error_message for _ in range(45)] == [""] * 45
        call.cancel()


@pytest.mark.slow
def test_a_revoked_key_ends_its_stream(tmp_path):
    with (
        KeyedServer(tmp_path, {"stays": {}, "goes": {}}, example=True) as server,
        StockStream(server, authorization=f"Bearer {key_of('goes')}") as stream,
    ):
        stream.send("absent", row(1))
        assert "unknown model" in stream.reply().message()
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace(key_of("goes"), "another-key"))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is reloaded" in server.log())
        stream.send("absent", row(1))
        assert stream.reply().status() == "StatusCode.UNAUTHENTICATED"


@pytest.mark.slow
def test_a_shutdown_answers_what_was_accepted_and_does_not_wait_for_an_idle_stream(tmp_path):
    onnx_models.save(onnx_models.spin(), tmp_path / "spin.onnx")
    with (
        Server("--models", tmp_path, "--no-short-lane", "--drain-seconds=600") as server,
        StockStream(server) as busy,
        StockStream(server) as idle,
    ):
        idle.send("spin", {"steps": 1})
        assert idle.reply().as_numpy("count") == 1
        with server.device_held():
            busy.send("spin", {"steps": 3})
            server.wait_for_queue(1)
            server.process.terminate()
            wait_until(lambda: not server.status()["ready"])
            idle.send("spin", {"steps": 1})
            assert "shutting down" in idle.reply().message()
        assert busy.reply().as_numpy("count") == 3
        assert [stream.reply().status() for stream in (busy, idle)] == ["StatusCode.UNAVAILABLE"] * 2
        assert server.process.wait(60) == 0
