import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.nms.literal import F, assert_outputs, best, draw_boxes, draw_scores, greedy, iou, pick, ranked
from tests.ops.calls import refused, reshape, run, zeros

NAME = "box_with_nms_limit"
FOUR_ROWS = [zeros(4, 3), zeros(4, 12)]


def survivors(scores, boxes, p):
    def suppresses(box, kept):
        overlaps = iou(boxes[box], boxes[kept], p["legacy_plus_one"])
        return (overlaps > 0) & (overlaps > F(p["nms"]))

    return greedy(ranked(scores, p["score_thresh"]), suppresses)


def box_with_nms_limit(all_scores, all_boxes, splits, p):
    found, sizes = [], np.zeros((len(splits), all_scores.shape[1]), "i4")
    for image, end in enumerate(splits.cumsum()):
        rows, own = slice(end - splits[image], end), []
        for label in range(1, all_scores.shape[1]):
            column = label if p["input_boxes_include_bg_cls"] else label - 1
            scores, boxes = all_scores[rows, column], all_boxes[rows, 0 if p["cls_agnostic_bbox_reg"] else column]
            own += [(scores[row], *boxes[row], label, row) for row in survivors(scores, boxes, p)]
        for position in sorted(best(own, p["detections_per_im"] or -1)):
            found.append(own[position])
            sizes[image, own[position][5]] += 1
    table = np.array(found, F).reshape(-1, 7)
    labels = table[:, 5] - (0 if p["output_classes_include_bg_cls"] else 1)
    return table[:, 0], table[:, 1:5], labels, sizes.sum(1).astype(F), table[:, 6].astype("i4"), sizes


@pytest.mark.parametrize("seed", range(60))
def test_box_with_nms_limit(seed):
    rng = np.random.default_rng(seed)
    splits, classes = rng.choice([0, 1, 9, 60], pick(rng, 0, 1, 1, 3, 3)), pick(rng, 1, 2, 4, 4)
    flags = "cls_agnostic_bbox_reg", "input_boxes_include_bg_cls", "output_classes_include_bg_cls", "legacy_plus_one"
    params = {flag: pick(rng, False, True) for flag in flags} | {
        "score_thresh": pick(rng, -1, 0, 0.5),
        "nms": pick(rng, -1, 0, 0.25, 0.5),
        "detections_per_im": pick(rng, -1, 0, 1, 4, 30),
    }
    rows, per_row = splits.sum(), 1 if params[flags[0]] else classes if params[flags[1]] else classes - 1
    scores, boxes = draw_scores(rng, rows, classes), draw_boxes(rng, rows, per_row)
    inputs = [scores, boxes.reshape(rows, 4 * per_row), splits.astype(pick(rng, "f4", "i8", "f2"))]
    outputs = run(NAME, inputs[: pick(rng, 2, 3) if len(splits) == 1 else 3], **params)
    assert_outputs(outputs, box_with_nms_limit(scores, boxes, splits, params))


@pytest.mark.parametrize(
    ("splits", "params", "images", "most"),
    [([], {}, 1, 100), ([(2,)], {"detections_per_im": 7}, 2, 14), ([(2,)], {"detections_per_im": 0}, 2, 20)],
)
def test_reshape(splits, params, images, most):
    shapes = reshape(NAME, [(10, 3), (10, 12), *splits], **params)
    assert shapes == [(most,), (most, 4), (most,), (images,), (most,), (images, 3)]


@pytest.mark.parametrize(
    ("inputs", "params", "cause", "text"),
    [
        ([zeros(4), zeros(4, 4)], {}, Cause.BAD_SHAPE, "scores must have shape [R, C]"),
        ([zeros(4, 0), zeros(4, 0)], {}, Cause.BAD_SHAPE, "a column for the background"),
        (FOUR_ROWS, {"cls_agnostic_bbox_reg": True}, Cause.BAD_SHAPE, "boxes must have shape [4, 4]"),
        (FOUR_ROWS, {"input_boxes_include_bg_cls": False}, Cause.BAD_SHAPE, "boxes must have shape [4, 8]"),
        (FOUR_ROWS, {"rotated": True}, Cause.BAD_REQUEST, "rotated must be false"),
        (FOUR_ROWS, {"soft_nms_enabled": True}, Cause.BAD_REQUEST, "soft_nms_enabled must be false"),
        ([*FOUR_ROWS, [[4]]], {}, Cause.BAD_SHAPE, "batch_splits must have shape [N]"),
        ([*FOUR_ROWS, [5, -1]], {}, Cause.BAD_REQUEST, "whole numbers from 0, but -1 came"),
        ([*FOUR_ROWS, [1.5, 2.5]], {}, Cause.BAD_REQUEST, "but 1.5 came"),
        ([*FOUR_ROWS, [np.nan]], {}, Cause.BAD_REQUEST, "but nan came"),
        ([*FOUR_ROWS, [1, 2]], {}, Cause.BAD_REQUEST, "add up to the 4 rows, but adds up to 3"),
    ],
)
def test_refusals(inputs, params, cause, text):
    with refused(cause, text):
        run(NAME, inputs, **params)
