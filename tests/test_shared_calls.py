"""Callers share reads, and each still gets one that began after it asked."""

import asyncio
import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensorpier_server.common.shared_calls import SharedCalls

CALLERS = st.tuples(st.sampled_from("ab"), st.integers(0, 3), st.sampled_from(["stays", "stays", "fails", "leaves"]))


@given(st.lists(CALLERS, max_size=20))
def test_a_result_is_fresh_and_of_the_callers_key_whoever_fails_or_leaves(callers):
    async def scenario():
        calls, clock, reading = SharedCalls(), itertools.count(), set()

        async def ask(key, fate):
            async def read():
                began = next(clock)
                assert key not in reading
                reading.add(key)
                try:
                    for _ in range(3):
                        await asyncio.sleep(0)
                finally:
                    reading.remove(key)
                if fate == "fails":
                    raise LookupError
                return key, began

            asked = next(clock)
            read_key, began = await calls.call(key, read)
            return read_key == key and began > asked

        tasks = []
        for key, pauses, fate in callers:
            tasks.append(asyncio.create_task(ask(key, fate)))
            for _ in range(pauses):
                await asyncio.sleep(0)
            if fate == "leaves":
                tasks[-1].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    own_failure = {"stays": (), "fails": LookupError, "leaves": asyncio.CancelledError}
    for (_, _, fate), outcome in zip(callers, asyncio.run(scenario()), strict=True):
        assert outcome is True or isinstance(outcome, own_failure[fate])


def test_a_crowd_costs_two_reads():
    async def scenario():
        calls, reads = SharedCalls(), itertools.count(1)
        return await asyncio.gather(*(calls.call(None, lambda: asyncio.sleep(0, next(reads))) for _ in range(100)))

    assert asyncio.run(scenario()) == [1] + [2] * 99
