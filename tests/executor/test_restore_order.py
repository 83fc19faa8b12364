"""What a new worker loads first, and time limits that skip a freeze."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.devices.discovery import host_device
from tensorpier_server.executor import worker_process
from tensorpier_server.executor.isolated_loader import IsolatedLoader
from tensorpier_server.ipc.arena import Arena, create_file
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.load_specs import UserOpSpec
from tests.support import onnx_models, plugins
from tests.support.arrays import floats
from tests.support.server import Server, python_path_with, wait_until

pytestmark = pytest.mark.slow

MODELS = 60
# Notes each model that a worker opens.
SPY = """
import os, sys
if "tensorpier_server.worker.main" in sys.orig_argv:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    def note(self, model, *rest, real=onnxruntime.InferenceSession.__init__, **options):
        with open(os.path.join(os.path.dirname(__file__), f"opened by {os.getpid()}"), "a") as opened:
            print(os.path.basename(model), file=opened)
        real(self, model, *rest, **options)
    onnxruntime.InferenceSession.__init__ = note
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    (folder / "sitecustomize.py").write_text(SPY)
    for number in range(MODELS - 1):
        onnx_models.save(onnx_models.softmax(1), folder / f"models/m{number:02}.onnx")
    onnx_models.save(onnx_models.fragile(), folder / "models/zz_fragile.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models", folder / "models", "--threads", 4, env={"PYTHONPATH": python_path_with(folder)}) as it:
        yield it


def test_small_models_start_no_threads(server):
    wait_until(lambda: server.worker().num_threads() < MODELS / 2)


def test_the_model_that_is_asked_for_comes_back_first_and_then_the_rest(server, pier, folder, threads):
    server.kill_worker()
    successor = server.worker()
    successor.suspend()
    call = threads.submit(pier.infer, "m50", {"x": np.zeros((1, 2), np.float32)})
    server.wait_for_queue(1)
    successor.resume()
    assert call.result()["y"].tolist() == [[0.5, 0.5]]
    opened = folder / f"opened by {successor.pid}"
    wait_until(lambda: len(opened.read_text().split()) == MODELS)
    assert opened.read_text().split()[0] == "m50.onnx"


def test_a_crash_is_pinned_on_its_request_while_the_rest_wait_to_come_back(server):
    restarts = server.status()["worker_restarts"]
    with server.client("http", retries=0, timeout=None) as pier:
        with pytest.raises(OdlaError, match="died 2 times") as caught:
            pier.infer("zz_fragile", {"x": floats(0, 1, 1)})
        assert caught.value.status is OdlaStatus.PARTITION_RESET
        for number in range(MODELS - 1):
            assert pier.infer(f"m{number:02}", {"x": floats(1, 1)})["y"] == 1
    assert server.status()["worker_restarts"] == restarts + 2


def frozen_after(condition, seconds, work):
    """Runs `work`, and holds the loop still for `seconds` once `condition` holds, as SIGSTOP would."""

    async def run():
        task = asyncio.create_task(work())
        while not condition() and not task.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        time.sleep(seconds)  # noqa: ASYNC251
        await asyncio.sleep(0.2)
        return await task

    return asyncio.run(run())


def test_a_freeze_does_not_count_against_a_trial(tmp_path):
    source = """
import os, time
open(__file__ + ".began", "w").close()
time.sleep(2.5)
def reshape(shapes, params): return shapes
def dtype(dtypes, params): return dtypes
def process(inputs, params): return inputs
"""
    [path] = plugins.write(tmp_path, {"slow": source})
    loader = IsolatedLoader([Setup(host_device(1, None), 1, runs_models=False)], seconds=2)
    began, spec = tmp_path / "slow.py.began", UserOpSpec(str(path), 1, path.read_bytes())
    assert frozen_after(began.exists, 2.2, lambda: loader.try_out(spec, 7)) == 7


def test_a_freeze_does_not_count_against_a_start():
    async def start():
        worker = worker_process.WorkerProcess.spawn(Setup(host_device(1, None), 1), Arena(create_file()))
        os.kill(worker.pid, signal.SIGSTOP)
        waiting = asyncio.create_task(worker.wait_until_up(1))
        await asyncio.sleep(0.05)
        time.sleep(1.1)  # noqa: ASYNC251
        await asyncio.sleep(0.1)
        gave_up = worker._killed_for is not None
        await asyncio.wait([waiting])
        return gave_up, waiting.exception().death.reason

    assert asyncio.run(start()) == (False, ExitReason.HUNG)


def test_a_freeze_does_not_count_against_a_warm_up():
    program = """
import os, signal, time
from tensorpier_server.spec.runners import time_limit
with time_limit(1) as interrupt:
    time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)
    print(interrupt.requested)
    while not interrupt.requested:
        time.sleep(0.01)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(1.1)
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60)[0] == b"False\n"
