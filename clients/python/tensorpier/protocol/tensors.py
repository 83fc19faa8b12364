"""Tensors as raw bytes: little-endian, row-major and unpadded, with a length before each string."""

import math
import reprlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Buffer: TypeAlias = bytes | bytearray | memoryview

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48
# Each string becomes a Python object, which costs far more than its four bytes on the wire.
MAX_STRINGS = 1 << 20

# A protobuf message holds less than 2 GiB, names and shapes included.
MAX_GRPC_TENSOR_BYTES = 2**31 - 2**20

# The SDK sends more than this in chunks. Gateways commonly refuse a message of 4 MiB.
MAX_INLINE_BYTES = 2 * 1024 * 1024

_LENGTH = struct.Struct("<I")
_ABRIDGED = reprlib.Repr()  # a size in JSON can have thousands of digits
_ABRIDGED.maxlist = MAX_RANK


def element_count(label: str, shape: Sequence[int]) -> int:
    """How many elements a shape holds. Refuses a shape that no tensor can have."""
    if len(shape) > MAX_RANK:
        raise Cause.BAD_SHAPE.error(f"{label} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    count = math.prod(shape)
    if shape and min(shape) < 0:
        raise Cause.BAD_SHAPE.error(f"{label} has a negative dimension in its shape {_ABRIDGED.repr(list(shape))}")
    # numpy refuses huge dimensions even beside a zero.
    if (count or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise Cause.BAD_SHAPE.error(
            f"{label} has shape {_ABRIDGED.repr(list(shape))}, which overflows the limit of 2**48 elements"
        )
    return count


def string_count(label: str, shape: Sequence[int]) -> int:
    count = element_count(label, shape)
    if count > MAX_STRINGS:
        raise Cause.BAD_SHAPE.error(f"{label} has shape {list(shape)}, or {count} strings; the limit is {MAX_STRINGS}")
    return count


def require_strings(label: str, shape: Sequence[int], given: int) -> None:
    count = string_count(label, shape)
    if given != count:
        raise Cause.BAD_SHAPE.error(
            f"{label} has shape {list(shape)}, which needs {count} strings, but {given} came; "
            "the shape of a BYTES tensor counts strings, not bytes"
        )


def string_tensor(label: str, shape: Sequence[int], strings: Sequence[bytes]) -> Array:
    require_strings(label, shape, len(strings))
    return np.fromiter(strings, np.object_, len(strings)).reshape(shape)


def require_size(label: str, element: ElementType, shape: Sequence[int], size: int) -> None:
    due = element_count(label, shape) * element.dtype.itemsize
    if size != due:
        raise Cause.BAD_SHAPE.error(
            f"{label} is {element.name} with shape {list(shape)}, which needs {due} bytes, but {size} came"
        )


def from_raw(label: str, element: ElementType, shape: Sequence[int], raw: Buffer) -> Array:
    """The tensor in `raw`, without a copy for fixed-size types. `label` names it in errors."""
    if element is ElementType.BYTES:
        return string_tensor(label, shape, list(map(bytes, split_strings(label, raw, string_count(label, shape)))))
    require_size(label, element, shape, len(raw))
    array: Array = np.ndarray(shape, element.dtype, raw)
    if element is ElementType.BOOL and array.size and array.view(np.uint8).max() > 1:
        raise Cause.BAD_REQUEST.error(f"{label} is BOOL, so each of its bytes must be 0 or 1")
    return array


def byte_size(array: Array) -> int:
    """No less than `to_raw` would give."""
    return array.nbytes + sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes


def to_raw(array: Array) -> memoryview:
    """The bytes of an array of some `ElementType`'s dtype, without a copy where it is contiguous."""
    if array.dtype.hasobject:
        return memoryview(b"".join(_LENGTH.pack(len(string)) + string for string in array.flat))
    return array.ravel().view(np.uint8).data


def split_strings(label: str, raw: Buffer, count: int) -> Iterator[Buffer]:
    """The strings in a raw BYTES tensor, as slices of `raw`, which may hold no more than `count`."""
    position = found = 0
    while position < len(raw):
        if found == count:
            raise Cause.BAD_SHAPE.error(f"{label} has {len(raw) - position} bytes left after its {count} strings")
        start = position + _LENGTH.size
        position = start + int.from_bytes(raw[position:start], "little")
        if position > len(raw):
            raise Cause.BAD_REQUEST.error(
                f"{label}: the length prefix of string {found} runs past the {len(raw)} bytes of data; "
                "each string is a 4-byte little-endian length, then its bytes"
            )
        found += 1
        yield raw[start:position]
