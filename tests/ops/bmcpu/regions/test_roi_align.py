import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.regions.drawing import BOTH_LAYOUTS, F32, aligned_cells, draw_grid, draw_maps, draw_rois
from tests.ops.calls import check, memory_under, onnxruntime_node, process, refused, run, zeros
from tests.ops.spoiling import FLOATS, NOT_FINITE, pick

OP = "pytorch_roi_align"


def pooled(data, rois, rows=1, columns=1, op=OP, **params):
    return run(op, [data, F32(rois)], pooled_height=rows, pooled_width=columns, **params)[0]


def sample_by_sample(data, rois, grid, spatial_scale, sampling_ratio, align=False):
    cells = zeros(len(rois), data.shape[1], *grid)
    for number, roi in enumerate(rois):
        x1, y1, x2, y2 = roi[1:] * F32(spatial_scale) - F32(0.5 * align)
        extents = (y2 - y1, x2 - x1) if align else (max(y2 - y1, 1), max(x2 - x1, 1))
        if int(roi[0]) >= 0:
            cells[number] = aligned_cells(data[int(roi[0])], y1, x1, *extents, grid, sampling_ratio)
    return cells


def draw_params(rng):
    return {"spatial_scale": pick(rng, [1, 0.5, 0.3, 2, -1]), "sampling_ratio": int(rng.integers(-1, 5))}


def test_pytorch_roi_align_agrees_with_sampling_one_point_at_a_time():
    for rng in map(np.random.default_rng, range(200)):
        data, rois, grid = draw_maps(rng), draw_rois(rng), draw_grid(rng)
        params = draw_params(rng) | {"align": pick(rng, [False, True])}
        due = sample_by_sample(data, rois, grid, **params)
        np.testing.assert_allclose(pooled(data, rois, *grid, **params), due, atol=1e-5, strict=True)


def test_roialign_agrees_with_sampling_one_point_at_a_time():
    for rng in map(np.random.default_rng, range(150)):
        grid, sensitive, params = draw_grid(rng), pick(rng, [0, 1, -3]), draw_params(rng)
        data, rois = draw_maps(rng, grid[0] * grid[1] * pick(rng, [1, 5, 16]) if sensitive else None), draw_rois(rng)
        rois[rng.random(len(rois)) < 0.2, 0] = pick(rng, [-1, -1.5, -1e9])
        if rng.random() < 0.3:
            rois[:, 0], given = 0, rois[:, 1:]
        else:
            given = rois.reshape(rois.shape + (1,) * rng.integers(3))

        output = pooled(data, given, *grid, "roialign", position_sensitive=sensitive, **params)

        due = sample_by_sample(data, rois, grid, **params)
        if sensitive:
            due = np.einsum("rcpqpq->rcpq", due.reshape(len(rois), output.shape[1], *grid, *grid))
        np.testing.assert_allclose(output, due, atol=1e-5, strict=True)


def test_many_samples_in_a_bin_weigh_as_they_do_one_by_one():
    for rng in map(np.random.default_rng, range(40)):
        data, rois = draw_maps(rng, 1), draw_rois(rng, -40, 40)[:2]
        params = {"spatial_scale": 1, "sampling_ratio": pick(rng, [0, 33, 40, 64]), "align": True}
        due = sample_by_sample(data, rois, (1, 2), **params)
        np.testing.assert_allclose(pooled(data, rois, 1, 2, **params), due, atol=1e-6)


@pytest.mark.parametrize(
    ("count", "channels", "rows", "ratio"),
    [
        (40, 3, 7, 2),
        (60, 700, 7, 0),
        (5, 3, 3, 100),
        (300, 3, 300, 0),
        (9, 150, 70, 1),
        (9000, 16, 2, 1),
        (1, 64, 2, 1),
    ],
)
def test_roi_align_agrees_with_onnxruntime(count, channels, rows, ratio):
    rng = np.random.default_rng(1)
    data = rng.standard_normal((2, channels, 50, 68), F32)
    images = rng.integers(2, size=count)
    corners = np.sort(rng.uniform(-40, 300, (count, 2, 2)), axis=1).reshape(-1, 4).astype(F32)
    params = {"spatial_scale": 0.25, "sampling_ratio": ratio}

    output = pooled(data, np.column_stack([images, corners]), rows, 5, align=True, **params)

    due = onnxruntime_node("RoiAlign", [data, corners, images], F32, output_height=rows, output_width=5, **params)
    np.testing.assert_allclose(output, due, atol=1e-4)


