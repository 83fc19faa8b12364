import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.nms.literal import F, draw_boxes, draw_scores, greedy, iou, pick, ranked, sorted_corners
from tests.ops.calls import check, refused, reshape, run, zeros

V3, V5 = "non_max_suppression", "tensorflow_nms_v5"
THREE = [zeros(3, 4), zeros(3)]


def soft(boxes, scores, limit, threshold, sigma, floor):
    current, selected = scores.astype(float), []
    pool = np.flatnonzero(scores > floor)
    while len(pool) and len(selected) < limit:
        chosen = pool[current[pool].argmax()]
        selected.append(chosen)
        overlaps = iou(boxes[chosen], boxes[pool])
        pool, overlaps = (each[(pool != chosen) & (overlaps < F(threshold))] for each in (pool, overlaps))
        current[pool] *= np.exp(-(overlaps.astype(float) ** 2) / (2 * sigma))
        pool = pool[current[pool] > floor]
    return selected, current[selected]


@pytest.mark.parametrize("seed", range(40))
def test_hard_nms(seed):
    rng = np.random.default_rng(seed)
    count, limit = pick(rng, 0, 1, 17, 70, 400), pick(rng, 0, 1, 3, 20, 500)
    boxes, scores = draw_boxes(rng, count), draw_scores(rng, count)
    threshold, floor = pick(rng, 0, 0.25, 1 / 3, 0.5, 1), pick(rng, -9, 0, 0.5)
    corners = sorted_corners(boxes)
    due = greedy(ranked(scores, floor), lambda box, kept: iou(corners[box], corners[kept]) >= F(threshold))
    params = {"iou_threshold": threshold, "score_threshold": floor, "max_output_size": 2}
    assert run(V3, [boxes, scores], **params)[0].tolist() == due
    assert run(V3, [boxes, scores, limit], **params)[0].tolist() == due[:limit]
    selected, recorded = run(V5, [boxes, scores, [limit]], **params)
    assert (selected.tolist(), recorded.tolist()) == (due[:limit], scores[due[:limit]].tolist())


@pytest.mark.parametrize("seed", range(40))
def test_soft_nms(seed):
    rng = np.random.default_rng(seed)
    count, limit, padded = pick(rng, 0, 1, 17, 70, 200), pick(rng, 0, 1, 20, 300, 300), pick(rng, False, True)
    boxes, scores = draw_boxes(rng, count), rng.random(count, F)
    threshold, sigma, floor = pick(rng, 0, 0.25, 0.5, 1, 1), pick(rng, 0.125, 0.5, 4), pick(rng, 1e-6, 0.25)
    due, due_scores = soft(sorted_corners(boxes), scores, limit, threshold, sigma, floor)
    params = {"iou_threshold": threshold, "score_threshold": floor, "soft_nms_sigma": sigma}
    selected, recorded = run(V5, [boxes, scores, limit], pad_to_max_output_size=padded, **params)
    padding = [0] * (limit - len(due)) * padded
    assert selected.tolist() == due + padding
    np.testing.assert_allclose(recorded, [*due_scores, *padding], rtol=1e-5)


def test_soft_nms_takes_the_first_of_equal_scores_before_and_after_decay():
    boxes = F([[0, 2, 2, 4], [9, 9, 10, 10], [0, 0, 2, 2], [0, 1, 2, 3]])
    assert run(V5, [boxes, [1, 2, 1, 2], 4], soft_nms_sigma=0.5)[0].tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("dtype", ["f2", "f8", "i8"])
def test_any_numbers_give_the_same_types(dtype):
    boxes, scores = np.array([[0, 0, 900, 900], [0, 0, 900, 800]], dtype), np.array([1, 2], dtype)
    selected, recorded = run(V5, [boxes, scores, np.uint64(2**64 - 1)])
    assert (selected.dtype, selected.tolist(), recorded.dtype, recorded.tolist()) == ("i4", [1], "f4", [2])


@pytest.mark.parametrize(
    ("name", "inputs", "params", "length"),
    [
        (V3, 2, {"max_output_size": 4}, 9),
        (V3, 3, {}, 9),
        (V3, 3, {"max_output_size": 4}, 4),
        (V3, 3, {"max_output_size": 20}, 9),
        (V5, 3, {}, 9),
        (V5, 3, {"max_output_size": 20}, 20),
        (V5, 3, {"max_output_size": 0, "pad_to_max_output_size": True}, 0),
    ],
)
def test_reshape(name, inputs, params, length):
    assert set(reshape(name, [(9, 4), (9,), ()][:inputs], **params)) == {(length,)}


def test_reshape_needs_the_length_of_the_padding():
    with refused(Cause.BAD_REQUEST, "max_output_size of at least 0, but -1 came"):
        reshape(V5, [(9, 4), (9,), ()], pad_to_max_output_size=True)


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        (V3, [zeros(3, 5), zeros(3)], {}, Cause.BAD_SHAPE, "boxes must have shape [B, 4]"),
        (V3, [zeros(3, 4), zeros(3, 1)], {}, Cause.BAD_SHAPE, "scores must have shape [3]"),
        (V3, [*THREE, -1], {}, Cause.BAD_REQUEST, "limit must be at least 0, but -1 came"),
        (V3, [*THREE, 1.0], {}, Cause.BAD_DTYPE, "input limit"),
        (V3, THREE, {"iou_threshold": 1.5}, Cause.BAD_REQUEST, "iou_threshold must be a number from 0 to 1"),
        (V5, THREE, {}, Cause.BAD_REQUEST, "takes 3 inputs"),
        (V5, [*THREE, -2], {}, Cause.BAD_REQUEST, "limit must be at least 0"),
        (V5, [*THREE, 1], {"iou_threshold": -0.1}, Cause.BAD_REQUEST, "iou_threshold"),
        (V5, [*THREE, 1], {"soft_nms_sigma": -1}, Cause.BAD_REQUEST, "soft_nms_sigma"),
    ],
)
def test_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **params)
