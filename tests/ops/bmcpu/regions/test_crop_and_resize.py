import numpy as np
import pytest
import torch

from tests.ops.bmcpu.regions.drawing import F32, bilinear, draw_grid, draw_maps, round_half_away
from tests.ops.calls import run, zeros
from tests.ops.spoiling import pick


def cropped(image, boxes, box_index, rows, columns, **params):
    return run("crop_and_resize", [image, F32(boxes), box_index], crop_h=rows, crop_w=columns, **params)[0]


def sources(low, high, count, length):
    span = F32(length - 1)
    if count == 1:
        return [(F32(0.5) * (low + high)) * span]
    return [low * span + F32(i) * ((high - low) * (span / F32(count - 1))) for i in range(count)]


def pixel_by_pixel(image, boxes, box_index, grid, method, extrapolation_value):
    _, channels, height, width = image.shape
    crops = np.full((len(boxes), channels, *grid), extrapolation_value, F32)
    for crop, (y1, x1, y2, x2), planes in zip(crops, boxes, image[box_index], strict=True):
        for i, y in enumerate(sources(y1, y2, grid[0], height)):
            for j, x in enumerate(sources(x1, x2, grid[1], width)):
                if 0 <= y <= height - 1 and 0 <= x <= width - 1:
                    nearest = planes[:, round_half_away(y), round_half_away(x)]
                    crop[:, i, j] = nearest if method == "nearest" else bilinear(planes, y, x)
    return crops


def test_it_agrees_with_one_pixel_at_a_time():
    for rng in map(np.random.default_rng, range(300)):
        image, grid, count = draw_maps(rng), [side * pick(rng, [1, 2]) for side in draw_grid(rng)], rng.integers(9)
        # With a corner on the border, rounding decides whether the last sample is inside.
        boxes = F32(rng.choice([0, 0, 1, 1, 0.5, 0.25, *rng.uniform(-0.3, 1.3, 6)], (count, 4)))
        box_index = rng.integers(2, size=count).astype(pick(rng, [np.int32, np.uint8, np.uint64]))
        params = {"method": pick(rng, ["bilinear", "nearest"]), "extrapolation_value": pick(rng, [0, -2.5, np.nan])}
        due = pixel_by_pixel(image, boxes, box_index, grid, **params)
        np.testing.assert_allclose(cropped(image, boxes, box_index, *grid, **params), due, atol=1e-5, strict=True)


@pytest.mark.parametrize(("channels", "grid"), [(3, (257, 129)), (200, (33, 65))])
def test_a_box_around_everything_resizes_as_torch_does(channels, grid):
    image = np.random.default_rng(0).standard_normal((2, channels, 20, 31), F32)
    due = torch.nn.functional.interpolate(torch.from_numpy(image), grid, mode="bilinear", align_corners=True)
    np.testing.assert_allclose(cropped(image, [[0, 0, 1, 1]] * 2, [0, 1], *grid), due, atol=1e-5)


@pytest.mark.parametrize(("image", "box"), [(zeros(1, 1, 0, 2**40), [0, 0, 1, 1]), (zeros(1, 1, 3, 3), [np.nan] * 4)])
def test_an_empty_image_or_a_box_of_nan_gives_the_extrapolation_value(image, box):
    np.testing.assert_array_equal(cropped(image, [box], [0], 2, 2, extrapolation_value=7), np.full((1, 1, 2, 2), 7))
