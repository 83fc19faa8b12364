import math

import ml_dtypes
import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.detection import literal
from tests.ops.bmcpu.detection.literal import assert_close, choose, eighths, normal, whole_boxes
from tests.ops.calls import loaded, memory_under, process, refused, reshape, run, zeros

GENERATE, COLLECT = "generate_proposals", "collect_rpn_proposals"
RPN_SHAPES = [(1, 18, 2, 3), (1, 36, 2, 3), (1, 3)]
GENERATE_SHAPES = [(2, 3, 4, 5), (2, 12, 4, 5), (2, 3), (3, 4)]
TWO_LEVELS = {"rpn_min_level": -1, "rpn_max_level": 0}
COLLECT_SHAPES = [(3, 5), (4, 5), (3,), (4,)]


def first(items, limit):
    return items[:limit] if limit > 0 else items


def shifted_anchors(anchors, scores, deltas, stride):
    """The score, anchor and deltas at each position, best first."""
    for position in literal.ranked(scores.ravel()):
        anchor, row, column = np.unravel_index(position, scores.shape)
        source = anchors[anchor] + np.array([column, row] * 2) * stride
        yield scores[anchor, row, column], source, deltas[4 * anchor : 4 * anchor + 4, row, column]


def rpn_anchors(params):
    base = params["base_size"]
    for ratio in params["ratios"][: params["ratios_num"]]:
        width = math.floor(math.sqrt(base * base / ratio) + 0.5)
        for scale in params["anchor_scales"][: params["scales_num"]]:
            size = np.array([width, math.floor(width * ratio + 0.5)]) * scale - 1
            yield np.trunc(literal.corners((base - 1) / 2, size))


def rpn_rows(scores, deltas, im_info, params):
    height, width, scale = im_info
    rows = []
    for score, source, moves in shifted_anchors(list(rpn_anchors(params)), scores, deltas, params["feat_stride"]):
        centre, size = literal.centre_size(source, moves, 1)
        if size.min() >= params["min_size"] * scale and score >= params["score_thresh"]:
            rows.append((0, *literal.corners(centre, size).clip(0, [int(width), int(height)] * 2), score))
    rows = np.reshape(first(rows, params["pre_nms_topn"]), (-1, 6, 1, 1))
    kept = literal.nms(rows[:, 1:5], lambda iou, _: iou >= params["nms_thresh"], pixel=1, limit=200)
    return rows[first(kept, params["post_nms_topn"])]


@pytest.mark.parametrize("seed", range(50))
def test_rpn_agrees_with_the_literal_version(seed):
    rng = np.random.default_rng(seed)
    params = choose(
        rng,
        feat_stride=[4, 16],
        base_size=[4, 5, 16],
        ratios=[[0.5, 1, 2], [1.5, 0.25, 3, 7]],
        ratios_num=[1, 2, 3],
        anchor_scales=[[1, 2, 3], [4, 1, 2]],
        scales_num=[1, 3],
        min_size=[-1, 4, 8],
        score_thresh=[0, 0, 0.5, 2],
        pre_nms_topn=[-1, 0, 9, 6000],
        post_nms_topn=[0, 4, 300],
        nms_thresh=[0, 0.25, 0.5, 0.75],
    )
    anchors, grid = params["ratios_num"] * params["scales_num"], rng.integers(1, 7, 2)
    scores, deltas = eighths(rng, 1, 2 * anchors, *grid), normal(rng, 1, 4 * anchors, *grid, scale=0.3 * (seed % 2))
    im_info = np.array([*rng.uniform(20, 90, 2), 1 + seed % 3], np.float32)
    due = rpn_rows(scores[0, anchors:], deltas[0], im_info, params)

    rois, kept = run("rpn", [scores, deltas, im_info.reshape(1, 3, *[1] * (seed % 3))], num_outputs=2, **params)

    assert_close(rois, due[:, :5], 1e-4)
    assert_close(kept, due[:, 5:], 0)


@pytest.mark.parametrize("limit", [-1, 0, 201])
def test_rpn_returns_200_at_most(limit):
    inputs = [zeros(1, 18, 9, 9), zeros(1, 36, 9, 9), [[900, 900, 1]]]
    assert [rois.shape for rois in run("rpn", inputs, nms_thresh=2, post_nms_topn=limit)] == [(200, 5, 1, 1)]


