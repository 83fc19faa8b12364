"""The SDK against a real server, over both transports."""

import asyncio
import inspect
import os
import pickle
import socket
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import psutil
import pytest

import tensorpier
from tensorpier import InfiniStatus, OdlaStatus
from tests.support.arrays import assert_same_bits, floats
from tests.support.either_client import KINDS, client_of
from tests.support.onnx_models import ENDLESS
from tests.support.server import Server, wait_until


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_public_names():
    assert " ".join(tensorpier.__all__) == (
        "AsyncClient AsyncComputation AsyncRemoteModule AsyncResidentTensor AsyncSequence Client Computation "
        "DeadlineError ElementType Graph InfiniStatus InvalidRequestError NotFoundError OdlaError OdlaStatus "
        "RemoteModule Residency ResidentTensor Sequence TooLargeError UnavailableError Value __version__"
    )


def test_both_clients_have_the_same_calls():
    """But for the array API, which only the blocking one has."""

    def calls(client):
        public = {name: method for name, method in vars(client).items() if not name.startswith("_")}
        methods = {name: method for name, method in public.items() if callable(method) and name != "to_device"}
        return {name: list(inspect.signature(method).parameters.values()) for name, method in methods.items()}

    assert calls(tensorpier.Client) == calls(tensorpier.AsyncClient) != {}
    assert calls(tensorpier.ResidentTensor) == calls(tensorpier.AsyncResidentTensor) != {}


@pytest.mark.parametrize(
    ("model", "given", "expected"),
    [
        ("fp32", [[1, 2]], np.float32([[1, 2]])),
        ("fp64", (0.1,), np.float64([0.1])),
        ("bf16", [1.5], np.array([1.5], ml_dtypes.bfloat16)),
        ("uint8", range(2), np.uint8([0, 1])),
        ("uint64", [2**64 - 1], np.uint64([2**64 - 1])),
        ("int32", 7, np.array(7, np.int32)),
        ("fp32", np.float32(2), np.array(2, np.float32)),
        ("bytes", ["é", b"a\0"], np.array(["é".encode(), b"a\0"], object)),
        ("bytes", np.array(["é"]), np.array(["é".encode()], object)),
        ("bytes", [], np.array([], object)),
        ("fp32", floats(3, 4).T[::2], floats(3, 4).T[::2]),
        ("fp32", floats(3).astype(">f4"), floats(3)),
        ("fp32", OnlyDlpack(floats(3)), floats(3)),
    ],
    ids=range(13),
)
def test_inputs_may_be_anything_array_like(pier, model, given, expected):
    got = pier.infer(f"identity_{model}", {"x": given})["y"]
    assert_same_bits(got, expected)
    assert got.flags.writeable


def test_torch_tensors(pier):
    import torch

    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    assert_same_bits(pier.infer("identity_fp32", {"x": tensor})["y"], floats(2, 3).T)
    assert_same_bits(
        pier.infer("identity_bf16", {"x": tensor.bfloat16()})["y"], floats(2, 3).T.astype(ml_dtypes.bfloat16)
    )


@pytest.mark.parametrize(
    ("model", "given", "phrase"),
    [
        ("int32", [1.5], "1.5"),
        ("uint8", [300], "300"),
        ("fp16", [1e6], "FP16"),
        ("fp32", [[1], [2, 3]], "'x'"),
        ("fp32", None, "'x'"),
        ("fp32", [1, None], "None"),
    ],
)
def test_values_are_never_silently_changed(pier, model, given, phrase):
    with pytest.raises(tensorpier.InvalidRequestError, match=phrase):
        pier.infer(f"identity_{model}", {"x": given})


def test_arguments_of_the_wrong_form(pier):
    with pytest.raises(tensorpier.InvalidRequestError, match="list of arrays"):
        pier.run_op("topk", floats(2, 3))
    with pytest.raises(tensorpier.InvalidRequestError, match="dict of arrays"):
        pier.infer("rows", [floats(1, 4)])
    with pytest.raises(ValueError, match="grpc://"):
        tensorpier.Client("localhost:8001")


def test_outputs_versions_and_numpy_params(pier):
    assert list(pier.infer("pair", {"a": floats(1, 3), "b": floats(1, 3)}, outputs=["sum"])) == ["sum"]
    assert pier.infer("scale", {"x": [[1]]}, version=2, priority=1)["y"] == 2
    assert pier.run_op("topk", [floats(3)], {"k": np.int64(1), "sorted": np.True_})[1].tolist() == [2]


def test_both_transports_describe_the_server_alike(server):
    with server.client("http") as http, server.client("grpc") as grpc:
        assert http.status() == grpc.status()
        assert http.models() == grpc.models()
        assert http.model_metadata("colours") == grpc.model_metadata("colours")
        assert http.ops() == grpc.ops()


def test_errors_are_typed(pier):
    with pytest.raises(tensorpier.NotFoundError) as missing:
        pier.infer("nope", {})
    with pytest.raises(tensorpier.InvalidRequestError) as mistyped:
        pier.infer("rows", {"x": np.zeros((1, 4))})
    assert missing.value.status is OdlaStatus.FILE_NOT_EXIST
    error = mistyped.value
    assert (error.status, error.infini_status, error.retryable) == (
        OdlaStatus.UNSUPPORTED_DATATYPE,
        InfiniStatus.BAD_TENSOR_DTYPE,
        False,
    )


def test_a_message_beyond_even_grpcs_limit_is_typed(strict_server, door):
    with strict_server.client(door) as pier, pytest.raises(tensorpier.TooLargeError):
        pier.infer("identity_uint8", {"x": np.zeros(70 * 2**20, np.uint8)})


