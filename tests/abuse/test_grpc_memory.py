"""gRPC messages that are never finished, come in bursts, or swell when parsed. None takes the server past its cap."""

import asyncio
import contextlib
import itertools
import queue
import struct

import grpc
import numpy as np
import pytest

from benchmarks.raw_clients import GrpcConnection, connect, grpc_headers, grpc_message
from tensorpier.protocol import accelerator_pb, inference_pb
from tests.abuse.capped import (
    HEALTH,
    INFER,
    MAX_REQUEST,
    ROOM,
    RUDE,
    SETTINGS,
    CappedServer,
    infer_message,
    memory,
    refusal_of,
)
from tests.abuse.test_requests import INVALID, TOO_LARGE, field
from tests.support.keyed_server import MIB, key_of
from tests.support.server import USERS_ENVIRONMENT, Server, python_path_with, wait_until

STREAM = INFER.replace("ModelInfer", "ModelStreamInfer")
ACCELERATOR = "/tensorpier.v1.Accelerator/"
POLITE = (("authorization", f"Bearer {key_of('polite')}"),)
BUFFERED = SETTINGS["max_bytes_in_flight"] + MAX_REQUEST
slow = pytest.mark.slow


def leave_unfinished(server, paths, senders, connections, size):
    """Each sender's call stops a byte short. Returns once so many have been ended that the rest fit the limit."""

    async def send():
        opened = [await connect(GrpcConnection, server.address("grpc")) for _ in range(connections)]
        message, ended = struct.pack(">?I", False, size) + bytes(size - 1), asyncio.Queue()
        for metadata, path, connection in zip(senders, itertools.cycle(paths), itertools.cycle(opened)):
            connection.send(connection.open(grpc_headers(path, dict(metadata))), message, ended.put_nowait)
        try:
            for _ in range(len(senders) - BUFFERED // size):
                assert await asyncio.wait_for(ended.get(), 60) is None
        finally:
            for connection in opened:
                connection.transport.abort()

    asyncio.run(send())


@contextlib.contextmanager
def idle_stream(channel, metadata):
    """It is open throughout, and must serve a request before and after."""
    requests = queue.Queue()
    replies = channel.stream_stream(STREAM)(iter(requests.get, None), metadata=metadata)

    def check():
        requests.put(infer_message(4))
        assert inference_pb.ModelStreamInferResponse.FromString(next(replies)).infer_response.raw_output_contents

    try:
        check()
        yield
        check()
    finally:
        requests.put(None)


def typed_message(datatype, count, contents):
    tensor = inference_pb.ModelInferRequest.InferInputTensor(name="x", datatype=datatype, shape=[1, count])
    return field(1, b"double") + field(5, tensor.SerializeToString() + field(5, contents))


# Unfinished messages


@slow
@pytest.mark.parametrize("connections", [1, 30])
def test_unfinished_messages_on_streams_cost_no_idle_stream_its_place(capped, connections):
    paths = STREAM, ACCELERATOR + "Pipeline", ACCELERATOR + "Transfer"
    with capped.channel() as own, capped.channel() as other, idle_stream(own, RUDE), idle_stream(other, POLITE):
        leave_unfinished(capped, paths, [RUDE] * 30, connections, MAX_REQUEST)


@slow
def test_the_windows_of_unread_calls(capped):
    leave_unfinished(capped, [INFER], [RUDE] * (ROOM // (2 * MIB) + 50), 2, 2 * MIB - 100)


@slow
def test_unfinished_messages_without_a_key(capped):
    paths = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
    leave_unfinished(capped, paths, [()] * 30, 30, MAX_REQUEST)


@slow
def test_unfinished_messages_under_many_names_on_several_front_ends():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with Server("--frontends=3", *flags) as server:
        wait_until(lambda: len(server.frontends()) == 3)
        before = {process.pid: memory(process.pid, "VmRSS") for process in server.frontends()}
        names = [[("tensorpier-client", f"name {number}")] for number in range(60)]
        leave_unfinished(server, [INFER, STREAM], names, 60, MAX_REQUEST)
        assert sum(memory(pid, "VmHWM") - resident for pid, resident in before.items()) < ROOM


@slow
def test_unfinished_messages_where_the_kernel_counts_no_bytes(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket\n"
        "get = socket.socket.getsockopt\n"
        "socket.socket.getsockopt = lambda own, *asked: (\n"
        "    bytes(asked[2]) if asked[:2] == (socket.IPPROTO_TCP, socket.TCP_INFO) else get(own, *asked))\n"
    )
    monkeypatch.setitem(USERS_ENVIRONMENT, "PYTHONPATH", python_path_with(tmp_path))
    with CappedServer(tmp_path) as server, server.channel() as channel, idle_stream(channel, POLITE):
        leave_unfinished(server, [STREAM], [RUDE] * 12, 12, MAX_REQUEST)


def test_idle_streams_do_not_keep_their_own_tenant_from_being_read(capped):
    with capped.channel() as channel, contextlib.ExitStack() as streams:
        for _ in range(20):
            streams.enter_context(idle_stream(channel, RUDE))
        assert channel.unary_unary(INFER)(infer_message(MIB), metadata=RUDE)


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=slow)], ids=["own", "shared"])
def test_slow_uploads_do_not_keep_their_tenant_from_being_read(capped, is_shared):
    """There are more of them than a tenant has read at once. The small call is on their connection, or on its own."""

    async def main():
        slow_link, other = [await connect(GrpcConnection, capped.address("grpc")) for _ in range(2)]
        headers, ended = grpc_headers(INFER, dict(RUDE)), asyncio.Queue()
        for _ in range(12):
            slow_link.send(slow_link.open(headers), grpc_message(infer_message(MIB))[:1000], ended.put_nowait)
        slow_link.call(grpc_headers(HEALTH, {}), grpc_message(b""), ended.put_nowait)
        try:
            await ended.get()
            (slow_link if is_shared else other).call(headers, grpc_message(infer_message(4)), ended.put_nowait)
            assert await asyncio.wait_for(ended.get(), 30)
        finally:
            slow_link.transport.abort()
            other.transport.abort()

    asyncio.run(main())


