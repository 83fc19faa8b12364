"""The timers that requests share, on a fake clock."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier_server.scheduler.deadlines import Deadlines
from tests.scheduler.simulation import simulate

TENTHS = st.integers(0, 20).map(lambda count: count / 10)


@given(st.lists(st.tuples(TENTHS, TENTHS, TENTHS), max_size=12))
def test_each_wait_that_outlasts_its_deadline_expires_then_and_no_other_does(waits):
    async def scenario(world):
        expired = []
        deadlines = Deadlines(world.now, lambda key: expired.append((key, world.now())))

        async def wait(key, start, timeout, length):
            await asyncio.sleep(start)
            deadlines.add(key, start + timeout)
            await asyncio.sleep(length + 0.05)
            deadlines.remove(key)

        await asyncio.gather(*(wait(key, *each) for key, each in enumerate(waits)))
        await asyncio.sleep(5)
        return sorted(expired)

    due = [
        (key, pytest.approx(start + timeout)) for key, (start, timeout, length) in enumerate(waits) if timeout <= length
    ]
    assert simulate(scenario) == due
