"""Moves long copies, compression and other work that releases the GIL off the event loop, onto threads.

A thread that holds the GIL delays the loop by a switch interval at each of its system calls. So long work in Python is
better done on the loop, in pieces, with `next_turn` between them.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.tenants.turns import TURNS

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# Work on more text, strings or typed values than this is heavy. Raw numbers never are.
LOOP_BYTES = 64 * 1024

_threads = ThreadPoolExecutor(8, "codec")
# A tenant has one thread at a time, for which its clients take turns. Callers without a key have two between them,
# under however many names, so that one long job does not hold up all the others.
_KEYLESS_THREADS = 2
_slots: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


async def off_loop_if(
    heavy: bool, caller: Caller, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    """Call `work`, on a thread if it is `heavy`. The thread's CPU time counts against the caller's turns."""
    if not heavy:
        return work(*arguments)
    seconds = 0.0

    def timed() -> _Result:
        nonlocal seconds
        started = time.thread_time()
        try:
            return work(*arguments)
        finally:
            seconds = time.thread_time() - started

    def settle(held: ExitStack, done: asyncio.Future[_Result]) -> None:
        held.close()
        TURNS.charge(caller, seconds, on_loop=False)
        done.exception()  # or asyncio would log a failure whose caller has left

    with ExitStack() as held:
        for holder, count in (caller, 1), (caller.tenant, 1 if caller.tenant.keyed else _KEYLESS_THREADS):
            await (slots := _slots.setdefault(holder, asyncio.Semaphore(count))).acquire()
            held.callback(slots.release)
        running = asyncio.get_running_loop().run_in_executor(_threads, timed)
        # A thread cannot be cancelled. If a hang-up freed its slot, one caller could occupy them all.
        running.add_done_callback(partial(settle, held.pop_all()))
    return await asyncio.shield(running)
