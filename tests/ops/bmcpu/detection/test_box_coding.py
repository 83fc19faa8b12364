import itertools

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.detection import literal
from tests.ops.bmcpu.detection.literal import assert_close, choose, normal, whole_boxes
from tests.ops.calls import loaded, memory_under, process, refused, run, zeros

TRANSFORM, CODER, PRIORS = "bbox_transform", "paddle_box_coder", "paddle_density_prior_box"
DECODE = {"code_type": "decode_center_size"}


@pytest.mark.parametrize("seed", range(30))
def test_bbox_transform_agrees_with_the_literal_version(seed):
    rng = np.random.default_rng(seed)
    params = choose(rng, weights=[[1, 1, 1, 1], [10, -8, 5, 4]], apply_scale=[True, False], legacy_plus_one=[1, 0])
    count, classes, images = rng.integers([0, 0, 1], [12, 20, 5])
    owners = np.sort(rng.integers(images, size=count)) * (seed % 2)
    rois, deltas = whole_boxes(rng, count, 40), normal(rng, count, classes, 4, scale=3)
    im_info = np.column_stack([rng.integers(30, 900, (images, 2)), rng.choice([0.5, 1.25, 2], images)])
    due = np.empty_like(deltas)
    for row, label in np.ndindex(count, classes):
        *size, scale = im_info[owners[row]]
        moves, extents = deltas[row, label] / params["weights"], np.floor(size / scale + 0.5)
        box = literal.caffe2_box(rois[row] / scale, moves, params["legacy_plus_one"], *extents)
        due[row, label] = box * (scale if params["apply_scale"] else 1)
    rois = np.column_stack([owners, rois]) if seed % 2 else rois

    boxes, splits = run(TRANSFORM, [rois, deltas.reshape(count, 4 * classes), im_info], **params)

    assert_close(boxes, due.reshape(count, 4 * classes), 1e-4)
    assert_close(splits, [np.sum(owners == image) for image in range(images)], 0)


def test_bbox_transform_gives_a_row_the_same_boxes_in_any_chunk():
    rng = np.random.default_rng(0)
    rois, deltas, im_info = whole_boxes(rng, 7, 40), normal(rng, 7, 36), [[60, 70, 1]]
    many = run(TRANSFORM, [np.tile(rois, (2000, 1)), np.tile(deltas, (2000, 1)), im_info])[0]
    assert_close(many, np.tile(run(TRANSFORM, [rois, deltas, im_info])[0], (2000, 1)), 0)


@pytest.mark.parametrize("pixel", [0, 1])
@pytest.mark.parametrize("with_variances", [True, False])
@pytest.mark.parametrize("mode", ["encode", 0, 1])
@pytest.mark.parametrize(("count", "others"), [(0, 3), (3, 0), (1, 19), (19, 1), (11, 9), (400, 350)])
def test_box_coder_agrees_with_numpy(count, others, mode, with_variances, pixel):
    rng = np.random.default_rng(count)
    priors = whole_boxes(rng, count, 40)
    variances = rng.uniform(0.1, 0.5, (count, 4)) if with_variances else np.ones((count, 4))
    size = priors[:, 2:] - priors[:, :2] + float(pixel)
    centre = priors[:, :2] + size / 2
    if mode == "encode":
        # Inverted targets have negative sides.
        target, params = normal(rng, others, 4, scale=30), {}
        low, high = target[:, None, :2], target[:, None, 2:]
        due = np.dstack([((low + high) / 2 - centre) / size, np.log(abs((high - low + pixel) / size))]) / variances
    else:
        target, params = normal(rng, others, count, 4), {"code_type": "Decode_Center_Size", "axis": mode}
        shift, growth = np.split(target * variances, 2, axis=2)
        middle, half = centre + shift * size, size * np.exp(growth) / 2
        target, due = target.swapaxes(0, mode), np.dstack([middle - half, middle + half - pixel]).swapaxes(0, mode)
    inputs = [priors, variances, target] if with_variances else [priors, target]
    assert_close(run(CODER, inputs, box_normalized=not pixel, **params)[0], due, 1e-4)


def test_code_type_len_cuts_the_string():
    assert run(CODER, [zeros(2, 4), zeros(3, 4)], code_type="encode_center_size!", code_type_len=18)[0].shape == (
        3,
        2,
        4,
    )


