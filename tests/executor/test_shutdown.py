"""How a real server ends."""

import contextlib
import signal
import socket
import threading
from pathlib import Path

import grpc
import pytest

from tests.support.arrays import floats
from tests.support.onnx_models import ENDLESS, save, slow_to_load
from tests.support.server import Server, is_gone, wait_until
from tests.support.stock_client import StockClient

pytestmark = pytest.mark.slow


def test_sigterm_drains(model_folder, door, threads):
    with Server("--models", model_folder, "--no-short-lane") as server:
        stock, worker = StockClient(server, door), server.worker()
        with server.device_held():
            accepted = [threads.submit(stock.infer, "identity_fp32", {"x": floats(size)}) for size in (1, 5_000_000)]
            server.wait_for_queue(2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not stock.call("is_server_ready"))
            assert stock.call("is_server_live")
            assert not stock.call("is_model_ready", "rows")
            with stock.refused(503, "shutting down"):
                stock.infer("rows", {"x": floats(1, 4)})
        assert [call.result()["y"].size for call in accepted] == [1, 5_000_000]
        assert server.process.wait(20) == 0
        assert is_gone(worker)


def test_a_delayed_drain_is_not_ready_but_serves(model_folder):
    with Server("--models", model_folder, "--drain-delay-seconds", 300) as server:
        server.process.terminate()
        wait_until(lambda: server.status()["reason"] == "the server is shutting down")
        for stock in (StockClient(server, "http"), StockClient(server, "grpc")):
            assert not stock.call("is_server_ready")
            assert stock.infer("identity_fp32", {"x": floats(3)})["y"].size == 3
        server.process.kill()


def test_the_drain_has_an_end(model_folder, door, threads):
    with Server("--models", model_folder, "--drain-seconds", 1, "--no-short-lane") as server:
        stock = StockClient(server, door)
        with server.device_held():
            endless = threads.submit(stock.infer, "spin", {"steps": ENDLESS})
            server.wait_for_queue(1)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 0
        with stock.refused(503, "shut down"):
            endless.result()


@pytest.mark.parametrize("busy", [False, True])
def test_sigkill_leaves_no_process_or_shared_memory(model_folder, busy, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # its database would be mapped too, unless the worker turns it off
    with Server("--models", model_folder, "--no-short-lane") as server:
        server.client("grpc").infer("identity_fp32", {"x": floats(1_000_000)})
        worker = server.worker()
        shared = [line for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines() if " rw-s " in line]
        # Anonymous files go with the last process that holds them.
        assert shared
        assert all("/memfd:tensorpier" in line for line in shared)
        with server.device_held() if busy else server.client("http"):
            server.process.kill()
            wait_until(lambda: is_gone(worker), seconds=10)


@pytest.mark.parametrize(("products", "seconds", "finishes"), [(40, 60, True), (4000, 1, False)])
def test_a_load_and_those_waiting_for_it_are_drained_too(tmp_path, threads, products, seconds, finishes):
    with Server("--models", tmp_path, "--drain-seconds", seconds) as server:
        save(slow_to_load(products), tmp_path / "slow.onnx")
        http, grpc = (StockClient(server, door) for door in ("http", "grpc"))
        loading = threads.submit(grpc.call, "load_model", "slow")
        wait_until(lambda: server.client("http").models()[0]["reason"] == "loading")
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}]}
        with server.send_and_leave_open("slow", body) as waiting:
            assert http.call("is_server_live")
            server.process.terminate()
            assert waiting.recv(12) == (b"HTTP/1.1 200" if finishes else b"HTTP/1.1 503")
        assert loading.exception() is None if finishes else "shut down" in str(loading.exception())
        assert server.process.wait(20) == 0


def test_an_upload_under_way_is_answered():
    with Server() as server, socket.create_connection(("127.0.0.1", server.ports["http"])) as connection:
        connection.sendall(b'POST /v1/ops/topk/run HTTP/1.1\r\nContent-Length: 14\r\n\r\n{"inputs"')
        worker = server.worker()
        assert server.status()["ready"]
        server.process.terminate()
        wait_until(lambda: is_gone(worker))
        connection.sendall(b": []}")
        assert connection.recv(12) == b"HTTP/1.1 503"


def test_idle_callers_that_arrive_as_it_begins_do_not_hold_it_up(door, threads):
    with Server("--drain-seconds", 3000) as server, contextlib.ExitStack() as held:
        channel = held.enter_context(grpc.insecure_channel(server.address("grpc")))
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        over, opened = threading.Event(), []
        held.callback(over.set)

        def arrive():
            with contextlib.suppress(ConnectionError):
                while len(opened) < 500 and server.process.poll() is None:
                    if door == "grpc":
                        opened.append(stream(iter(over.wait, True)))
                    else:
                        opened.append(held.enter_context(socket.create_connection(("127.0.0.1", server.ports[door]))))
                    if len(opened) == 20:
                        server.process.terminate()

        threads.submit(arrive).result()
        assert server.process.wait(60) == 0
