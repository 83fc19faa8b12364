"""ROI align. Bilinear sampling is separable, so a region is reduced along one axis and then along the other."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.bilinear import Bins, Taps

_TAPS_PER_PASS = 1 << 18
_MOST_BINS_PER_PASS = 256


def roi_align(data: Array, images: Array, rows: Bins, columns: Bins) -> Array:
    """Float32 [R, C, rows, columns]: the mean of each bin of each region, on its image of data [N, C, H, W]."""
    pooled = np.zeros((len(images), data.shape[1], rows.count, columns.count), np.float32)
    if pooled.size == 0 or data.size == 0:
        return pooled
    # With channels last, every tap is one contiguous run.
    planes = np.ascontiguousarray(np.moveaxis(data, 1, -1), np.float32)
    cells = np.moveaxis(pooled, 1, -1)
    for regions, row_bins, column_bins in _passes(len(images), rows, columns):
        all_taps = rows.taps(regions, row_bins), columns.taps(regions, column_bins)
        for region_cells, image, down, across in zip(cells[regions], images[regions], *all_taps, strict=True):
            if down and across:
                region_cells[down.bins, across.bins] = _pool(planes[image, down.window, across.window], down, across)
    return pooled


def _passes(region_count: int, rows: Bins, columns: Bins) -> Iterator[tuple[slice, range, range]]:
    """Runs of regions, row bins and column bins whose taps are few enough to hold at once."""
    (row_runs, row_taps), (column_runs, column_taps) = _bin_runs(rows), _bin_runs(columns)
    step = max(1, _TAPS_PER_PASS // max(row_taps, column_taps))
    for first, row_bins, column_bins in product(range(0, region_count, step), row_runs, column_runs):
        yield slice(first, first + step), row_bins, column_bins


def _bin_runs(bins: Bins) -> tuple[list[range], int]:
    """The bins in runs, and the most taps that one region has in a run."""
    taps = bins.most_taps()
    step = max(1, min(bins.count, _MOST_BINS_PER_PASS, _TAPS_PER_PASS // taps))
    return [range(first, min(first + step, bins.count)) for first in range(0, bins.count, step)], step * taps


def _pool(window: Array, down: Taps, across: Taps) -> Array:
    """Window [h, w, C] as cells [rows, columns, C]. The cheaper axis goes first, which bounds what lies between."""
    height, width, _ = window.shape
    if down.pixels.size * width <= across.pixels.size * height:
        return _blend(_blend(window, down).swapaxes(0, 1), across).swapaxes(0, 1)
    return _blend(_blend(window.swapaxes(0, 1), across).swapaxes(0, 1), down)


def _blend(lines: Array, taps: Taps) -> Array:
    """Lines [pixels, ...] as their weighted sums [bins, ...]."""
    tapped = lines[taps.pixels]
    # A weight of zero would not keep out a NaN or an infinity that no sample touches.
    tapped[taps.weights == 0] = 0
    sums: Array = taps.weights[:, None] @ tapped.reshape(*taps.pixels.shape, -1)
    return sums.reshape(-1, *lines.shape[1:])
