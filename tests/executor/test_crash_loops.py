"""Crashes that could go on for ever."""

import signal

import pytest

from tensorpier import OdlaError, OdlaStatus
from tests.support import onnx_models, plugins
from tests.support.arrays import floats
from tests.support.server import Server, wait_until

_PASS_THROUGH = """
import os, time
def reshape(shapes, params): return shapes
def dtype(dtypes, params): return dtypes
def process(inputs, params): return inputs
"""
SOURCES = {
    "crashes_late": _PASS_THROUGH + "def process(inputs, params): time.sleep(1); os.abort()",
    "slow_to_load": _PASS_THROUGH + "while os.path.exists(__file__ + '.stalled'): time.sleep(0.05)",
}


@pytest.mark.slow
def test_a_worker_that_crashes_idle_after_each_start_is_started_ever_more_slowly():
    with Server() as server:
        for seconds in (0.1, 0.2, 0.4):
            server.worker().send_signal(signal.SIGSEGV)
            wait_until(lambda seconds=seconds: f"trying again in {seconds} s" in server.log())
            wait_until(lambda: server.status()["ready"])


@pytest.mark.slow
def test_a_crash_beside_a_slow_restore_is_pinned_on_its_request_and_not_on_the_load(tmp_path):
    flags = [f"--user-op={path}" for path in plugins.write(tmp_path, SOURCES)]
    with Server(*flags) as server, server.client("http", timeout=None) as pier:
        (tmp_path / "slow_to_load.py.stalled").touch()
        with pytest.raises(OdlaError, match="died 3 times") as caught:
            pier.run_op("crashes_late", [floats(2)])
        assert caught.value.status is OdlaStatus.PARTITION_RESET
        (tmp_path / "slow_to_load.py.stalled").unlink()
        assert pier.run_op("slow_to_load", [floats(2)])[0].tolist() == [0, 1]


@pytest.mark.slow
def test_ops_that_are_coming_back_do_not_cost_a_quick_crash_a_third_restart(tmp_path):
    onnx_models.save(onnx_models.fragile(), tmp_path / "fragile.onnx")
    [op] = plugins.write(tmp_path, {"slow_to_load": SOURCES["slow_to_load"]})
    with Server(f"--user-op={op}", f"--model=fragile={tmp_path}/fragile.onnx") as server:
        (tmp_path / "slow_to_load.py.stalled").touch()
        with server.client("http", timeout=None) as pier, pytest.raises(OdlaError, match="died 2 times"):
            pier.infer("fragile", {"x": floats(0, 1, 1)})
