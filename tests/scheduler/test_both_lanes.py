"""Runs that cannot be interrupted never let one tenant stop the others."""

import asyncio

import pytest

from tests.scheduler.simulation import RESTART_SECONDS, caller, job, simulate, target


def stubborn(scenario, **device):
    return simulate(scenario, obeys_interrupts=False, **device)


async def warmed_up(world, who):
    """Two models whose small inputs have been quick."""
    models = target("first", False), target("second", False)
    for model in models * 2:
        await world.call(who, job(model, 0.0001, length=4))
    return models


def bystander(world, who=None):
    return world.keep_calling(who or caller("b"), job(target("light"), 0.001), gap=0.02)


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("delay", [0.05, 2.5])
@pytest.mark.parametrize(("client", "model"), [("", 0), ("another", 0), ("", 1)])
def test_a_second_large_request_waits_for_the_main_lane(accelerator, delay, client, model):
    async def scenario(world):
        who = caller("a")
        models, latencies = await warmed_up(world, who), bystander(world)
        await asyncio.sleep(0.5)
        world.start(who, job(models[0], 20, length=1000), timeout=2)
        await asyncio.sleep(delay)
        second = world.start(who._replace(client=client), job(models[model], 20, length=1000))
        await second
        assert (max(latencies) < 0.2, world.deaths) == (True, 0)

    stubborn(scenario, accelerator=accelerator)


@pytest.mark.parametrize("model", [0, 1])
def test_after_an_ignored_interrupt_even_a_request_of_a_usual_size_waits(model):
    async def scenario(world):
        who = caller("a")
        models, latencies = await warmed_up(world, who), bystander(world)
        world.start(who, job(models[0], 20, length=4), timeout=1)
        await asyncio.sleep(1.5)
        await world.call(who, job(models[model], 20, length=4))
        assert (max(latencies) < 0.2, world.deaths) == (True, 0)

    stubborn(scenario)


def test_a_tenant_that_is_stuck_in_the_short_lane_does_not_get_the_main_one_too():
    async def scenario(world):
        who = caller("a")
        models, latencies = await warmed_up(world, who), bystander(world)
        world.start(caller("c"), job(target("long", False), 0.3))
        await asyncio.sleep(0.1)
        calls = [world.start(who, job(model, 10, length=4)) for model in models]
        await asyncio.gather(*calls)
        assert (max(latencies) < 1, world.deaths) == (True, 0)

    stubborn(scenario)


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize("others_come", [True, False])
def test_if_both_lanes_are_held_all_the_same_the_worker_goes_once_another_waits(keyed, others_come):
    async def scenario(world):
        who = caller("a", keyed=keyed)
        models = await warmed_up(world, who)
        calls = [world.start(who, job(models[0], 10, length=4))]
        await asyncio.sleep(0.1)
        calls.append(world.start(who._replace(client="another"), job(models[1], 10, length=4)))
        await asyncio.sleep(3)
        latencies = bystander(world, None if keyed else who._replace(client="b")) if others_come else [0]
        await asyncio.gather(*calls)
        assert (max(latencies) < RESTART_SECONDS + 0.5, world.deaths) == (True, others_come)

    stubborn(scenario)


@pytest.mark.parametrize("timeout", [None, 1])
def test_a_lone_tenants_short_requests_are_served_beside_its_long_one(timeout):
    async def scenario(world):
        who = caller("a")
        models = await warmed_up(world, who)
        world.start(who, job(models[0], 20, length=1000), timeout)
        await asyncio.sleep(2)
        for model in (*models, target("new")):
            assert await world.call(who, job(model, 0.0001, length=4)) < 0.1

    stubborn(scenario)
