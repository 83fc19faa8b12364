"""The fair queue of the event loop's time, on a clock that moves only when a step says that it has worked."""

import asyncio
import contextvars
import random
import threading
from collections import Counter

import pytest
import uvloop

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy
from tensorpier_server.tenants.turns import PAUSE_SECONDS, QUANTUM_SECONDS, Turns, next_turn


def tenant(name, weight=1.0, keyed=True):
    return Tenant(name, TenantPolicy(1, 1, weight), keyed)


class Loop:
    """A scheduler, its clock, and the seconds that each caller has worked."""

    def __init__(self, pause_seconds=0.0):
        self.now = 0.0
        self.worked = Counter()
        self.turns = Turns(lambda: self.now, pause_seconds)

    async def work(self, caller, seconds, pieces=1):
        for piece in range(pieces):
            if piece:
                await next_turn()
            self.now += seconds
            self.worked[caller] += seconds

    async def request(self, caller, seconds, pieces=1):
        await self.turns.run(caller, self.work(caller, seconds, pieces))

    async def closed_loop(self, name, seconds, until, pieces=1):
        while self.now < until:
            await self.request(name(), seconds, pieces)
            await asyncio.sleep(0)

    def contend(self):
        self.turns.charge(Caller(tenant("earlier"), ""), QUANTUM_SECONDS)

    def share_of(self, wanted):
        return sum(seconds for caller, seconds in self.worked.items() if wanted(caller)) / self.now


@pytest.fixture(params=[uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def run(request):
    return request.param


@pytest.mark.parametrize("seed", range(8))
def test_tenants_share_by_weight_and_clients_equally_whatever_they_send(seed):
    chance, loop = random.Random(seed), Loop()
    tenants = [tenant(f"t{i}", chance.choice([0.5, 1, 3])) for i in range(chance.randint(2, 4))]
    callers = [Caller(each, f"c{i}") for each in tenants for i in range(chance.randint(1, 3))]

    async def main():
        loops = []
        for caller in callers:
            seconds, pieces = chance.choice([0.0005, 0.001, 0.004]), chance.choice([1, 1, 5])
            connections = chance.choice([12, 40])
            loops += [loop.closed_loop(lambda c=caller: c, seconds, 99, pieces) for _ in range(connections)]
        tasks = [asyncio.create_task(each) for each in loops]
        while loop.now < 3:  # noqa: ASYNC110
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()

    uvloop.run(main())
    for caller in callers:
        clients = sum(other.tenant is caller.tenant for other in callers)
        fair = caller.tenant.policy.weight / sum(each.policy.weight for each in tenants) / clients
        assert loop.worked[caller] / loop.now == pytest.approx(fair, abs=0.01)


def test_new_names_gain_nothing_against_another_tenant():
    loop, keyless, keyed = Loop(), tenant("anonymous", keyed=False), Caller(tenant("a"), "")
    names = (Caller(keyless, str(number)) for number in range(10**9))

    async def main():
        await asyncio.gather(
            *(loop.closed_loop(lambda: next(names), 0.0005, 3) for _ in range(200)),
            *(loop.closed_loop(lambda: keyed, 0.0005, 3) for _ in range(20)),
        )

    uvloop.run(main())
    assert len(loop.worked) > 2500
    assert loop.share_of(lambda caller: caller == keyed) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("step", [0.0001, 0.003, 0.02])
def test_a_light_caller_waits_for_a_few_steps_of_a_flood_however_many_wait(run, step):
    loop, heavy, light, waits = Loop(), Caller(tenant("a"), ""), Caller(tenant("b"), ""), []

    async def main():
        flood = asyncio.gather(*(loop.request(heavy, step) for _ in range(1000)))
        while loop.now < 900 * step:
            sent = loop.now
            await asyncio.sleep(0)  # as its socket is polled
            await loop.request(light, 0.00001)
            waits.append(loop.now - sent)
        await flood

    run(main())
    assert len(waits) > 10
    assert max(waits) <= 3 * (QUANTUM_SECONDS + step)


@pytest.mark.parametrize("names", [1, 4])
@pytest.mark.parametrize("light_is", ["absent", "a tenant", "a client"])
def test_long_steps_leave_room_for_a_whole_request_of_another_caller(run, light_is, names):
    """Between its steps the light request is outside the queue, as it is while the device runs it."""
    loop, step, tick, waits = Loop(PAUSE_SECONDS), 0.05, 0.0001, []
    heavy = [Caller(own, f"name {number}") for own in [tenant("a", keyed=False)] for number in range(names)]
    light = Caller(tenant("b") if light_is == "a tenant" else heavy[0].tenant, "light")

    async def keep_calling():
        while True:
            sent = loop.now
            await loop.request(light, tick)
            for _ in range(30):
                await asyncio.sleep(0)
            await loop.request(light, tick)
            waits.append(loop.now - sent)

    async def main():
        await loop.request(heavy[0], 0)
        loop.now = 10  # so that its own arrival is long past
        calling = asyncio.create_task(asyncio.sleep(0) if light_is == "absent" else keep_calling())
        flood = asyncio.gather(*(loop.request(heavy[number % names], step) for number in range(40)))
        while not flood.done():
            await asyncio.sleep(0)
            loop.now += tick
        calling.cancel()

    run(main())
    if light_is != "absent":
        assert max(waits[1:]) < (2 if light_is == "a tenant" else names + 1) * step
    elif names == 1:
        assert loop.now - 10 < 40 * (step + PAUSE_SECONDS / 2)


def test_a_clients_long_requests_finish_one_by_one_and_let_its_short_ones_by(run):
    loop, caller, ended = Loop(), Caller(tenant("a"), ""), []

    async def long():
        await loop.request(caller, 0.001, pieces=200)
        ended.append(loop.now)

    async def main():
        together = asyncio.gather(*(long() for _ in range(5)))
        while len(ended) < 4:
            sent = loop.now
            await loop.request(caller, 0.00001, pieces=2)
            assert loop.now - sent < 0.03
        await together

    run(main())
    assert [each / loop.now for each in ended] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1], abs=0.03)


