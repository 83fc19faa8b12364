"""Copying slices by position. A slice is what the leading axes of a tensor address: one unbroken run of its bytes."""

import math

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.indexing.prefetching import LOOKAHEAD, line_length, prefetch_row
from tensorpier_server.ops.kernels.arguments import Elements1, Elements2, Ints1, Out
from tensorpier_server.ops.kernels.intrinsics import prefetch
from tensorpier_server.ops.kernels.kernel import kernel_for
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.param_types import INT32_MAX

# By size in bytes. Elements of any type are copied as these, and keep their bits.
WORDS: dict[int, type[np.generic]] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
NANOSECONDS_PER_BYTE = 0.06


def as_slices(data: Array, leading_axes: int) -> Array:
    """A view with one slice in each row. The data must not be empty."""
    count = math.prod(data.shape[:leading_axes])
    if count > INT32_MAX:
        raise Cause.BAD_SHAPE.error(f"the data has {count} slices to choose from; the limit is {INT32_MAX}")
    return data.reshape(count, -1)


def take(data: Array, start: int, end: int, positions: Array, output: Array) -> Array:
    """Fills the output with `data[..., positions, ...]`, where positions number the axes from start to end as one."""
    if output.size:
        slices = as_slices(data, end)
        bases = np.arange(0, len(slices), math.prod(data.shape[start:end]), dtype=np.int32)
        copy_slices(slices, bases, positions, output)
    return output


def copy_slices(slices: Array, bases: Array, positions: Array, output: Array) -> None:
    """Fills the output with `slices[base + position]`, for each base in turn with every position."""
    slice_bytes = slices.shape[1] * slices.itemsize
    source, target = slices, output.reshape(-1, slices.shape[1])
    if word := WORDS.get(slice_bytes):
        copy, source, target = _copy_words, source.view(word)[:, 0], target.view(word)[:, 0]
    else:
        word = np.uint8 if slice_bytes % 4 else np.uint32
        copy, source, target = _copy_rows, source.view(word), target.view(word)
    bases, positions = bases.reshape(-1), positions.reshape(-1)
    spread(
        len(target),
        1 + slice_bytes * NANOSECONDS_PER_BYTE,
        lambda first, last: copy(source, bases, positions, first, target[first:last]),
    )


def copy_whole(data: Array, output: Array) -> Array:
    source, target = data.reshape(-1), output.reshape(-1)
    spread(
        len(target),
        data.itemsize * NANOSECONDS_PER_BYTE,
        lambda first, last: np.copyto(target[first:last], source[first:last]),
    )
    return output


@kernel_for(*WORDS.values())
def _copy_words(slices: Elements1, bases: Ints1, positions: Ints1, first: int, output: Out[Elements1]) -> None:
    """The output is a part of the whole one, from slice `first` on."""
    turn, skipped = divmod(first, len(positions))
    # Streaming the next base's block in, a step for each word, is much quicker than missing its lines one by one.
    block = bases[1] - bases[0] if len(bases) > 1 else 0
    step = block // len(positions) + 1 if 0 < block <= len(positions) * line_length(slices) else 0
    done = 0
    while done < len(output):
        base = bases[turn]
        run = positions[skipped : skipped + len(output) - done]
        for i in range(len(run)):
            prefetch(slices, base + block + i * step)
            output[np.uint64(done + i)] = slices[np.uint64(base + run[i])]
        turn, skipped, done = turn + 1, 0, done + len(run)


@kernel_for(np.uint8, np.uint32)
def _copy_rows(slices: Elements2, bases: Ints1, positions: Ints1, first: int, output: Out[Elements2]) -> None:
    line = line_length(slices)
    turn, at = divmod(first, len(positions))
    for i in range(len(output)):
        base = bases[turn]
        if at + LOOKAHEAD < len(positions):
            prefetch_row(slices, base + positions[at + LOOKAHEAD], line)
        source, target = slices[np.uint64(base + positions[at])], output[i]
        for column in range(len(target)):
            target[column] = source[column]
        turn, at = (turn, at + 1) if at + 1 < len(positions) else (turn + 1, 0)