def density_priors(grid, pixels, ratios, sizes, params):
    """`grid` and `pixels` are a width and a height."""
    steps = np.array([params["step_w"], params["step_h"]])
    steps = steps if steps.all() else pixels / grid
    span = steps.sum() // 2
    centres = (np.stack(np.meshgrid(*map(range, grid)), -1) + params["offset"]) * steps
    priors = []
    for (size, density), ratio in itertools.product(zip(sizes, params["densities"], strict=True), ratios):
        for u, v in np.ndindex(density, density):
            centre = centres - span / 2 + (np.array([v, u]) + 0.5) * (span // density)
            half = size * np.array([ratio**0.5, ratio**-0.5]) / 2
            priors.append(np.dstack([np.maximum((centre - half) / pixels, 0), np.minimum((centre + half) / pixels, 1)]))
    boxes = np.stack(priors, 2)
    boxes = boxes.clip(0, 1) if params["clip"] else boxes
    return boxes.reshape(-1, 4) if params["flatten_to_2d"] else boxes


@pytest.mark.parametrize("seed", range(30))
def test_density_prior_box_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    params = choose(
        rng,
        densities=[[1], [4, 2, 1], [3, 7]],
        clip=[True, False],
        flatten_to_2d=[True, False],
        offset=[-2, 0, 0.5],
        step_h=[0, 8, 22.5],
        step_w=[0, 16, 9.25],
    )
    grid, pixels = rng.integers(1, 50, 2), rng.integers(50, 300, 2)
    ratios, sizes = rng.uniform(0.3, 3, rng.integers(1, 4)), rng.uniform(4, 90, len(params["densities"]))
    maps = [np.zeros((1, 2, *grid[::-1]), bool), np.zeros((1, 0, *pixels[::-1]))]
    due = density_priors(grid, pixels, ratios, sizes, params)

    boxes, variances = run(PRIORS, [*maps, ratios, sizes, [1, 2, 3, 4]], **params)

    assert_close(boxes, due)
    assert_close(variances, np.broadcast_to([1, 2, 3, 4], due.shape), 0)


def test_density_prior_box_leaves_its_image_unconverted():
    inputs = prior_inputs(image=np.zeros((1, 3, 2000, 2000), np.uint8))
    loaded(PRIORS)
    with memory_under(1):
        assert process(PRIORS, inputs, densities=[2])[0].shape == (2, 3, 4, 4)


def test_no_ratios_give_no_priors_at_any_density():
    assert run(PRIORS, prior_inputs(ratios=zeros(0)), densities=[2**31 - 1])[0].shape == (2, 3, 0, 4)


def prior_inputs(**changes):
    inputs = {
        "feature": zeros(1, 1, 2, 3),
        "image": zeros(1, 3, 8, 8),
        "ratios": [1],
        "sizes": [4],
        "variances": zeros(4),
    }
    return list((inputs | changes).values())


def transform_inputs(images=(0, 1), scale=1):
    return [np.column_stack([images, zeros(2, 4)]), zeros(2, 4), [[9, 9, 1], [9, 9, scale]]]


@pytest.mark.parametrize(
    ("name", "inputs", "params", "text"),
    [
        (TRANSFORM, transform_inputs(), {"rotated": True}, "param rotated"),
        (TRANSFORM, transform_inputs(), {"weights": [1, 1, 1]}, "param weights"),
        (TRANSFORM, transform_inputs(scale=0), {}, "scales in input im_info must be above 0"),
        (TRANSFORM, transform_inputs(scale=np.nan), {}, "scales in input im_info must be above 0"),
        (TRANSFORM, transform_inputs((0, 2)), {}, "must be from 0 to 1, but 2.0 came"),
        (TRANSFORM, transform_inputs((-1, 0)), {}, "must be from 0 to 1, but -1.0 came"),
        (TRANSFORM, transform_inputs((1, 0)), {}, "row 1 has 0 after 1"),
        (TRANSFORM, [zeros(1, 4), zeros(1, 4), zeros(0, 3)], {}, "image indices"),
        (CODER, [zeros(2, 4)] * 2, {"code_type": "decode"}, "param code_type"),
        (CODER, [zeros(2, 4)] * 2, {"code_type_len": 6}, "param code_type"),
        (CODER, [zeros(2, 4)] * 2, {"axis": 2}, "param axis"),
        (CODER, [zeros(2, 4)], {}, "2 to 3 inputs"),
        (PRIORS, prior_inputs(), {"densities": []}, "param densities"),
        (PRIORS, prior_inputs(), {"densities": [1] * 11}, "param densities"),
        (PRIORS, prior_inputs(), {"densities": [0]}, "param densities"),
        (PRIORS, prior_inputs(), {"densities": [1], "densities_size": 2}, "param densities_size"),
        (PRIORS, prior_inputs(), {"densities": [1], "step_w": -1}, "param step_w"),
        (PRIORS, prior_inputs(ratios=[1, 0]), {"densities": [1]}, "input fixed_ratios must be above 0"),
    ],
)
def test_refused_values(name, inputs, params, text):
    with refused(Cause.BAD_REQUEST, text):
        run(name, inputs, **params)


@pytest.mark.parametrize(
    ("name", "inputs", "params", "text"),
    [
        (TRANSFORM, [zeros(2, 6), zeros(2, 4), zeros(1, 3)], {}, "input rois"),
        (TRANSFORM, [zeros(2, 4), zeros(2, 5), zeros(1, 3)], {}, "input deltas"),
        (TRANSFORM, [zeros(2, 4), zeros(3, 4), zeros(1, 3)], {}, "input deltas"),
        (TRANSFORM, [zeros(2, 4), zeros(2, 4), zeros(3)], {}, "input im_info"),
        (CODER, [zeros(2, 5), zeros(2, 4)], {}, "input priors"),
        (CODER, [zeros(2, 4), zeros(4), zeros(2, 4)], {}, "input prior_var"),
        (CODER, [zeros(2, 4), zeros(2, 2, 4)], {}, "input target"),
        (CODER, [zeros(2, 4), zeros(2, 3, 4)], DECODE, "[R, 2, 4]"),
        (CODER, [zeros(2, 4), zeros(3, 2, 4)], DECODE | {"axis": 1}, "[2, Q, 4]"),
        (PRIORS, prior_inputs(), {"densities": [1, 1]}, "input fixed_sizes"),
        (PRIORS, prior_inputs(), {"densities": [2**20]}, "the limit is"),
        (PRIORS, prior_inputs(image=zeros(8, 8)), {"densities": [1]}, "input image"),
        (PRIORS, prior_inputs(variances=zeros(3)), {"densities": [1]}, "input variances"),
    ],
)
def test_refused_shapes(name, inputs, params, text):
    with refused(Cause.BAD_SHAPE, text):
        run(name, inputs, **params)