def proposal_rows(scores, deltas, im_info, anchors, params):
    (height, width, scale), pixel = im_info, params["legacy_plus_one"]
    positions = list(shifted_anchors(anchors, scores, deltas, 1 / params["spatial_scale"]))
    rows = []
    for score, source, moves in first(positions, params["rpn_pre_nms_topn"]):
        box = literal.caffe2_box(source, moves, pixel, height, width)
        size = box[2:] - box[:2] + pixel
        if size.min() >= params["rpn_min_size"] * scale and (box[:2] + size / 2 < (width, height)).all():
            rows.append((*box, score))
    kept = literal.nms([row[:4] for row in rows], lambda iou, _: iou > 0 and iou > params["rpn_nms_thresh"], pixel)
    return [rows[at] for at in first(kept, params["rpn_post_nms_topn"])]


@pytest.mark.parametrize("seed", range(50))
def test_generate_proposals_agrees_with_the_literal_version(seed):
    rng = np.random.default_rng(seed)
    params = choose(
        rng,
        spatial_scale=[0.125, 0.5],
        rpn_pre_nms_topn=[-1, 0, 9, 6000],
        rpn_post_nms_topn=[-1, 0, 4, 300],
        rpn_nms_thresh=[-1, 0, 0.25, 0.5],
        rpn_min_size=[0, 2, 4],
        legacy_plus_one=[True, False],
    )
    images, count, *grid = rng.integers(1, [20 if seed < 8 else 4, 4, 7, 7])
    scores, anchors = eighths(rng, images, count, *grid), whole_boxes(rng, count, 8)
    deltas = normal(rng, images, 4 * count, *grid, scale=[0, 0.3, 3][seed % 3])
    im_info = np.column_stack([rng.integers(20, 90, (images, 2)) / 2, rng.integers(1, 3, images)])
    found = [proposal_rows(*image, anchors, params) for image in zip(scores, deltas, im_info, strict=True)]
    due = np.reshape([(image, *row) for image, rows in enumerate(found) for row in rows], (-1, 6))

    rois, probs = run(GENERATE, [scores, deltas, im_info, anchors], **params)

    assert_close(rois, due[:, :5], 1e-4)
    assert_close(probs, due[:, 5], 0)


def test_an_empty_map_has_no_proposals():
    assert run("rpn", [zeros(1, 18, 0, 2**40), zeros(1, 36, 0, 2**40), zeros(1, 3)])[0].shape == (0, 5, 1, 1)
    inputs = [zeros(1, 1, 2**40, 0), zeros(1, 4, 2**40, 0), zeros(1, 3), zeros(1, 4)]
    assert [output.shape for output in run(GENERATE, inputs)] == [(0, 5), (0,)]


def test_many_candidates_need_no_matrix_of_pairs():
    inputs = [zeros(1, 1, 300, 300), zeros(1, 4, 300, 300), [[4800, 4800, 1]], [[0, 0, 31, 31]]]
    loaded(GENERATE)
    with memory_under(12):
        assert len(process(GENERATE, inputs, rpn_pre_nms_topn=0)[0]) == 300


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.int64])
def test_collect_agrees_with_a_stable_sort(dtype):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        sizes, limit = rng.choice([0, 1, 7, 900], rng.integers(1, 6)), int(rng.choice([-1, 0, 5, 600]))
        rois = [normal(rng, size, 5, scale=99).astype(dtype) for size in sizes]
        scores = [(8 * eighths(rng, size)).astype(dtype) for size in sizes]
        order = first(np.argsort(-np.concatenate(scores).astype(float), kind="stable"), limit)
        [got] = run(COLLECT, rois + scores, rpn_max_level=len(sizes) + 1, rpn_post_nms_topn=limit)
        np.testing.assert_array_equal(got, np.concatenate(rois)[order], strict=True)


