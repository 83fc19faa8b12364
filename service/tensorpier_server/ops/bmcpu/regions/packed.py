"""Pooling from a channels-last copy of the pixels that the regions touch, which makes each tap a vector operation."""

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.regions.planar import Bin, bin_of, larger
from tensorpier_server.ops.bmcpu.regions.taps import Taps
from tensorpier_server.ops.kernels.arguments import (
    Bytes1,
    Bytes2,
    Floats1,
    Floats2,
    Floats3,
    Longs1,
    Longs2,
    Longs3,
    Out,
    Single,
)
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine, summing_kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import stop_flag

_FLOATS_PER_LINE = 16
_PIXELS_PER_TILE = 256
_CELLS_PER_TILE = 64
_MOVED_AT_ONCE = 8


def touched_pixels(data: Array, images: Array, rows: Taps, columns: Taps) -> Array:
    """Ascending flat positions in [N, H, W] that include all that the taps read."""
    count, _, height, width = data.shape
    marks = np.zeros((count * height, width), np.uint8)
    _mark(images * height, rows.edges, rows.pixels, columns.edges, columns.pixels, marks)
    return np.flatnonzero(marks.view(bool))


def pool_packed(
    data: Array,
    touched: Array,
    images: Array,
    rows: Taps,
    columns: Taps,
    largest: bool,
    fill: float,
    reads: float,
    out: Array,
) -> None:
    count, channels, height, width = data.shape
    # Slot 0 changes no cell, and makes up the number where a cell's taps run out.
    packed = _channel_rows(len(touched) + 1, channels)
    packed[0] = -np.inf if largest else 0
    slots = np.empty((count, height, width), np.int64)
    slots.reshape(-1)[touched] = np.arange(1, len(packed))
    sources = touched + touched // (height * width) * ((channels - 1) * height * width)
    spread(
        len(touched),
        channels,
        lambda first, last: _pack(data.reshape(-1), height * width, channels, sources[first:last], packed[first + 1 :]),
    )

    cells, flag = out.reshape(len(out), channels, -1), stop_flag()
    tiles = len(out) * -(-cells.shape[2] // _CELLS_PER_TILE)

    def pool_tiles(first: int, last: int) -> None:
        tile = _channel_rows(min(cells.shape[2], _CELLS_PER_TILE), channels)
        _pool_tiles(packed, slots, images, *rows, *columns, largest, fill, first, last, flag, tile, cells)

    spread(tiles, (reads * channels / 16 + out.size / 2) / tiles, pool_tiles)


def _channel_rows(count: int, channels: int) -> Array:
    """Rows that start on cache lines, and span an odd number of them so that they do not crowd a few cache sets."""
    stride = (-(-channels // _FLOATS_PER_LINE) | 1) * _FLOATS_PER_LINE
    memory = np.empty(count * stride + _FLOATS_PER_LINE, np.float32)
    skipped = -memory.ctypes.data // memory.itemsize % _FLOATS_PER_LINE
    return memory[skipped : skipped + count * stride].reshape(count, stride)


@kernel
def _mark(
    tops: Longs1, row_edges: Longs2, rows: Longs1, column_edges: Longs2, columns: Longs1, marks: Out[Bytes2]
) -> None:
    for region in range(len(tops)):
        left, right = marks.shape[1], 0
        for tap in range(column_edges[region, 0], column_edges[region, -1]):
            left, right = min(left, columns[tap]), max(right, columns[tap] + 1)
        for tap in range(row_edges[region, 0], row_edges[region, -1]):
            span = marks[tops[region] + rows[tap], left:right]
            for column in range(len(span)):
                span[column] = 1


@kernel
def _pack(data: Floats1, plane_size: int, channels: int, sources: Longs1, packed: Out[Floats2]) -> None:
    for first in range(0, len(sources), _PIXELS_PER_TILE):
        some, rows = sources[first : first + _PIXELS_PER_TILE], packed[first:]
        for start in range(0, channels, _MOVED_AT_ONCE):
            # The last group overlaps the one before it.
            channel = min(start, channels - _MOVED_AT_ONCE)
            for pixel in range(len(some)):
                for offset in range(_MOVED_AT_ONCE):
                    source = np.uint64(some[pixel] + (channel + offset) * plane_size)
                    rows[pixel, np.uint64(channel + offset)] = data[source]


@summing_kernel
def _pool_tiles(
    packed: Floats2,
    slots: Longs3,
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
    tile: Out[Floats2],
    out: Out[Floats3],
) -> None:
    """A tile is a run of one region's cells. It is pooled with channels last, and then turned into the output."""
    _, channels, cells = out.shape
    tiles_per_region = -(-cells // len(tile))
    for number in range(first, last):
        region, part = divmod(number, tiles_per_region)
        first_cell = part * len(tile)
        count = min(len(tile), cells - first_cell)
        for cell in range(count):
            if stopped(flag):
                return
            row, column = divmod(first_cell + cell, column_edges.shape[1] - 1)
            down = bin_of(row_edges[region], row_pixels, row_weights, row)
            across = bin_of(column_edges[region], column_pixels, column_weights, column)
            _pool_cell(packed, slots[images[region]], down, across, largest, fill, tile[cell, :channels])
        _unpack(tile[:count], first_cell, out[region])


@routine
def _pool_cell(packed: Array, slots: Array, down: Bin, across: Bin, largest: bool, fill: Single, cell: Array) -> None:
    taps = len(down[0]) * len(across[0])
    if taps == 0:
        for channel in range(len(cell)):
            cell[channel] = fill
    row = column = 0
    for tap in range(0, taps, 4):
        a, a_weight, row, column = _next_tap(packed, slots, down, across, row, column)
        b, b_weight, row, column = _next_tap(packed, slots, down, across, row, column)
        c, c_weight, row, column = _next_tap(packed, slots, down, across, row, column)
        d, d_weight, row, column = _next_tap(packed, slots, down, across, row, column)
        if largest:
            for i in range(len(cell)):
                best = cell[i] if tap else np.float32(-np.inf)
                cell[i] = larger(larger(larger(larger(best, a[i]), b[i]), c[i]), d[i])
        else:
            for i in range(len(cell)):
                total = cell[i] if tap else np.float32(0)
                cell[i] = total + a_weight * a[i] + b_weight * b[i] + c_weight * c[i] + d_weight * d[i]


@routine
def _next_tap(
    packed: Array, slots: Array, down: Bin, across: Bin, row: int, column: int
) -> tuple[Array, Single, int, int]:
    """The channels and the weight of one of a cell's taps, and the row and column of the one that follows."""
    slot, weight = 0, np.float32(0)
    if row < len(down[0]):
        y, x = np.uint64(row), np.uint64(column)
        slot, weight = slots[np.uint64(down[0][y]), np.uint64(across[0][x])], down[1][y] * across[1][x]
    wraps = column + 1 == len(across[0])
    return packed[np.uint64(slot)], weight, row + wraps, 0 if wraps else column + 1


@routine
def _unpack(tile: Array, first_cell: int, out: Array) -> None:
    channels = len(out)
    for start in range(0, channels, _MOVED_AT_ONCE):
        channel = min(start, channels - _MOVED_AT_ONCE)
        for cell in range(len(tile)):
            for offset in range(_MOVED_AT_ONCE):
                out[np.uint64(channel + offset), np.uint64(first_cell + cell)] = tile[cell, np.uint64(channel + offset)]
