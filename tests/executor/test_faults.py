"""Each kind of fault on a real server with both lanes, while bystanders call through stock tritonclient."""

import asyncio
import contextlib
import itertools
import threading
import time

import numpy as np
import psutil
import pytest
from onnx import TensorProto

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.devices.discovery import host_device
from tensorpier_server.executor import worker_process
from tensorpier_server.ipc.arena import Arena, create_file
from tensorpier_server.ipc.exits import WorkerDiedError
from tensorpier_server.ipc.messages import Setup
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.onnx_models import INT64, node, value
from tests.support.server import Server, python_path_with, wait_until
from tests.support.stock_client import StockClient

# No CPU has a fatal device error or fails to start, so the worker's interpreter is made to.
FAULT_INJECTION = """
import os, sys
if "tensorpier_server.worker.main" in sys.orig_argv:
    if os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
        os._exit(3)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    real = onnxruntime.InferenceSession.run
    def run(self, outputs, inputs, options):
        if "x" in inputs and (inputs["x"] == -666).any():
            raise onnxruntime.capi.onnxruntime_pybind11_state.EPFail("device-side assert triggered")
        if "x" in inputs and (inputs["x"] == -777).any():
            __import__("time").sleep(600)
        if "x" in inputs and (inputs["x"] == -888).any():
            __import__("ctypes").PyDLL(None).sleep(600)  # holding the GIL
        return real(self, outputs, inputs, options)
    onnxruntime.InferenceSession.run = run
"""


