import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.nms.literal import F, assert_outputs, draw_boxes, draw_scores, greedy, iou, pick, ranked
from tests.ops.calls import check, refused, reshape, run, zeros


def to_corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def box_nms(records, p):
    columns, classes = slice(p["coord_start"], p["coord_start"] + 4), records[:, p["id_index"]]
    scores = np.where((p["id_index"] >= 0) & (classes == p["background_id"]), -np.inf, records[:, p["score_index"]])
    boxes = to_corners(records[:, columns]) if p["in_format"] else records[:, columns]
    groups = classes.astype(int) * (p["id_index"] >= 0 and not p["force_suppress"])
    kept = greedy(
        ranked(scores, p["valid_thresh"], p["topk"]),
        lambda box, kept: (iou(boxes[box], boxes[kept]) > F(p["overlap_thresh"])) & (groups[kept] == groups[box]),
    )
    result = np.full_like(records, -1)
    result[: len(kept)] = records[kept]
    for box in result[:, columns]:
        x1, y1, x2, y2 = box
        if p["in_format"] != p["out_format"] and x1 >= 0:
            box[:] = to_corners(box[None]) if p["in_format"] else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
    return result


@pytest.mark.parametrize("seed", range(60))
def test_boxnms(seed):
    rng = np.random.default_rng(seed)
    shape = (*pick(rng, (), (1,), (2, 2)), pick(rng, 1, 9, 70))
    start, score_index, id_index = pick(rng, (2, 1, 0), (0, 6, 4), (3, 0, 2))
    data = rng.random((*shape, 7), F)
    data[..., start : start + 4] = draw_boxes(rng, *shape) - 1
    data[..., score_index], data[..., id_index] = draw_scores(rng, *shape), rng.integers(-3, 4, shape) / 2
    params = {
        "coord_start": start,
        "score_index": score_index,
        "id_index": pick(rng, id_index, id_index, -1),
        "overlap_thresh": pick(rng, -1, 0, 0.25, 0.25, 0.5),
        "valid_thresh": pick(rng, -1, 0, 0.5),
        "topk": pick(rng, -1, -1, 0, 5, 40),
        "background_id": pick(rng, -1, 0, 1),
        "force_suppress": pick(rng, 0, 0, 2),
        "in_format": pick(rng, 0, 1),
        "out_format": pick(rng, 0, 1),
    }
    due = [box_nms(records, params) for records in data.reshape(-1, *data.shape[-2:])]
    assert_outputs(run("boxnms", [data], **params), [np.reshape(due, data.shape)])


def test_lists_in_several_chunks_keep_their_places():
    data = np.zeros((3, 200_000, 6), F)
    data[:, -1] = [[0, 1, 0, 0, 1, 1], [0, 0, 0, 0, 2, 2], [0, 1, 0, 0, 3, 3]]
    due = np.full_like(data, -1)
    due[[0, 2], 0] = data[[0, 2], -1]
    assert_outputs(run("boxnms", [data]), [due])


@pytest.mark.parametrize("shape", [(0, 6), (2**40, 0, 6), (0, 2**40, 6)])
def test_an_empty_tensor_keeps_its_shape(shape):
    assert reshape("boxnms", [shape]) == [shape]
    [kept] = run("boxnms", [np.zeros(shape, "i8")])
    assert (kept.shape, kept.dtype) == (shape, "f4")


@pytest.mark.parametrize(
    ("shape", "params", "cause", "text"),
    [
        ((6,), {}, Cause.BAD_SHAPE, "data must have shape [..., M, K], but [6] came"),
        ((2, 5), {}, Cause.BAD_REQUEST, "coord_start must be at most 1 for records of 5, but 2 came"),
        ((2, 6), {"coord_start": -1}, Cause.BAD_REQUEST, "coord_start"),
        ((2, 6), {"score_index": 6}, Cause.BAD_REQUEST, "score_index must be at most 5"),
        ((2, 6), {"score_index": -1}, Cause.BAD_REQUEST, "score_index"),
        ((2, 6), {"id_index": 6}, Cause.BAD_REQUEST, "id_index must be at most 5"),
        ((2, 6), {"in_format": 2}, Cause.BAD_REQUEST, "in_format"),
        ((2, 6), {"out_format": -1}, Cause.BAD_REQUEST, "out_format"),
    ],
)
def test_refusals(shape, params, cause, text):
    with refused(cause, text):
        check("boxnms", [zeros(*shape)], **params)
