"""Spreading a loop over threads. Any number of runs may do so at once."""

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.ops.run_context import checkpoint, current

# The work that pays for waking a thread, and for passing the GIL around once more to even out the threads' loads.
_THREAD_NANOSECONDS = 80_000
_ROUND_NANOSECONDS = 600_000
_MOST_ROUNDS = 4
# A run can be stopped only between chunks.
_LONGEST_CHUNK_NANOSECONDS = 10_000_000

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(usable_cores(), "op")


_start_pool()
os.register_at_fork(after_in_child=_start_pool)


def spread(count: int, nanoseconds_each: float, task: Callable[[int, int], object]) -> None:
    """Calls `task(first, last)` on chunks that cover `range(count)`, in any order and on any thread."""
    total = count * max(nanoseconds_each, 0.01)
    threads = int(min(current.get().threads, count, total // _THREAD_NANOSECONDS)) or 1
    rounds = 1 if threads == 1 else min(total // (threads * _ROUND_NANOSECONDS) or 1, _MOST_ROUNDS)
    chunk_count = int(min(count, max(threads * rounds, total // _LONGEST_CHUNK_NANOSECONDS)))
    numbers = iter(range(chunk_count))

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            checkpoint()
            task(count * number // chunk_count, count * (number + 1) // chunk_count)

    helpers = [_pool.submit(contextvars.copy_context().run, work, numbers) for _ in range(threads - 1)]
    try:
        work(numbers)
    finally:
        # After a failure, no thread may start another chunk, or go on writing to memory that the caller gives back.
        deque(numbers, maxlen=0)
        if started := [helper for helper in helpers if not helper.cancel()]:
            wait(started)
    for helper in started:
        helper.result()
    checkpoint()
