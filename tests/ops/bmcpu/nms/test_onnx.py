import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.nms.literal import pick
from tests.ops.calls import check, onnxruntime_node, refused, reshape, run, zeros

APART = np.array([[[0, 0, 1, 1], [0, 2, 1, 3], [0, 4, 1, 5]]], np.float32)


def kept(boxes, scores, *scalars, **params):
    return run("onnx_nms", [boxes, [[scores]], *scalars], **params)[0][:, 2].tolist()


def assert_agrees_with_onnxruntime(boxes, scores, limit, iou, floor, centred=0):
    thresholds = [np.float32([iou]), np.float32([floor])]
    due = onnxruntime_node("NonMaxSuppression", [boxes, scores, [limit], *thresholds], int, center_point_box=centred)
    [selected] = run("onnx_nms", [boxes, scores, limit, *thresholds], center_point_box=centred)
    np.testing.assert_array_equal(selected, due.astype(np.int32), strict=True)
    [(most, _)] = reshape("onnx_nms", [boxes.shape, scores.shape], max_output_size=limit)
    assert len(selected) <= most


@pytest.mark.parametrize("seed", range(80))
def test_onnx_nms_agrees_with_onnxruntime(seed):
    # Whole numbers make tied scores, empty and flipped boxes, and overlaps that equal the threshold.
    rng = np.random.default_rng(seed)
    images, classes, count = pick(rng, 1, 3), pick(rng, 1, 4), pick(rng, 1, 2, 33, 700, 2500)
    boxes = rng.integers(0, pick(rng, 4, 12, 60), (images, count, 4)).astype(np.float32)
    scores = rng.integers(-3, 6, (images, classes, count)).astype(np.float32)
    limit, iou, floor = pick(rng, 1, 3, 50, 3000), pick(rng, 0, 0.25, 1 / 3, 0.5, 0.8, 1), pick(rng, -10, 0, 3)
    assert_agrees_with_onnxruntime(boxes, scores, limit, iou, floor, centred=seed % 2)


def test_scores_too_many_for_one_pass_keep_their_images_and_classes():
    rng = np.random.default_rng(0)
    assert_agrees_with_onnxruntime(rng.random((3, 900, 4), "f4"), rng.random((3, 250, 900), "f4"), 4, 0.3, 0.99)


def test_absent_scalars_are_zero():
    assert kept(APART, [3.0, 2.0, 1.0]) == []
    assert kept(APART, [0.0, -1.0, 1e-30], 5) == [2]
    assert kept([[[0, 0, 1, 1], [0.99, 0, 2, 1]]], [2.0, 1.0], 5) == [0]


@pytest.mark.parametrize("limit", [-1, np.int8(3), 2**32, 2**63 - 1, np.uint64(2**64 - 1)])
def test_a_negative_or_large_limit_keeps_all(limit):
    assert kept(APART, [1.0, 3.0, 2.0], limit) == [1, 2, 0]


def test_a_nan_score_is_never_selected():
    assert kept(APART, [1.0, np.nan, np.inf], 3, 0.5, -np.inf) == [2, 0]


def test_both_zeros_are_the_same_score():
    assert kept(APART, [-0.0, 0.0, -0.0], 3, 0.5, -1.0) == [0, 1, 2]


def test_thresholds_are_rounded_to_float32():
    assert kept(APART, np.float32([0.1, 0.2, 0.1]), 3, 0.5, 0.1) == [1]
    one_third_shared = np.float32([[[0, 0, 1, 2], [0, 1, 1, 3]]])
    assert kept(one_third_shared, [2.0, 1.0], 3, 1 / 3) == [0, 1]


def test_float16_boxes_do_not_overflow_their_areas():
    assert kept(np.float16([[[0, 0, 900, 900], [0, 0, 900, 800]]]), np.float16([1, 2]), 3, 0.5) == [1]


def test_a_centred_box_of_negative_size_is_sorted():
    assert kept([[[1.0, 1, 2, 2], [1, 1, -2, 2]]], [2.0, 1.0], 3, 0.5, center_point_box="center") == [0]


def test_only_reshape_reads_max_output_size():
    assert reshape("onnx_nms", [(2, 10, 4), (2, 3, 10)]) == [(60, 3)]
    assert reshape("onnx_nms", [(2, 10, 4), (2, 3, 10), ()], max_output_size=25) == [(150, 3)]
    assert kept(APART, [3.0, 2.0, 1.0], 3, max_output_size=1) == [0, 1, 2]


@pytest.mark.parametrize(("images", "classes", "count"), [(0, 2**20, 2**20), (2**20, 2**20, 0), (2, 0, 5)])
def test_an_empty_tensor_may_have_huge_axes(images, classes, count):
    assert run("onnx_nms", [zeros(images, count, 4), zeros(images, classes, count), -1])[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("inputs", "cause", "text"),
    [
        ([zeros(3, 4), zeros(1, 1, 3)], Cause.BAD_SHAPE, "boxes must have shape [N, B, 4], but [3, 4] came"),
        ([zeros(1, 3, 5), zeros(1, 1, 3)], Cause.BAD_SHAPE, "boxes must have shape [N, B, 4]"),
        ([APART, zeros(2, 1, 3)], Cause.BAD_SHAPE, "scores must have shape [1, C, 3]"),
        ([APART, zeros(1, 3, 1)], Cause.BAD_SHAPE, "scores must have shape [1, C, 3]"),
        ([APART, zeros(1, 1, 3), [1, 1]], Cause.BAD_SHAPE, "limit must hold one element"),
        ([APART, zeros(1, 1, 3), 1, zeros(0)], Cause.BAD_SHAPE, "iou_threshold must hold one element"),
        ([APART, zeros(1, 1, 3), 1.0], Cause.BAD_DTYPE, "input limit"),
        ([APART, zeros(1, 1, 3), 0, 1.5], Cause.BAD_REQUEST, "iou_threshold must be from 0 to 1, but 1.5 came"),
        ([APART, zeros(1, 1, 3), 1, np.float32(-0.5)], Cause.BAD_REQUEST, "but -0.5 came"),
        ([APART, zeros(1, 1, 3), 1, np.nan], Cause.BAD_REQUEST, "but nan came"),
    ],
)
def test_onnx_nms_refusals(inputs, cause, text):
    with refused(cause, text):
        check("onnx_nms", inputs)
