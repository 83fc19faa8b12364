"""Shares, slices and the short lane, on a fake clock."""

import asyncio

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorpier_server.ipc.messages import MAIN, SHORT
from tests.scheduler.simulation import caller, job, simulate, target

LIGHT, ROW = 0.005, 0.025
# Seconds a row, rows, and connections.
LOADS = st.tuples(st.sampled_from([0.004, 0.008, ROW]), st.sampled_from([1, 2, 8]), st.sampled_from([1, 2, 4, 16]))


async def shares_of_time(world, callers, seconds):
    await asyncio.sleep(2)
    before = [who.tenant.device_seconds for who in callers]
    await asyncio.sleep(seconds)
    assert not world.failures()
    return [(who.tenant.device_seconds - earlier) / seconds for who, earlier in zip(callers, before, strict=True)]


@settings(max_examples=20)
@given(LOADS, LOADS, st.booleans(), st.booleans())
@example((0.008, 1, 1), (ROW, 8, 16), False, True)
@example((ROW, 8, 16), (0.008, 1, 1), True, True)
@example((0.008, 2, 1), (0.008, 1, 2), True, True)
@example((0.004, 1, 1), (0.008, 2, 1), False, False)
def test_weights_hold_whatever_the_sizes_and_connections(heavy_load, light_load, by_rows, same_model):
    async def scenario(world):
        first = target("a", by_rows)
        callers = caller("heavy", weight=3), caller("light")
        models = first, first if same_model else target("b", by_rows)
        for who, model, (cost, rows, connections) in zip(callers, models, (heavy_load, light_load), strict=True):
            world.keep_calling(who, job(model, cost, rows), connections)
        return await shares_of_time(world, callers, 10)

    heavy, light = simulate(scenario)
    assert heavy / (heavy + light) == pytest.approx(0.75, abs=0.03)
    assert heavy + light > 0.8  # a caller with one connection leaves the device idle for a fifth of its time


@pytest.mark.parametrize("by_rows", [True, False])
def test_a_lone_tenant_gets_the_whole_device(by_rows):
    async def scenario(world):
        alone = caller("alone", weight=0.01)
        sent = job(target(by_rows=by_rows), ROW, 8)
        await world.call(alone, sent)
        world.keep_calling(alone, sent, 16)
        return await shares_of_time(world, [alone], 20), {lane for lane, _ in world.runs}

    assert simulate(scenario) == ([pytest.approx(1, abs=0.03)], {MAIN})


def test_names_divide_a_tenants_share_and_do_not_add_to_it():
    async def scenario(world):
        model, many = target(by_rows=False), caller("many")
        for name, connections in (("a", 1), ("b", 2), ("c", 12)):
            world.keep_calling(many._replace(client=name), job(model, 0.01), connections)
        world.keep_calling(caller("one"), job(model, 0.01), 2)
        await asyncio.sleep(12)
        return [world.work[key] for key in (("one", ""), ("many", "a"), ("many", "b"), ("many", "c"))]

    assert simulate(scenario) == pytest.approx([6, 2, 2, 2], rel=0.05)


def test_a_tenant_that_was_idle_has_saved_nothing():
    async def scenario(world):
        model, busy, late = target(by_rows=False), caller("busy"), caller("late")
        await world.call(late, job(model, 0.01))
        world.keep_calling(busy, job(model, 0.01), 4)
        await asyncio.sleep(10)
        world.keep_calling(late, job(model, 0.01), 4)
        await asyncio.sleep(1)
        return world.work["late", ""]

    assert simulate(scenario) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("gap", [0.001, 0.003, 0.0437], ids=["eager", "slow to return", "paced"])
