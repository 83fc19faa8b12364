import math

import numpy as np
import pytest

from tests.ops.bmcpu.regions.drawing import BOTH_LAYOUTS, F32, draw_grid, draw_maps, draw_rois, round_half_away
from tests.ops.calls import run, zeros
from tests.ops.spoiling import pick


def pooled(data, rois, rows, columns, **params):
    return run("roi_pooling", [data, F32(rois)], pooled_height=rows, pooled_width=columns, **params)[0]


def bins_along(low, high, bins):
    start = round_half_away(low)
    size = F32(max(round_half_away(high) - start + 1, 1)) / F32(bins)
    edges = [(math.floor(F32(p) * size), math.ceil(F32(p + 1) * size)) for p in range(bins)]
    return [slice(max(start + first, 0), max(start + end, 0)) for first, end in edges]


def bin_by_bin(data, rois, grid, scale):
    cells = zeros(len(rois), data.shape[1], *grid)
    for number, roi in enumerate(rois):
        x1, y1, x2, y2 = roi[1:] * F32(scale)
        for p, rows in enumerate(bins_along(y1, y2, grid[0])):
            for q, columns in enumerate(bins_along(x1, x2, grid[1])):
                if (window := data[int(roi[0]), :, rows, columns]).size:
                    cells[number, :, p, q] = window.max(axis=(1, 2))
    return cells


def test_it_agrees_with_one_maximum_at_a_time():
    for rng in map(np.random.default_rng, range(300)):
        data, rois, grid, scale = draw_maps(rng), draw_rois(rng), draw_grid(rng), pick(rng, [1, 0.5, 0.3, 2, -1])
        output = pooled(data, pick(rng, [rois, rois[..., None, None]]), *grid, spatial_scale=scale)
        np.testing.assert_array_equal(output, bin_by_bin(data, rois, grid, scale), strict=True)


@pytest.mark.parametrize("channels", [2, 40])
@pytest.mark.parametrize("bins", [7, 11])
def test_float32_decides_the_edges_of_bins(channels, bins):
    data = np.random.default_rng(0).standard_normal((1, channels, 130, 130), F32)
    rois = F32([[0, 1, 2, side, side] for side in range(128)])
    np.testing.assert_array_equal(pooled(data, rois, bins, bins), bin_by_bin(data, rois, (bins, bins), 1))


@pytest.mark.parametrize("channels", BOTH_LAYOUTS)
def test_nan_is_passed_over_and_infinities_are_values(channels):
    data = np.tile(F32([np.nan, -2, -np.inf, -np.inf, np.inf, np.nan]), (1, channels, 1, 1))
    np.testing.assert_array_equal(pooled(data, [[0, 0, 0, 5, 0]] * 9, 1, 3)[0, 0], [[-2, -np.inf, np.inf]])


def test_a_huge_region_reads_only_the_plane():
    cells = pooled(np.arange(12, dtype=F32).reshape(1, 1, 3, 4), [[0, -1e30, -1e30, 1e30, 1e30]], 3, 3)
    np.testing.assert_array_equal(cells[0, 0], [[0, 0, 0], [0, 11, 0], [0, 0, 0]])
