"""Pooling straight from the planes, for calls with few channels or with few reads of each pixel."""

from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.regions.taps import Taps
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats3, Floats4, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import stop_flag

# The pixels and the weights of one bin's taps.
Bin: TypeAlias = tuple[Array, Array]

_PLANES_AT_ONCE = 4


def pool_planes(
    data: Array, images: Array, rows: Taps, columns: Taps, largest: bool, fill: float, reads: float, out: Array
) -> None:
    """If `data` has more channels than `out`, each cell of each output channel has a plane of its own.

    `reads` is how many pixels the cells of all regions read in one channel.
    """
    regions, channels, height, _ = out.shape
    planes, flag = data.reshape(*data.shape[:2], -1), stop_flag()
    lines = regions * height
    spread(
        -(-channels // _PLANES_AT_ONCE) * lines,
        3 * reads / lines + 5 * out.shape[3],
        lambda first, last: _pool_lines(
            planes, data.shape[3], images, *rows, *columns, largest, fill, first, last, flag, out
        ),
    )


@kernel
def _pool_lines(
    data: Floats3,
    width: int,
    images: Longs1,
    row_edges: Longs2,
    row_pixels: Longs1,
    row_weights: Floats1,
    column_edges: Longs2,
    column_pixels: Longs1,
    column_weights: Floats1,
    largest: bool,
    fill: Single,
    first: int,
    last: int,
    flag: Bytes1,
    out: Out[Floats4],
) -> None:
    """A line is one row of cells of one region, in a few channels."""
    regions, channels, rows, columns = out.shape
    step = data.shape[1] // channels
    for line in range(first, last):
        group, rest = divmod(line, regions * rows)
        region, row = divmod(rest, rows)
        channel, planes = group * _PLANES_AT_ONCE, data[images[region]]
        count = min(channels - channel, _PLANES_AT_ONCE)
        down = bin_of(row_edges[region], row_pixels, row_weights, row)
        for column in range(columns):
            if stopped(flag):
                return
            across = bin_of(column_edges[region], column_pixels, column_weights, column)
            plane = channel * step + (row * columns + column if step > 1 else 0)
            if len(down[0]) == 0 or len(across[0]) == 0:
                cells = fill, fill, fill, fill
            elif largest:
                cells = _pool_cell(planes, plane, step, count, width, down, across, True)
            elif len(down[0]) == len(across[0]) == 2:
                # One sample between four pixels. Lengths that the compiler knows let it drop the loops.
                two_down, two_across = (down[0][:2], down[1]), (across[0][:2], across[1])
                cells = _pool_cell(planes, plane, step, count, width, two_down, two_across, False)
            else:
                cells = _pool_cell(planes, plane, step, count, width, down, across, False)
            for offset in range(_PLANES_AT_ONCE):
                if offset < count:
                    out[np.uint64(region), np.uint64(channel + offset), np.uint64(row), column] = cells[offset]


@routine
def bin_of(edges: Array, pixels: Array, weights: Array, number: int) -> Bin:
    first, end = np.uint64(edges[number]), np.uint64(edges[number + 1])
    return pixels[first:end], weights[first:end]


@routine
def _pool_cell(
    planes: Array, plane: int, step: int, count: int, width: int, down: Bin, across: Bin, largest: bool
) -> tuple[Single, Single, Single, Single]:
    """One cell on each of `count` planes that are `step` apart. The four sums share the taps and overlap in time."""
    first, second = planes[np.uint64(plane)], planes[np.uint64(plane + step * min(1, count - 1))]
    third, fourth = planes[np.uint64(plane + step * min(2, count - 1))], planes[np.uint64(plane + step * (count - 1))]
    a = b = c = d = np.float32(-np.inf if largest else 0)
    for row in range(len(down[0])):
        for column in range(len(across[0])):
            at, weight = np.uint64(down[0][row] * width + across[0][column]), down[1][row] * across[1][column]
            a, b = fold(a, first[at], weight, largest), fold(b, second[at], weight, largest)
            c, d = fold(c, third[at], weight, largest), fold(d, fourth[at], weight, largest)
    return a, b, c, d


@routine
def fold(total: Single, value: Single, weight: Single, largest: bool) -> Single:
    """Takes one more tap into a cell. A maximum passes over NaN."""
    if largest:
        return value if value > total else total
    return total + weight * value