@slow
def test_without_keys_an_idle_stream_outlasts_a_crowd_whatever_its_connection_has_carried():
    """The bytes of calls that were cancelled, like framing, reached the server but were never read as messages."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]

    async def main(address):
        async def sent(connection, size):
            stream = connection.open(grpc_headers(STREAM, {}))
            connection.send(stream, struct.pack(">?I", False, size + 1) + bytes(size), ended.put_nowait)
            while connection._unsent:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            return stream

        async def response():
            honest.send(idle, grpc_message(infer_message(4)), responses.put_nowait)
            return await responses.get()

        ended, responses = asyncio.Queue(), asyncio.Queue()
        honest, *crowd = [await connect(GrpcConnection, address) for _ in range(BUFFERED // (4 * MIB) + 10)]
        idle = honest.open(grpc_headers(STREAM, {}))
        for connection in crowd[:10]:
            await sent(connection, 4 * MIB)
        honest.cancel(await sent(honest, 30 * MIB))
        await ended.get()
        assert await response()
        await asyncio.sleep(1.5)
        for connection in crowd[10:]:
            await sent(connection, 4 * MIB)
        for _ in range(5):
            await ended.get()
        assert await response()
        for connection in honest, *crowd:
            connection.transport.abort()

    with Server("--frontends=1", *flags) as server:
        asyncio.run(asyncio.wait_for(main(server.address("grpc")), 120))


@slow
def test_a_burst_of_large_calls_is_served_or_told_to_retry(capped):
    message = infer_message(MAX_REQUEST - 1024)
    with capped.channel() as channel, idle_stream(channel, POLITE):  # as a gateway would mix them
        calls = [channel.unary_unary(INFER).future(message, metadata=RUDE) for _ in range(30)]
        refusals = [refusal_of(call)[:2] for call in calls if call.exception()]
    assert len(refusals) < len(calls)
    assert set(refusals) <= {("RESOURCE_EXHAUSTED", "ODLA_RECOVERABLE_ERR")}


# Messages that swell


@slow
@pytest.mark.parametrize(
    ("datatype", "contents"),
    [
        ("INT64", lambda: field(3, b"\1" * 30 * MIB)),
        ("UINT8", lambda: b"\x20\1" * 4 * MIB),
        ("BYTES", lambda: b"\x42\0" * 4 * MIB),
    ],
    ids=["packed", "unpacked", "strings"],
)
def test_typed_contents_are_counted_before_they_are_decoded(capped, datatype, contents):
    message = typed_message(datatype, 4, contents())
    *statuses, text = capped.grpc_refusal(INFER, message, compression=grpc.Compression.Gzip)
    assert (tuple(statuses), "needs 4" in text) == (INVALID, True)


def test_typed_contents_are_limited_by_their_decoded_size(capped):
    message = typed_message("INT64", count := MAX_REQUEST // 8 + 1, field(3, b"\1" * count))
    *statuses, text = capped.grpc_refusal(INFER, message)
    assert (tuple(statuses), f"decoded to at least {8 * count}" in text) == (TOO_LARGE, True)
    with capped.channel() as channel:
        (reply,) = channel.stream_stream(STREAM)(iter([message]), metadata=RUDE)
    assert "max_request" in inference_pb.ModelStreamInferResponse.FromString(reply).error_message


def test_raw_strings_are_limited_by_their_decoded_size(capped):
    strings = {"name": "x", "datatype": "BYTES", "shape": [MIB], "data": bytes(4 * MIB)}
    message = accelerator_pb.PutTensorsRequest(inputs=[strings]).SerializeToString()
    *statuses, text = capped.grpc_refusal(ACCELERATOR + "PutTensors", message)
    assert (tuple(statuses), "decoded to" in text) == (TOO_LARGE, True)


@pytest.mark.parametrize("packed", [True, False])
def test_large_typed_contents_of_the_right_shape_are_served(capped, packed):
    sent = np.arange(300_000, dtype=np.float32)
    unpacked = np.rec.fromarrays([np.full(len(sent), 0x35, np.uint8), sent])
    message = typed_message("FP32", len(sent), field(6, sent.tobytes()) if packed else unpacked.tobytes())
    with capped.channel() as channel:
        reply = inference_pb.ModelInferResponse.FromString(channel.unary_unary(INFER)(message, metadata=RUDE))
    assert reply.raw_output_contents == [(2 * sent).tobytes()]


@pytest.mark.parametrize(
    ("path", "message", "phrase"),
    [
        (INFER, field(5, field(3, b"\1" * 70_000)), "fields"),
        (INFER, field(4, b"") * 70_000, "fields"),
        (ACCELERATOR + "RenewTensors", field(1, b"") * 70_000, "fields"),
        (ACCELERATOR + "Pipeline", field(1, b"") * 70_000, "fields"),
        (ACCELERATOR + "Transfer", field(1, field(3, field(1, b"") * 70_000)), "fields"),
        (INFER, field(3, b"x" * 5 * MIB), "text"),
    ],
    ids=["shape", "parameters", "ids", "calls", "inputs", "id"],
)
def test_other_fields_are_counted_before_they_are_parsed(capped, path, message, phrase):
    *statuses, text = capped.grpc_refusal(path, message)
    assert (tuple(statuses), phrase in text) == (TOO_LARGE, True)


# Connections


@slow
def test_the_tenant_with_most_connections_loses_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(USERS_ENVIRONMENT, "TENSORPIER_FRONTENDS", "1")  # each has a limit of its own
    with CappedServer(tmp_path, descriptors="-n 512") as server, contextlib.ExitStack() as kept:
        limit, lost = 512 * 3 // 8, []
        kept.enter_context(idle_stream(kept.enter_context(server.channel()), POLITE))
        for _ in range(limit + 100):
            call = kept.enter_context(server.channel()).stream_stream(STREAM)
            (requests := queue.Queue()).put(infer_message(4))
            kept.callback(requests.put, None)
            next(replies := call(iter(requests.get, None), metadata=RUDE, wait_for_ready=True))
            replies.add_done_callback(lost.append)
        wait_until(lambda: len(lost) > 100)
        assert {call.code() for call in lost} == {grpc.StatusCode.UNAVAILABLE}
        with server.tenant("polite") as newcomer:
            assert newcomer.infer("double", {"x": np.float32([[4]])})["y"] == 8
