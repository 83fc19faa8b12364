"""The paths that only long lists take."""

import threading

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.bmcpu.nms.literal import F, greedy, iou, paddle_iou, ranked
from tests.ops.calls import loaded, memory_under, process, refused, run

NO_LIMITS = {"score_threshold": 0, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}


def scattered(seed, count):
    """Mostly small boxes, and a few that reach across many cells."""
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 200, (count, 2))
    sides = rng.integers(-1, 9, (count, 2)) * np.where(rng.random((count, 1)) < 0.02, 20, 1)
    return np.hstack([low, low + sides]).astype(F), rng.integers(1, 999, count).astype(F)


@pytest.mark.parametrize(("threshold", "pixel"), [(0, 0), (0, 1), (0.25, 1)])
def test_a_list_in_cells_keeps_the_same_boxes(threshold, pixel):
    boxes, scores = scattered(pixel, 2300)
    # Quarters leave gaps of less than a pixel between boxes.
    boxes /= 4 if threshold == 0 else 1
    due = greedy(ranked(scores, 0), lambda box, kept: iou(boxes[box], boxes[kept], pixel) > threshold)
    params = {"nms": threshold, "detections_per_im": 0, "cls_agnostic_bbox_reg": True, "legacy_plus_one": pixel}
    assert run("box_with_nms_limit", [np.stack([scores, scores], 1), boxes], **params)[4].tolist() == due


@pytest.mark.parametrize("threshold", [0.1, -0.1])
def test_long_and_short_lists_share_a_run(threshold):
    boxes, scores = scattered(2, 2200)
    lists, due = np.stack([scores - 980, scores, scores[::-1] - 900]), []
    for each in lists:
        due += greedy(ranked(each, 0), lambda box, kept: ~(paddle_iou(boxes[box], boxes[kept], 0) <= F(threshold)))
    _, index = run("paddle_multiclass_nms", [[boxes], [lists]], nms_threshold=threshold, return_index=1, **NO_LIMITS)
    assert index.ravel().tolist() == due


def test_a_limit_is_reached_even_if_nearly_all_the_best_boxes_are_suppressed():
    boxes = np.tile(F([0, 0, 1, 1]), (5000, 1))
    boxes[[40, 700, 4999]] += F([[2], [4], [6]])
    assert run("non_max_suppression", [boxes, -np.arange(5000), 4])[0].tolist() == [0, 40, 700, 4999]


@pytest.mark.parametrize(
    ("name", "count", "params"),
    [
        ("non_max_suppression", 50_000, {}),
        ("tensorflow_nms_v5", 3000, {"soft_nms_sigma": 0.5}),
        ("paddle_matrix_nms", 3000, NO_LIMITS),
    ],
)
def test_memory_grows_only_with_the_boxes(name, count, params):
    boxes, scores = np.arange(count, dtype=F)[:, None] * 2 + F([0, 0, 1, 1]), np.ones(count, F)
    inputs = [boxes[None], scores[None, None]] if name.startswith("paddle") else [boxes, scores, count]
    loaded(name)
    with memory_under(1 + count // 5000):
        assert len(process(name, inputs, **params)[0]) == count


@pytest.mark.parametrize("name", ["onnx_nms", "tensorflow_nms_v5", "paddle_matrix_nms"])
def test_a_long_run_can_be_stopped(name):
    # These overlap too much for cells to help, and too little to suppress each other: a run would take minutes.
    boxes, scores = np.tile(F([0, 0, 1, 1]), (10**6, 1)), np.ones(10**6, F)
    boxes[:, 2] += np.arange(10**6)
    inputs, params = {
        "onnx_nms": ([boxes[None], scores[None, None], -1, 1], {}),
        "tensorflow_nms_v5": ([boxes, scores, 10**6], {"soft_nms_sigma": 1, "iou_threshold": 1}),
        "paddle_matrix_nms": ([boxes[None], scores[None, None]], NO_LIMITS),
    }[name]
    context = RunContext()
    loaded(name)
    threading.Timer(0.3, context.stop).start()
    with refused(Cause.TIMEOUT, "interrupted"):
        process(name, inputs, context, **params)
