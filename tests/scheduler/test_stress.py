"""Seeded storms of every kind of request and fault, on the fake clock."""

import asyncio
import contextlib
import random

import pytest

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.spec.jobs import LENGTH, Padding
from tests.scheduler.simulation import BAD_INPUT, caller, job, simulate, target

CRASH, REQUESTS = 1, 150


async def storm(world, chance):
    callers = [caller("a"), caller("b", weight=3), caller("c", keyed=False)]
    callers.append(callers[0]._replace(client="y"))
    models = [target("rows"), target("padded"), target("whole", by_rows=False)]
    models[1].padding = Padding({"x": 0}, {"y": (-1, LENGTH)})

    async def request(number):
        model, poison = chance.choice(models), chance.choices([0, BAD_INPUT, CRASH], [100, 5, 0.5])[0]
        seconds = chance.choices([0.00005, 0.001, 0.01, 0.3], [10, 5, 2, 0.3])[0]
        length = chance.choice([4, 5, 7, 40] if model.padding else [4, 40])
        sent = job(model, seconds, chance.choices([1, 3, 70], [20, 4, seconds < 0.1])[0], poison, length)
        sent.inputs["x"][:, 3] = number
        timeout, patience = (chance.choice([None] * 6 + [0.002, 0.2]) for _ in range(2))
        on_device = None if sent.by_rows else chance.choice([None, *world.workers])
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await world.call(chance.choice(callers), sent, timeout, on_device)
                assert not poison
        except OdlaError as error:
            is_late = timeout is not None and error.cause in (Cause.TIMEOUT, Cause.QUEUE_FULL)
            is_its_own_fault = error.cause is {BAD_INPUT: Cause.BAD_REQUEST, CRASH: Cause.WORKER_LOST}.get(poison)
            assert is_late or is_its_own_fault or (world.deaths >= 3 and error.cause is Cause.OUT_OF_SERVICE), error

    async with asyncio.timeout(600), asyncio.TaskGroup() as requests:
        for number in range(REQUESTS):
            requests.create_task(request(number))
            await asyncio.sleep(chance.choices([0, 0.0002, 0.003, 0.5], [20, 10, 5, 1])[0])
            if chance.random() < 0.01 and world.worker.busy() and not world.deaths:  # a second may convict
                world.worker.kill(ExitReason.KILLED, "from outside")
    await asyncio.sleep(20)  # for the reruns of suspects whose callers have left

    assert not world.scheduler.queued()
    assert not any(worker.busy() for worker in world.workers.values())
    queue = world.scheduler.devices.queue
    for who in callers:
        entry = queue.push(who, None, 0)
        queue.remove(entry)
        assert all(
            flow.idle and not flow.waiting_bytes and not flow.waiting_seconds for flow in (entry.tenant, entry.client)
        )


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_every_request_ends_with_its_own_answer_or_its_own_error(accelerator, devices, seed):
    chance = random.Random(seed)
    simulate(
        lambda world: storm(world, chance),
        accelerator=accelerator,
        devices=devices,
        poisons=[ExitReason.CRASHED],
        obeys_interrupts=chance.random() < 0.7,
        fixed=chance.choice([0, 0.001]),
        warm_up=chance.choice([0, 0, 0.15]),
        trip=chance.choice([0, 0.0003]),
    )
