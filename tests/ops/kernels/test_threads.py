import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops import run_context
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import refused


def spread_in(context, *arguments):
    outer = run_context.current.set(context)
    try:
        spread(*arguments)
    finally:
        run_context.current.reset(outer)


@given(st.integers(0, 300), st.floats(0, 1e9), st.integers(1, 5))
def test_the_chunks_cover_each_item_once(count, cost, threads):
    seen = []
    spread_in(RunContext(threads), count, cost, lambda first, last: seen.extend(range(first, last)))
    assert sorted(seen) == list(range(count))


def test_chunks_run_side_by_side():
    both, places = threading.Barrier(2), []
    spread_in(RunContext(threads=2), 2, 1e9, lambda first, last: places.append(both.wait(30)))
    assert sorted(places) == [0, 1]


def test_a_stop_ends_the_work_between_chunks():
    context, started = RunContext(threads=2), []
    with refused(Cause.TIMEOUT, "interrupted"):
        spread_in(context, 1000, 1e9, lambda first, last: (started.append(first), context.stop()))
    assert len(started) <= 2


def test_a_failure_waits_for_the_other_threads():
    both, caller, finished = threading.Barrier(2), threading.current_thread(), []

    def task(first, last):
        both.wait(30)
        if threading.current_thread() is caller:
            raise KeyError(first)
        time.sleep(0.05)
        finished.append(first)

    with pytest.raises(KeyError):
        spread_in(RunContext(threads=2), 2, 1e9, task)
    assert len(finished) == 1
