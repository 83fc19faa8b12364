"""What decoding an input takes beyond its bytes on the wire, on any transport: memory that is reserved, and turns."""

import io
from collections.abc import Sequence

import numpy as np

from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn

STRING_BYTES = 56  # a Python object and the pointer to it, without the string's own bytes
TENSORS_IN_A_TURN = 32
_LENGTH_BYTES = 4  # before each raw string
_COPIED_IN_A_TURN = 1024 * 1024
_COST_OF_A_STRING = 512  # as much time as copying so many bytes


def reserve_decoded(context: RequestContext, size: int, max_request: int) -> None:
    """Reserve what an input takes when decoded. A request that is alone always gets room, so this is limited too."""
    context.decoded_bytes += size
    if context.decoded_bytes > max_request:
        raise rules.request_too_large(f"decoded to at least {context.decoded_bytes}", max_request)
    context.reservation.grow(size)


async def read_raw(
    label: str, element: ElementType, shape: Sequence[int], raw: Buffer, context: RequestContext, max_request: int
) -> Array:
    """`tensors.from_raw`, with room reserved for strings, and long work cut into pieces or moved to a thread."""
    if element is not ElementType.BYTES:
        if element is ElementType.BOOL and len(raw) >= COPIED_ON_LOOP_BYTES:  # its values are checked
            return await off_loop_if(True, context.caller, tensors.from_raw, label, element, shape, raw)
        return tensors.from_raw(label, element, shape, raw)
    count = tensors.string_count(label, shape)
    most = min(count, len(raw) // _LENGTH_BYTES)
    reserve_decoded(context, most * STRING_BYTES, max_request)
    strings, found, work = np.empty(most, np.object_), 0, 0
    for found, view in enumerate(tensors.split_strings(label, memoryview(raw), count), 1):
        strings[found - 1] = bytes(view) if len(view) <= _COPIED_IN_A_TURN else await copy_in_turns(view)
        if (work := work + _COST_OF_A_STRING + len(view)) > _COPIED_IN_A_TURN:
            work = 0
            await next_turn()
    tensors.require_strings(label, shape, found)
    return strings.reshape(shape)


async def copy_in_turns(view: Buffer) -> bytes:
    copy, view = io.BytesIO(bytes(len(view))), memoryview(view)
    for start in range(0, len(view), _COPIED_IN_A_TURN):
        copy.write(view[start : start + _COPIED_IN_A_TURN])
        await next_turn()
    return copy.getvalue()