def test_a_request_that_waited_to_be_parsed_does_not_wait_again(run):
    loop, caller = Loop(), Caller(tenant("a"), "")

    async def one():
        await loop.turns.wait(caller, is_new=True)
        granted = loop.now
        await loop.request(caller, 0.001)
        first = loop.now
        await loop.request(caller, 0)
        return first - granted, loop.now - first

    async def main():
        return await asyncio.gather(*(one() for _ in range(20)))

    waits = run(main())
    assert [first for first, _ in waits] == pytest.approx([0.001] * 20)
    assert waits[0][1] == pytest.approx(0.019)  # the turn was for one request


def test_an_uncontended_request_never_suspends():
    loop = Loop()
    with pytest.raises(StopIteration):
        loop.request(Caller(tenant("a"), ""), QUANTUM_SECONDS / 10).send(None)


def test_time_spent_elsewhere_costs_the_turn(run):
    loop, first, second, order = Loop(), Caller(tenant("a"), ""), Caller(tenant("b"), ""), []

    async def one(caller):
        await loop.request(caller, 0.001)
        order.append(caller)

    async def main():
        loop.turns.charge(first, 0.0105)
        await asyncio.gather(*(one(caller) for _ in range(20) for caller in (first, second)))

    run(main())
    assert order.index(first) == 11


@pytest.mark.parametrize("seed", range(10))
def test_results_failures_and_cancellations_reach_their_own_tasks(run, seed):
    chance, loop, own = random.Random(seed), Loop(), contextvars.ContextVar("own")
    callers = [Caller(each, name) for each in (tenant("a"), tenant("b")) for name in "xy"]
    started, cleaned = set(), set()

    async def handler(number, task):
        started.add(number)
        try:
            for _ in range(number % 4):
                loop.now += 0.001
                future = asyncio.get_running_loop().create_future()
                future.get_loop().call_soon(lambda f=future: f.done() or f.set_exception(KeyError(number)))
                with pytest.raises(KeyError, match=str(number)):
                    await future
                await next_turn()
                assert (own.get(), asyncio.current_task()) == (number, task)
            if number % 5 == 0:
                raise ValueError(number)
            return number
        finally:
            cleaned.add(number)

    async def one(number):
        own.set(number)
        return await loop.turns.run(callers[number % 3], handler(number, asyncio.current_task()))

    async def main():
        tasks, cancelled = [asyncio.create_task(one(number)) for number in range(120)], set()
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            if tasks[number := chance.randrange(120)].cancel():
                cancelled.add(number)
        assert cancelled
        for number, task in enumerate(tasks):
            assert task.cancelled() == (number in cancelled)
            if number not in cancelled:
                assert (task.exception().args[0] if number % 5 == 0 else task.result()) == number

    run(main())
    assert started == cleaned


def test_a_timeout_inside_a_handler_fires_while_it_waits_for_a_turn(run):
    loop, caller = Loop(), Caller(tenant("a"), "")

    async def handler():
        async with asyncio.timeout(0):
            await loop.work(caller, 0.001, pieces=10**6)

    async def main():
        with pytest.raises(TimeoutError):
            await loop.turns.run(caller, handler())

    run(main())