def test_the_clients_timeout_applies_unless_a_call_gives_its_own(server, door):
    with server.client(door, timeout=0.2) as pier:
        with pytest.raises(tensorpier.DeadlineError):
            pier.infer("spin", {"steps": np.array(ENDLESS)})
        assert pier.infer("spin", {"steps": 500_000}, timeout=None)["count"] == 500_000


def test_a_full_queue_is_retried_within_the_deadline(strict_server, door, threads):
    def failures():
        return strict_server.statistics("rows")["inference_stats"]["fail"]["count"]

    row = {"x": floats(1, 4)}
    with strict_server.client(door) as pier, strict_server.client(door, retries=0) as impatient:
        with strict_server.device_held():
            calls = [threads.submit(pier.infer, "rows", row) for _ in range(4)]
            strict_server.wait_for_queue(4)
            before = failures()
            with pytest.raises(tensorpier.UnavailableError, match="max_queue"):
                impatient.infer("rows", row)
            assert failures() == before + 1
            with pytest.raises((tensorpier.UnavailableError, tensorpier.DeadlineError)):
                pier.infer("rows", row, timeout=0.3)
            before = failures()
            calls.append(threads.submit(pier.infer, "rows", row))
            wait_until(lambda: failures() >= before + 3)
        assert [call.result()["y"].shape for call in calls] == [(1, 4)] * 5


@pytest.mark.slow
def test_a_call_rides_out_a_server_restart(door, threads, monkeypatch):
    monkeypatch.setattr("tensorpier._retries._UNREACHABLE_SECONDS", 60)  # a busy machine starts slowly
    with Server() as first:
        pier = first.client(door)
        assert pier.status()["ready"]
    call = threads.submit(pier.run_op, "topk", [floats(3)], {"k": 1})
    with pier, Server(f"--{door}-port", first.ports[door]):
        assert call.result()[0].tolist() == [2]


def test_an_absent_server_is_named(door):
    async def ask(url):
        async with tensorpier.AsyncClient(url, retries=1) as pier:
            await pier.status()

    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(tensorpier.UnavailableError, match=address):
            tensorpier.Client(f"{door}://{address}", retries=1).status()
        with pytest.raises(tensorpier.UnavailableError, match=address):
            asyncio.run(ask(f"{door}://{address}"))


def test_every_call_of_the_async_client(server, door):
    pier = tensorpier.AsyncClient(server.url(door), key="unused", name="Zoë\n")  # made before any loop runs

    async def scenario():
        async with pier:
            large = floats(1_000_000)
            assert_same_bits((await pier.infer("identity_fp32", {"x": large}))["y"], large)
            assert (await pier.run_op("topk", [[1.0, 3.0]], {"k": 1}))[1].tolist() == [1]
            assert await pier.op_shapes("topk", [(2, 6)], {"k": 5}) == [(2, 5), (2, 5)]
            assert await pier.op_dtypes("topk", [np.float32]) == [np.float32, np.int32]
            assert "topk" in [op["name"] for op in await pier.ops()]
            assert (await pier.status())["device"] == "cpu"
            await pier.unload("scale")
            assert {row["state"] for row in await pier.models() if row["name"] == "scale"} == {"UNAVAILABLE"}
            await pier.load("scale")
            assert (await pier.model_metadata("scale"))["versions"] == ["1", "2", "10"]
            assert (await pier.infer("scale", {"x": [[1]]}))["y"] == 10
            with pytest.raises(tensorpier.NotFoundError):
                await pier.infer("nope", {})

    asyncio.run(scenario())


def test_grpc_takes_no_proxy_to_this_host(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for host in ("127.0.0.1", "localhost"):
            with tensorpier.Client(f"grpc://{host}:{server.ports['grpc']}", timeout=10) as pier:
                assert pier.status()["ready"]


def test_grpc_gives_up_a_connection_whose_writes_go_unacknowledged(server):
    def sockets():
        return {each.fd for each in psutil.Process().connections() if server.ports["grpc"] in each.raddr}

    others = sockets()
    with server.client("grpc") as pier:
        pier.status()
        (descriptor,) = sockets() - others
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 20_000


@pytest.mark.parametrize("kind", KINDS)
def test_a_closed_grpc_client_says_so(server, kind):
    with client_of(kind, server.url("grpc")) as pier:
        pier.close()
        with pytest.raises(tensorpier.InvalidRequestError, match="closed"):
            pier.status()


@pytest.mark.slow
def test_forked_processes_do_not_share_a_connection(server, door):
    program = f"""
import os, tensorpier
pier = tensorpier.Client({server.url(door)!r}, timeout=20)
pier.status()
child = os.fork()
right = all(pier.run_op("gather", [[child], [0]])[0] == child for _ in range(300))
os._exit(0 if right and (not child or os.wait()[1] == 0) else 1)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_results_say_where_their_time_went(pier):
    started = time.monotonic()
    counted = pier.infer("spin", {"steps": np.array(20_000)})
    assert 0 < counted.device_seconds <= counted.device_seconds + counted.queue_seconds < time.monotonic() - started
    ranked = pier.run_op("topk", [floats(3)], {"k": 1})
    assert (isinstance(counted, dict), isinstance(ranked, list)) == (True, True)
    assert ranked.device_seconds > 0
    assert ranked.queue_seconds > 0
    assert pickle.loads(pickle.dumps(ranked)).device_seconds == ranked.device_seconds
