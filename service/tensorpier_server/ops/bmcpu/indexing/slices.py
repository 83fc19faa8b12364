"""Copying slices by position. A slice is what the leading axes of a tensor address: one unbroken run of its bytes."""

import math

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Elements2, Ints1, Out
from tensorpier_server.ops.kernels.intrinsics import prefetch
from tensorpier_server.ops.kernels.kernel import kernel_for, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.param_types import INT32_MAX

# Copied as whole numbers, elements of any type keep their bits.
WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
NANOSECONDS_PER_BYTE = 0.06

# How many slices before its use a slice is prefetched.
LOOKAHEAD = 8
_CACHE_LINE = 64
# Past this many bytes of a slice, the processor prefetches by itself.
_MOST_SLICE_BYTES = 512
# A larger block would push its own start out of the cache.
_MOST_BLOCK_BYTES = 1 << 18


def as_slices(data: Array, leading_axes: int) -> Array:
    """Data that is not empty, with one slice in each row."""
    count = math.prod(data.shape[:leading_axes])
    if count > INT32_MAX:
        raise Cause.BAD_SHAPE.error(f"the data has {count} slices to choose from; the limit is {INT32_MAX}")
    return data.reshape(count, -1)


def take(data: Array, start: int, end: int, positions: Array, output: Array) -> Array:
    """Fills the output with `data[..., positions, ...]`, where positions number the axes from start to end as one."""
    if output.size:
        slices = as_slices(data, end)
        bases = np.arange(0, len(slices), math.prod(data.shape[start:end]), np.int32)
        copy_slices(slices, bases, positions, output)
    return output


def copy_slices(slices: Array, bases: Array, positions: Array, output: Array) -> None:
    """Fills the output with `slices[base + position]`, for each base in turn with every position."""
    slice_bytes = slices.shape[1] * slices.itemsize
    word = WORDS[math.gcd(slice_bytes, max(WORDS))]
    source, target = slices.view(word), output.reshape(-1, slices.shape[1]).view(word)
    bases, positions = bases.reshape(-1), positions.reshape(-1)
    spread(
        len(target),
        1 + slice_bytes * NANOSECONDS_PER_BYTE,
        lambda first, last: _copy_slices(source, bases, positions, first, target[first:last]),
    )


def copy_whole(data: Array, output: Array) -> Array:
    source, target = data.reshape(-1), output.reshape(-1)
    spread(
        len(target),
        data.itemsize * NANOSECONDS_PER_BYTE,
        lambda first, last: np.copyto(target[first:last], source[first:last]),
    )
    return output


@routine
def prefetch_slice(slices: Array, position: int) -> None:
    width = slices.shape[1]
    _prefetch_span(slices, position * width, min(width, _MOST_SLICE_BYTES // slices.itemsize))


@routine
def prefetch_block(array: Array, start: int, length: int, reads: int) -> None:
    """Streaming a block in is much quicker than missing its cache lines one by one, if most of them will be read."""
    if length * array.itemsize <= min(reads * _CACHE_LINE, _MOST_BLOCK_BYTES):
        _prefetch_span(array, start, length)


@routine
def _prefetch_span(array: Array, start: int, length: int) -> None:
    last = start + length - 1
    while start < last:
        prefetch(array, start)
        start += _CACHE_LINE // array.itemsize
    prefetch(array, last)


@kernel_for(*WORDS.values())
def _copy_slices(slices: Elements2, bases: Ints1, positions: Ints1, first: int, output: Out[Elements2]) -> None:
    """The output is a part of the whole one, from its row `first` on."""
    width = slices.shape[1]
    turn, skipped = divmod(first, len(positions))
    done = 0
    while done < len(output):
        base = bases[turn]
        run = positions[skipped : skipped + len(output) - done]
        if width == 1:
            if turn + 1 < len(bases):
                prefetch_block(slices, base, bases[turn + 1] - base, len(run))
            for i in range(len(run)):
                output[np.uint64(done + i), 0] = slices[np.uint64(base + run[i]), 0]
        else:
            for i in range(len(run)):
                if i + LOOKAHEAD < len(run):
                    prefetch_slice(slices, base + run[i + LOOKAHEAD])
                source, target = slices[np.uint64(base + run[i])], output[np.uint64(done + i)]
                for column in range(width):
                    target[column] = source[column]
        turn, skipped, done = turn + 1, 0, done + len(run)
