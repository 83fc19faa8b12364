"""Several devices behind one queue, on a fake clock."""

import asyncio

import pytest

from tensorpier import OdlaStatus
from tensorpier_server.ipc.exits import ExitReason
from tests.scheduler.simulation import caller, job, simulate, target


def whole(seconds, **options):
    return job(target(by_rows=False), seconds, **options)


def test_requests_go_to_a_free_device_before_a_short_lane():
    async def scenario(world):
        who = caller("a")
        calls = [world.start(who, whole(seconds)) for seconds in (1.0, 0.02, 0.5)]
        assert await asyncio.gather(*calls) == pytest.approx([1.0, 0.02, 0.5])

    simulate(scenario, devices=3)


def test_calls_one_after_another_go_to_the_least_loaded():
    async def scenario(world):
        who = caller("a")
        await world.call(who, whole(1.0), device_index=0)
        for _ in range(30):
            await world.call(who, whole(0.1))
        assert [device_scheduler.device_seconds for device_scheduler in world.device_schedulers] == pytest.approx(
            [2.0, 2.0], abs=0.11
        )

    simulate(scenario, devices=2)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 5])
@pytest.mark.parametrize("light_place", [None, 0])
def test_weights_hold_over_all_devices_and_none_idles(devices, light_place):
    """One that is tied to a device gets its share there, if one device is enough for that."""

    async def scenario(world):
        world.keep_calling(caller("heavy", weight=5), whole(0.25), connections=12)
        world.keep_calling(caller("light", weight=1), whole(0.1), connections=12, device_index=light_place)
        await asyncio.sleep(30)
        assert world.work["light", ""] == pytest.approx(30 * devices / 6, rel=0.05)
        assert world.work.total() == pytest.approx(30 * devices, rel=0.02)

    simulate(scenario, devices=devices)


@pytest.mark.parametrize(("seconds", "connections"), [(0.02, 4), (0.02, 1), (1.0, 4)])
def test_weights_hold_on_one_device_while_a_third_tenant_has_the_other(seconds, connections):
    async def scenario(world):
        world.keep_calling(caller("heavy", weight=3), whole(seconds), connections, device_index=1)
        world.keep_calling(caller("light", weight=1), whole(seconds), connections=4, device_index=1)
        world.keep_calling(caller("third"), whole(0.02), connections=4, device_index=0)
        occasional = world.keep_calling(caller("occasional"), whole(0.002), gap=1.0, device_index=1)
        await asyncio.sleep(60)
        assert world.work["heavy", ""] / world.work["light", ""] == pytest.approx(3, rel=0.1)
        assert max(occasional) < 4 * seconds

    simulate(scenario, devices=2, short_lane=False)


@pytest.mark.slow
def test_waiting_for_one_device_earns_no_lasting_credit():
    async def scenario(world):
        tied, free = caller("tied"), caller("free")
        world.keep_calling(tied, whole(0.02), connections=4, device_index=0)
        world.keep_calling(free, whole(0.02), connections=16)
        await asyncio.sleep(30)
        before = world.work["free", ""]
        assert before == pytest.approx(90, rel=0.03)
        world.keep_calling(tied, whole(0.02), connections=16)
        await asyncio.sleep(5)
        assert world.work["free", ""] - before == pytest.approx(10, rel=0.05)

    simulate(scenario, devices=4)


def test_one_that_has_the_other_devices_to_itself_is_still_served_on_a_busy_one():
    async def scenario(world):
        tied, free = caller("tied"), caller("free")
        world.keep_calling(tied, whole(0.02), connections=4, device_index=0)
        world.keep_calling(free, whole(0.02), connections=16)
        await asyncio.sleep(5)
        latencies = world.keep_calling(free._replace(client="colleague"), whole(0.02), connections=8, device_index=0)
        await asyncio.sleep(20)
        assert len(latencies) > 15
        assert world.work["tied", ""] > 0.9 * 25

    simulate(scenario, devices=4)


def test_a_poisoned_request_brings_down_one_device_while_the_other_serves_on():
    async def scenario(world):
        survivor = world.workers[1]
        poisoned = world.start(caller("a"), whole(0.01, poison=1))
        await asyncio.sleep(0)
        latencies = world.keep_calling(caller("b"), whole(0.004), gap=0.02)
        await asyncio.sleep(4)
        assert poisoned.exception().status is OdlaStatus.PARTITION_RESET
        assert (world.deaths, world.workers[1]) == (2, survivor)
        assert max(latencies) < 0.01

    simulate(scenario, devices=2, poisons=[ExitReason.CRASHED])


def test_a_device_that_lacks_the_model_leaves_it_to_the_others():
    async def scenario(world):
        world.workers[0].restoring.add("model")
        world.keep_calling(caller("a"), whole(0.01), connections=4)
        await asyncio.sleep(1)
        assert [device_scheduler.device_seconds for device_scheduler in world.device_schedulers] == pytest.approx(
            [0, 1], abs=0.02
        )

    simulate(scenario, devices=2)


def test_a_free_accelerator_goes_before_a_second_batch_for_a_busy_one():
    async def scenario(world):
        model, who = target(by_rows=False), caller("a")
        for _ in range(2):
            await world.call(who, job(model, 0.001))
        await world.call(who, job(target("other", False), 1), device_index=1)
        return await asyncio.gather(*(world.call(who, job(model, 0.001)) for _ in range(2)))

    assert simulate(scenario, devices=2, accelerator=True) == pytest.approx([0.001, 0.001])
