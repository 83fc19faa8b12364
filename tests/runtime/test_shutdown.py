"""How a real server ends."""

import signal
from pathlib import Path

import pytest

from tests.support.arrays import floats
from tests.support.onnx_models import ENDLESS
from tests.support.server import Server, is_gone, wait_until
from tests.support.stock_client import StockClient


def test_sigterm_drains(model_folder, door, threads):
    with Server("--models", model_folder) as server:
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


def test_the_drain_has_an_end(model_folder, door, threads):
    with Server("--models", model_folder, "--drain-seconds", 1) as server:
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
    with Server("--models", model_folder) as server:
        server.client("grpc").infer("identity_fp32", {"x": floats(1_000_000)})
        worker = server.worker()
        shared = [line for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines() if " rw-s " in line]
        # Anonymous files go with the last process that holds them.
        assert shared
        assert all("/memfd:tensorpier" in line for line in shared)
        with server.device_held() if busy else server.client("http"):
            server.process.kill()
            wait_until(lambda: is_gone(worker), seconds=10)
