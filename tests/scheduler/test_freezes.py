"""Time in which the server or its worker stood still is nobody's fault, and nobody's cost."""

import asyncio
import subprocess

import psutil
import pytest

from tensorpier import OdlaError
from tensorpier_server.common.freezes import is_frozen
from tests.scheduler.simulation import caller, job, simulate, target
from tests.support.server import wait_until


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(
    ("server_too", "seconds", "deaths"),
    [(False, 0.3, 0), (False, 4, 0), (False, 100, 1), (True, 0.3, 0), (True, 100, 0)],
)
def test_a_run_through_a_freeze_is_not_failed_billed_or_learned_from(accelerator, server_too, seconds, deaths):
    async def scenario(world):
        who, sent, worker = caller("a"), job(target(by_rows=False), 0.2), world.worker
        for _ in range(2):
            await world.call(who, sent)
        running = world.start(who, sent)
        await asyncio.sleep(0.1)
        worker.freeze()
        assert world.scheduler.has_frozen_worker()
        world.pass_time(seconds) if server_too else await asyncio.sleep(seconds)
        worker.freeze(False)
        await running
        await asyncio.sleep(0.1)
        assert (world.deaths, bool(world.scheduler.quarantine)) == (deaths, False)
        assert who.tenant.device_seconds == pytest.approx(0.6, abs=0.03)
        assert world.scheduler._costs[sent.target].least_alone(sent.size, who.principal) == pytest.approx(0.2)

    simulate(scenario, max_run_seconds=1, accelerator=accelerator)


def test_a_hang_is_still_caught_after_a_freeze():
    async def scenario(world):
        endless = world.start(caller("a"), job(target(by_rows=False), 1e6, length=4))
        for _ in range(2):
            await asyncio.sleep(0.4)
            world.worker.freeze()
            await asyncio.sleep(3)
            world.worker.freeze(False)
        with pytest.raises(OdlaError, match="max_run_seconds"):
            await endless
        assert world.now() == pytest.approx(6 + 2 + 1, abs=0.1)

    simulate(scenario, max_run_seconds=2, obeys_interrupts=False)


def test_a_sleeping_process_is_not_frozen_and_a_stopped_one_is():
    with subprocess.Popen(["sleep", "60"]) as child:
        try:
            process = psutil.Process(child.pid)
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
            assert not is_frozen(child.pid)
            process.suspend()
            wait_until(lambda: is_frozen(child.pid))
        finally:
            child.kill()
    assert not is_frozen(child.pid)


@pytest.mark.parametrize(
    ("group", "file", "thawed", "frozen"),
    [
        ("0::", "worker/cgroup.events", "populated 1\nfrozen 0\n", "populated 1\nfrozen 1\n"),
        ("0::", "unified/worker/cgroup.events", "frozen 0\n", "frozen 1\n"),
        ("6:freezer:", "freezer/worker/freezer.state", "THAWED\n", "FROZEN\n"),
    ],
)
def test_the_cgroup_freezer_is_seen_in_either_version(tmp_path, group, file, thawed, frozen):
    files = {"7/stat": "7 (a) T (b) S 1", "7/cgroup": f"{group}/worker\n", "self/cgroup": f"{group}/\n", file: thawed}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert not is_frozen(7, tmp_path, tmp_path)
    (tmp_path / file).write_text(frozen)
    assert is_frozen(7, tmp_path, tmp_path)
