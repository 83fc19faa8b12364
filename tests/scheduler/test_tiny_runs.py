"""Runs that cost less than their trip to the worker, on a fake clock."""

import asyncio

import pytest

from tests.scheduler.simulation import caller, job, simulate, target

TINY = 0.00001


async def learn_that_it_is_tiny(world, who, model):
    for _ in range(2):
        await world.call(who, job(model, TINY))


async def come_back_together(world, who, model, callers):
    for _ in range(2):
        await asyncio.gather(*(world.call(who, job(model, TINY)) for _ in range(callers)))
    world.runs.clear()


def test_callers_that_come_back_a_few_turns_of_the_loop_apart_share_a_batch():
    async def scenario(world):
        who, model = caller("a"), target()
        await learn_that_it_is_tiny(world, who, model)
        await come_back_together(world, who, model, 10)
        for _ in range(10):
            world.start(who, job(model, TINY))
            for _ in range(3):
                await asyncio.sleep(0)
        await asyncio.gather(*world.tasks)
        return [rows for _, rows in world.runs]

    assert simulate(scenario) == [10]


def test_callers_that_keep_coming_hold_a_batch_back_for_only_so_long():
    async def scenario(world):
        who, model = caller("a"), target()
        await learn_that_it_is_tiny(world, who, model)
        await come_back_together(world, who, model, 10)
        for _ in range(40):
            world.start(who, job(model, TINY))
            await asyncio.sleep(0)
            world.pass_time(0.001)
        await asyncio.gather(*world.tasks)
        return max(rows for _, rows in world.runs)

    assert 4 <= simulate(scenario) <= 10


def test_a_batch_of_requests_with_very_many_tensors_is_kept_small():
    async def scenario(world):
        who, model = caller("a"), target()
        for _ in range(20):
            wide = job(model, TINY)
            wide.outputs += tuple(map(str, range(2000)))
            world.start(who, wide)
        await asyncio.gather(*world.tasks)
        return max(rows for _, rows in world.runs)

    assert simulate(scenario) == 4


def test_a_lone_caller_is_run_at_once_and_charged_in_full():
    async def scenario(world):
        who, model = caller("a"), target()
        await learn_that_it_is_tiny(world, who, model)
        call = world.start(who, job(model, TINY))
        await asyncio.sleep(0)
        assert len(world.runs) == 3
        await call
        await asyncio.sleep(0)
        return who.tenant.device_seconds

    assert simulate(scenario) == pytest.approx(3 * TINY)


def test_nobody_is_held_behind_a_run_that_only_looked_tiny():
    async def scenario(world):
        culprit, other, model = caller("culprit"), caller("other"), target(by_rows=False)
        await learn_that_it_is_tiny(world, culprit, model)
        world.start(caller("first"), job(model, TINY))
        world.start(culprit, job(model, 30, length=3))
        return await world.start(other, job(model, TINY))

    assert simulate(scenario) < 0.5


@pytest.mark.parametrize("first_seconds", [TINY, 5], ids=["in a batch", "in the short lane"])
def test_one_that_writes_is_never_started_twice(first_seconds):
    async def scenario(world):
        writer, other, model = caller("writer"), caller("other"), target(by_rows=False)
        await learn_that_it_is_tiny(world, writer, model)
        world.runs.clear()
        world.start(caller("first"), job(model, first_seconds))
        writing = asyncio.create_task(world.call(writer, job(model, 1, length=3), device_index=0, writes=True))
        await asyncio.gather(writing, world.start(other, job(model, TINY)), *world.tasks)
        return len(world.runs)

    assert simulate(scenario) == 3


def test_one_with_a_close_deadline_waits_for_no_company():
    async def scenario(world):
        who, model = caller("a"), target()
        await learn_that_it_is_tiny(world, who, model)
        await come_back_together(world, who, model, 4)
        call = world.start(who, job(model, TINY), timeout=0.002)
        await asyncio.sleep(0)
        assert len(world.runs) == 1
        await call

    simulate(scenario)
