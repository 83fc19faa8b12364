"""The means and maxima of adaptive windows, in tensors [N, C, ...] that are not empty.

An output row is made in two steps: the input rows of its window fold into one, with vector instructions, and that row
folds into cells. Windows never cross planes, even with all planes stacked into one, so that is how kernels see them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Doubles2, Floats1, Floats2, Out
from tensorpier_server.ops.kernels.kernel import kernel, routine, summing_kernel
from tensorpier_server.ops.kernels.threads import spread

# A place on an axis: whole pixels, and parts of which a pixel has as many as the axis has cells.
Edge = tuple[int, int]

_RUN = 1024


def write_means(x: Array, means: Array) -> None:
    if math.prod(means.shape[2:]) == 1:
        lanes, flat = x.reshape(means.size, -1), means.reshape(-1)
        nanoseconds = 5 + 0.07 * lanes.shape[1]
        spread(len(lanes), nanoseconds, lambda first, last: _lane_means(lanes[first:last], flat[first:last]))
    elif x.ndim == 5:
        _write_volume_means(x, means)
    else:
        zeros = np.zeros(x.shape[3], np.float32)

        def pool(rows: Array, edge: Edge, cells: int, out: Array) -> None:
            _means(rows, *edge, cells, zeros, np.empty((min(len(out), 4), len(zeros))), out)

        _pool_planes(pool, 0.3, x, [means])


def write_maxima(x: Array, outputs: list[Array]) -> None:
    """`outputs` are the maxima and, if there are two, their indices."""
    lowest = np.full(x.shape[3], -np.inf, np.float32)

    def pool(rows: Array, edge: Edge, cells: int, out: Array, indices: Array | None = None) -> None:
        _maxima(rows, *edge, cells, lowest, np.empty((min(len(out), 4), len(lowest)), np.float32), out)
        if indices is not None:
            _find_maxima(rows, *edge, cells, x.shape[2], out, indices)

    _pool_planes(pool, 0.3 if len(outputs) == 1 else 1, x, outputs)


def _write_volume_means(x: Array, means: Array) -> None:
    """Pools the depth and its slices one after the other, in the order that leaves less in between."""
    depth, plane = x.shape[2], x.shape[3:]
    out_depth, out_plane = means.shape[2], means.shape[3:]

    def pool_slices(source: Array, target: Array) -> None:
        write_means(source.reshape(1, -1, *plane), target.reshape(1, -1, *out_plane))

    def pool_depth(source: Array, target: Array) -> None:
        write_means(source.reshape(*source.shape[:3], -1), target.reshape(*target.shape[:3], -1))

    if depth == out_depth:
        pool_slices(x, means)
    elif out_depth * math.prod(plane) <= depth * math.prod(out_plane):
        between = np.empty((*means.shape[:3], *plane), np.float32)
        pool_depth(x, between)
        pool_slices(between, means)
    else:
        between = np.empty((*x.shape[:3], *out_plane), np.float32)
        pool_slices(x, between)
        pool_depth(between, means)


def _pool_planes(pool: Callable[..., None], nanoseconds_a_pixel: float, x: Array, outputs: list[Array]) -> None:
    """Calls `pool(stacked input rows, top edge, output rows in all, *some rows of the outputs)`."""
    shape = outputs[0].shape
    for axis in (2, 3):
        # Such windows repeat, and to pool each again would take quadratic time where the other axis shrinks.
        if shape[axis] > 2 * x.shape[axis]:
            distinct_shape = (*shape[:axis], 2 * x.shape[axis] - 1, *shape[axis + 1 :])
            distinct = [np.empty(distinct_shape, np.float32) for _ in outputs]
            _pool_planes(pool, nanoseconds_a_pixel, x, distinct)
            for source, output in zip(distinct, outputs, strict=True):
                _repeat_windows(source.swapaxes(axis, 3), x.shape[axis], output.swapaxes(axis, 3))
            return
    rows, *stacked = (array.reshape(-1, array.shape[3]) for array in (x, *outputs))
    cells = len(stacked[0])

    def pool_rows(first: int, last: int) -> None:
        pool(rows, divmod(first * len(rows), cells), cells, *(array[first:last] for array in stacked))

    spread(cells, 10 + shape[3] + nanoseconds_a_pixel * x.size / cells, pool_rows)


def _repeat_windows(distinct: Array, pixels: int, output: Array) -> None:
    """Along the last axis, the cells of `distinct` cover pixel 0, pixels 0 and 1, pixel 1, and so on."""
    cells = output.shape[-1]

    def repeat(first: int, last: int) -> None:
        edges = np.arange(first, last + 1) * pixels
        output[..., first:last] = distinct[..., edges[:-1] // cells + (edges[1:] - 1) // cells]

    spread(cells, 10 + output.size / cells, repeat)


@summing_kernel
def _lane_means(lanes: Floats2, means: Out[Floats1]) -> None:
    for position in range(len(lanes)):
        lane, total = lanes[position], np.float64(0)
        # Short runs add up quickly and well enough in float32. The whole lane would drift.
        for start in range(0, len(lane), _RUN):
            subtotal = np.float32(0)
            for i in range(np.uint64(start), np.uint64(min(start + _RUN, len(lane)))):
                subtotal += lane[i]
            total += subtotal
        means[position] = total / len(lane)


@kernel
def _means(
    x: Floats2, top: int, parts: int, cells: int, zeros: Floats1, folds: Out[Doubles2], out: Out[Floats2]
) -> None:
    _pool(x, (top, parts), cells, zeros, folds, out, True)


@kernel
def _maxima(
    x: Floats2, top: int, parts: int, cells: int, lowest: Floats1, folds: Out[Floats2], out: Out[Floats2]
) -> None:
    _pool(x, (top, parts), cells, lowest, folds, out, False)


@routine
def _pool(x: Array, edge: Edge, cells: int, neutral: Array, folds: Array, out: Array, average: bool) -> None:
    """`neutral` is a row that changes nothing when it is folded in."""
    step = divmod(len(x), cells)
    for first in range(0, len(out), 4):
        batch = out[first : first + 4]
        for row in range(len(batch)):
            top, bottom, edge = _next_window(edge, step, cells)
            _fold_rows(x[top:bottom], neutral, folds[row], average)
        if out.shape[1] == x.shape[1]:
            for row in range(len(batch)):
                for i in range(out.shape[1]):
                    batch[row, i] = folds[row, i]
        else:
            _fold_columns(folds, batch, average)


@routine
def _fold_rows(rows: Array, neutral: Array, fold: Array, average: bool) -> None:
    # Rows tend to be short, so eight share the cost of starting a loop.
    for row in range(0, len(rows), 8):
        upper, lower = _four_rows(rows, row, neutral), _four_rows(rows, row + 4, neutral)
        for i in range(len(fold)):
            eight = _folded(_fold_four(upper, i, average), _fold_four(lower, i, average), average)
            share = eight * (1 / len(rows)) if average else eight
            fold[i] = _folded(fold[i], share, average) if row else share


@routine
def _four_rows(rows: Array, row: int, neutral: Array) -> tuple[Array, ...]:
    return (
        rows[np.uint64(row)] if row < len(rows) else neutral,
        rows[np.uint64(row + 1)] if row + 1 < len(rows) else neutral,
        rows[np.uint64(row + 2)] if row + 2 < len(rows) else neutral,
        rows[np.uint64(row + 3)] if row + 3 < len(rows) else neutral,
    )


@routine
def _fold_four(rows: tuple[Array, ...], i: int, average: bool) -> Any:
    return _folded(_folded(rows[0][i], rows[1][i], average), _folded(rows[2][i], rows[3][i], average), average)


@routine
def _fold_columns(folds: Array, batch: Array, average: bool) -> None:
    """Windows tend to be narrow, so four rows share each loop. In a shorter batch, the last row fills in."""
    second, third, last = min(1, len(batch) - 1), min(2, len(batch) - 1), len(batch) - 1
    a, b, c, d = folds[0], folds[second], folds[third], folds[last]
    to_a, to_b, to_c, to_d = batch[0], batch[second], batch[third], batch[last]
    step, edge = divmod(len(a), len(to_a)), (0, 0)
    for cell in range(len(to_a)):
        left, right, edge = _next_window(edge, step, len(to_a))
        start = np.uint64(left)
        of_a, of_b, of_c, of_d = a[start], b[start], c[start], d[start]
        for i in range(np.uint64(left + 1), np.uint64(right)):
            of_a, of_b = _folded(of_a, a[i], average), _folded(of_b, b[i], average)
            of_c, of_d = _folded(of_c, c[i], average), _folded(of_d, d[i], average)
        share = 1 / (right - left) if average else 1.0
        to_a[cell], to_b[cell], to_c[cell], to_d[cell] = of_a * share, of_b * share, of_c * share, of_d * share


@routine
def _folded(a: Any, b: Any, average: bool) -> Any:
    return a + b if average else (a if a > b else b)


@kernel
def _find_maxima(
    x: Floats2, top: int, parts: int, cells: int, height: int, maxima: Floats2, indices: Out[Floats2]
) -> None:
    width, across = x.shape[1], maxima.shape[1]
    row_step, column_step, row_edge = divmod(len(x), cells), divmod(width, across), (top, parts)
    for row in range(len(maxima)):
        top, bottom, row_edge = _next_window(row_edge, row_step, cells)
        start, column_edge = top % height * width, (0, 0)
        for cell in range(across):
            left, right, column_edge = _next_window(column_edge, column_step, across)
            indices[row, cell] = start + _first_reaching(maxima[row, cell], x[top:bottom], left, right)


@routine
def _first_reaching(value: np.float32, rows: Array, left: int, right: int) -> int:
    """The flat position in `rows` of the window's first pixel that is not below the value."""
    for row in range(len(rows)):
        for column in range(np.uint64(left), np.uint64(right)):
            if not rows[row, column] < value:
                return int(row * rows.shape[1] + np.int64(column))
    return left


@routine
def _next_window(edge: Edge, step: Edge, cells: int) -> tuple[int, int, Edge]:
    """The range of pixels from `edge` to the next one, and that next edge."""
    pixel, parts = edge[0] + step[0], edge[1] + step[1]
    if parts >= cells:
        pixel, parts = pixel + 1, parts - cells
    return edge[0], pixel + (parts > 0), (pixel, parts)
