"""A paused target's requests keep their places and deadlines, and hold nobody else up."""

import asyncio

import pytest

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.ipc.exits import ExitReason
from tests.scheduler.simulation import caller, job, simulate, target


@pytest.mark.parametrize("device", [{}, {"accelerator": True, "trip": 0.0002}, {"devices": 2}])
def test_other_targets_go_on_past_a_paused_queue_which_then_runs_in_order(device):
    async def scenario(world):
        who, hot, other, ended = caller("a"), target("hot", by_rows=False), target("other"), []
        for number in range(1000):
            world.start(who, job(hot, 0.003)).add_done_callback(lambda _, number=number: ended.append(number))
        await asyncio.sleep(0.1)
        await world.scheduler.pause(hot)
        await asyncio.sleep(0.001)
        late, before = world.start(who, job(hot, 0.003)), len(ended)
        assert await world.call(who, job(other, 0.001)) < 0.01
        await asyncio.sleep(5)
        assert 0 < len(ended) == before
        assert world.scheduler.queued() == world.scheduler.queued(who.tenant) == 1001 - before
        hot.key = "reloaded"
        world.scheduler.resume(hot)
        await late
        await asyncio.sleep(0.01)
        assert all(abs(position - number) <= 1 for position, number in enumerate(ended))
        assert len(ended) == 1000
        assert "reloaded" in {key for key, _ in world.worker.shapes}

    simulate(scenario, **device)


def test_a_chunked_request_stops_between_chunks_and_a_cancelled_pause_can_be_resumed():
    async def scenario(world):
        who, model = caller("a"), target()
        await world.call(who, job(model, 0.1))
        long = world.start(who, job(model, 0.1, rows=50))
        await asyncio.sleep(0.1)
        pausing = asyncio.create_task(world.scheduler.pause(model))
        await asyncio.sleep(0.01)
        assert pausing.cancel()
        world.scheduler.resume(model)
        await asyncio.sleep(1)
        await world.scheduler.pause(model)
        runs = len(world.runs)
        await asyncio.sleep(10)
        assert (len(world.runs), long.done()) == (runs, False)
        world.scheduler.resume(model)
        await long

    simulate(scenario)


def test_paused_requests_time_out_and_count_against_max_queue():
    async def scenario(world):
        who, model = caller("a", max_queue=2), target()
        await world.scheduler.pause(model)
        short, long = (world.start(who, job(model, 0.001), timeout) for timeout in (1, 10))
        await asyncio.sleep(0.1)
        with pytest.raises(OdlaError, match="max_queue"):
            await world.call(who, job(model, 0.001))
        await asyncio.sleep(1)
        assert (short.exception().cause, world.scheduler.queued()) == (Cause.TIMEOUT, 1)
        world.scheduler.resume(model)
        await long

    simulate(scenario)


def test_a_pause_earns_no_credit():
    async def scenario(world):
        hot, other = target("hot", by_rows=False), target("other", by_rows=False)
        world.keep_calling(caller("a"), job(hot, 0.01), connections=20)
        latencies = world.keep_calling(caller("b"), job(other, 0.01), connections=2)
        await asyncio.sleep(1)
        await world.scheduler.pause(hot)
        before = world.work.copy()
        await asyncio.sleep(10)
        assert (world.work - before)["b", ""] > 9.9
        world.scheduler.resume(hot)
        before = world.work.copy()
        await asyncio.sleep(2)
        assert (world.work - before)["b", ""] > 0.8
        assert max(latencies) < 0.1

    simulate(scenario)


def test_a_workers_death_ends_the_wait_and_only_runners_in_demand_are_wanted():
    async def scenario(world):
        who, hot, other = caller("a"), target("hot"), target("other")
        other.needs = frozenset({"op"})
        tasks = [world.start(who, job(hot, 5.0)), world.start(who, job(other, 5.0))]
        await asyncio.sleep(0.001)
        pausing = asyncio.create_task(world.scheduler.pause(hot))
        world.worker.kill(ExitReason.KILLED, "signal 9")
        await asyncio.wait_for(pausing, 0.1)
        assert world.device_schedulers[0].wanted_runners() == {"other", "op"}
        world.scheduler.resume(hot)
        assert world.device_schedulers[0].wanted_runners() == {"hot", "other", "op"}
        await asyncio.gather(*tasks)

    simulate(scenario)
