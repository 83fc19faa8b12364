"""Large tensors of strings, which cross between processes as offsets and bytes in an arena.

A million strings take tens of milliseconds to measure, to lay out or to read back, and no thread can do that without
the GIL. So each is a generator that pauses about every millisecond. The server gives others a turn at those points.
"""

import io
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ipc.arena import SharedMemory
from tensorpier_server.spec.tensors import Strings

_Result = TypeVar("_Result")
Steps: TypeAlias = Generator[None, None, _Result]

_STEP_STRINGS = 8192
_STEP_BYTES = 1024 * 1024


def finish(steps: Steps[_Result]) -> _Result:
    """Run the steps without pausing."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _Result = end.value
        return result


def measure(array: Array) -> Steps[Strings]:
    if isinstance(array, Strings) and array.offsets is not None:
        return array
    flat, offsets = np.asarray(array).reshape(-1), np.zeros(array.size + 1, np.int64)
    for start in range(0, flat.size, _STEP_STRINGS):
        lengths = np.fromiter(map(len, flat[start : start + _STEP_STRINGS].tolist()), np.int64)
        offsets[start + 1 : start + 1 + len(lengths)] = offsets[start] + lengths.cumsum()
        yield
    return Strings.of(array, offsets)


def lay_out(array: Array, memory: SharedMemory) -> Steps[Strings]:
    """The same strings, with their offsets and bytes where another process can read them."""
    strings = yield from measure(array)
    assert strings.offsets is not None
    if strings.encoded is not None and not memory.needs_copy(strings.encoded):
        return strings
    flat, measured = np.asarray(array).reshape(-1), strings.offsets
    offsets = memory.empty(measured.shape, measured.dtype)
    encoded = memory.empty((int(measured[-1] - measured[0]),), np.dtype(np.uint8))
    offsets[0] = 0
    for start, end in _pieces(measured):
        offsets[start : end + 1] = measured[start : end + 1] - measured[0]
        joined, room = memoryview(b"".join(flat[start:end].tolist())), encoded.data[offsets[start] : offsets[end]]
        for at in range(0, len(joined) or 1, _STEP_BYTES):  # more than once only for one long string
            room[at : at + _STEP_BYTES] = joined[at : at + _STEP_BYTES]
            yield
    return Strings.of(array, offsets, encoded)


def read(shape: Shape, offsets: Array, encoded: Array) -> tuple[Strings, Steps[None]]:
    """A tensor that has its shape and its size at once, and its values only when the steps have run."""
    flat = np.empty(len(offsets) - 1, np.object_)

    def fill() -> Steps[None]:
        for start, end in _pieces(offsets):
            piece = encoded[offsets[start] - offsets[0] : offsets[end] - offsets[0]]
            joined = yield from _as_bytes(piece)
            bounds = (offsets[start : end + 1] - offsets[start]).tolist()
            flat[start:end] = np.fromiter([joined[a:b] for a, b in itertools.pairwise(bounds)], np.object_, end - start)

    return Strings.of(flat.reshape(shape), offsets, encoded), fill()


def join(parts: Sequence[Array]) -> Steps[Strings]:
    """A new tensor of the parts' rows. It keeps neither an arena's memory nor the rest of a batch alive."""
    flat, start = np.empty(sum(part.size for part in parts), np.object_), 0
    for part in parts:
        values = np.asarray(part).reshape(-1)
        for at in range(0, part.size, _STEP_STRINGS):
            piece = values[at : at + _STEP_STRINGS]
            flat[start : (start := start + piece.size)] = piece
            yield
    shape = parts[0].shape if len(parts) == 1 else (sum(map(len, parts)), *parts[0].shape[1:])
    return (yield from measure(flat.reshape(shape)))


def _as_bytes(piece: Array) -> Steps[bytes]:
    """One string may be long enough to need many steps. `BytesIO` hands over its buffer without a copy."""
    joined = io.BytesIO()
    for at in range(0, len(piece) or 1, _STEP_BYTES):
        joined.write(piece[at : at + _STEP_BYTES].data)
        yield
    return joined.getvalue()


def _pieces(offsets: Array) -> Iterator[tuple[int, int]]:
    """Ranges of strings that are a step's work each. One that is longer than that is a range alone."""
    start, count = 0, len(offsets) - 1
    while start < count:
        near = offsets[start : start + _STEP_STRINGS + 1]
        end = start + max(1, int(np.searchsorted(near, near[0] + _STEP_BYTES, "right")) - 1)
        yield start, end
        start = end
