import itertools
from fractions import Fraction

import numpy as np
import pytest

from tests.ops.bmcpu.regions.drawing import F32, bilinear, draw_maps, draw_rois, round_half_away
from tests.ops.calls import run, zeros
from tests.ops.spoiling import pick

OP = "deform_psroipooling"
ONE_PLANE = {"spatial_scale": 1, "output_dim": 1, "group_size": 1, "pooled_size": 1, "no_trans": True}


def kept_samples(low, high, shift, cell, length, params):
    """In exact fractions, so that a sample on the border is on it."""
    low, high, scale = round_half_away(low), round_half_away(high), Fraction(params["spatial_scale"])
    extent, count = max((high + 1 - low) * scale, Fraction(1, 10)), params["sample_per_part"]
    start = low * scale - Fraction(1, 2) + Fraction(float(shift)) * extent
    positions = [start + (cell + Fraction(u, count)) * extent / params["pooled_size"] for u in range(count)]
    return [position for position in positions if -0.5 <= position <= length - 0.5]


def cell_by_cell(data, rois, trans, params):
    channels, groups, side = params["output_dim"], params["group_size"], params["pooled_size"]
    cells = zeros(len(rois), channels, side, side)
    for n, d, r, c in np.ndindex(cells.shape):
        image, x1, y1, x2, y2 = rois[n]
        k = d // (channels // (trans.shape[1] // 2))
        qr, qc = (int(F32(cell) / F32(side) * F32(trans.shape[2])) for cell in (r, c))
        tx, ty = trans[n, 2 * k : 2 * k + 2, qr, qc] * (0 if params["no_trans"] else params["trans_std"])
        plane = data[int(image), (d * groups + r * groups // side) * groups + c * groups // side]
        ys, xs = kept_samples(y1, y2, ty, r, len(plane), params), kept_samples(x1, x2, tx, c, plane.shape[1], params)
        if ys and xs:
            cells[n, d, r, c] = np.mean([bilinear(plane, y, x) for y, x in itertools.product(ys, xs)])
    return cells


def test_it_agrees_with_one_cell_at_a_time():
    for rng in map(np.random.default_rng, range(100)):
        classes, groups, side, samples = rng.integers(1, [3, 4, 5, 5]).tolist()
        params = {
            "spatial_scale": pick(rng, [1, 0.5, 0.375, 0.0625]),
            "output_dim": classes * pick(rng, [1, 2]),
            "group_size": groups,
            "pooled_size": side,
            "part_size": int(rng.integers(6)),
            "sample_per_part": samples,
            "trans_std": pick(rng, [0, 0.1, -0.5]),
            "no_trans": pick(rng, [False, False, True]),
        }
        data, rois = draw_maps(rng, params["output_dim"] * groups**2), draw_rois(rng)
        trans = rng.standard_normal((len(rois), 2 * classes, *[params["part_size"] or side] * 2), F32)
        given = pick(rng, [[], [trans], [F32([np.nan])]]) if params["no_trans"] else [trans]
        [output] = run(OP, [data, rois, *given], **params)
        np.testing.assert_allclose(output, cell_by_cell(data, rois, trans, params), atol=2e-5, strict=True)


def test_many_regions_give_what_each_gives_alone():
    rng = np.random.default_rng(0)
    data, trans = rng.standard_normal((1, 54, 20, 30), F32), rng.standard_normal((200, 6, 5, 5), F32)
    rois = F32(np.column_stack([np.zeros(200), rng.uniform(0, 10, (200, 2)), rng.uniform(10, 30, (200, 2))]))
    params = {"spatial_scale": 1, "output_dim": 6, "group_size": 3, "pooled_size": 5, "trans_std": 0.1}
    alone = [run(OP, [data, rois[[n]], trans[[n]]], **params)[0][0] for n in range(200)]
    np.testing.assert_array_equal(run(OP, [data, rois, trans], **params)[0], alone)


def test_a_nan_that_no_sample_touches_stays_out():
    data = F32([[[[1, 2, 3, np.nan]]]])
    # The samples lie at x = -0.5 and x = 2.
    assert run(OP, [data, F32([[0, 0, 0, 4, 0]])], sample_per_part=2, **ONE_PLANE)[0].item() == 2


@pytest.mark.parametrize("plane", [(0, 5), (2**40, 0)])
def test_empty_planes_give_zeros(plane):
    assert run(OP, [zeros(1, 1, *plane), zeros(1, 5)], **ONE_PLANE)[0].item() == 0
