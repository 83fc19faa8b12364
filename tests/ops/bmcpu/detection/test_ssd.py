import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.detection import literal
from tests.ops.bmcpu.detection.literal import assert_close, choose, eighths, normal, whole_boxes
from tests.ops.calls import memory_under, process, refused, reshape, run, zeros

SSD, ANAKIN = "ssd_detection_output", "anakin_detect_output"
SHAPES = [(2, 40), (2, 30), (1, 2, 40)]


def decoded(prior, variance, deltas, params):
    deltas = deltas if params["variance_encoded_in_target"] else deltas * variance
    if params["code_type"] == 2:
        return literal.corners(*literal.centre_size(prior, deltas, 0))
    return prior + deltas * (1 if params["code_type"] == 1 else np.tile(prior[2:] - prior[:2], 2))


def image_rows(boxes, scores, params):
    """From boxes [P, L, 4] and scores [P, C]."""
    thresholds = [np.float32(params["nms_threshold"])]
    for _ in scores:
        thresholds.append(thresholds[-1] * np.float32(min(params["eta"], 1) if thresholds[-1] > 0.5 else 1))
    rows = []
    for label, column in enumerate(scores.T):
        if label != params["background_label_id"]:
            own = boxes[:, 0 if params["share_location"] else label]
            order = [prior for prior in literal.ranked(column) if column[prior] > params["confidence_threshold"]]
            order = order if params["top_k"] < 0 else order[: params["top_k"]]
            kept = literal.nms(own[order], lambda iou, count: iou > thresholds[count])
            rows += [(label, column[order[at]], *own[order[at]]) for at in kept]
    best = literal.ranked([row[1] for row in rows])
    return [rows[at] for at in sorted(best if params["keep_top_k"] < 0 else best[: params["keep_top_k"]])]


def detections(inputs, params):
    rows = []
    for image, (boxes, scores) in enumerate(zip(*inputs[:2], strict=True)):
        if len(inputs) == 2:
            scores = scores.T
        else:
            priors, variances = inputs[2][: 8 * len(boxes)].reshape(2, -1, 4)
            if len(inputs) == 5:
                scores = np.where(
                    inputs[3][image, :, 1:] < params["objectness_score"], np.eye(1, len(scores.T)), scores
                )
                priors = [decoded(*each, params) for each in zip(priors, variances, inputs[4][image], strict=True)]
            boxes = np.array(
                [[decoded(priors[p], variances[p], d, params) for d in boxes[p]] for p in range(len(boxes))]
            )
        rows += [(image, *row) for row in image_rows(boxes, scores, params)]
    return literal.table(rows, len(inputs[0]))


@pytest.mark.parametrize(("name", "count"), [(SSD, 3), (ANAKIN, 2), (ANAKIN, 3), (ANAKIN, 5)])
def test_it_agrees_with_the_literal_version(name, count):
    for seed in range(80):
        rng = np.random.default_rng([seed, count])
        images, priors, classes = rng.integers(1, [4, 50, 5]).tolist()
        params = choose(
            rng,
            share_location=[True, False],
            background_label_id=[-1, 0, 1, 9],
            code_type=[1, 2, 3],
            variance_encoded_in_target=[True, False],
            confidence_threshold=[-1, 0, 0.5, 0.875, 1],
            top_k=[-1, -1, 0, 3, 20],
            nms_threshold=[-0.5, 0, 0.25, 0.5, 0.875],
            eta=[1, 0.75, 2],
            keep_top_k=[-1, -1, 0, 2, 15],
            objectness_score=[0, 0.5],
        )
        params["num_loc_classes"] = 1 if params["share_location"] else classes
        # Whole boxes that stay as they are have IoUs that meet the thresholds exactly.
        loc = normal(rng, images, priors, params["num_loc_classes"], 4, scale=0.3 * (seed % 2))
        table = np.concatenate([whole_boxes(rng, priors, 3), eighths(rng, priors, 4), zeros(seed % 3, 4)]).ravel()
        arm = [eighths(rng, images, priors, 2), normal(rng, images, priors, 4, scale=0.3 * (seed % 2))]
        inputs = [loc, eighths(rng, images, priors, classes), table, *arm][:count]
        if count == 2:
            inputs = [loc + whole_boxes(rng, priors, 3)[:, None], eighths(rng, images, classes, priors)]
        assert_close(run(name, inputs, **params)[0], detections(inputs, params))


