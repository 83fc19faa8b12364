"""Large tensors take shared memory where they can, and chunks where they cannot."""

import asyncio
import contextlib
import multiprocessing
import resource
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.local import host_id, socket_address
from tests.support import onnx_models
from tests.support.arrays import assert_same_bits
from tests.support.either_client import KINDS, client_of
from tests.support.grpc_gateway import Gateway
from tests.support.keyed_server import refusal
from tests.support.metrics import Growth
from tests.support.server import Server, wait_until

MIB = 2**20


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def noise(size, seed=0):
    return np.random.default_rng(seed).random(size // 4, np.float32)


def echo(pier, array):
    return pier.infer("identity_fp32", {"x": array})["y"]


def shared_buffers(server=None):
    pids = [process.pid for process in server.serving()] if server else ["self"]
    return sum(Path(f"/proc/{pid}/maps").read_text().count("memfd:tensorpier-local") for pid in pids)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_every_call_passes_a_gateways_limit(server, kind, shared_memory):
    array = noise(5 * MIB)
    with Gateway(server) as gateway, client_of(kind, gateway.url, shared_memory=shared_memory) as pier:
        assert_same_bits(echo(pier, array), array)
        assert_same_bits(pier.run_op("rearrange", [array])[0], array)
        assert_same_bits(pier.read(pier.put(array)), array)
        kept = pier.infer("identity_fp32", {"x": array}, keep=True)["y"]
        runs = server.statistics("identity_fp32")["execution_count"]
        assert_same_bits(echo(pier, kept), array)  # a small call with a large reply
        assert server.statistics("identity_fp32")["execution_count"] == runs + 1
    assert gateway.methods.count("OfferLocal") == shared_memory
    # With shared memory, only the reply that nobody expected to be large takes the network.
    assert gateway.bytes < array.nbytes + 10_000 if shared_memory else gateway.bytes > 40 * MIB


def test_a_client_of_http_finds_shared_memory_at_its_first_large_result(server, kind):
    before = shared_buffers()
    with client_of(kind, server.url("http")) as pier:
        for expected in (0, 1, 1):
            assert pier.infer("fill", {"shape": np.array([MIB])})["y"].shape == (MIB,)
            assert shared_buffers() == before + expected
    assert shared_buffers() == before


@pytest.mark.parametrize("shared_memory", [True, False])
def test_tensors_of_every_form_arrive_whole_and_stay_valid(server, shared_memory):
    random, results = np.random.default_rng(1), []
    strings = np.array([b"", "é".encode(), b"a\0" * 2 * MIB], object)
    arrays = [
        noise(3 * MIB).reshape(3, -1).T,
        random.random(3 * MIB) < 0.5,
        strings,
        *[random.integers(0, 255, size, np.uint8) for size in random.integers(MIB // 4, 3 * MIB, 4)],
    ]
    with server.client("grpc", shared_memory=shared_memory) as pier:
        for array in arrays:
            results.append(pier.infer(f"identity_{tensorpier.ElementType.of(array.dtype).name.lower()}", {"x": array}))
        assert pier.put(strings).numpy().tolist() == strings.tolist()
        values, indices = pier.run_op("topk", [np.arange(MIB, dtype=np.float32)], {"k": 1})
    assert (values.item(), indices.item()) == (MIB - 1, MIB - 1)
    for outputs, array in zip(results, arrays, strict=True):
        assert outputs["y"].flags.writeable and outputs["y"].flags.aligned
        np.testing.assert_array_equal(outputs["y"], array, strict=True)


def test_a_put_tensor_is_not_changed_by_later_calls(pier):
    tensors = [pier.put(noise(2 * MIB, seed)) for seed in range(3)]
    echo(pier, noise(2 * MIB, 9))
    for seed, tensor in enumerate(tensors):
        assert_same_bits(tensor.numpy(), noise(2 * MIB, seed))
        tensor.free()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_limits_and_failures_are_the_usual_ones(strict_server, kind, shared_memory):
    with client_of(kind, strict_server.url("grpc"), shared_memory=shared_memory) as pier:
        assert "max_request" in refusal(OdlaStatus.MEM_ERROR, echo, pier, noise(3 * MIB))
        assert "max_response" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "fill", {"shape": np.array([MIB])})
        refusal(OdlaStatus.FILE_NOT_EXIST, pier.infer, "absent", {"x": noise(MIB // 2)})
        assert_same_bits(echo(pier, noise(MIB // 2)), noise(MIB // 2))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_timeout_drops_the_call_from_the_queue(server, kind, shared_memory):
    with client_of(kind, server.url("grpc"), shared_memory=shared_memory) as pier, server.device_held():
        grown, timeout = Growth(server), 0.15
        # On a slow machine the time may run out while the tensor is still on its way, which would show nothing.
        while not grown("queue_seconds_count", target="identity_fp32"):
            timeout *= 2
            assert timeout < 30, "no call was dropped from the queue"
            refusal(OdlaStatus.TIMEOUT, pier.infer, "identity_fp32", {"x": noise(3 * MIB)}, timeout=timeout)
            server.wait_for_queue(0)


def test_cancelling_drops_the_call_from_the_queue(server):
    async def cancel():
        async with tensorpier.AsyncClient(server.url("http")) as pier:
            call = asyncio.create_task(pier.infer("identity_fp32", {"x": noise(MIB)}))
            await asyncio.to_thread(server.wait_for_queue, 1)
            call.cancel()
            await asyncio.to_thread(server.wait_for_queue, 0)

    with server.device_held():
        asyncio.run(cancel())


def test_threads_and_forked_children_get_their_own_answers(server, threads):
    def check(seed):
        for _ in range(4):
            assert_same_bits(echo(pier, array := noise(MIB // 2, seed)), array)

    with server.client("http") as pier:
        check(0)
        children = [multiprocessing.get_context("fork").Process(target=check, args=(seed,)) for seed in (1, 2)]
        for child in children:
            child.start()
        list(threads.map(check, range(3, 7)))
        for child in children:
            child.join(60)
        assert [child.exitcode for child in children] == [0, 0]
    wait_until(lambda: not shared_buffers(server))


def test_a_server_without_a_descriptor_for_a_buffer_is_called_over_the_network(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    with server.client("grpc", retries=0) as pier:
        echo(pier, noise(MIB // 2))
        serving = server.serving()
        for process in serving:
            process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            refusal(OdlaStatus.FILE_NOT_EXIST, pier.infer, "absent", {"x": noise(3 * MIB // 2)})
        finally:
            for process in serving:
                process.rlimit(resource.RLIMIT_NOFILE, limits)


def test_another_host_is_asked_about_once(server, kind, monkeypatch):
    monkeypatch.setattr("tensorpier._local.pool.host_id", lambda: "another")
    with Gateway(server) as gateway, client_of(kind, gateway.url) as pier:
        for _ in range(2):
            assert_same_bits(echo(pier, array := noise(MIB // 2)), array)
    assert gateway.methods == ["OfferLocal", "Call", "Call"]


def test_a_strangers_socket_gets_nothing_but_a_ticket(server, kind, threads):
    def redirect(wire):
        offer = pb.OfferLocalResponse.FromString(wire)
        offer.socket += "-stranger"
        listener.bind(socket_address(offer.socket))
        listener.listen()
        heard.append(threads.submit(pose, offer.ticket.encode()))
        return offer.SerializeToString()

    def pose(ticket):
        with listener.accept()[0] as peer:
            first = peer.recv(MIB)
            peer.send(first)
            return first == ticket and peer.recv(MIB) == b""

    heard, array = [], noise(MIB // 2)
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        Gateway(server, rewrite={"OfferLocal": redirect}) as gateway,
        client_of(kind, gateway.url, "a-secret-key") as pier,
    ):
        for _ in range(2):
            assert_same_bits(echo(pier, array), array)
        assert [each.result(30) for each in heard] == [True]


def test_a_large_result_of_a_small_call_passes_a_gateway_in_that_call(server, kind):
    counts = [1, 2 * MIB, 3, MIB // 2, MIB // 2 + 1]
    with Gateway(server) as gateway, client_of(kind, gateway.url, shared_memory=False) as pier:
        assert [len(pier.infer("fill", {"shape": np.array([count])})["y"]) for count in counts] == counts
        assert gateway.methods == ["Call"] * len(counts)
        gateway.methods.clear()
        resident = pier.put(array := noise(5 * MIB))
        (outputs,) = pier.map("identity_fp32", [{"x": resident}])
        assert_same_bits(outputs["y"], array)
        assert gateway.methods == ["Transfer", "ModelMetadata", "Pipeline"]


def test_the_sdk_imports_without_what_only_linux_has():
    script = """
import os, socket, sys
vars(os).pop("memfd_create", None)
del socket.MSG_CMSG_CLOEXEC, socket.MSG_NOSIGNAL
import tensorpier
tensorpier.Client("http://127.0.0.1:1")
assert not {"grpc", "google.protobuf", "rich"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_shared_memory_returns_after_a_restart_unless_it_is_turned_off(tmp_path):
    onnx_models.save(onnx_models.identity(), tmp_path / "identity_fp32.onnx")
    array = noise(MIB)
    with contextlib.ExitStack() as stack:
        with Server("--models", tmp_path) as first:
            pier = stack.enter_context(first.client("grpc"))
            tensor = pier.put(array)
        flags = "--models", tmp_path, f"--grpc-port={first.ports['grpc']}"
        with Server(*flags) as second:
            refusal(OdlaStatus.FULL_RESET, tensor.numpy)
            wait_until(lambda: (echo(pier, array) == array).all() and shared_buffers(second))
        with Server(*flags, "--no-local-shared-memory") as third:
            assert_same_bits(echo(pier, array), array)
            assert not shared_buffers(third)
            assert not third.http("POST", "/v1/local", {"host": host_id()}).json()["socket"]
