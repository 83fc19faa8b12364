"""Makes large tensors ready to cross to another process without holding the event loop.

Numbers are copied on a thread. Strings are worked on in pieces, in their sender's turns.
"""

import asyncio
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tensorpier.protocol.tensors import Array
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES, SHARED_BYTES, SharedMemory
from tensorpier_server.ipc.strings import Steps, lay_out, measure
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.turns import next_turn

_Result = TypeVar("_Result")
_Value = TypeVar("_Value", bound=Array | str)

# This many are measured in 40 microseconds, whenever their size is needed.
_FEW_STRINGS = 1024


async def in_turns(steps: Steps[_Result]) -> _Result:
    try:
        while True:
            next(steps)
            await next_turn()
    except StopIteration as end:
        result: _Result = end.value
        return result


async def read_strings(unread: Iterable[Steps[None]]) -> None:
    """The members of a batch drive the same steps, and each returns once all of them have run."""
    for steps in unread:
        await in_turns(steps)


async def in_shared_memory(tensors: Sequence[tuple[str, Array]], memory: SharedMemory) -> Sequence[tuple[str, Array]]:
    """The same tensors. If much of them lay outside shared memory, it has been copied there."""
    strings = {str(at): array for at, (_, array) in enumerate(tensors) if array.dtype.hasobject}
    if strings and (has_many_strings(tensors) or size_of(strings) >= SHARED_BYTES):
        tensors = [
            (name, await in_turns(lay_out(array, memory)) if array.dtype.hasobject else array)
            for name, array in tensors
        ]
    outside = {at for at, (_, array) in enumerate(tensors) if memory.needs_copy(array)}
    if sum(tensors[at][1].nbytes for at in outside) < COPIED_ON_LOOP_BYTES:
        return tensors
    return await asyncio.to_thread(
        lambda: [(name, memory.copy(array) if at in outside else array) for at, (name, array) in enumerate(tensors)]
    )


def has_many_strings(named: Sequence[tuple[str, Array | str]]) -> bool:
    count = 0
    for _, value in named:
        if not isinstance(value, str) and value.dtype.hasobject:
            count += value.size
    return count > _FEW_STRINGS


async def measured(named: Sequence[tuple[str, _Value]]) -> Sequence[tuple[str, _Value | Array]]:
    """The same tensors, in a form whose size is known at once from now on."""
    if not has_many_strings(named):
        return named
    return [
        (name, await in_turns(measure(value)) if not isinstance(value, str) and value.dtype.hasobject else value)
        for name, value in named
    ]
