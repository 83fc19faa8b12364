"""Moves long decoding and encoding off the event loop, so that other requests are not held up."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from tensorpier_server.tenants.tenant import Caller

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# Work on more text, strings or typed values than this is heavy. Raw numbers never are.
LOOP_BYTES = 64 * 1024

_threads = ThreadPoolExecutor(8, "codec")
# This work comes before the fair queue, so each principal gets one thread at a time.
_turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


async def off_loop_if(
    heavy: bool, caller: Caller, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    if not heavy:
        return work(*arguments)
    async with _turns.setdefault(caller.principal, asyncio.Lock()):
        return await asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)
