"""The means and maxima of adaptive windows, in tensors [N, C, ...] that are not empty.

An output row is made in two steps: the input rows of its window fold into one, with vector instructions, and that row
folds into cells. A row with the same window as the one before is copied, so the time is linear in input plus output.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Doubles1, Floats1, Floats2, Floats3, Out
from tensorpier_server.ops.kernels.kernel import kernel, routine, summing_kernel
from tensorpier_server.ops.kernels.threads import spread


def write_means(x: Array, means: Array) -> None:
    if math.prod(means.shape[2:]) == 1:
        lanes, flat = x.reshape(means.size, -1), means.reshape(-1)
        spread(
            len(lanes), 5 + 0.1 * lanes.shape[1], lambda first, last: _lane_means(lanes[first:last], flat[first:last])
        )
    elif x.ndim == 5:
        _write_volume_means(x, means)
    else:
        zeros = np.zeros(x.shape[3], np.float32)
        _spread_rows(_means, x, [means], lambda: (zeros, np.empty(len(zeros))))


def write_maxima(x: Array, maxima: Array) -> None:
    lowest = np.full(x.shape[3], -np.inf, np.float32)
    _spread_rows(_maxima, x, [maxima], lambda: (lowest, np.empty_like(lowest)))


def write_located_maxima(x: Array, maxima: Array, indices: Array) -> None:
    _spread_rows(_located_maxima, x, [maxima, indices], lambda: np.empty((2, x.shape[3]), np.float32))


def _write_volume_means(x: Array, means: Array) -> None:
    """Pools the depth and the planes one after the other, in the order that leaves less in between."""
    depth, plane = x.shape[2], x.shape[3:]
    out_depth, out_plane = means.shape[2], means.shape[3:]

    def pool_planes(source: Array, target: Array) -> None:
        write_means(source.reshape(1, -1, *plane), target.reshape(1, -1, *out_plane))

    def pool_depth(source: Array, target: Array) -> None:
        write_means(source.reshape(*source.shape[:3], -1), target.reshape(*target.shape[:3], -1))

    if depth == out_depth:
        pool_planes(x, means)
    elif out_depth * math.prod(plane) <= depth * math.prod(out_plane):
        between = np.empty((*means.shape[:3], *plane), np.float32)
        pool_depth(x, between)
        pool_planes(between, means)
    else:
        between = np.empty((*x.shape[:3], *out_plane), np.float32)
        pool_planes(x, between)
        pool_depth(between, means)


def _spread_rows(pool: Callable[..., None], x: Array, outputs: list[Array], scratch: Callable[[], Any]) -> None:
    planes, *pooled = (array.reshape(-1, *array.shape[2:]) for array in (x, *outputs))
    rows = len(planes) * pooled[0].shape[1]
    nanoseconds = 20 + (0.15 * x.size + 2 * pooled[0].size) / rows
    spread(rows, nanoseconds, lambda first, last: pool(planes, first, last, *scratch(), *pooled))


@summing_kernel
def _lane_means(lanes: Floats2, means: Out[Floats1]) -> None:
    for position in range(len(lanes)):
        lane, total = lanes[position], 0.0
        for i in range(len(lane)):
            total += lane[i]
        means[position] = total / len(lane)


@summing_kernel
def _means(x: Floats3, first: int, last: int, zeros: Floats1, columns: Out[Doubles1], means: Out[Floats3]) -> None:
    _pool_rows(x, first, last, zeros, columns, means, True)


@kernel
def _maxima(x: Floats3, first: int, last: int, lowest: Floats1, columns: Out[Floats1], maxima: Out[Floats3]) -> None:
    _pool_rows(x, first, last, lowest, columns, maxima, False)


@routine
def _pool_rows(x: Array, first: int, last: int, neutral: Array, columns: Array, out: Array, average: bool) -> None:
    """`neutral` is a row that changes nothing when it is folded in."""
    previous = (-1, 0, 0)
    for number in range(first, last):
        window = plane, top, bottom = _row_window(number, x, out)
        row = number - plane * out.shape[1]
        if window == previous:
            _copy_row_above(out[plane], row)
        else:
            _fold_rows(x[plane], top, bottom, neutral, columns, average)
            _fold_columns(columns, bottom - top, out[plane, row], average)
        previous = window


@routine
def _fold_rows(plane: Array, top: int, bottom: int, neutral: Array, columns: Array, average: bool) -> None:
    # Rows tend to be short, so four share the cost of starting a loop.
    for row in range(top, bottom, 4):
        a = plane[row]
        b = plane[row + 1] if row + 1 < bottom else neutral
        c = plane[row + 2] if row + 2 < bottom else neutral
        d = plane[row + 3] if row + 3 < bottom else neutral
        for i in range(len(columns)):
            four = _folded(_folded(a[i], b[i], average), _folded(c[i], d[i], average), average)
            columns[i] = four if row == top else _folded(columns[i], four, average)


@routine
def _fold_columns(columns: Array, height: int, cells: Array, average: bool) -> None:
    step, edge = divmod(len(columns), len(cells)), (0, 0)
    for cell in range(len(cells)):
        left, right, edge = _next_window(edge, step, len(cells))
        value = columns[left]
        for i in range(left + np.uint64(1), right):
            value = _folded(value, columns[i], average)
        cells[cell] = np.float32(value / (height * np.int64(right - left))) if average else np.float32(value)


@routine
def _folded(a: Any, b: Any, average: bool) -> Any:
    return a + b if average else (a if a > b else b)


@kernel
def _located_maxima(
    x: Floats3,
    first: int,
    last: int,
    best: Out[Floats1],
    starts: Out[Floats1],
    maxima: Out[Floats3],
    indices: Out[Floats3],
) -> None:
    """`best` gets each column's maximum, and `starts` the index at which the row of that maximum starts."""
    width, cells, previous = x.shape[2], maxima.shape[2], (-1, 0, 0)
    step = divmod(width, cells)
    for number in range(first, last):
        window = plane, top, bottom = _row_window(number, x, maxima)
        row = number - plane * maxima.shape[1]
        if window == previous:
            _copy_row_above(maxima[plane], row)
            _copy_row_above(indices[plane], row)
            continue
        previous, edge = window, (0, 0)
        for h in range(top, bottom):
            pixels, start = x[plane, h], np.float32(h * width)
            for w in range(width):
                pixel, value, old_start = pixels[w], best[w], starts[w]
                wins = (pixel > value) | (h == top)
                best[w], starts[w] = pixel if wins else value, start if wins else old_start
        for cell in range(cells):
            left, right, edge = _next_window(edge, step, cells)
            value, index = np.float32(-np.inf), np.float32(np.inf)
            for column in range(left, right):
                value = best[column] if best[column] > value else value
            for column in range(left, right):
                index = min(index, np.float32(np.inf) if best[column] < value else starts[column] + np.float32(column))
            maxima[plane, row, cell], indices[plane, row, cell] = value, index


@routine
def _row_window(number: int, x: Array, out: Array) -> tuple[Any, Any, Any]:
    """The plane and the range of input rows for an output row, which is numbered through all planes."""
    rows = np.uint64(out.shape[1])
    plane, row = np.uint64(number) // rows, np.uint64(number) % rows
    reach, height = row * np.uint64(x.shape[1]), np.uint64(x.shape[1])
    return np.int64(plane), np.int64(reach // rows), np.int64((reach + height + rows - np.uint64(1)) // rows)


@routine
def _next_window(edge: tuple[int, int], step: tuple[int, int], cells: int) -> tuple[Any, Any, tuple[int, int]]:
    """The range of pixels from `edge` to the next, and that edge. Edges and `step` are (pixels, parts in `cells`)."""
    pixel, parts = edge[0] + step[0], edge[1] + step[1]
    if parts >= cells:
        pixel, parts = pixel + 1, parts - cells
    return np.uint64(edge[0]), np.uint64(pixel + (parts > 0)), (pixel, parts)


@routine
def _copy_row_above(plane: Array, row: int) -> None:
    above, cells = plane[row - 1], plane[row]
    for i in range(len(cells)):
        cells[i] = above[i]
