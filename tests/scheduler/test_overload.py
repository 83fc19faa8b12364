"""More requests than the device can take, each with a deadline, on a fake clock."""

import asyncio
import contextlib
import random

import pytest

from tensorpier import OdlaError
from tests.scheduler.simulation import caller, job, simulate, target

COST, DEADLINE, SETTLING, MEASURED = 0.01, 0.5, 1.5, 3.0


async def flood(world, callers, sent, load=2):
    """Returns the part of the device's time that went into answers in time."""
    chance, useful = random.Random(0), []

    async def one():
        with contextlib.suppress(OdlaError):
            await world.call(chance.choice(callers), sent, DEADLINE)
            useful.append(world.now())

    began, cost = world.now() + SETTLING, sent.inputs["x"][:, 0].sum()
    async with asyncio.TaskGroup() as calls:
        while world.now() < began + MEASURED:
            calls.create_task(one())
            await asyncio.sleep(chance.expovariate(load / cost))
    return cost * sum(began <= at < began + MEASURED for at in useful) / MEASURED


@pytest.mark.parametrize(
    ("tenants", "by_rows", "cost"),
    [
        (1, True, COST),
        (4, True, COST),
        (50, True, COST),
        (1, False, COST),
        (4, False, 8 * COST),
    ],
)
def test_at_twice_capacity_the_device_goes_on_giving_answers_in_time(tenants, by_rows, cost):
    callers = [caller(str(number)) for number in range(tenants)]
    sent = job(target(by_rows=by_rows), cost)
    assert simulate(lambda world: flood(world, callers, sent)) > 0.9


def test_a_request_without_a_deadline_is_not_passed_over_for_long():
    async def scenario(world):
        who, sent = caller("one"), job(target(), COST)
        flooding = asyncio.create_task(flood(world, [who], sent))
        await asyncio.sleep(SETTLING)
        waited = await world.call(who, sent)
        await flooding
        return waited

    assert simulate(scenario) < 2 * DEADLINE


def test_an_overloaded_tenant_keeps_its_share_and_gains_none():
    async def scenario(world):
        model = target(by_rows=False)
        world.keep_calling(caller("patient"), job(model, COST), 8)
        return await flood(world, [caller("hurried")], job(model, COST))

    assert simulate(scenario) == pytest.approx(0.5, abs=0.05)


def test_a_long_line_that_meets_its_deadlines_keeps_its_order():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), COST)
        return await asyncio.gather(*(world.call(who, sent, DEADLINE) for _ in range(48)))

    latencies = simulate(scenario)
    assert latencies == sorted(latencies)
