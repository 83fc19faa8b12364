import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tensorpier.protocol.errors import Cause
from tests.ops.calls import check, memory_under, onnxruntime_node, process, refused, reshape, run, zeros

OP = "pytorch_roi_align"
F32 = np.float32


def pooled(data, rois, rows=1, columns=1, **params):
    return run(OP, [data, F32(rois)], pooled_height=rows, pooled_width=columns, **params)[0]


def sample_positions(low, high, bins, ratio, align):
    """For each bin along one axis, its samples, worked out in float32."""
    size = (high - low if align else max(high - low, F32(1))) / F32(bins)
    count = ratio if ratio > 0 else int(np.ceil(size))
    return [[low + F32(p) * size + F32(i + 0.5) * size / F32(count) for i in range(count)] for p in range(bins)]


def sample(planes, y, x):
    _, height, width = planes.shape
    if y < -1 or y > height or x < -1 or x > width:
        return np.zeros(len(planes))
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    rows = [(int(y), 1 - y % 1), (int(np.ceil(y)), y % 1)]
    columns = [(int(x), 1 - x % 1), (int(np.ceil(x)), x % 1)]
    return sum(planes[:, row, column] * down * across for row, down in rows for column, across in columns)


def sample_by_sample(data, rois, rows, columns, spatial_scale, sampling_ratio, align):
    cells = np.zeros((len(rois), data.shape[1], rows, columns), F32)
    for number, roi in enumerate(F32(rois)):
        x1, y1, x2, y2 = roi[1:] * F32(spatial_scale) - F32(0.5 * align)
        for p, ys in enumerate(sample_positions(y1, y2, rows, sampling_ratio, align)):
            for q, xs in enumerate(sample_positions(x1, x2, columns, sampling_ratio, align)):
                if samples := [sample(data[int(roi[0])], y, x) for y in ys for x in xs]:
                    cells[number, :, p, q] = np.mean(samples, axis=0)
    return cells


# Halves put samples exactly on the borders of the plane, and make regions of no size.
COORDINATE = st.integers(-8, 16).map(lambda halves: halves / 2) | st.floats(-4, 8, width=32)
ROIS = st.lists(st.tuples(st.sampled_from([0, 1, -0.5, 1.9]), *[COORDINATE] * 4), min_size=1, max_size=4)


@given(
    array_shapes(min_dims=2, max_dims=2, max_side=6),
    ROIS,
    array_shapes(min_dims=2, max_dims=2, max_side=4),
    st.sampled_from([1, 0.5, 0.3, 2, -1]),
    st.integers(-1, 4),
    st.booleans(),
)
def test_roi_align_agrees_with_sampling_one_point_at_a_time(plane, rois, grid, scale, ratio, align):
    data = np.random.default_rng(0).standard_normal((2, 2, *plane), F32)
    params = {"spatial_scale": scale, "sampling_ratio": ratio, "align": align}

    output = pooled(data, rois, *grid, **params)

    np.testing.assert_allclose(output, sample_by_sample(data, rois, *grid, **params), atol=1e-5, strict=True)
    assert reshape(OP, [data.shape, (len(rois), 5)], pooled_height=grid[0], pooled_width=grid[1]) == [output.shape]