def test_collect_widens_mixed_types_and_ranks_them_exactly():
    inputs = [np.ones((1, 5), np.float16), np.full((1, 5), 0.1), np.ones(1, ml_dtypes.bfloat16), [1 + 1e-12]]
    assert run(COLLECT, inputs, **TWO_LEVELS)[0].tolist() == [[0.1] * 5, [1] * 5]


@pytest.mark.parametrize(
    ("name", "shapes", "params", "due"),
    [
        ("rpn", RPN_SHAPES, {"post_nms_topn": 5}, [(200, 5, 1, 1)]),
        ("rpn", RPN_SHAPES, {"num_outputs": 2}, [(200, 5, 1, 1), (200, 1, 1, 1)]),
        (GENERATE, GENERATE_SHAPES, {}, [(120, 5), (120,)]),
        (GENERATE, GENERATE_SHAPES, {"rpn_pre_nms_topn": 7, "rpn_post_nms_topn": 0}, [(14, 5), (14,)]),
        (GENERATE, GENERATE_SHAPES, {"rpn_pre_nms_topn": -1, "rpn_post_nms_topn": 9}, [(18, 5), (18,)]),
        (COLLECT, COLLECT_SHAPES, TWO_LEVELS, [(7, 5)]),
        (COLLECT, COLLECT_SHAPES, TWO_LEVELS | {"rpn_post_nms_topn": 2}, [(2, 5)]),
    ],
)
def test_reshape(name, shapes, params, due):
    assert reshape(name, shapes, **params) == due


@pytest.mark.parametrize(
    ("name", "shapes", "params", "text"),
    [
        ("rpn", RPN_SHAPES, {"ratios_num": 0}, "param ratios_num"),
        ("rpn", RPN_SHAPES, {"scales_num": 6}, "param scales_num"),
        ("rpn", RPN_SHAPES, {"ratios": [1, 2]}, "param ratios must start with ratios_num = 3 numbers above 0"),
        ("rpn", RPN_SHAPES, {"anchor_scales": [1, -2, 3]}, "param anchor_scales"),
        ("rpn", RPN_SHAPES, {"base_size": 0}, "param base_size"),
        ("rpn", RPN_SHAPES, {"feat_stride": 0}, "param feat_stride"),
        ("rpn", RPN_SHAPES, {"num_outputs": 3}, "param num_outputs"),
        (GENERATE, GENERATE_SHAPES, {"spatial_scale": 0}, "param spatial_scale"),
        (COLLECT, COLLECT_SHAPES, {}, "takes 10 inputs"),
        (COLLECT, [], {"rpn_max_level": 1}, "must span 1 to 64 levels"),
        (COLLECT, [], {"rpn_max_level": 66}, "must span 1 to 64 levels"),
    ],
)
def test_refused_params(name, shapes, params, text):
    with refused(Cause.BAD_REQUEST, text):
        run(name, [zeros(*shape) for shape in shapes], **params)


@pytest.mark.parametrize(
    ("name", "position", "shape", "text"),
    [
        ("rpn", 0, (2, 18, 2, 3), "scores"),
        ("rpn", 0, (1, 9, 2, 3), "scores"),
        ("rpn", 1, (1, 18, 2, 3), "deltas"),
        ("rpn", 1, (1, 36, 3, 2), "deltas"),
        ("rpn", 2, (3,), "im_info"),
        ("rpn", 2, (1, 3, 2), "im_info"),
        (GENERATE, 0, (3, 4, 5), "scores"),
        (GENERATE, 1, (2, 15, 4, 5), "deltas"),
        (GENERATE, 2, (1, 3), "im_info"),
        (GENERATE, 3, (3, 5), "anchors"),
        (COLLECT, 1, (4, 4), "rois[1]"),
        (COLLECT, 2, (4,), "scores[0]"),
        (COLLECT, 3, (4, 1), "scores[1]"),
    ],
)
def test_refused_shapes(name, position, shape, text):
    shapes = list({"rpn": RPN_SHAPES, GENERATE: GENERATE_SHAPES, COLLECT: COLLECT_SHAPES}[name])
    shapes[position] = shape
    with refused(Cause.BAD_SHAPE, f"input {text} must have shape"):
        reshape(name, shapes, **(TWO_LEVELS if name == COLLECT else {}))
