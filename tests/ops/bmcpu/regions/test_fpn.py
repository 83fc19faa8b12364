import math

import numpy as np

from tests.ops.bmcpu.regions.drawing import CHANNELS, F32, aligned_cells, draw_grid, draw_maps
from tests.ops.calls import OPS, run, zeros
from tests.ops.spoiling import pick

DISTRIBUTE = "distribute_fpn_proposals"


def draw_levels(rng, most):
    lowest = int(rng.integers(-1, 4))
    return {
        "roi_canonical_scale": pick(rng, [4, 7]),
        "roi_canonical_level": lowest + int(rng.integers(-1, 4)),
        "roi_min_level": lowest,
        "roi_max_level": lowest + int(rng.integers(most)),
        "legacy_plus_one": pick(rng, [False, True]),
    }


def draw_boxes(rng, count):
    """The rois, and the same as a caller may give them. Whole sides meet the borders between levels exactly."""
    low = rng.integers(-4, 12, (count, 2))
    sides = rng.choice([0, 1, 2, 3, 4, 7, 8, 14, 16, *rng.uniform(0, 20, 3)], (count, 2))
    sides[rng.random(count) < 0.1] = -3
    rois = F32(np.column_stack([rng.integers(2, size=count), low, low + sides]))
    if rng.random() < 0.3:
        rois[:, 0] = 0
        return rois, rois[:, 1:]
    return rois, rois


def by_level(rois, roi_canonical_scale, roi_canonical_level, roi_min_level, roi_max_level, legacy_plus_one):
    """The rows of each level, and where each row went."""
    rows = {level: [] for level in range(roi_min_level, roi_max_level + 1)}
    for row, (_, x1, y1, x2, y2) in enumerate(rois.tolist()):
        side = math.sqrt((x2 - x1 + legacy_plus_one) * (y2 - y1 + legacy_plus_one))
        level = math.floor(roi_canonical_level + math.log2(side / roi_canonical_scale + 1e-6))
        rows[min(max(level, roi_min_level), roi_max_level)].append(row)
    order = [row for level in rows.values() for row in level]
    return list(rows.values()), np.int32([order.index(row) for row in range(len(rois))])


def test_regions_go_to_their_levels_in_order():
    for rng in map(np.random.default_rng, range(200)):
        (rois, given), params = draw_boxes(rng, pick(rng, [0, 1, 9, 100])), draw_levels(rng, 7)
        levels, restore = by_level(rois, **params)
        due = [*(rois[rows] for rows in levels), restore]
        for got, each in zip(run(DISTRIBUTE, [given], **params), due, strict=True):
            np.testing.assert_array_equal(got, each, strict=True)


def test_each_region_is_pooled_from_the_map_of_its_level():
    for rng in map(np.random.default_rng, range(100)):
        (rois, given), dfp = draw_boxes(rng, rng.integers(10)), draw_levels(rng, 4)
        grid, channels = draw_grid(rng), pick(rng, CHANNELS)
        maps = [draw_maps(rng, channels) for _ in range(4)]
        settings = [(pick(rng, [1, 0.5, 0.3]), int(rng.integers(-1, 4)), pick(rng, [False, True])) for _ in maps]
        names = "pooled_height", "pooled_width", "spatial_scale", "sampling_ratio", "align"
        ra = [dict(zip(names, (*grid, *each), strict=True)) for each in settings]

        features, restore = run("distribute_fpn_proposals_roi_align_concat", [given, *maps], dfp=dfp, ra=ra)

        levels, due_restore = by_level(rois, **dfp)
        due = zeros(len(rois), channels, *grid)
        for rows, data, (scale, ratio, align) in zip(levels, maps, settings, strict=False):
            for row in rows:
                image, x1, y1, x2, y2 = rois[row]
                origin = F32([y1, x1]) * F32(scale) - F32(0.5 * align)
                extents = np.maximum(F32([y2 - y1, x2 - x1]) * F32(scale), -np.inf if align else 1)
                due[due_restore[row]] = aligned_cells(data[int(image)], *origin, *extents, grid, ratio)
        np.testing.assert_array_equal(restore, due_restore, strict=True)
        np.testing.assert_allclose(features, due, atol=1e-5, strict=True)


def test_nan_goes_to_the_lowest_level_and_infinity_to_the_highest():
    *levels, restore = run(DISTRIBUTE, [F32([[0, 0, np.inf, np.inf], [0, 0, np.nan, 9]])])
    assert ([len(level) for level in levels], restore.tolist()) == ([1, 0, 0, 1], [1, 0])


def test_outputs_are_named_after_their_levels():
    op = OPS.find(DISTRIBUTE)
    assert op.output_names(1, op.parse_params({"roi_max_level": 3})) == ["rois_fpn2", "rois_fpn3", "restore"]
