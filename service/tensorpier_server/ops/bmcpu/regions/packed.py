"""Pooling from a channels-last copy of the pixels that the regions touch, which makes each tap a vector operation."""

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.regions.planar import Bin, bin_of, fold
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
FEWEST_CHANNELS = _FLOATS_PER_LINE

_PIXELS_PER_TILE = 256
_CELLS_PER_TILE = 256
_FLOATS_PER_TILE = 1 << 15
# What the compiled loop over channels takes at a time.
_FLOATS_PER_STEP = 32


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
    """`data` has at least FEWEST_CHANNELS. Each touched pixel gets a slot, which is its row in the copy."""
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
    tile_cells = min(cells.shape[2], _CELLS_PER_TILE)
    tile_channels = min(channels, _FLOATS_PER_TILE // tile_cells // _FLOATS_PER_STEP * _FLOATS_PER_STEP)
    tiles = -(-channels // tile_channels) * len(out) * -(-cells.shape[2] // tile_cells)

    def pool_tiles(first: int, last: int) -> None:
        tile = _channel_rows(tile_cells, tile_channels)
        _pool_tiles(
            packed, slots, images, *rows, *columns, largest, fill, tile_channels, first, last, flag, tile, cells
        )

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
    """`sources` are flat positions in channel 0. Each step fills one cache line of `packed`."""
    for first in range(0, len(sources), _PIXELS_PER_TILE):
        some, rows = sources[first : first + _PIXELS_PER_TILE], packed[first:]
        for start in range(0, channels, _FLOATS_PER_LINE):
            # The last group overlaps the one before it.
            channel = min(start, channels - _FLOATS_PER_LINE)
            for pixel in range(len(some)):
                for offset in range(_FLOATS_PER_LINE):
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
    tile_channels: int,
    first: int,
    last: int,
    flag: Bytes1,
    tile: Out[Floats2],
    out: Out[Floats3],
) -> None:
    """A tile is a run of one region's cells in a run of channels. It is pooled with channels last, then turned."""
    regions, channels, cells = out.shape
    parts = -(-cells // len(tile))
    for number in range(first, last):
        block, rest = divmod(number, regions * parts)
        region, first_cell, channel = rest // parts, rest % parts * len(tile), block * tile_channels
        count, depth = min(len(tile), cells - first_cell), min(tile_channels, channels - channel)
        row, column = divmod(first_cell, column_edges.shape[1] - 1)
        for cell in range(count):
            if stopped(flag):
                return
            down = bin_of(row_edges[region], row_pixels, row_weights, row)
            across = bin_of(column_edges[region], column_pixels, column_weights, column)
            _pool_cell(packed, channel, slots[images[region]], down, across, largest, fill, tile[cell, :depth])
            row, column = _advance(row, column, column_edges.shape[1] - 1)
        for offset in range(depth):
            run = out[region, channel + offset, first_cell : first_cell + count]
            for cell in range(count):
                run[cell] = tile[cell, offset]


@routine
def _pool_cell(
    packed: Array, channel: int, slots: Array, down: Bin, across: Bin, largest: bool, fill: Single, cell: Array
) -> None:
    """Fills `cell` from `channel` on, with four taps in each pass over it."""
    taps = len(down[0]) * len(across[0])
    initial = packed[0, 0] if taps else fill
    for i in range(len(cell)):
        cell[i] = initial
    row = column = 0
    for _ in range(0, taps, 4):
        a, a_weight, row, column = _next_tap(slots, down, across, row, column)
        b, b_weight, row, column = _next_tap(slots, down, across, row, column)
        c, c_weight, row, column = _next_tap(slots, down, across, row, column)
        d, d_weight, row, column = _next_tap(slots, down, across, row, column)
        for i in range(len(cell)):
            at = np.uint64(channel + i)
            total = fold(fold(cell[i], packed[a, at], a_weight, largest), packed[b, at], b_weight, largest)
            cell[i] = fold(fold(total, packed[c, at], c_weight, largest), packed[d, at], d_weight, largest)


@routine
def _next_tap(slots: Array, down: Bin, across: Bin, row: int, column: int) -> tuple[np.uint64, Single, int, int]:
    """The slot and the weight of one of a cell's taps, and the row and column of the one that follows."""
    slot, weight = 0, np.float32(0)
    if row < len(down[0]):
        y, x = np.uint64(row), np.uint64(column)
        slot, weight = slots[np.uint64(down[0][y]), np.uint64(across[0][x])], down[1][y] * across[1][x]
    row, column = _advance(row, column, len(across[0]))
    return np.uint64(slot), weight, row, column


@routine
def _advance(row: int, column: int, columns: int) -> tuple[int, int]:
    return (row + 1, 0) if column + 1 == columns else (row, column + 1)