def string_hog():
    """Strings lie outside ONNX Runtime's arena, where no allocator's limit sees them."""
    nodes = [node("Tile", ["text", "times"], ["many"]), node("Shape", ["many"], ["y"])]
    nodes.append(node("Identity", ["many"], ["all"]))
    inputs = [value("text", TensorProto.STRING, [1]), value("times", INT64, [1])]
    return onnx_models.model(nodes, inputs, [value("y", INT64, [1]), value("all", TensorProto.STRING, None)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults")
    models = {name: getattr(onnx_models, name)() for name in ("spin", "fill", "fragile")}
    for name, built in {**models, "double": onnx_models.scale(2), "hog": string_hog()}.items():
        onnx_models.save(built, path / f"{name}.onnx")
    (path / "sitecustomize.py").write_text(FAULT_INJECTION)
    return path


@pytest.fixture(scope="module")
def server(folder):
    limits = ["--max-run-seconds=1.5", "--run-memory=64MiB"]
    with Server("--models", folder, *limits, env={"PYTHONPATH": python_path_with(folder)}) as running:
        yield running


class Bystanders:
    def __init__(self):
        self.stop = threading.Event()
        self.answers = [0] * 4
        self.calls = []

    def call(self, server, index):
        stock = StockClient(server, ("http", "grpc")[index % 2])
        for number in itertools.count():
            sent = floats(1 + index, 5, start=number)
            np.testing.assert_array_equal(stock.infer("double", {"x": sent}, client=f"by {index}")["y"], 2 * sent)
            self.answers[index] += 1
            if self.stop.wait(0.01):
                return

    def wait_for_answers(self):
        before = list(self.answers)
        wait_until(lambda: all(np.subtract(self.answers, before) > 1) or any(call.done() for call in self.calls))


@pytest.fixture
def bystanders(server, threads):
    crowd = Bystanders()
    crowd.calls = [threads.submit(crowd.call, server, index) for index in range(4)]
    crowd.wait_for_answers()
    yield crowd
    try:
        crowd.wait_for_answers()
    finally:
        crowd.stop.set()
    assert [call.result(30) for call in crowd.calls] == [None] * 4
    assert "client 'by" not in server.log()


@contextlib.contextmanager
def costing(server, status, phrase, restarts):
    before = server.status()["worker_restarts"]
    with pytest.raises(OdlaError, match=phrase) as caught:
        yield
    assert caught.value.status is status
    wait_until(lambda: server.status()["ready"])
    assert server.status()["worker_restarts"] - before in restarts


@pytest.mark.slow
def test_twenty_kills_cost_nobody_an_answer_or_a_tensor(server, bystanders):
    with server.client("grpc") as pier, pier.put(floats(600, 500)) as kept:
        for number in range(20):
            server.kill_worker()
            if number % 2:
                bystanders.wait_for_answers()
            else:  # the next kill comes as the reruns begin
                wait_until(lambda: server.status()["ready"])
        np.testing.assert_array_equal(pier.infer("double", {"x": kept})["y"], 2 * floats(600, 500))
        assert pier.usage()[0]["quarantined"] == []


def test_bystanders_go_on_beside_an_endless_loop_until_it_is_stopped(server, bystanders, threads):
    with costing(server, OdlaStatus.TIMEOUT, "max_run_seconds", [0]):
        endless = threads.submit(server.client("grpc").infer, "spin", {"steps": np.array(onnx_models.ENDLESS)})
        for _ in range(5):
            bystanders.wait_for_answers()
        assert not endless.done()
        endless.result()


@pytest.mark.slow
@pytest.mark.parametrize("poison", [-777, -888])
def test_a_hang_that_uses_no_cpu_is_not_taken_for_a_freeze(server, poison):
    with costing(server, OdlaStatus.TIMEOUT, "max_run_seconds", [1]):
        server.client("grpc", name=f"hanging {poison}").infer("double", {"x": floats(1, 1, start=poison)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "for_good"), [("worker", False), ("worker", True), ("server", False), ("both", False)]
)
def test_a_freeze_in_mid_run_fails_and_bills_nobody(server, threads, whom, for_good):
    pier, worker, engine = server.client("http", name="unlucky"), server.worker(), psutil.Process(server.process.pid)
    frozen = {"worker": [worker], "server": [engine], "both": [engine, worker]}[whom]
    pier.infer("spin", {"steps": 1})
    before, restarts, idle = pier.usage()[0]["device_seconds"], server.status()["worker_restarts"], worker.cpu_times()
    running = threads.submit(pier.infer, "spin", {"steps": 100_000})
    wait_until(lambda: worker.cpu_times().user > idle.user or running.done())
    for process in frozen:
        process.suspend()
    if not for_good:
        time.sleep(3)  # past max_run_seconds, and the grace after it
        for process in frozen:
            process.resume()
    assert running.result()["count"] == 100_000
    assert pier.usage()[0]["device_seconds"] - before < 1.5
    assert server.status()["worker_restarts"] - restarts == for_good
    assert "client 'unlucky'" not in server.log()


def test_an_allocation_over_the_limit_is_refused_without_a_restart(server, bystanders, door):
    with server.client(door) as pier:
        with costing(server, OdlaStatus.MEM_ERROR, r"400000000 more bytes.* 67108864 .*run_memory", [0]):
            pier.infer("fill", {"shape": [100_000_000]})
        # Together these are over the limit, were the first one's region not given up for the second.
        assert [pier.infer("fill", {"shape": [count]})["y"].size for count in (10**7, 12 * 10**6)] == [
            10**7,
            12 * 10**6,
        ]


def test_memory_that_no_allocator_sees_is_stopped_by_a_restart(server):
    with costing(server, OdlaStatus.MEM_ERROR, "run_memory", [1]):
        server.client("grpc", name="hog").infer("hog", {"text": ["x" * 10_000], "times": [200_000]})


def test_a_fatal_device_error_fails_its_request_alone_even_in_a_merged_run(server, bystanders):
    with costing(server, OdlaStatus.PARTITION_RESET, "fatal device error", [2, 3]):
        server.client("http", name="asserting").infer("double", {"x": floats(1, 5, start=-666)})
    assert "device-side assert triggered" in server.log()


@pytest.mark.slow
def test_a_repeat_offender_is_quarantined_until_an_admin_loads_the_model(server, bystanders, threads):
    good, bad = {"x": floats(2, 1, 1)}, {"x": floats(0, 1, 1)}
    with server.client("grpc", name="offender") as offender, server.client("http") as other:
        statuses = [
            call.exception().status for call in [threads.submit(offender.infer, "fragile", bad) for _ in "12345"]
        ]
        assert sorted(statuses) == [OdlaStatus.PARTITION_RESET] * 3 + [OdlaStatus.UNRECOVERABLE_ERR] * 2
        with StockClient(server, "http").refused(503, "quarantined for client 'offender'", "quarantine_seconds"):
            StockClient(server, "http").infer("fragile", good, client="offender")
        assert other.usage()[0]["quarantined"] == ["model 'fragile'"]
        assert len(other.infer("fragile", good)["y"]) == len(offender.infer("double", {"x": floats(2, 2)})["y"]) == 2
        other.load("fragile")
        assert len(offender.infer("fragile", good)["y"]) == 2


@pytest.mark.slow
def test_a_device_that_will_not_start_is_reported_and_tried_ever_more_slowly(server, folder, threads):
    stock = StockClient(server, "grpc")
    (folder / "broken").touch()
    try:
        server.kill_worker()
        loading = threads.submit(server.client("http").load, "spin")
        with stock.refused(503, "will not start (exit code 3)"):
            stock.infer("double", {"x": floats(1, 1)})
        assert (stock.call("is_server_live"), stock.call("is_server_ready")) == (True, False)
        assert loading.exception().status is OdlaStatus.UNRECOVERABLE_ERR
        assert "will not start" in server.status()["reason"]
        with pytest.raises(OdlaError) as caught:
            server.client("http").run_op("topk", [floats(2)], {"k": 1})
        assert caught.value.status is OdlaStatus.UNRECOVERABLE_ERR
    finally:
        (folder / "broken").unlink()
    wait_until(lambda: server.status()["ready"])
    assert stock.infer("double", {"x": floats(1, 2)})["y"].tolist() == [[0, 2]]
    assert all(f"trying again in {seconds} s" in server.log() for seconds in (0.1, 0.2, 0.4, 0.8, 1.6))


@pytest.mark.slow
def test_a_model_that_is_slow_to_come_back_delays_only_its_own_callers(tmp_path, threads):
    onnx_models.save(onnx_models.slow_to_load(80), tmp_path / "slow.onnx")
    with Server("--models", tmp_path, "--example") as server:
        stock = StockClient(server, "http")
        server.kill_worker()
        waiting = threads.submit(stock.infer, "slow", {"x": floats(1)})
        assert stock.infer("colours", {"rgb": np.zeros((1, 3), np.float32)})["name"] == [b"black"]
        assert stock.call("is_model_ready", "slow") == waiting.done()
        assert waiting.result()["y"].tolist() == [0]


def test_a_worker_that_hangs_as_it_starts_is_a_failed_start(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", python_path_with(tmp_path))
    monkeypatch.setattr(worker_process, "START_SECONDS", 0.2)
    with pytest.raises(WorkerDiedError, match=r"not up after 0\.2 s"):
        asyncio.run(worker_process.WorkerProcess.start(Setup(host_device(1, None), 1), Arena(create_file())))
