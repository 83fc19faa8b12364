"""ROI align. Bilinear sampling is separable, so a region is reduced along one axis and then along the other."""

from collections.abc import Iterator

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.roi_bins import Bins, Taps
from tensorpier_server.ops.run_context import checkpoint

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
    most_taps = max(min(bins.count, _MOST_BINS_PER_PASS) * bins.most_taps() for bins in (rows, columns))
    regions_per_pass = max(1, _TAPS_PER_PASS // most_taps)
    for first in range(0, len(images), regions_per_pass):
        some = slice(first, first + regions_per_pass)
        _pool_regions(planes, images[some], rows[some], columns[some], cells[some])
    return pooled


def _pool_regions(planes: Array, images: Array, rows: Bins, columns: Bins, cells: Array) -> None:
    for row_taps in _taps_in_passes(rows):
        for column_taps in _taps_in_passes(columns):
            for out, image, down, across in zip(cells, images, row_taps, column_taps, strict=True):
                checkpoint()
                if down and across:
                    out[down.bins, across.bins] = _pool(planes[image, down.window, across.window], down, across)


def _taps_in_passes(bins: Bins) -> Iterator[list[Taps | None]]:
    near, step = bins.near_plane(), _bins_per_pass(bins)
    for first in range(0, len(near), step):
        yield bins.taps(near[first : first + step])


def _bins_per_pass(bins: Bins) -> int:
    return max(1, min(bins.count, _MOST_BINS_PER_PASS, _TAPS_PER_PASS // (len(bins.start) * bins.most_taps())))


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
