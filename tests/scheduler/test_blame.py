"""Who pays for a dead worker, on a fake clock."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.registry.ops.served import target_for
from tensorpier_server.spec.jobs import Target
from tests.scheduler.simulation import RESTART_SECONDS, caller, job, simulate, target

POISONS = (ExitReason.CRASHED, ExitReason.OUT_OF_MEMORY)
CRASH, HOG = 1, 2


async def status_of(call):
    with pytest.raises(OdlaError) as caught:
        await call
    return caught.value.status


@settings(max_examples=20)
@given(
    poison=st.sampled_from([CRASH, HOG]),
    cost=st.sampled_from([0.0001, 0.004, 0.3, 2.0]),
    bystanders=st.lists(st.tuples(st.sampled_from([0.0001, 0.004, 0.3]), st.integers(1, 4)), min_size=1, max_size=4),
    by_rows=st.booleans(),
    delay=st.floats(0.5, 1.5),
)
def test_only_the_culprit_fails_whoever_shares_its_run_or_the_other_lane(poison, cost, bystanders, by_rows, delay):
    async def scenario(world):
        model = target(by_rows=by_rows)
        for index, (seconds, rows) in enumerate(bystanders):
            world.keep_calling(caller(str(index)), job(model, seconds, rows), 2, gap=0.02)
        await asyncio.sleep(delay)
        status = await status_of(world.call(caller("culprit"), job(model, cost, poison=poison)))
        done = world.work.copy()
        await asyncio.sleep(RESTART_SECONDS + 10)
        assert not world.failures()
        assert all(world.work[str(index), ""] > done[str(index), ""] for index in range(len(bystanders)))
        assert world.deaths <= 3
        return status

    expected = OdlaStatus.PARTITION_RESET if poison == CRASH else OdlaStatus.MEM_ERROR
    assert simulate(scenario, poisons=POISONS) is expected


def test_the_culprit_is_charged_the_lost_time_and_a_bystander_is_not():
    async def scenario(world):
        model, culprit, bystander = target(), caller("culprit"), caller("bystander")
        world.start(caller("first"), job(model, 0.01))
        sharing = world.start(bystander, job(model, 0.01))
        await status_of(world.start(culprit, job(model, 0.01, poison=CRASH)))
        await sharing
        await asyncio.sleep(2 * RESTART_SECONDS)
        assert world.runs[1][1] == 2
        assert culprit.tenant.device_seconds >= RESTART_SECONDS
        assert bystander.tenant.device_seconds == pytest.approx(0.01)

    simulate(scenario, poisons=POISONS, short_lane=False)


@pytest.mark.parametrize("seed", range(5))
def test_kills_from_outside_convict_no_short_request(seed):
    async def scenario(world):
        model, chance, callers = target(), random.Random(seed), [caller(str(index)) for index in range(4)]
        for who in callers:
            world.keep_calling(who, job(model, chance.choice([0.002, 0.02])), 2)
        for _ in range(20):  # some come as the reruns begin
            await asyncio.sleep(RESTART_SECONDS + chance.choice([0.001, 0.01, 0.5]))
            world.worker.kill(ExitReason.KILLED, "signal 9")
        await asyncio.sleep(2)
        assert not world.failures()
        assert not world.scheduler.quarantine

    simulate(scenario)


def test_an_endless_rerun_does_not_keep_the_others_out():
    async def scenario(world):
        world.start(caller("endless"), job(target("loop", False), 1e6, length=4))
        latencies = world.keep_calling(caller("bystander"), job(target(), 0.005))
        await asyncio.sleep(1)
        world.worker.kill(ExitReason.KILLED, "signal 9")
        await asyncio.sleep(10)
        return max(latencies), len(latencies)

    longest, count = simulate(scenario)
    assert longest < RESTART_SECONDS + 0.6
    assert count > 500


@pytest.mark.parametrize(("obeys", "deaths"), [(True, 0), (False, 1)])
def test_a_hang_is_cancelled_and_the_worker_killed_only_if_that_fails(obeys, deaths):
    async def scenario(world):
        world.keep_calling(caller("bystander"), job(target(), 0.005))
        hanging = world.call(caller("culprit"), job(target("loop", False), 1e6, length=4))
        assert await status_of(hanging) is OdlaStatus.TIMEOUT
        assert world.now() == pytest.approx(2 + deaths, abs=0.05)
        await asyncio.sleep(2)
        assert (world.deaths, world.failures()) == (deaths, [])

    simulate(scenario, max_run_seconds=2, obeys_interrupts=obeys)


def test_a_repeat_offender_is_barred_from_that_model_alone_and_for_a_while():
    async def scenario(world):
        model, offender = target(by_rows=False), caller("offender")
        calls = [world.start(offender._replace(client=str(n)), job(model, 0.01, poison=CRASH)) for n in range(3)]
        calls += [world.start(offender._replace(client="0"), job(model, 0.01, poison=CRASH)) for _ in range(7)]
        statuses = [await status_of(call) for call in calls]
        assert sorted(statuses) == [OdlaStatus.PARTITION_RESET] * 3 + [OdlaStatus.UNRECOVERABLE_ERR] * 7
        assert world.deaths <= 8
        assert await status_of(world.call(offender, job(model, 0.01))) is OdlaStatus.UNRECOVERABLE_ERR
        assert world.scheduler.quarantine.barred(offender.tenant) == ["model 'model'"]
        await world.call(offender, job(target("other"), 0.01))
        await world.call(caller("someone else"), job(model, 0.01))
        await asyncio.sleep(300)
        await world.call(offender, job(model, 0.01))

    simulate(scenario, poisons=POISONS)


@pytest.mark.parametrize("keyed", [True, False])
def test_five_hangs_bar_a_tenant_but_not_a_name_that_others_may_share(keyed):
    async def scenario(world):
        who, endless = caller("hanging", keyed=keyed), job(target("loop", False), 1e6, length=4)
        return [await status_of(world.call(who, endless)) for _ in range(6)]

    last = OdlaStatus.UNRECOVERABLE_ERR if keyed else OdlaStatus.TIMEOUT
    assert simulate(scenario, max_run_seconds=1) == [OdlaStatus.TIMEOUT] * 5 + [last]


@pytest.mark.parametrize("beside_a_flood", [False, True])
def test_leaving_before_the_rerun_does_not_escape_quarantine(beside_a_flood):
    async def scenario(world):
        model, offender = target(), caller("offender")
        world.keep_calling(caller("flood"), job(target("other", False), 0.3), 4 * beside_a_flood)
        statuses = []
        for _ in range(4):
            await asyncio.sleep(3 * RESTART_SECONDS + 0.7)
            statuses.append(await status_of(world.call(offender, job(model, 0.002, poison=CRASH), timeout=0.5)))
        assert statuses == [OdlaStatus.TIMEOUT] * 3 + [OdlaStatus.UNRECOVERABLE_ERR]
        assert not world.failures()

    simulate(scenario, poisons=POISONS)


def test_kills_from_outside_spare_a_long_request_that_is_going_as_usual():
    async def scenario(world):
        latencies = world.keep_calling(caller("steady"), job(target(by_rows=False), 0.8))
        await asyncio.sleep(2)
        for _ in range(20):
            world.worker.kill(ExitReason.KILLED, "signal 9")
            await asyncio.sleep(RESTART_SECONDS + 0.6)
        await asyncio.sleep(1)
        assert not world.failures()
        assert max(latencies) > 20 * RESTART_SECONDS

    simulate(scenario)


def test_crashes_beside_a_long_run_neither_convict_it_nor_stall_the_others():
    async def scenario(world):
        long = world.start(caller("long"), job(target("loop", False), 30.0, length=4))
        latencies = world.keep_calling(caller("bystander"), job(target(), 0.002), gap=0.05)
        for index in range(4):
            await asyncio.sleep(8)
            crashing = world.call(caller(str(index)), job(target("fragile"), 0.002, poison=CRASH))
            assert await status_of(crashing) is OdlaStatus.PARTITION_RESET
        await long
        assert max(latencies) < 2 * RESTART_SECONDS + 0.6

    simulate(scenario, poisons=POISONS)


def segment(*ops):
    return Target("segment", "a computation", needs=frozenset(f"op {name}" for name in ops))


async def is_barred(world, who, on):
    try:
        await world.call(who, job(on, 0.001))
    except OdlaError as error:
        return "quarantined" in str(error)
    return False


@pytest.mark.parametrize(
    ("crashing", "barred", "spared"),
    [
        ([["bad", "add"]] * 3, [["bad", "add"], ["bad", "add", "relu"]], [["add"], ["relu"], ["add", "relu"]]),
        ([["bad", "add"], ["bad", "relu"], ["bad", "cast"]], [["bad"], ["bad", "new"]], [["add", "relu", "cast"]]),
    ],
)
def test_a_computation_is_barred_by_the_ops_that_it_holds(crashing, barred, spared):
    async def scenario(world):
        who = caller("offender")
        for ops in crashing:
            await status_of(world.call(who, job(segment(*ops), 0.01, poison=CRASH)))
        for ops in barred + spared:
            assert await is_barred(world, who, segment(*ops)) == (ops in barred)
            if len(ops) == 1:
                assert await is_barred(world, who, target_for(*ops)) == (ops in barred)

    simulate(scenario, poisons=POISONS)


def test_a_barred_op_does_not_run_inside_a_computation():
    async def scenario(world):
        who = caller("offender")
        for _ in range(3):
            await status_of(world.call(who, job(target_for("bad"), 0.01, poison=CRASH)))
        assert [await is_barred(world, who, segment("add", op)) for op in ("bad", "relu")] == [True, False]

    simulate(scenario, poisons=POISONS)


def test_an_upload_and_the_operators_model_of_its_name_are_barred_and_lifted_apart():
    async def scenario(world):
        async def barred():
            return [await is_barred(world, who, on) for who, on in ((a, upload), (a, shared), (b, upload), (c, shared))]

        a, b, c, shared, upload = caller("a"), caller("b"), caller("c"), target(), target()
        upload.uploaded = True
        for who, on in [(a, upload), (b, upload), (c, shared)] * 3:
            await status_of(world.call(who, job(on, 0.01, poison=CRASH)))
        assert await barred() == [True, False, True, True]
        world.scheduler.quarantine.lift(shared.label)
        assert await barred() == [True, False, True, False]
        world.scheduler.quarantine.lift(shared.label, a.tenant)
        assert await barred() == [False, False, True, False]

    simulate(scenario, poisons=POISONS)
