"""A worker that dies or hangs, on a real server."""

import sys
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorpier
from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import Server, wait_until
from tests.support.stock_client import StockClient


@pytest.fixture(scope="module")
def server(model_folder):
    with Server("--models", model_folder, "--max-run-seconds", 3, "--no-short-lane") as running:
        yield running


@pytest.fixture(autouse=True)
def ready(server):
    wait_until(lambda: server.status()["ready"])


def wait_for_a_run(server):
    worker = server.worker()
    idle = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > idle + 0.1)
    # By the clock, as several threads add up CPU time faster. A kill is never blamed on a run shorter than 0.2 s.
    time.sleep(0.3)


def test_readiness_tells_the_truth_through_a_restart(server, stock, threads):
    server.kill_worker()
    successor = server.worker()
    successor.suspend()
    try:
        assert stock.call("is_server_live")
        assert not stock.call("is_server_ready")
        assert not stock.call("is_model_ready", "rows")
        waiting = threads.submit(stock.infer, "rows", {"x": floats(1, 4)})
        server.wait_for_queue(1)
    finally:
        successor.resume()
    assert waiting.result()["y"].tolist() == [[0, 1, 2, 3]]
    assert stock.call("is_server_ready")
    assert stock.call("is_model_ready", "rows")


def test_the_health_stream_follows_a_restart(server):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        updates = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
        first = next(updates)
        leaving = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(leaving)
        leaving.cancel()  # after which the stock health service tells the others nothing more
        server.kill_worker()
        assert [first.status, next(updates).status, next(updates).status] == [
            first.SERVING,
            first.NOT_SERVING,
            first.SERVING,
        ]


def test_requests_in_flight_are_rerun(server, stock, threads):
    sent = floats(500_000)
    server.worker().suspend()
    calls = [threads.submit(stock.infer, "identity_fp32", {"x": sent + index}) for index in range(4)]
    wait_until(lambda: server.status()["queued"] == 3)
    server.kill_worker()
    for index, call in enumerate(calls):
        np.testing.assert_array_equal(call.result()["y"], sent + index)


def test_only_the_request_that_is_there_at_two_deaths_fails(model_folder, threads):
    # The module's limit on a run could pass while a slow machine is still loading the other models.
    with Server("--models", model_folder, "--no-short-lane") as server, server.client("grpc") as pier:
        culprit = threads.submit(pier.infer, "spin", {"steps": onnx_models.ENDLESS})
        wait_for_a_run(server)
        bystander = threads.submit(pier.infer, "identity_fp32", {"x": floats(4)})
        server.wait_for_queue(1)
        server.kill_worker()
        wait_until(lambda: server.status()["ready"])
        wait_for_a_run(server)
        server.kill_worker()
        assert culprit.exception().status is OdlaStatus.PARTITION_RESET
        assert bystander.result()["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_input_that_crashes_onnx_runtime_fails_alone(tmp_path, door, threads):
    onnx_models.save(onnx_models.fragile(), tmp_path / "fragile.onnx")
    with Server("--models", tmp_path) as server, server.client(door, retries=0) as pier:
        lengths = [*range(1, 11), 0, *range(11, 21)]
        calls = [threads.submit(pier.infer, "fragile", {"x": floats(length, 1, 1)}) for length in lengths]
        assert calls.pop(10).exception().status is OdlaStatus.PARTITION_RESET
        assert [len(call.result()["y"]) for call in calls] == list(range(1, 21))


@pytest.mark.slow
def test_a_dead_workers_shared_memory_is_given_back(tmp_path):
    def shared_files():
        descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
        return {path.stat().st_ino for path in descriptors if path.exists() and "memfd" in str(path.readlink())}

    # A failed load leaves a cycle of references through its worker, which the collector may not reach for hours.
    without_collector = [sys.executable, "-c", "import gc, tensorpier_server.cli as cli; gc.disable(); cli.main()"]
    onnx_models.save(onnx_models.softmax(1), tmp_path / "softmax.onnx")
    onnx_models.save(onnx_models.unloadable(), tmp_path / "unloadable.onnx")
    with Server("--models", tmp_path, command=without_collector) as server, server.client("http") as pier:
        for _ in range(3):
            StockClient(server, "http").infer("softmax", {"x": floats(250_000, 2)})
            server.kill_worker()
        with pytest.raises(tensorpier.OdlaError, match="NoSuchOp"):
            pier.upload(tmp_path / "unloadable.onnx")
        wait_until(lambda: server.status()["ready"])
        assert wait_until(lambda: len(shared_files()) == 3)  # for inputs, the worker's results, and regions


def test_an_endless_run_is_stopped_without_a_restart(server):
    restarts = server.status()["worker_restarts"]
    with server.client("grpc") as pier:
        with pytest.raises(tensorpier.DeadlineError, match=r"3 seconds \(max_run_seconds\)"):
            pier.infer("spin", {"steps": onnx_models.ENDLESS})
        assert pier.infer("spin", {"steps": 3})["count"] == 3
    assert server.status()["worker_restarts"] == restarts


@pytest.mark.slow
def test_a_worker_that_is_frozen_in_a_load_is_replaced(tmp_path):
    with Server("--models", tmp_path) as server, server.client("http", timeout=None) as pier:
        onnx_models.save(onnx_models.softmax(1), tmp_path / "late.onnx")
        server.worker().suspend()
        pier.load("late")
        assert pier.infer("late", {"x": floats(1, 1)})["y"] == 1
        assert "it was frozen for 5 s" in server.log()


@pytest.mark.slow
def test_a_model_whose_load_keeps_killing_the_worker_is_given_up(tmp_path, threads):
    with Server("--models", tmp_path) as server, server.client("http") as pier:
        onnx_models.save(onnx_models.slow_to_load(400), tmp_path / "fatal.onnx")
        loading = threads.submit(pier.load, "fatal")
        for _ in range(3):
            assert pier.run_op("topk", [floats(2)], {"k": 1})[0] == 1
            assert not loading.done()
            wait_for_a_run(server)
            server.kill_worker()
        assert "'fatal' version 1 failed to load: loading it kills the worker" in str(loading.exception())
        assert pier.run_op("topk", [floats(2)], {"k": 1})[0].tolist() == [1]
