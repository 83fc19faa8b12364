"""An asynchronous device with a fixed cost for each batch and a slow first run for each shape, on a fake clock."""

import asyncio
import random

import pytest

from tensorpier import OdlaError
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.spec.jobs import LENGTH, Padding
from tests.scheduler.simulation import BAD_INPUT, RESTART_SECONDS, caller, job, simulate, target

FIXED, ROW = 0.001, 0.00016
CARD = {"accelerator": True, "fixed": FIXED, "trip": 0.0003}


async def rate_and_busy(world, settling, seconds):
    await asyncio.sleep(settling)
    device = world.device_schedulers[0]
    first, busy = len(world.runs), device.device_seconds
    await asyncio.sleep(seconds)
    assert not world.failures()
    return sum(rows for _, rows in world.runs[first:]) / seconds, (device.device_seconds - busy) / seconds


@pytest.mark.parametrize("names", [1, 64])
def test_64_clients_keep_it_busy_near_its_best_rate(names):
    async def scenario(world):
        model, everyone = target(), caller("anonymous", keyed=False)
        for index in range(64):
            who = everyone._replace(client=str(index % names))
            world.keep_calling(who, job(model, ROW), gap=0.0005 + index / 30_000)
        return await rate_and_busy(world, 0.2, 0.5)

    rate, busy = simulate(scenario, **CARD)
    assert busy > 0.97
    assert rate > 0.85 * 64 / (FIXED + 64 * ROW)


@pytest.mark.parametrize("warm_up", [0.06, 0.25, 2.0])
@pytest.mark.parametrize("accelerator", [True, False])
def test_a_slow_first_run_never_shrinks_batches_for_good(warm_up, accelerator):
    async def scenario(world):
        model = target()
        for name in "ab":
            world.keep_calling(caller(name), job(model, 10 * ROW), 12)
        await rate_and_busy(world, 20 * warm_up, 1)
        return [rows for _, rows in world.runs[-20:]]

    rows = simulate(scenario, **CARD | {"accelerator": accelerator}, warm_up=warm_up)
    assert sum(rows) / len(rows) >= 11


def test_warm_up_is_not_billed_until_a_tenant_has_had_seconds_of_it():
    async def scenario(world):
        model, who = target(by_rows=False), caller("a")
        for _ in range(2):
            await world.call(who, job(model, ROW, length=1000))
        bills = []
        for length in range(1001, 1041):
            await asyncio.sleep(0)  # a lone caller is charged just after its response
            before = who.tenant.device_seconds
            await world.call(who, job(model, ROW, length=length))
            bills.append(who.tenant.device_seconds - before)
        return bills

    bills = simulate(scenario, **CARD, warm_up=0.2)
    assert bills[:20] == pytest.approx([FIXED + ROW] * 20, rel=0.05)
    assert bills[-1] == pytest.approx(0.2 + FIXED + ROW)


@pytest.mark.parametrize("connections", [(1, 1), (1, 8), (4, 4), (16, 16)], ids=str)
@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize(("accelerator", "gap"), [(True, 0.0003), (True, 0.001), (False, 0.0005)])
def test_weights_of_three_to_one_hold_for_runs_of_a_millisecond(connections, by_rows, accelerator, gap):
    async def scenario(world):
        model, callers = target(by_rows=by_rows), (caller("heavy", weight=3), caller("light"))
        for who, count in zip(callers, connections, strict=True):
            world.keep_calling(who, job(model, 0.00005), count, gap)
        await asyncio.sleep(0.4)
        before = [who.tenant.device_seconds for who in callers]
        await asyncio.sleep(0.6)
        return [who.tenant.device_seconds - earlier for who, earlier in zip(callers, before, strict=True)]

    heavy, light = simulate(scenario, accelerator=accelerator, fixed=0.0009, trip=0.0002)
    assert heavy / (heavy + light) == pytest.approx(0.75, abs=0.03)
    assert heavy + light > 0.25


def test_a_light_tenant_waits_for_about_one_batch_under_a_flood():
    async def scenario(world):
        model = target()
        world.keep_calling(caller("flood"), job(model, ROW), 200)
        latencies = world.keep_calling(caller("light"), job(model, ROW), gap=0.0137)
        await asyncio.sleep(1)
        return max(latencies[5:])

    assert simulate(scenario, **CARD) < 5 * (FIXED + ROW)


def test_texts_of_mixed_lengths_share_a_batch_while_padding_costs_less_than_another_batch():
    async def scenario(world):
        model, who, chance = target(), caller("a"), random.Random(0)
        model.padding = Padding({"x": 0}, {"y": (-1, LENGTH)})
        for _ in range(32):
            world.keep_calling(who, job(model, 0.00001, length=chance.randint(8, 256)))
        await asyncio.sleep(0.3)
        assert not world.failures()
        return [rows for _, rows in world.runs[-50:]]

    rows = simulate(scenario, **CARD)
    assert sum(rows) / len(rows) > 10


def test_a_bad_input_costs_few_reruns_and_then_spoils_nobody_elses_batch():
    async def scenario(world):
        model, careless, honest = target(), caller("careless"), caller("honest")
        runs = []
        for _ in range(2):
            world.runs.clear()
            world.start(caller("first"), job(target("other", False), 0.003))
            calls = [world.start(honest, job(model, ROW)) for _ in range(31)]
            with pytest.raises(OdlaError, match="bad input"):
                await world.start(careless, job(model, ROW, poison=BAD_INPUT))
            await asyncio.gather(*calls)
            runs.append(len(world.runs) - 1)
        return runs

    first, second = simulate(scenario, **CARD, short_lane=False)
    assert (first <= 11, second) == (True, 2)


def test_a_crash_with_two_batches_in_flight_fails_only_its_cause():
    async def scenario(world):
        model = target()
        world.keep_calling(caller("bystander"), job(model, ROW), 32)
        await asyncio.sleep(0.1)
        with pytest.raises(OdlaError, match="the worker died"):
            await world.call(caller("culprit"), job(model, ROW, poison=1))
        await asyncio.sleep(RESTART_SECONDS + 0.1)
        return world.deaths, world.failures()

    assert simulate(scenario, accelerator=True, fixed=FIXED, poisons=[ExitReason.CRASHED]) == (2, [])
