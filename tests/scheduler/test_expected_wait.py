"""Queues are bounded by their expected wait, on a fake clock."""

import asyncio
import random
from collections import Counter

import pytest

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.scheduler.fair_queue import LIGHT_QUEUE
from tensorpier_server.scheduler.overload import LONGEST_WAIT_SECONDS
from tensorpier_server.tenants.request_context import RequestContext
from tests.scheduler.simulation import caller, job, simulate, target

ANSWERED, REFUSED, TIMED_OUT = None, Cause.QUEUE_FULL, Cause.TIMEOUT


async def learn(world, who, sent, at_once=1):
    for _ in range(3):
        await asyncio.gather(*(world.call(who, sent) for _ in range(at_once)))


async def outcome(world, who, sent, timeout):
    began = world.now()
    try:
        await world.call(who, sent, timeout)
    except OdlaError as error:
        assert error.cause is not REFUSED or world.now() == began
        return error.cause
    return ANSWERED


async def burst(world, who, sent, count, timeout):
    return Counter(await asyncio.gather(*(outcome(world, who, sent, timeout) for _ in range(count))))


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("by_rows", [False, True])
def test_what_cannot_meet_its_deadline_is_refused_at_once(by_rows, devices):
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=by_rows), 0.02)
        await learn(world, who, sent)
        for _ in range(devices):
            await learn(world, who, sent, at_once=12)
        return await burst(world, who, sent, 400, timeout=1.0)

    outcomes = simulate(scenario, devices=devices)
    assert outcomes[ANSWERED] >= 45 * devices
    assert outcomes[TIMED_OUT] <= 8 * devices


def test_the_refusal_says_why():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 1.0, length=3)
        await learn(world, who, sent)
        for _ in range(21):
            world.start(who, sent)
        with pytest.raises(OdlaError, match=r"tenant 'one' is too long.* about 20 s.* timeout of 5 s"):
            await world.start(who, sent, 5.0)

    simulate(scenario)


@pytest.mark.parametrize(
    ("weight", "connections", "gap", "share"),
    [(1, 8, 0.001, 1 / 2), (3, 8, 0.001, 1 / 4), (9, 1, 0.2, 0.95)],
    ids=["an equal rival", "a heavier one", "a heavier one that leaves its share unused"],
)
def test_the_wait_is_at_the_senders_share(weight, connections, gap, share):
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 0.01)
        await learn(world, who, sent)
        world.keep_calling(caller("rival", weight), sent, connections, gap)
        await asyncio.sleep(5.045)  # the rival has a request running
        return await burst(world, who, sent, 400, timeout=2.0), world.failures()

    outcomes, rivals_failures = simulate(scenario)
    assert outcomes[ANSWERED] == pytest.approx(200 * share, abs=8)
    assert outcomes[TIMED_OUT] <= 12
    assert not rivals_failures


def test_without_a_deadline_the_wait_is_bounded_and_a_longer_timeout_lifts_the_bound():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 30.0, length=3)
        await learn(world, who, sent)
        calls = [asyncio.create_task(outcome(world, who, sent, timeout)) for timeout in [None] * 40 + [10_000]]
        await asyncio.sleep(0.001)
        return [call.result() if call.done() else "queued" for call in calls]

    queued = LONGEST_WAIT_SECONDS // 30 + 2
    assert simulate(scenario) == ["queued"] * queued + [REFUSED] * (40 - queued) + ["queued"]


def test_a_stream_without_a_deadline_may_queue_for_any_time():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 30.0, length=3)
        await learn(world, who, sent)
        contexts = [RequestContext(who, world.now()) for _ in range(40)]
        for context in contexts:
            context.on_stream = True
        await asyncio.gather(*(world.scheduler.run(sent, context) for context in contexts))
        return world.now() - contexts[0].arrived

    assert simulate(scenario) > LONGEST_WAIT_SECONDS


def test_only_what_is_ahead_of_a_request_counts():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 0.1)
        await learn(world, who, sent)
        for _ in range(100):
            world.start(who, sent)
        await asyncio.sleep(0.001)
        urgent = RequestContext(who, world.now())
        urgent.priority = 1
        urgent.set_timeout(1.0, world.now())
        await world.scheduler.run(sent, urgent)
        return [
            await outcome(world, sender, sent, 1.0) for sender in (who._replace(client="other"), caller("two"), who)
        ]

    assert simulate(scenario) == [ANSWERED, ANSWERED, REFUSED]


def test_a_request_that_can_join_an_earlier_batch_is_not_refused_for_the_rest_of_the_queue():
    async def scenario(world):
        who, slow, quick = caller("one"), job(target("slow", False), 0.1), job(target("quick"), 0.001)
        await learn(world, who, slow)
        for sent in [slow, quick] + [slow] * 100:
            world.start(who, sent)
        await asyncio.sleep(0.001)
        return await outcome(world, who, quick, 1.0)

    assert simulate(scenario, short_lane=False) is ANSWERED


@pytest.mark.parametrize(
    ("own_runs", "others_runs", "count"),
    [(1, 0, 100), (0, 3, 100), (3, 0, LIGHT_QUEUE + 1)],
    ids=["one slow run", "another tenant's slow runs", "a light caller's own slow runs"],
)
def test_a_wrong_estimate_refuses_nothing(own_runs, others_runs, count):
    async def scenario(world):
        who, model = caller("one"), target(by_rows=False)
        for sender in [who] * own_runs + [caller("other")] * others_runs:
            await world.call(sender, job(model, 5.0, length=3))
        return await burst(world, who, job(model, 0.001, length=3), count, timeout=1.0)

    assert simulate(scenario) == {ANSWERED: count}


def test_a_restart_and_its_warm_up_refuse_nothing_afterwards():
    async def scenario(world):
        who, sent = caller("one"), job(target(by_rows=False), 0.005)
        await learn(world, who, sent)
        first = asyncio.create_task(burst(world, who, sent, 50, timeout=5.0))
        await asyncio.sleep(0.05)
        world.worker.kill(ExitReason.KILLED, "killed")
        await asyncio.sleep(0.5)
        return await burst(world, who, sent, 50, timeout=2.0) + await first + await burst(world, who, sent, 150, 1.0)

    assert simulate(scenario, warm_up=0.3) == {ANSWERED: 250}


@pytest.mark.parametrize("seed", [*range(12), 53, 160, 428])
def test_a_burst_that_would_be_answered_in_time_is_not_refused(seed):
    chance = random.Random(seed)
    device = {"accelerator": chance.random() < 0.5, "fixed": chance.choice([0, 0.002, 0.06])}
    device["warm_up"] = chance.choice([0, 0.2])
    by_rows, cost, rows = chance.random() < 0.7, chance.choice([0.0001, 0.003, 0.03]), chance.choice([1, 1, 3, 70])
    earlier, at_once, count = chance.choice([1, rows]), chance.choice([1, 2, 9]), chance.randrange(20, 100)

    async def scenario(world, timeout):
        who, model = caller("one"), target(by_rows=by_rows)
        await learn(world, who, job(model, cost, earlier, length=4), at_once)
        began = world.now()
        return await burst(world, who, job(model, cost, rows, length=4), count, timeout), world.now() - began

    _, needed = simulate(lambda world: scenario(world, None), **device)
    outcomes, _ = simulate(lambda world: scenario(world, 1.05 * needed), **device)
    assert not outcomes[REFUSED]
