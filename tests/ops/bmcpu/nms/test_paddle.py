import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.nms.literal import F, assert_outputs, best, draw_boxes, draw_scores, paddle_iou, pick, ranked
from tests.ops.calls import OPS, check, refused, reshape, run, zeros

MULTICLASS, MATRIX = "paddle_multiclass_nms", "paddle_matrix_nms"
REQUIRED = {"score_threshold": 0, "nms_top_k": -1, "keep_top_k": -1}


def draw_call(rng):
    images, classes, count = pick(rng, 1, 3), pick(rng, 1, 3), pick(rng, 1, 9, 70, 70)
    params = {
        "score_threshold": pick(rng, -1, 0, 0, 0.5),
        "nms_top_k": pick(rng, -1, -1, -1, 0, 4, 30),
        "keep_top_k": pick(rng, -1, -1, 0, 1, 4, 4, 30),
        "background_label": pick(rng, -1, 0, 2),
        "normalized": pick(rng, False, True),
    }
    return draw_boxes(rng, images, count), draw_scores(rng, images, classes, count), params


def multiclass(boxes, scores, order, p):
    kept, threshold = [], F(p["nms_threshold"])
    for box in order:
        if (paddle_iou(boxes[box], boxes[kept], not p["normalized"]) <= threshold).all():
            kept.append(box)
            if p["nms_eta"] < 1 and threshold > 0.5:
                threshold *= F(p["nms_eta"])
    return [(scores[box], box) for box in kept]


def matrix(boxes, scores, order, p):
    kept, largest = [], np.zeros(len(order), F)
    for rank, box in enumerate(order):
        overlaps, earlier = paddle_iou(boxes[box], boxes[order[:rank]], not p["normalized"]), largest[:rank]
        largest[rank] = np.fmax.reduce(overlaps, initial=0)
        with np.errstate(all="ignore"):
            gaussian = np.exp((earlier**2 - overlaps**2) * F(p["gaussian_sigma"]))
            factors = gaussian if p["use_gaussian"] else (1 - overlaps) / (1 - earlier)
            decayed = scores[box] * np.fmin.reduce(factors, initial=1)
        if decayed > F(p["post_threshold"]):
            kept.append((decayed, box))
    return kept


def detect(method, boxes, scores, p):
    """All four outputs."""
    rows, index, nums = [], [], []
    for image, (own_boxes, own_scores) in enumerate(zip(boxes, scores, strict=True)):
        found = [
            (score, label, box)
            for label, each in enumerate(own_scores)
            if label != p["background_label"]
            for score, box in method(own_boxes, each, ranked(each, p["score_threshold"], p["nms_top_k"]), p)
        ]
        order = best(found, p["keep_top_k"])
        for score, label, box in (found[position] for position in (order if method is matrix else sorted(order))):
            rows.append((label, score, *own_boxes[box]))
            index.append(image * len(own_boxes) + box)
        nums.append(len(order))
    return F(rows).reshape(-1, 6), np.int32(index)[:, None], np.int32(nums), np.cumsum([0, *nums], dtype="i4")


@pytest.mark.parametrize("seed", range(70))
def test_multiclass_nms(seed):
    rng = np.random.default_rng(seed)
    boxes, scores, params = draw_call(rng)
    params |= {"nms_threshold": pick(rng, -0.5, 0, 0.25, 0.5, 0.9), "nms_eta": pick(rng, 1, 0.9, 0.25, 2)}
    outputs = run(MULTICLASS, [boxes, scores], has_output_nms_num=True, has_batch=True, **params)
    assert_outputs(outputs, detect(multiclass, boxes, scores, params))


@pytest.mark.parametrize("seed", range(70))
def test_matrix_nms(seed):
    rng = np.random.default_rng(seed)
    boxes, scores, params = draw_call(rng)
    params |= {"post_threshold": pick(rng, -1, 0, 0.25), "use_gaussian": seed % 3 == 0}
    params |= {"gaussian_sigma": pick(rng, 2, 0.5, -1)}
    out, *others = run(MATRIX, [boxes, scores], return_lod=True, **params)
    due_out, *due_others = detect(matrix, boxes, scores, params)
    assert_outputs(others, due_others)
    np.testing.assert_allclose(out, due_out, rtol=1e-5, atol=1e-30, strict=True)


@pytest.mark.parametrize("images", [0, 1, 3])
def test_without_an_index_an_empty_result_is_a_marker(images):
    inputs, marker = [zeros(images, 2, 4), zeros(images, 2, 2)], F([[-1, 0, 0, 0, 0, 0]])
    assert_outputs(run(MULTICLASS, inputs, **REQUIRED), [marker])
    assert_outputs(run(MULTICLASS, inputs, has_batch=True, **REQUIRED), [marker, np.int32([0, 1])])
    due = [zeros(0, 6), np.zeros((0, 1), "i4"), np.zeros(images + 1, "i4")]
    assert_outputs(run(MULTICLASS, inputs, has_batch=True, return_index=True, **REQUIRED), due)


@pytest.mark.parametrize(
    ("name", "params", "due"),
    [
        (MULTICLASS, {}, {"out": (60, 6)}),
        (MULTICLASS, {"keep_top_k": 0, "return_index": True}, {"out": (1, 6), "index": (1, 1)}),
        (MULTICLASS, {"keep_top_k": 99, "has_batch": True}, {"out": (198, 6), "lod": (3,)}),
        (MULTICLASS, {"has_output_nms_num": True}, {"out": (60, 6), "index": (60, 1), "nums": (2,)}),
        (MATRIX, {"keep_top_k": 0}, {"out": (0, 6), "index": (0, 1), "nums": (2,)}),
        (MATRIX, {"has_output_nms_num": False, "return_lod": True}, {"out": (60, 6), "index": (60, 1), "lod": (3,)}),
    ],
)
def test_reshape(name, params, due):
    op, params = OPS.find(name), REQUIRED | params
    assert op.output_names(2, op.parse_params(params)) == list(due)
    assert reshape(name, [(2, 10, 4), (2, 3, 10)], **params) == list(due.values())


@pytest.mark.parametrize("name", [MULTICLASS, MATRIX])
@pytest.mark.parametrize(
    ("inputs", "params", "cause", "text"),
    [
        ([zeros(1, 5, 8), zeros(1, 2, 5)], REQUIRED, Cause.BAD_SHAPE, "boxes must have shape [N, B, 4]"),
        ([zeros(5, 2, 4), zeros(5, 2)], REQUIRED, Cause.BAD_SHAPE, "scores must have shape [5, C, 2]"),
        ([zeros(1, 5, 4), zeros(1, 2, 5) > 0], REQUIRED, Cause.BAD_DTYPE, "input scores"),
        ([zeros(1, 5, 4), zeros(1, 2, 5)], {}, Cause.BAD_REQUEST, "required params are missing: score_threshold"),
    ],
)
def test_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **params)


def test_more_scores_than_a_ranking_key_can_number_are_refused():
    with refused(Cause.BAD_SHAPE, "input scores may hold 2147483647 elements"):
        reshape(MATRIX, [(1, 2**20, 4), (1, 2**11, 2**20)], **REQUIRED)
