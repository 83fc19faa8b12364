"""Applying updates to slices, in order and in the data's own type."""

import math
from enum import IntEnum

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.indexing.prefetching import LOOKAHEAD, line_length, prefetch_row
from tensorpier_server.ops.bmcpu.indexing.slices import NANOSECONDS_PER_BYTE, as_slices
from tensorpier_server.ops.checks import checked_indices
from tensorpier_server.ops.kernels.arguments import Bytes2, Elements2, Ints1, Out
from tensorpier_server.ops.kernels.intrinsics import stream_zeros
from tensorpier_server.ops.kernels.kernel import kernel, kernel_for
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import INTEGERS, NUMBERS, DType
from tensorpier_server.ops.run_context import checkpoint, current


class Combine(IntEnum):
    ASSIGN = UPDATE = 0
    ADD = SUM = 1
    SUB = SUBTRACT = 2
    MAX = MAXIMUM = 3
    MIN = MINIMUM = 4
    MUL = MULTIPLY = PROD = PRODUCT = 5


_UFUNCS: dict[Combine, np.ufunc] = {
    Combine.ADD: np.add,
    Combine.SUB: np.subtract,
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
    Combine.MUL: np.multiply,
}
_KERNEL_TYPES = tuple(map(np.dtype, (np.float32, np.int32, np.float64, np.int64)))
_FLOATS = NUMBERS.elements - INTEGERS.elements

# An output of this size would not stay in the caches anyway.
_UNCACHED_BYTES = 8 * 1024 * 1024
_LINE_BYTES = 64
# Updates go in batches. That bounds the memory for broadcast ones, and lets a run stop in between.
_BATCH_ELEMENTS = 1 << 21
_BATCH_UPDATES = 1 << 15


def require_combinable(name: str, given: DType, data: DType, combine: Combine) -> None:
    """Refuses an input that `converted` may not bring to the data's type, and arithmetic on what is not a number."""
    source, target = ElementType.of(given), ElementType.of(data)
    if combine != Combine.ASSIGN and target not in NUMBERS.elements:
        raise Cause.BAD_DTYPE.error(
            f"{combine.name.lower()} needs floats or integers, but the data holds {target.name}"
        )
    if target in _FLOATS:
        due, fits = "floats", source in _FLOATS or source is ElementType.INT64
    elif target in INTEGERS.elements:
        due, fits = "integers", source in INTEGERS.elements
    else:
        due, fits = target.name, source is target
    if not fits:
        raise Cause.BAD_DTYPE.error(
            f"input {name} must hold {due}, since the data holds {target.name}, but {source.name} came"
        )


def converted(name: str, array: Array, dtype: DType) -> Array:
    """Rounds floats, but refuses a number beyond the range of the type."""
    if array.dtype == dtype:
        return array
    if dtype.kind in "iu":
        valid = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        return checked_indices(f"the values of input {name}", array, valid).astype(dtype)
    rounded = array.astype(dtype)
    infinite = np.isinf(rounded)
    if infinite.any() and np.isfinite(array[infinite]).any():
        raise Cause.BAD_REQUEST.error(f"input {name} holds a number beyond the range of {ElementType.of(dtype).name}")
    return rounded


def scatter(
    data: Array | None, leading_axes: int, positions: Array, updates: Array, combine: Combine, output: Array
) -> Array:
    """Fills the output with the data, or with zeros, and applies `updates[i]` to the slice at `positions[i]`.

    Each thread owns a range of slices, and goes through all the updates in order to find those for its own.
    """
    if not output.size:
        return output
    slices = as_slices(output, leading_axes)
    width = slices.shape[1]
    # On single elements, numpy is quicker than the kernel.
    compiled = output.dtype in _KERNEL_TYPES and width > 1
    parts = min(current.get().threads, len(slices)) if compiled else 1
    batch = min(math.ceil(_BATCH_ELEMENTS / width), _BATCH_UPDATES)

    if data is None:
        _clear(slices.reshape(-1).view(np.uint8))

    def task(first_part: int, last_part: int) -> None:
        first, last = len(slices) * first_part // parts, len(slices) * last_part // parts
        if data is not None:
            slices[first:last] = data.reshape(slices.shape)[first:last]
        for start in range(0, len(positions), batch):
            checkpoint()
            targets = positions[start : start + batch]
            rows = np.ascontiguousarray(updates[start : start + batch]).reshape(-1, width)
            if compiled:
                _apply(targets, rows, combine.value, first, np.empty_like(targets), slices[first:last])
            else:
                _apply_with_numpy(targets, rows, combine, slices)

    spread(parts, ((0 if data is None else data.nbytes) + 2 * updates.nbytes) * NANOSECONDS_PER_BYTE / parts, task)
    return output


def _clear(memory: Array) -> None:
    if len(memory) < _UNCACHED_BYTES:
        memory.fill(0)
        return
    start = -memory.ctypes.data % _LINE_BYTES
    end = len(memory) - (len(memory) - start) % _LINE_BYTES
    memory[:start] = memory[end:] = 0
    lines = memory[start:end].reshape(-1, _LINE_BYTES)
    spread(len(lines), _LINE_BYTES * NANOSECONDS_PER_BYTE / 2, lambda first, last: _clear_lines(lines[first:last]))


@kernel
def _clear_lines(lines: Out[Bytes2]) -> None:
    stream_zeros(lines)


def _apply_with_numpy(positions: Array, updates: Array, combine: Combine, slices: Array) -> None:
    if combine == Combine.ASSIGN:
        slices[positions] = updates
    else:
        # `at` is fast only in one dimension.
        width = slices.shape[1]
        elements = positions[:, None] * width + np.arange(width)
        _UFUNCS[combine].at(slices.reshape(-1), elements.reshape(-1), updates.reshape(-1))


@kernel_for(*_KERNEL_TYPES)
def _apply(
    positions: Ints1, updates: Elements2, combine: int, first: int, chosen: Out[Ints1], slices: Out[Elements2]
) -> None:
    """Applies the updates that are meant for these slices, which are those from `first` on."""
    line, count = line_length(slices), 0
    for i in range(len(positions)):
        chosen[np.uint64(count)] = i
        count += int(np.uint64(positions[i] - first) < np.uint64(len(slices)))
    for turn in range(count):
        if turn + LOOKAHEAD < count:
            coming = chosen[turn + LOOKAHEAD]
            prefetch_row(slices, positions[coming] - first, line)
            prefetch_row(updates, coming, line)
        update = np.uint64(chosen[turn])
        old, new = slices[np.uint64(positions[update] - first)], updates[update]
        # One loop with the choice inside it would not vectorize.
        if combine == Combine.ASSIGN:
            for column in range(len(old)):
                old[column] = new[column]
        elif combine == Combine.ADD:
            for column in range(len(old)):
                old[column] += new[column]
        elif combine == Combine.SUB:
            for column in range(len(old)):
                old[column] -= new[column]
        elif combine == Combine.MUL:
            for column in range(len(old)):
                old[column] *= new[column]
        else:
            for column in range(len(old)):
                kept, value = old[column], new[column]
                wins = value > kept if combine == Combine.MAX else value < kept
                old[column] = value if wins | (value != value) else kept
