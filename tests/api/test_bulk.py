"""Transfers, pipelines and the local socket, as a client that does not keep to their rules sees them."""

import contextlib
import fcntl
import itertools
import mmap
import os
import queue
import signal
import socket

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaStatus
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.local import MARK, Kind, Packet, host_id, socket_address
from tests.support import onnx_models
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

ACCELERATOR = "/tensorpier.v1.Accelerator/"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bulk")
    models = {"echo": onnx_models.identity(), "fill": onnx_models.fill(), "mixing": onnx_models.softmax(0)}
    for name, model in models.items():
        onnx_models.save(model, folder / f"models/{name}.onnx")
    tenants = {"alice": {}, "bob": {"models": ["fill"], "memory": MIB}, "crowd": {}, "leaving": {}}
    limits = {"max_request": "16MiB", "max_bytes_in_flight": "32MiB"}
    with KeyedServer(folder, tenants, models=folder / "models", **limits) as running:
        running.config = folder / "config.toml"
        yield running


def echo_call(size, **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [size // 4], "size": size, **changes}
    return pb.TensorCall(infer={"model_name": "echo", "inputs": [tensor]})


@contextlib.contextmanager
def stream(server, method, messages, tenant="alice"):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        wires = (message.SerializeToString() for message in messages)
        metadata = [("authorization", f"Bearer {key_of(tenant)}")]
        yield channel.stream_stream(ACCELERATOR + method)(wires, metadata=metadata, timeout=90)


def transfer(server, call, *chunks, tenant="alice"):
    messages = [pb.TransferRequest(call=call), *[pb.TransferRequest(chunk=chunk) for chunk in chunks]]
    with stream(server, "Transfer", messages, tenant) as replies:
        try:
            return b"".join(pb.TransferResponse.FromString(reply).chunk for reply in replies)
        except grpc.RpcError as failure:
            return dict(failure.trailing_metadata())["odla-status"], failure.details()


def pipeline(server, *calls):
    wires = [call if isinstance(call, bytes) else call.SerializeToString() for call in calls]
    with stream(server, "Pipeline", [pb.PipelineRequest(calls=wires)]) as replies:
        return [
            pb.TensorReply.FromString(each) for wire in replies for each in pb.PipelineResponse.FromString(wire).replies
        ]


def offer(server, tenant="alice"):
    return server.http("POST", "/v1/local", {"host": host_id()}, key=key_of(tenant))


@contextlib.contextmanager
def local(offered):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(60)
        peer.connect(socket_address(offered["socket"]))
        peer.send(offered["ticket"].encode())
        yield peer, peer.recv(100).decode() == offered["proof"]


def ask(peer, packet):
    peer.send(packet.encode())
    data, descriptors, _, _ = socket.recv_fds(peer, MIB, 1)
    return Packet.decode(data), descriptors


@given(st.lists(st.binary(max_size=9), max_size=6), st.lists(st.integers(0, 54), max_size=6))
def test_bytes_pour_into_buffers_however_they_are_cut(pieces, cuts):
    whole = b"".join(pieces)
    edges = [0, *sorted(cuts), 54]
    buffers = [bytearray(len(whole[start:end])) for start, end in itertools.pairwise(edges)]
    (filler := Filler(buffers)).add(*pieces)
    assert (b"".join(buffers), filler.missing) == (whole, 0)


@pytest.mark.parametrize(
    ("call", "chunks", "status", "text"),
    [
        (echo_call(8), [b"1234"], "INVALID_PARAM", "declared as 8 bytes, but 4 came"),
        (echo_call(8), [b"12345678", b"9"], "INVALID_PARAM", "but more came"),
        (echo_call(8), [b""], "INVALID_PARAM", "must hold a chunk"),
        (echo_call(8, shape=[3]), [], "INVALID_PARAM", "needs 12 bytes"),
        (echo_call(8, data=b"12345678"), [], "INVALID_PARAM", "only its size"),
        (echo_call(2**40), [], "MEM_ERROR", "max_request"),
        (echo_call(2**63, datatype="BYTES", shape=[1]), [], "MEM_ERROR", "max_request"),
        (echo_call(4, datatype="BOOL", shape=[4]), [b"\0\1\2\0"], "INVALID_PARAM", "0 or 1"),
        (pb.TensorCall(), [], "INVALID_PARAM", "none of infer"),
    ],
)
def test_a_transfer_must_bring_what_it_declares(keyed, call, chunks, status, text):
    reported, details = transfer(keyed, call, *chunks)
    assert reported == f"ODLA_{status}"
    assert text in details


def test_a_transfer_that_breaks_off_frees_its_room(keyed):
    def crowded():
        return "max_bytes_in_flight" in transfer(keyed, echo_call(12 * MIB))[1]

    waiting = queue.Queue()
    waiting.put(pb.TransferRequest(call=echo_call(12 * MIB)))
    with stream(keyed, "Transfer", iter(waiting.get, None)) as replies:
        next(replies)
        assert crowded()
    waiting.put(None)
    wait_until(lambda: not crowded())


def test_a_client_that_sends_the_retired_reply_limit_gets_its_result_inline(keyed):
    shape = {"name": "shape", "datatype": "INT64", "shape": [1], "data": np.int64(MIB // 2 + 1).tobytes()}
    call = pb.TensorCall(infer={"model_name": "fill", "inputs": [shape]})
    call.infer.MergeFromString(b"\x38\x01")  # field 7
    (reply,) = pipeline(keyed, call)
    assert reply.tensors.outputs[0].data == bytes(2 * MIB + 4)


def test_a_pipelines_bad_calls_fail_alone(keyed):
    rows = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": bytes(24)}
    whole, stacked = (pb.TensorCall(infer={"model_name": "mixing", "inputs": [rows], "stacked": n}) for n in (0, 2))
    garbled, empty, refused, answered = pipeline(keyed, b"\xff", b"", stacked, whole)
    assert {each.failure.odla_status for each in (garbled, empty, refused)} == {"ODLA_INVALID_PARAM"}
    assert "stacked" in refused.failure.error
    assert (answered.tensors.outputs[0].shape, answered.tensors.stackable) == ([2, 3], 0)


def test_a_ticket_needs_a_key_and_works_once(keyed):
    assert offer(keyed, "nobody").code == 401
    offered = offer(keyed).json()
    for attempt, works in (({**offered, "ticket": "0" * 32}, False), (offered, True), (offered, False)):
        with local(attempt) as (_, proved):
            assert proved is works


def test_a_local_caller_has_its_tenants_rights_and_loses_them_with_its_key(keyed):
    array = np.zeros(MIB // 2, np.float32)
    with keyed.tenant("bob") as bob, keyed.tenant("bob", shared_memory=False) as far:
        assert "quota" in refusal(OdlaStatus.MEM_ERROR, bob.put, array)
        (_,) = {refusal(OdlaStatus.FAILURE, pier.infer, "echo", {"x": array}) for pier in (bob, far)}
    with keyed.tenant("leaving") as pier:
        pier.infer("echo", {"x": array[: MIB // 4]})
        keyed.config.write_text(keyed.config.read_text().replace(key_of("leaving"), key_of("another")))
        keyed.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is reloaded" in keyed.log())
        refusal(OdlaStatus.FAILURE, pier.infer, "echo", {"x": array[: MIB // 4]})


def test_a_tenants_connections_are_bounded_and_the_rest_take_the_network(keyed):
    with contextlib.ExitStack() as held, keyed.tenant("crowd") as pier:
        assert all(held.enter_context(local(offer(keyed, "crowd").json()))[1] for _ in range(64))
        assert (offer(keyed, "crowd").code, offer(keyed).code) == (429, 200)
        assert pier.infer("echo", {"x": np.ones(MIB // 4, np.float32)})["y"].all()
    wait_until(lambda: offer(keyed, "crowd").code == 200)


def test_a_buffer_is_sealed_and_is_emptied_though_its_client_keeps_it(keyed):
    message = echo_call(4 * MIB).SerializeToString()
    packet = Packet(Kind.RESERVE, False, len(message), 4 * MIB)
    with local(offer(keyed).json()) as (peer, _):
        failed, none = ask(peer, packet._replace(tensor_bytes=2**50))
        assert "max_request" in pb.Failure.FromString(failed.failure).error and not none
        _, (descriptor,) = ask(peer, packet)
        for size in (0, 2**30):
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, size)
        with pytest.raises(PermissionError):
            fcntl.fcntl(descriptor, 1033, 8)  # F_ADD_SEALS and F_SEAL_WRITE, which not every Python names
        os.pwrite(descriptor, message + b"\1" * 4 * MIB, len(MARK))
        reply, _ = ask(peer, packet._replace(kind=Kind.CALL))
        assert (reply.tensor_bytes, reply.last) == (4 * MIB, True)  # over a sixteenth of max_bytes_in_flight
    wait_until(lambda: os.fstat(descriptor).st_blocks == 0)
    os.close(descriptor)


def test_what_a_client_writes_during_its_call_changes_nothing(server):
    call = echo_call(MIB)
    call.infer.model_name = "identity_fp32"
    message = call.SerializeToString()
    packet = Packet(Kind.RESERVE, False, len(message), MIB)
    with local(offer(server).json()) as (peer, _):
        _, (descriptor,) = ask(peer, packet)
        with mmap.mmap(descriptor, 0) as shared:
            os.close(descriptor)
            shared[len(MARK) : len(MARK) + packet.size] = message + b"\1" * MIB
            with server.device_held():
                peer.send(packet._replace(kind=Kind.CALL).encode())
                server.wait_for_queue(1)
                shared[len(MARK) : len(MARK) + packet.size] = b"\2" * packet.size
            reply = Packet.decode(peer.recv(MIB))
            assert shared[len(MARK) + reply.message_bytes : len(MARK) + reply.size] == b"\1" * MIB


@pytest.mark.parametrize("packet", [b"?", Packet(Kind.CALL, False, 4, 4).encode(), Packet(Kind.REPLY).encode()])
def test_a_packet_out_of_turn_ends_the_connection(keyed, packet):
    with local(offer(keyed).json()) as (peer, _):
        peer.send(packet)
        assert peer.recv(100) == b""


def test_whoever_stalls_is_dropped(keyed):
    waiting = queue.Queue()
    waiting.put(pb.TransferRequest(call=echo_call(MIB)))
    with local(offer(keyed).json()) as (peer, _), stream(keyed, "Transfer", iter(waiting.get, None)) as replies:
        _, (descriptor,) = ask(peer, Packet(Kind.RESERVE, False, 4, MIB))
        with pytest.raises(grpc.RpcError, match="stalled"):
            list(replies)
        waiting.put(None)
        assert peer.recv(100) == b""
        assert os.pread(descriptor, len(MARK), 0) != MARK
        os.close(descriptor)
