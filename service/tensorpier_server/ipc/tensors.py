"""Tensors in the messages between our processes: small ones inline, the rest by their place in an arena."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np
from msgspec import Struct

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ipc import strings
from tensorpier_server.ipc.arena import SHARED_BYTES, Place, SharedMemory
from tensorpier_server.spec.tensors import Strings, size_of

_DTYPES = [element.dtype for element in ElementType]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_INLINE_BYTES = 256 * 1024  # in one message, past which even small tensors stay in the arena if they lie there

# Named tensors, and the steps that must run before the strings among them have their values.
Borrowed: TypeAlias = tuple[list[tuple[str, Array]], list[strings.Steps[None]]]


class PackedTensor(Struct, array_like=True, gc=False):
    """Its values are in `data`, at `place`, in `strings` or, for many strings, `laid_out` as offsets and bytes."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    data: bytes = b""
    place: Place | None = None
    strings: list[bytes] | None = None
    laid_out: "list[PackedTensor] | None" = None


class SharedMemoryReader(Protocol):
    """The receiver's side of a `SharedMemory`."""

    def array_at(self, place: Place, shape: Shape, dtype: np.dtype[Any]) -> Array: ...


def pack(tensors: Iterable[tuple[str, Array]], arena: SharedMemory, in_use: list[Array]) -> list[PackedTensor]:
    """Adds to `in_use` each array that lies in the arena. Those must be kept until the other side is done with them."""
    packed, inline = [], 0
    for name, array in tensors:
        tensor = PackedTensor(name, _CODES[array.dtype], array.shape)
        if array.dtype.hasobject:
            if _are_few(array):
                tensor.strings = array.ravel().tolist()
            else:
                ready = strings.finish(strings.lay_out(array, arena))
                assert ready.offsets is not None
                assert ready.encoded is not None
                tensor.laid_out = pack([("", ready.offsets), ("", ready.encoded)], arena, in_use)
        elif array.nbytes < SHARED_BYTES and (inline < _INLINE_BYTES or arena.place_of(array) is None):
            tensor.data = array.tobytes()
            inline += array.nbytes
        else:
            if (place := arena.place_of(array)) is None:
                place = arena.place_of(array := arena.copy(array))
            tensor.place = place
            in_use.append(array)
        packed.append(tensor)
    return packed


def unpack(tensor: PackedTensor, reader: SharedMemoryReader) -> Array:
    """Without a copy. It may be unaligned, if it lies where a socket put it."""
    if tensor.place is not None:
        return reader.array_at(tensor.place, tensor.shape, _DTYPES[tensor.dtype])
    if tensor.strings is not None:
        return np.fromiter(tensor.strings, np.object_, len(tensor.strings)).reshape(tensor.shape)
    if tensor.laid_out is not None:
        array, steps = strings.read(tensor.shape, *[unpack(part, reader) for part in tensor.laid_out])
        strings.finish(steps)
        return np.asarray(array)
    return np.ndarray(tensor.shape, _DTYPES[tensor.dtype], tensor.data)


def borrow(
    tensors: Iterable[PackedTensor], reader: SharedMemoryReader, on_borrowed: Callable[[Array], None]
) -> Borrowed:
    """Unpack on an event loop. `on_borrowed` gets the arrays that lie in the sender's memory, as in its `in_use`."""
    arrays, unread = [], []
    for tensor in tensors:
        if tensor.laid_out is None:
            arrays.append((tensor.name, array := unpack(tensor, reader)))
            if tensor.place is not None:
                on_borrowed(array)
        else:
            ((_, offsets), (_, encoded)), _ = borrow(tensor.laid_out, reader, on_borrowed)
            array, steps = strings.read(tensor.shape, offsets, encoded)
            arrays.append((tensor.name, array))
            unread.append(steps)
    return arrays, unread


def _are_few(array: Array) -> bool:
    if isinstance(array, Strings) and array.encoded is not None:
        return False
    return array.nbytes < SHARED_BYTES and size_of({"": array}) < SHARED_BYTES
