"""Crashes that could go on for ever."""

import signal
import sys

import pytest

from tensorpier import OdlaError, OdlaStatus
from tests.support import plugins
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
    "crashes": _PASS_THROUGH + "def process(inputs, params): os.abort()",
    "slow_to_load": _PASS_THROUGH + "while os.path.exists(__file__ + '.stalled'): time.sleep(0.05)",
}
# As if there were more user ops than workers for them.
_IN_ONE_WORKER = """
from tensorpier_server import cli
from tensorpier_server.registry.ops import catalogue
catalogue.MAX_OP_WORKERS = 1
cli.main()
"""


@pytest.mark.slow
def test_a_worker_that_crashes_idle_after_each_start_is_started_ever_more_slowly():
    with Server() as server:
        for seconds in (0.1, 0.2, 0.4):
            server.worker().send_signal(signal.SIGSEGV)
            wait_until(lambda seconds=seconds: f"trying again in {seconds} s" in server.log())
            wait_until(lambda: server.status()["ready"])


@pytest.mark.slow
@pytest.mark.parametrize(("op", "deaths"), [("crashes_late", 3), ("crashes", 2)])
def test_a_crash_beside_a_slow_restore_is_pinned_on_its_request_and_not_on_the_load(tmp_path, op, deaths):
    flags = [
        f"--user-op={path}" for path in plugins.write(tmp_path, {name: SOURCES[name] for name in (op, "slow_to_load")})
    ]
    with (
        Server(*flags, command=(sys.executable, "-c", _IN_ONE_WORKER)) as server,
        server.client("http", timeout=None) as pier,
    ):
        (tmp_path / "slow_to_load.py.stalled").touch()
        with pytest.raises(OdlaError, match=f"died {deaths} times") as caught:
            pier.run_op(op, [floats(2)])
        assert caught.value.status is OdlaStatus.PARTITION_RESET
        (tmp_path / "slow_to_load.py.stalled").unlink()
        assert pier.run_op("slow_to_load", [floats(2)])[0].tolist() == [0, 1]
