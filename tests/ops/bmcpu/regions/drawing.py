"""Seeded maps and regions, and the bilinear sample that the slow versions of the ops are made of."""

import math

import numpy as np

from tests.ops.spoiling import pick

F32 = np.float32
# Few channels are pooled straight from their planes, and many from a channels-last copy.
CHANNELS = [1, 3, 6, 16, 43]
BOTH_LAYOUTS = [1, 16]


def draw_maps(rng, channels=None):
    return rng.standard_normal((2, channels or pick(rng, CHANNELS), *rng.integers(1, 9, 2)), F32)


def draw_grid(rng):
    return rng.integers(1, 5, 2).tolist()


def draw_rois(rng, low=-4, high=12):
    """Halves put samples exactly on the borders of the plane, and make regions of no size."""
    count = rng.integers(7)
    corners = rng.uniform(low, high, (count, 4))
    if rng.random() < 0.6:
        corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    if rng.random() < 0.5:
        corners = np.round(corners * 2) / 2
    return F32(np.column_stack([rng.choice([0, 1, -0.5, 1.9], count), corners]))


def round_half_away(value):
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def bilinear(planes, y, x):
    height, width = planes.shape[-2:]
    y, x = min(max(float(y), 0), height - 1), min(max(float(x), 0), width - 1)
    rows = [(int(y), 1 - y % 1), (math.ceil(y), y % 1)]
    columns = [(int(x), 1 - x % 1), (math.ceil(x), x % 1)]
    return sum(planes[..., row, column] * (down * across) for row, down in rows for column, across in columns)


def aligned_cells(planes, top, left, height, width, grid, ratio):
    """ROI align of one region, sample by sample."""
    cells = np.zeros((len(planes), *grid), F32)
    for p, ys in enumerate(_sample_positions(top, height, grid[0], ratio)):
        for q, xs in enumerate(_sample_positions(left, width, grid[1], ratio)):
            near = [(y, x) for y in ys for x in xs if -1 <= y <= planes.shape[1] and -1 <= x <= planes.shape[2]]
            cells[:, p, q] = sum(bilinear(planes, y, x) / (len(ys) * len(xs)) for y, x in near)
    return cells


def _sample_positions(start, extent, bins, ratio):
    size = F32(extent) / F32(bins)
    count = ratio if ratio > 0 else math.ceil(size)
    return [[start + F32(p) * size + F32(i + 0.5) * size / F32(count) for i in range(count)] for p in range(bins)]