@pytest.mark.parametrize("case", ["same model", "another model", "cannot be sliced", "same shape"])
def test_a_light_tenant_is_served_promptly_under_a_flood(case, gap):
    async def scenario(world):
        flooded, flood, light = target(by_rows=case != "cannot be sliced"), caller("flood"), caller("light")
        small = job(target("other") if case == "another model" else flooded, LIGHT)
        await world.call(light, small)
        world.keep_calling(flood, small if case == "same shape" else job(flooded, ROW, 8), 16)
        await asyncio.sleep(1)
        latencies = world.keep_calling(light, small, gap=gap)
        return await shares_of_time(world, [flood, light], 10), sorted(latencies)

    (flood, light), latencies = simulate(scenario)
    assert latencies[len(latencies) * 99 // 100] <= 4 * LIGHT
    assert flood >= 0.85 * (1 - light)


def test_slicing_alone_bounds_the_wait_by_one_slice():
    async def scenario(world):
        model = target()
        world.keep_calling(caller("flood"), job(model, ROW, 8), 16)
        await asyncio.sleep(1)
        assert min(rows for _, rows in world.runs) == 8
        latencies = world.keep_calling(caller("light"), job(model, LIGHT), gap=0.0437)
        await asyncio.sleep(5)
        assert {rows for _, rows in world.runs[-50:]} == {1, 2}
        return max(latencies[10:])

    assert simulate(scenario, short_lane=False) <= 2 * ROW + LIGHT + 1e-6


def test_a_very_long_request_is_cut_even_when_alone_and_stays_within_the_run_limit():
    async def scenario(world):
        model, who = target(), caller("alone")
        await world.call(who, job(model, ROW, 8))
        assert await world.call(who, job(model, ROW, 100)) == pytest.approx(2.5)
        assert [rows for _, rows in world.runs] == [8, 20, 20, 20, 20, 20]
        with pytest.raises(Exception, match="max_run_seconds"):
            await world.call(who, job(model, ROW, 200))

    simulate(scenario, max_run_seconds=3)


def test_overlapping_time_is_split_and_reported():
    async def scenario(world):
        long, short, models = caller("long"), caller("short"), (target("a", False), target("b", False))
        waiting = world.start(long, job(models[0], 1.0))
        await asyncio.sleep(0.5)
        assert await world.call(short, job(models[1], 0.02)) == pytest.approx(0.04)
        assert await waiting == pytest.approx(1.02)
        assert [long.tenant.device_seconds, short.tenant.device_seconds] == pytest.approx([1.0, 0.02])
        assert world.runs == [(MAIN, 1), (SHORT, 1)]

    simulate(scenario)


def test_a_run_that_overruns_loses_the_short_lane_for_its_sender_alone():
    async def scenario(world):
        model, sly, honest = target(by_rows=False), caller("sly"), caller("honest")
        quick, slow = job(model, 0.001, length=4), job(model, 5.0, length=4)
        for who in (sly, honest):
            await world.call(who, quick)
        world.start(caller("long"), job(target("long", False), 8.0))
        await asyncio.sleep(0.05)
        overrunning = world.start(sly, slow)
        latencies = world.keep_calling(honest, quick, gap=0.01)
        await asyncio.sleep(7)
        assert max(latencies) <= 3  # the longest that any run may keep the lane
        assert max(latencies[-100:]) < 0.003
        assert not overrunning.done()
        await overrunning

    simulate(scenario)


def test_requests_for_a_model_that_is_not_back_yet_wait_and_hold_nobody_up():
    async def scenario(world):
        who = caller("a")
        world.worker.restoring.add("slow")
        waiting = world.start(who, job(target("slow"), 0.01))
        assert await world.start(who, job(target("quick"), 0.01)) == pytest.approx(0.01)
        await asyncio.sleep(5)
        assert not waiting.done()
        world.worker.restoring.clear()
        world.device_schedulers[0].runner_restored()
        assert await waiting == pytest.approx(5.02)

    simulate(scenario)


def test_callers_that_send_again_at_once_stay_in_one_run():
    async def scenario(world):
        model, everyone = target(), caller("anonymous", keyed=False)
        for index in range(12):
            world.keep_calling(everyone._replace(client=str(index)), job(model, 0.005), gap=0.001 + index / 5000)
        await asyncio.sleep(5)
        return [rows for _, rows in world.runs[-30:]]

    rows = simulate(scenario)
    assert sum(rows) / len(rows) > 11


@pytest.mark.parametrize("rival_seconds", [0.2, 1.0])
def test_weights_hold_for_one_connection_with_long_runs_and_a_slow_return(rival_seconds):
    async def scenario(world):
        callers = caller("heavy", weight=3), caller("light")
        world.keep_calling(callers[0], job(target("a", False), 0.2), gap=0.015)
        world.keep_calling(callers[1], job(target("b", False), rival_seconds), 4)
        return await shares_of_time(world, callers, 40)

    heavy, light = simulate(scenario)
    assert heavy / (heavy + light) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("seconds", "rows", "by_rows"), [(0.001, 1, False), (0.4, 1, False), (0.025, 80, True)])
def test_nobody_waits_out_an_endless_run_even_behind_their_own_second_one(seconds, rows, by_rows):
    async def scenario(world):
        who, sent = caller("one host", keyed=False), job(target(by_rows=by_rows), seconds, rows)
        await world.call(who, sent)
        endless = job(target("loop", False), 1e6, length=4)
        world.start(who, endless), world.start(who, endless)
        await asyncio.sleep(0.1)
        return await world.call(who, sent)

    assert simulate(scenario) < 2 * seconds * rows + 5