def test_a_negative_image_index_needs_no_image():
    np.testing.assert_array_equal(pooled(zeros(0, 2, 4, 4), [[-1, 0, 0, 3, 3]], op="roialign"), zeros(1, 2, 1, 1))


@pytest.mark.parametrize("channels", BOTH_LAYOUTS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_reaches_only_the_cells_that_sample_it(bad, channels):
    data = np.ones((1, channels, 12, 12), F32)
    data[..., 1, 1] = data[..., 9, 9] = bad
    cells = pooled(data, [[0, 0, 0, 12, 12]] * 9, 2, 2, sampling_ratio=2)
    np.testing.assert_allclose(cells[0, 0], [[bad, 1], [1, 1]])
    # The only sample lies on pixel (8, 8).
    np.testing.assert_array_equal(pooled(data, [[0, 7, 7, 9, 9]] * 9, sampling_ratio=1), 1)


def test_a_huge_sampling_ratio_gives_the_integral():
    ramp = np.arange(8, dtype=F32).reshape(1, 1, 1, 8) ** 2
    cells = pooled(ramp, [[0, 1, 0, 3, 1]], 1, 2, sampling_ratio=2**31 - 1)
    np.testing.assert_allclose(cells.ravel(), [2.5, 6.5], rtol=1e-6)


def test_a_huge_region_is_mostly_zeros():
    cell = pooled(np.ones((1, 1, 4, 4), F32), [[0, -1e6, -1e6, 1e6, 1e6]])
    np.testing.assert_allclose(cell, 5 * 5 / 2e6**2, rtol=1e-5)


def test_any_region_of_a_plane_of_ones_averages_from_zero_to_one():
    for rng in map(np.random.default_rng, range(100)):
        rois = np.column_stack([np.zeros(50), rng.choice(FLOATS + NOT_FINITE, (50, 4))])
        params = {"spatial_scale": pick(rng, FLOATS), "sampling_ratio": pick(rng, [-1, 1, 3, 2**31 - 1])}
        cells = pooled(np.ones((1, 1, 5, 7), F32), rois, 3, 2, align=pick(rng, [False, True]), **params)
        assert cells.min() >= 0
        assert cells.max() <= 1 + 1e-5


@pytest.mark.parametrize(
    ("plane", "grid", "reach"),
    [((1, 5000), (5000, 1), 1), ((5000, 1), (1, 5000), 1), ((5000, 1), (5000, 1), 5000)],
)
def test_lopsided_planes_and_grids_need_little_memory(plane, grid, reach):
    with memory_under(4):
        cells = pooled(np.ones((1, 1, *plane), F32), [[0, 0, 0, plane[1], plane[0] * reach]], *grid)
    assert cells.mean() == pytest.approx(1 / reach, rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 2, 0, 5), (1, 2, 2**40, 0), (2**40, 0, 3, 3)])
def test_empty_planes_give_zeros(shape):
    np.testing.assert_array_equal(
        pooled(zeros(*shape), [[0, -1, -1, 1, 1]], 2, 3), zeros(1, shape[1], 2, 3), strict=True
    )


def test_a_huge_grid_is_measured_and_never_allocated():
    grid = {"pooled_height": 2**20, "pooled_width": 2**20}
    assert check(OP, [zeros(1, 1, 2, 2), zeros(1, 5)], **grid) == 4 * 2**40
    with refused(Cause.BAD_SHAPE, "the limit is"):
        process(OP, [zeros(1, 1, 2, 2), zeros(1, 5)], **grid)
    with refused(Cause.BAD_SHAPE, "overflows"):
        check(OP, [zeros(1, 1, 2, 2), zeros(0, 5)], pooled_height=2**31 - 1, pooled_width=2**31 - 1)
