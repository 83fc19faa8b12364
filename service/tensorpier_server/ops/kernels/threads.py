"""Spreading a loop over threads. Any number of runs may do so at once."""

import contextvars
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import TypeAlias

from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.ops.run_context import checkpoint, current

# The work that pays for waking a thread, and for passing the GIL around once more to even out the threads' loads.
_THREAD_NANOSECONDS = 80_000
_ROUND_NANOSECONDS = 600_000
_MOST_ROUNDS = 4
# A run can be stopped only between chunks.
_LONGEST_CHUNK_NANOSECONDS = 10_000_000

# A run's requests for help. A helper takes one out, unless the run has finished and taken it back.
_Offers: TypeAlias = list[tuple[contextvars.Context, Callable[[], None], SimpleQueue[BaseException | None]]]


def spread(count: int, nanoseconds_each: float, task: Callable[[int, int], object]) -> None:
    """Calls `task(first, last)` on chunks that cover `range(count)`, in any order and on any thread."""
    total = count * max(nanoseconds_each, 0.01)
    if count and total < 2 * _THREAD_NANOSECONDS:
        checkpoint()
        task(0, count)
        checkpoint()
        return
    threads = int(min(current.get().threads, count, total // _THREAD_NANOSECONDS)) or 1
    rounds = 1 if threads == 1 else min(total // (threads * _ROUND_NANOSECONDS) or 1, _MOST_ROUNDS)
    chunk_count = int(min(count, max(threads * rounds, total // _LONGEST_CHUNK_NANOSECONDS)))
    numbers = iter(range(chunk_count))

    def work() -> None:
        for number in numbers:
            checkpoint()
            task(count * number // chunk_count, count * (number + 1) // chunk_count)

    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    offers: _Offers = [(contextvars.copy_context(), work, outcomes) for _ in range(threads - 1)]
    for _ in range(threads - 1):
        _pool().put(offers)
    try:
        work()
    finally:
        # After a failure, no thread may start another chunk, or go on writing to memory that the caller gives back.
        deque(numbers, maxlen=0)
        failures = [outcomes.get() for _ in range(threads - 1 - _withdraw(offers))]
    for failure in filter(None, failures):
        raise failure
    checkpoint()


@cache
def _pool() -> SimpleQueue[_Offers]:
    """Not a ThreadPoolExecutor, whose futures take over 100 µs for each loop once a kernel has swept the caches."""
    queue: SimpleQueue[_Offers] = SimpleQueue()
    for number in range(usable_cores()):
        Thread(target=_serve, args=[queue], name=f"op_{number}", daemon=True).start()
    return queue


os.register_at_fork(after_in_child=_pool.cache_clear)


def _serve(queue: SimpleQueue[_Offers]) -> None:
    while True:
        _help(queue.get())


def _help(offers: _Offers) -> None:
    try:
        context, work, outcomes = offers.pop()
    except IndexError:
        return
    try:
        context.run(work)
    except BaseException as failure:
        outcomes.put(failure)
    else:
        outcomes.put(None)


def _withdraw(offers: _Offers) -> int:
    """How many no helper had taken."""
    count = 0
    with suppress(IndexError):
        while offers:
            offers.pop()
            count += 1
    return count
