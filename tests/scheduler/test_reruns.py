"""Requests whose batch has failed or overrun, and what that may cost them and others afterwards."""

import asyncio

import pytest

from tensorpier import OdlaError
from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.ipc.messages import MAIN, SHORT, State
from tensorpier_server.spec.jobs import Timing
from tests.scheduler.simulation import BAD_INPUT, NEEDS_ALL_MEMORY, caller, job, simulate, target


async def queue_together(world, *calls):
    """Returns their tasks, once they all wait behind a run that is too short to overtake."""
    blocker, who = job(target("blocker", False), 0.002), caller("blocker")
    await world.call(who, blocker)
    world.start(who, blocker)
    tasks = [world.start(*call) for call in calls]
    await asyncio.sleep(0)
    return tasks


@pytest.mark.parametrize("accelerator", [False, True])
def test_one_that_the_other_lane_crowded_out_is_rerun_with_the_device_to_itself(accelerator):
    async def scenario(world):
        heavy = world.start(caller("heavy"), job(target(), 0.1, poison=NEEDS_ALL_MEMORY))
        await asyncio.sleep(0.095)
        await asyncio.gather(heavy, world.call(caller("light"), job(target("small", False), 0.01)))
        return [lane for lane, _ in world.runs]

    assert simulate(scenario, accelerator=accelerator) == [MAIN, SHORT, MAIN]


def test_one_that_overran_the_short_lane_is_not_rerun_in_another_tenants_batch():
    async def scenario(world):
        model, slow, honest = target(), caller("slow", weight=100), caller("honest")
        for who in (slow, honest):
            await world.call(who, job(model, 0.0001))
        world.start(caller("long"), job(target("long", False), 0.9))
        await asyncio.sleep(0.02)
        world.start(slow, job(model, 5, length=3))
        await asyncio.sleep(0.2)
        world.runs.clear()
        for _ in range(10):
            await world.call(honest, job(model, 0.0001))
        return set(world.runs)

    assert simulate(scenario) == {(SHORT, 1)}


def test_cancelling_a_chunked_request_does_not_bar_its_sender_from_shared_batches():
    async def scenario(world):
        model, a, b = target(), caller("a"), caller("b")
        await world.call(a, job(model, 0.001))
        with pytest.raises(OdlaError, match="timeout"):
            await world.call(a, job(model, 0.001, rows=2000), timeout=1.0)
        await asyncio.sleep(0.1)
        await asyncio.gather(*await queue_together(world, (a, job(model, 0.001)), (b, job(model, 0.001))))
        return world.runs[-1]

    assert simulate(scenario) == (MAIN, 2)


def test_a_bad_input_is_kept_apart_even_if_its_rerun_was_put_down_to_warm_up():
    async def scenario(world):
        model, a, b = target(), caller("a"), caller("b")
        for rows in (3, 2, 2):
            await world.call(caller("other"), job(model, 0.001, rows))
        largest = []
        for _ in range(2):
            await asyncio.sleep(1)
            calls = await queue_together(world, (a, job(model, 0.001, poison=BAD_INPUT)), (b, job(model, 0.001)))
            world.runs.clear()
            await asyncio.gather(*calls, return_exceptions=True)
            largest.append(max(rows for _, rows in world.runs))
        return largest

    assert simulate(scenario, warm_up=0.05, short_lane=False) == [2, 1]


def test_one_slow_run_alone_does_not_keep_a_tenant_that_is_always_batched_out_of_the_short_lane():
    async def scenario(world):
        model, light = target(), caller("light")
        await world.call(light, job(model, 2.0, length=3))
        await world.call(caller("other"), job(model, 0.0001))
        await asyncio.gather(*await queue_together(world, *[(light, job(model, 0.0001))] * 2))
        world.start(caller("long"), job(target("long", False), 0.9))
        await asyncio.sleep(0.02)
        return await world.call(light, job(model, 0.0001))

    assert simulate(scenario) < 0.02


def test_a_batch_may_send_some_outputs_early_and_is_then_never_rerun():
    async def scenario(world):
        model, partials = target(), []
        jobs = [job(model, 0.01), job(model, 0.01)]
        for each in jobs:
            each.outputs, each.on_partial = ("y", "z"), partials.append
        calls = await queue_together(world, *[(caller("a"), each) for each in jobs])
        await asyncio.sleep(0.005)
        lane = world.worker.lanes[MAIN]
        lane.on_result(BatchResult(State.PARTIAL, {"z": lane.x}, Timing(0, 0, 0), 0.0, False))
        lane.x = lane.x[:1]  # so its last outputs cannot be divided
        return [list(each) for each in partials], await asyncio.gather(*calls, return_exceptions=True)

    partials, ends = simulate(scenario, short_lane=False)
    assert partials == [["z"], ["z"]]
    assert all("had sent some of its responses" in str(end) for end in ends)


@pytest.mark.parametrize("accelerator", [False, True])
def test_batches_stay_within_the_memory_that_they_have_been_refused(accelerator):
    async def scenario(world):
        world.keep_calling(caller("a"), job(target(), 0.0001), 128)
        await asyncio.sleep(1)
        assert not world.failures()
        return [rows for _, rows in world.runs]

    rows = simulate(scenario, accelerator=accelerator, fixed=0.001, most_rows=12)
    served = [each for each in rows if each <= 12]
    assert sum(served) > 0.85 * sum(rows)
    assert sum(served) / len(served) > 6


def test_a_request_that_is_too_large_by_itself_does_not_shrink_the_batches_of_others():
    async def scenario(world):
        model = target()
        await world.call(caller("a"), job(model, 0.0001))
        calls = await queue_together(world, (caller("a"), job(model, 0.0001)), (caller("b"), job(model, 0.0001, 13)))
        await asyncio.gather(*calls, return_exceptions=True)
        await asyncio.gather(*await queue_together(world, *[(caller("c"), job(model, 0.0001))] * 12))
        return [rows for _, rows in world.runs if rows > 1]

    assert simulate(scenario, most_rows=12) == [14, 13, 12]