@pytest.mark.parametrize(("word", "number"), [("corner", 1), ("CENTER_SIZE", 2), ("corner_size", 3)])
def test_a_code_type_has_a_name(word, number):
    inputs = [normal(np.random.default_rng(0), *shape) for shape in SHAPES]
    assert_close(run(SSD, inputs, code_type=word)[0], run(SSD, inputs, code_type=number)[0], 0)


def test_decoded_boxes_need_no_valid_code_type():
    assert run(ANAKIN, [[[1, 2, 3, 4]], [[0, 1]]], code_type=0)[0].tolist() == [[[[0, 1, 1, 1, 2, 3, 4]]]]


@pytest.mark.parametrize("name", [SSD, ANAKIN])
@pytest.mark.parametrize(
    ("params", "rows"),
    [
        ({}, 60),
        ({"top_k": 4}, 24),
        ({"top_k": 99}, 60),
        ({"top_k": 0}, 2),
        ({"keep_top_k": 0}, 2),
        ({"keep_top_k": 99, "top_k": 1}, 198),
    ],
)
def test_reshape(name, params, rows):
    assert reshape(name, SHAPES, **params) == [(1, 1, rows, 7)]


@pytest.mark.parametrize("name", [SSD, ANAKIN])
@pytest.mark.parametrize(
    ("shapes", "params", "cause", "text"),
    [
        (SHAPES, {"code_type": 0}, Cause.BAD_REQUEST, "code_type must be 1 (corner) or"),
        (SHAPES, {"code_type": 4}, Cause.BAD_REQUEST, "code_type"),
        (SHAPES, {"num_loc_classes": 2}, Cause.BAD_REQUEST, "must be 1 with share_location"),
        (SHAPES, {"share_location": False}, Cause.BAD_REQUEST, "num_loc_classes must be 3"),
        ([(), (2, 30), (80,)], {}, Cause.BAD_SHAPE, "input loc"),
        ([(0, 40), (0, 30), (80,)], {}, Cause.BAD_SHAPE, "input loc"),
        ([(2, 0), (2, 30), (80,)], {}, Cause.BAD_SHAPE, "input loc"),
        ([(2, 41), (2, 30), (80,)], {}, Cause.BAD_SHAPE, "input loc"),
        ([(2, 40), (2, 0), (80,)], {}, Cause.BAD_SHAPE, "input conf"),
        ([(2, 40), (2, 31), (80,)], {}, Cause.BAD_SHAPE, "input conf"),
        ([(2, 40), (1, 60), (80,)], {}, Cause.BAD_SHAPE, "input conf"),
        ([(2, 40), (2, 30), (79,)], {}, Cause.BAD_SHAPE, "at least 80 values"),
        ([*SHAPES, (2, 20)], {}, Cause.BAD_REQUEST, "but 4 came"),
    ],
)
def test_refusals(name, shapes, params, cause, text):
    with refused(cause, text):
        run(name, [zeros(*shape) for shape in shapes], **params)


@pytest.mark.parametrize(
    ("arm", "text"),
    [([(2, 40), (2, 40)], "arm_conf"), ([(1, 20), (2, 40)], "arm_conf"), ([(2, 20), (2, 39)], "arm_loc")],
)
def test_the_refinement_must_match_the_priors(arm, text):
    with refused(Cause.BAD_SHAPE, f"input {text}"):
        reshape(ANAKIN, SHAPES + arm)


def test_many_candidates_need_no_matrix_of_pairs():
    rng, priors = np.random.default_rng(0), 50_000
    inputs = [zeros(1, 4 * priors), eighths(rng, 1, 2 * priors), np.tile(whole_boxes(rng, priors, 4), (2, 1))]
    process(SSD, [zeros(*shape) for shape in SHAPES])
    with memory_under(20):
        assert process(SSD, inputs)[0].shape[2] < 100
