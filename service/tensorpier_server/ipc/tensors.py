"""Tensors in the messages between our processes: small ones inline, the rest by their place in an arena."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ipc.arena import SHARED_BYTES, Place

_DTYPES = [element.dtype for element in ElementType]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class PackedTensor(Struct, array_like=True, gc=False):
    """Its values are in `data`, at `place`, or in `strings`."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    data: bytes = b""
    place: Place | None = None
    strings: list[bytes] | None = None


class SharedMemory(Protocol):
    """Where a sender's large tensors lie: an `Arena`, or what stands for several."""

    def place_of(self, array: Array) -> Place | None: ...

    def needs_copy(self, array: Array) -> bool: ...

    def copy(self, array: Array) -> Array: ...


class SharedMemoryReader(Protocol):
    """The receiver's side of a `SharedMemory`."""

    def array_at(self, place: Place, shape: Shape, dtype: np.dtype[Any]) -> Array: ...


def pack(tensors: Iterable[tuple[str, Array]], arena: SharedMemory, in_use: list[Array]) -> list[PackedTensor]:
    """Adds to `in_use` each array that lies in the arena. Those must be kept until the other side is done with them."""
    packed = []
    for name, array in tensors:
        tensor = PackedTensor(name, _CODES[array.dtype], array.shape)
        if array.dtype.hasobject:
            tensor.strings = array.ravel().tolist()
        elif array.nbytes < SHARED_BYTES:
            tensor.data = array.tobytes()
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
    return np.ndarray(tensor.shape, _DTYPES[tensor.dtype], tensor.data)