@pytest.mark.parametrize(("count", "rows", "ratio"), [(40, 7, 2), (40, 7, 0), (5, 3, 100), (300, 300, 0)])
def test_roi_align_agrees_with_onnxruntime(count, rows, ratio):
    rng = np.random.default_rng(1)
    data = rng.standard_normal((2, 3, 50, 68), F32)
    images = rng.integers(2, size=count)
    corners = np.sort(rng.uniform(-40, 300, (count, 2, 2)), axis=1).reshape(-1, 4).astype(F32)
    params = {"spatial_scale": 0.25, "sampling_ratio": ratio}

    output = pooled(data, np.column_stack([images, corners]), rows, 5, align=True, **params)

    due = onnxruntime_node("RoiAlign", [data, corners, images], F32, output_height=rows, output_width=5, **params)
    np.testing.assert_allclose(output, due, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats_give_float32(dtype):
    inputs = [np.full((1, 1, 4, 4), 3, dtype), np.array([[0, 0, 0, 2, 2]], dtype)]
    [output] = run(OP, inputs, pooled_height=1, pooled_width=1)
    np.testing.assert_allclose(output, np.full((1, 1, 1, 1), 3, F32), rtol=1e-6, strict=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_reaches_only_the_cells_that_sample_it(bad):
    data = np.ones((1, 1, 12, 12), F32)
    data[0, 0, 1, 1] = data[0, 0, 9, 9] = bad
    cells = pooled(data, [[0, 0, 0, 12, 12]], 2, 2, sampling_ratio=2)
    np.testing.assert_allclose(cells[0, 0], [[bad, 1], [1, 1]])


def test_a_huge_sampling_ratio_gives_the_integral():
    ramp = np.arange(8, dtype=F32).reshape(1, 1, 1, 8) ** 2
    cells = pooled(ramp, [[0, 1, 0, 3, 1]], 1, 2, sampling_ratio=2**31 - 1)
    np.testing.assert_allclose(cells.ravel(), [2.5, 6.5], rtol=1e-6)


def test_a_huge_region_is_mostly_zeros():
    cell = pooled(np.ones((1, 1, 4, 4), F32), [[0, -1e6, -1e6, 1e6, 1e6]])
    np.testing.assert_allclose(cell, 5 * 5 / 2e6**2, rtol=1e-5)


@given(
    st.tuples(*[st.floats(width=32)] * 4),
    st.floats(width=32, allow_nan=False),
    st.sampled_from([-1, 1, 3, 2**31 - 1]),
    st.booleans(),
)
def test_any_region_of_a_plane_of_ones_averages_from_zero_to_one(corners, scale, ratio, align):
    ones = np.ones((1, 1, 5, 7), F32)
    cells = pooled(ones, [[0, *corners]], 3, 2, spatial_scale=scale, sampling_ratio=ratio, align=align)
    assert cells.min() >= 0
    assert cells.max() <= 1 + 1e-5


@pytest.mark.parametrize(
    ("plane", "grid", "reach"),
    [((1, 20000), (20000, 1), 1), ((20000, 1), (1, 20000), 1), ((20000, 1), (20000, 1), 20000)],
)
def test_lopsided_planes_and_grids_need_little_memory(plane, grid, reach):
    with memory_under(40):
        cells = pooled(np.ones((1, 1, *plane), F32), [[0, 0, 0, plane[1], plane[0] * reach]], *grid)
    assert cells.mean() == pytest.approx(1 / reach, rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 2, 0, 5), (1, 2, 2**40, 0), (2**40, 0, 3, 3)])
def test_empty_planes_give_zeros(shape):
    np.testing.assert_array_equal(
        pooled(zeros(*shape), [[0, -1, -1, 1, 1]], 2, 3), zeros(1, shape[1], 2, 3), strict=True
    )


def test_a_huge_grid_is_measured_and_never_allocated():
    grid = {"pooled_height": 2**31 - 1, "pooled_width": 2**31 - 1}
    assert check(OP, [zeros(1, 1, 2, 2), zeros(1, 5)], **grid) == 4 * (2**31 - 1) ** 2
    with refused(Cause.BAD_SHAPE, "the limit is"):
        process(OP, [zeros(1, 1, 2, 2), zeros(1, 5)], **grid)
    with refused(Cause.BAD_SHAPE, "overflows"):
        check(OP, [zeros(1, 1, 2, 2), zeros(0, 5)], **grid)


@pytest.mark.parametrize(
    ("data", "rois", "cause", "text"),
    [
        (zeros(2, 1, 4, 4), F32([[2, 0, 0, 1, 1]]), Cause.BAD_REQUEST, "indices of input rois must be from 0 to 1"),
        (zeros(2, 1, 4, 4), F32([[-1, 0, 0, 1, 1]]), Cause.BAD_REQUEST, "but -1.0 came"),
        (zeros(2, 1, 4, 4), F32([[np.nan, 0, 0, 1, 1]]), Cause.BAD_REQUEST, "but nan came"),
        (zeros(0, 0, 4, 4), zeros(1, 5), Cause.BAD_REQUEST, "an axis that is empty"),
        (zeros(1, 4, 4), zeros(1, 5), Cause.BAD_SHAPE, "data must have shape [N, C, H, W]"),
        (zeros(1, 1, 4, 4), zeros(1, 4), Cause.BAD_SHAPE, "rois must have shape [R, 5], but [1, 4] came"),
        (zeros(1, 1, 4, 4), zeros(1, 5, 1, 1), Cause.BAD_SHAPE, "rois must have shape [R, 5]"),
        (np.zeros((1, 1, 4, 4), np.uint8), zeros(1, 5), Cause.BAD_DTYPE, "but UINT8 came"),
    ],
)
def test_roi_align_refusals(data, rois, cause, text):
    with refused(cause, text):
        process(OP, [data, rois], pooled_height=1, pooled_width=1)
