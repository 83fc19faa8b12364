"""The paths that only long lists take."""

import threading

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.bmcpu.maths import suppression
from tensorpier_server.ops.run_context import RunContext
from tests.ops.bmcpu.nms.literal import F, greedy, iou, paddle_iou, ranked
from tests.ops.calls import loaded, memory_under, process, refused, run

NO_LIMITS = {"score_threshold": 0, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}


@pytest.fixture
def small_cells(monkeypatch):
    """Lists that the literal version can follow in a moment are then long enough for cells."""
    monkeypatch.setattr(suppression, "_MOST_IN_ONE_CELL", 64)


def scattered(seed, count):
    """Mostly small boxes, and a few that reach across many cells. Quarters leave gaps of less than a pixel."""
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 150, (count, 2))
    sides = rng.integers(-1, 12, (count, 2)) * np.where(rng.random((count, 1)) < 0.01, 8, 1)
    return np.hstack([low, low + sides]).astype(F) / 4, rng.integers(1, 999, count).astype(F)


@pytest.mark.parametrize(("threshold", "pixel", "limit"), [(0, 0, 999), (0, 1, 999), (0.25, 1, 999), (0.25, 0, 300)])
def test_a_list_in_cells_keeps_the_same_boxes(small_cells, threshold, pixel, limit):
    boxes, scores = scattered(pixel, 700)
    due = greedy(ranked(scores, 0), lambda box, kept: iou(boxes[box], boxes[kept], pixel) > threshold)
    assert len(due) > 64
    params = {"nms": threshold, "detections_per_im": limit, "cls_agnostic_bbox_reg": True, "legacy_plus_one": pixel}
    assert run("box_with_nms_limit", [np.stack([scores, scores], 1), boxes], **params)[4].tolist() == due[:limit]


def test_long_and_short_lists_share_a_run(small_cells):
    boxes, scores = scattered(2, 600)
    lists, due = np.stack([scores - 950, scores, scores[::-1] - 500, scores - 990]), []
    for each in lists:
        due += greedy(ranked(each, 0), lambda box, kept: ~(paddle_iou(boxes[box], boxes[kept], 1) <= 0.125))
    params = {"nms_threshold": 0.125, "normalized": False, "return_index": True}
    assert run("paddle_multiclass_nms", [[boxes], [lists]], **params, **NO_LIMITS)[1].ravel().tolist() == due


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