def test_a_request_whose_deadline_passes_before_its_turn_is_never_started():
    loop, caller = Loop(), Caller(tenant("a"), "")
    context = RequestContext(caller, 0.0)
    context.set_timeout(0.05, 0.0)

    async def main():
        loop.contend()
        ahead = asyncio.create_task(loop.request(caller, 0.06))
        await asyncio.sleep(0)
        with pytest.raises(OdlaError) as refusal:
            await loop.turns.run(caller, loop.work(caller, 1), context)
        assert refusal.value.cause is Cause.TIMEOUT
        await ahead

    uvloop.run(main())
    assert loop.now == 0.06


def offer(load, timeout, kind, seconds=4.0, stray_miss=False):
    """An open loop of requests of 1 ms, at `load` times the capacity. Returns the latencies, None where refused."""
    loop, caller, latencies = Loop(), Caller(tenant("a"), ""), []

    async def handler(context):
        await loop.work(caller, 0.0005)  # parsing, which finds the timeout of a body
        if loop.now > context.opened_at + timeout:
            raise context.timed_out()
        await loop.work(caller, 0.0005)

    async def one():
        context, number = RequestContext(caller, loop.now), len(latencies)
        latencies.append(None)
        if kind == "header":
            context.set_timeout(timeout, loop.now)
        try:
            await loop.turns.run(caller, handler(context), context, in_order=kind == "stream")
            latencies[number] = loop.now - context.opened_at
        except OdlaError:
            loop.turns.missed(caller, timeout)

    async def main():
        tasks = []
        while loop.now < seconds:
            tasks += [asyncio.create_task(one()) for _ in range(int(loop.now * load * 1000) - len(tasks))]
            if stray_miss and len(tasks) % 1000 < 5:
                loop.turns.missed(caller, 0.001)
            before = loop.now
            await asyncio.sleep(0)
            loop.now += 0.00001 * (loop.now == before)
        await asyncio.gather(*tasks)

    uvloop.run(main())
    return latencies


@pytest.mark.parametrize("kind", ["header", "body"])
@pytest.mark.parametrize("load", [1.2, 2, 5])
def test_an_overloaded_client_is_still_answered_in_time(kind, load):
    in_time = sum(latency is not None and latency <= 0.1 for latency in offer(load, 0.1, kind, seconds=2))
    assert in_time > 0.75 * 2000


def test_a_backlog_that_can_be_served_in_time_is_served_whole_despite_hang_ups():
    assert None not in offer(1.5, 1.5, "body", seconds=2, stray_miss=True)


def test_a_closed_loop_that_fits_its_deadline_recovers_from_a_stall():
    loop, caller, refused_at = Loop(), Caller(tenant("a"), ""), []

    async def connection():
        while loop.now < 12:
            (context := RequestContext(caller, loop.now)).set_timeout(1, loop.now)
            try:
                await loop.turns.run(caller, loop.work(caller, 0.001), context)
            except OdlaError:
                loop.turns.missed(caller, 1)
                refused_at.append(loop.now)
            await asyncio.sleep(0)

    async def main():
        connections = asyncio.gather(*(connection() for _ in range(500)))
        for _ in range(10):
            await asyncio.sleep(0)
        await loop.request(Caller(tenant("b"), ""), 2)
        await connections

    uvloop.run(main())
    assert len(refused_at) > 400
    assert max(refused_at) < 6


def test_requests_of_a_stream_keep_their_order_under_overload():
    latencies = offer(3, 0.1, "stream", seconds=0.5)
    assert latencies[0] is not None
    assert set(latencies[500:]) == {None}  # none has overtaken those that were late


def test_keyless_names_and_hang_ups_cannot_occupy_the_threads():
    keyless, release, entered = tenant("anonymous", keyed=False), threading.Event(), []

    def block():
        entered.append(None)
        release.wait(20)
        raise ValueError("nobody is left to hear this")

    async def main():
        for wave in range(5):
            tasks = [asyncio.create_task(off_loop_if(True, Caller(keyless, f"{wave} {n}"), block)) for n in range(9)]
            while len(entered) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            assert await off_loop_if(True, Caller(tenant("a"), ""), abs, -1) == 1
            for task in tasks:
                task.cancel()
        assert len(entered) == 2
        release.set()
        assert await off_loop_if(True, Caller(keyless, "0 0"), abs, -2) == 2

    try:
        uvloop.run(main())
    finally:
        release.set()
