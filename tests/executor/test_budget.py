"""The accounts of `device_memory` and of bytes in flight, whatever the order of events."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaError
from tensorpier_server.executor.budget import Allocation, Budget, EvictionPriority
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight
from tests.scheduler.simulation import caller


class Thing(Allocation):
    inside = False

    def evict(self):
        assert not self.users
        assert self.rank is not EvictionPriority.PINNED
        self.inside = False
        self.budget.leave(self)


@given(st.lists(st.tuples(st.integers(0, 60), st.sampled_from(EvictionPriority), st.booleans(), st.integers(0, 9))))
def test_the_budget_is_never_exceeded_and_evicts_only_the_idle_and_only_if_that_helps(steps):
    async def scenario():
        budget, things = Budget(100), []
        for size, rank, busy, leaver in steps:
            before = [thing for thing in things if thing.inside]
            newcomer = Thing(budget, size, rank)
            try:
                await budget.enter(newcomer, wait=False)
            except OdlaError:
                assert all(thing.inside for thing in before)
                assert (
                    size + sum(thing.size for thing in before if thing.users or thing.rank is EvictionPriority.PINNED)
                    > 100
                )
                continue
            evicted = [thing.rank for thing in before if not thing.inside]
            spared = [thing.rank for thing in before if thing.inside and not thing.users]
            assert max(evicted, default=EvictionPriority.FIRST_VICTIM) <= min(spared, default=EvictionPriority.PINNED)
            newcomer.inside, newcomer.users = True, int(busy)
            things.append(newcomer)
            if leaver < len(things):
                things[leaver].inside = False
                budget.leave(things[leaver])
            assert budget.used == sum(thing.size for thing in things if thing.inside) <= 100

    asyncio.run(scenario())


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2**20)), max_size=200))
def test_a_few_greedy_tenants_leave_room_in_flight_for_another(requests):
    ledger, greedy, claims = BytesInFlight(2**25), [caller(str(index)) for index in range(3)], []
    for who, size in [*requests, *((index % 3, 2**20) for index in range(60))]:
        try:
            claims.append(ByteReservation(ledger, greedy[who], size))
        except OdlaError as refusal:
            assert "max_bytes_in_flight" in str(refusal)
    with pytest.raises(OdlaError):
        ByteReservation(ledger, greedy[0], 2**20)
    ByteReservation(ledger, caller("modest"), 2**20).release()
    for reservation in claims * 2:
        reservation.release()
    ByteReservation(ledger, greedy[0], 2**26)  # with nothing else in flight, any one request may pass


@pytest.mark.parametrize(("rank", "asked"), [(EvictionPriority.MODEL, True), (EvictionPriority.PINNED, False)])
def test_a_busy_model_makes_way_only_for_another_model(monkeypatch, rank, asked):
    """It could not come back for its queued requests once a tensor had its room."""
    monkeypatch.setattr("tensorpier_server.executor.budget.TURN_SECONDS", 0)

    async def scenario():
        budget, made_way = Budget(100), []
        busy = Thing(budget, 60, EvictionPriority.MODEL)
        busy.make_way = lambda: made_way.append(busy)
        budget.add(busy)
        busy.pin()
        entering = asyncio.create_task(budget.enter(Thing(budget, 60, rank)))
        await asyncio.sleep(0)
        assert busy.closing
        busy.unpin()
        await entering
        return bool(made_way)

    assert asyncio.run(scenario()) == asked
