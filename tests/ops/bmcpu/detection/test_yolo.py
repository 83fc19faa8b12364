import numpy as np
import pytest
import torch

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.detection import literal
from tests.ops.bmcpu.detection.literal import assert_close, choose, normal, sigmoid
from tests.ops.calls import refused, reshape, run, zeros

YOLOV3 = "yolov3_detection_output"


@pytest.mark.parametrize(
    ("shape", "num", "classes"),
    [
        ((2, 18, 3, 5), 3, 1),
        ((3, 13, 1, 1), 2, 0),
        ((2, 260, 27, 26), 3, 80),
        ((0, 5, 2, 2), 1, 0),
        ((2**40, 5, 0, 2), 1, 0),
    ],
)
def test_yolo_agrees_with_torch(shape, num, classes):
    data = normal(np.random.default_rng(0), *shape, scale=50)
    channel = np.arange(shape[1])[:, None, None]
    copied = np.isin(channel % (5 + classes), (2, 3)) | (channel >= num * (5 + classes))
    due = np.where(copied, data, torch.from_numpy(data).sigmoid().numpy())
    assert_close(run("yolo", [data], num=num, classes=classes)[0], due, 1e-6)


def test_yolo_saturates():
    data = np.array([3e38, -3e38, 3e38, -3e38, -np.inf]).reshape(1, 5, 1, 1)
    assert_close(run("yolo", [data], num=1, classes=0)[0].ravel(), [1, 0, 3e38, -3e38, 0], 0)


def yolov3_rows(heads, params):
    entries = []
    for number, head in enumerate(heads):
        cells = np.array(head.shape[:0:-1])
        pixels = np.trunc(cells * params["anchors_scale"][number])
        for slot, channels in enumerate(np.split(head, params["num_boxes"])):
            anchor = params["biases"][params["mask"][number * params["mask_group_size"] + slot]]
            for row, column in np.ndindex(head.shape[1:]):
                raw = channels[:, row, column].astype(float)
                score = sigmoid(raw[4]) * sigmoid(raw[5:].max())
                centre, size = (sigmoid(raw[:2]) + np.array([column, row])) / cells, np.exp(raw[2:4]) * anchor / pixels
                if score > params["confidence_threshold"]:
                    entries.append((raw[5:].argmax(), score, centre, size))
    entries.sort(key=lambda entry: -entry[1])
    boxes = [literal.corners(centre, size) for _, _, centre, size in entries]
    kept = literal.nms(boxes, lambda iou, _: iou >= params["nms_threshold"], limit=200)
    return [np.hstack(entries[at]) for at in kept]


def check_yolov3(rng, images, sides, params):
    channels = params["num_boxes"] * (5 + params["num_classes"])
    # Whole logits tie, and two of 0 score exactly 0.25.
    heads = [normal(rng, images, channels, *side).round() for side in sides]
    params |= {"biases": rng.uniform(5, 60, (9, 2)).tolist(), "mask": rng.integers(9, size=9).tolist()}
    rows = [(n, *row) for n in range(images) for row in yolov3_rows([head[n] for head in heads], params)]
    [got] = run(YOLOV3, heads, **params)
    assert_close(got, literal.table(rows, images))
    return got


@pytest.mark.parametrize("seed", range(40))
def test_yolov3_agrees_with_the_literal_version(seed):
    rng = np.random.default_rng(seed)
    params = choose(
        rng,
        num_classes=[1, 2, 7],
        num_boxes=[1, 2, 3],
        mask_group_size=[0, 2, 3],
        confidence_threshold=[-1, 0.25, 0.25, 0.6, 1],
        nms_threshold=[0, 0.3, 0.45],
        anchors_scale=[[32, 16, 8], [22.5, 13.25, 7.75]],
    )
    check_yolov3(rng, rng.integers(4), rng.integers(1, 6, (rng.integers(1, 4), 2)), params)


def test_yolov3_keeps_200_of_each_image_in_several_chunks():
    params = {"num_classes": 40, "num_boxes": 3, "mask_group_size": 3, "anchors_scale": [32, 16]}
    params |= {"confidence_threshold": 0.7, "nms_threshold": 0.45}
    assert check_yolov3(np.random.default_rng(0), 2, [(20, 24), (50, 60)], params).shape[2] == 400


def test_yolov3_reshape():
    assert reshape(YOLOV3, [(2, 18, 4, 4), (2, 18, 8, 8)], num_classes=1) == [(1, 1, 400, 7)]


def yolo_box(x, sizes, params):
    images, _, height, width = x.shape
    anchors, scale = np.reshape(params["anchors"], (-1, 1, 1, 2)), params["scale"]
    raw = x[:, len(anchors) * params["iou_aware"] :].reshape(images, len(anchors), -1, height, width)
    raw = np.moveaxis(raw, 2, -1).astype(float)
    confidence = sigmoid(raw[..., 4:5])
    if params["iou_aware"]:
        factor = params["iou_aware_factor"]
        confidence = confidence ** (1 - factor) * sigmoid(x[:, : len(anchors), :, :, None]) ** factor
    pixels = sizes[:, None, None, None, ::-1]
    cell = np.stack(np.meshgrid(range(width), range(height)), -1)
    centre = (cell + sigmoid(raw[..., :2]) * scale - (scale - 1) / 2) * pixels / (width, height)
    size = np.exp(raw[..., 2:4]) * anchors * pixels / (width, height) / params["downsample_ratio"]
    low, high = centre - size / 2, centre + size / 2
    if params["clip_bbox"]:
        low, high = np.maximum(low, 0), np.minimum(high, pixels - 1)
    results = np.concatenate([low, high], -1), confidence * sigmoid(raw[..., 5:])
    return [(each * (confidence >= params["conf_thresh"])).reshape(images, -1, each.shape[-1]) for each in results]


@pytest.mark.parametrize("seed", range(30))
def test_paddle_yolo_box_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    images, anchors, height, width = rng.integers(1, [4, 4, 40, 40])
    params = choose(
        rng,
        class_num=[1, 3, 21],
        downsample_ratio=[8, 32],
        clip_bbox=[True, False],
        scale=[1, 1.25],
        iou_aware=[True, False],
        iou_aware_factor=[0, 0.3, 1],
    )
    params["anchors"] = rng.integers(1, 90, 2 * anchors).tolist()
    # An objectness of 0 meets 0.5 exactly.
    params["conf_thresh"] = 0.4 if params["iou_aware"] else 0.5
    x = normal(rng, images, anchors * (params["iou_aware"] + 5 + params["class_num"]), height, width).round(1)
    sizes = rng.integers(1, 300, (images, 2))
    for got, due in zip(run("paddle_yolo_box", [x, sizes], **params), yolo_box(x, sizes, params), strict=True):
        assert_close(got, due, 1e-4)


def test_paddle_yolo_box_takes_an_empty_head():
    outputs = run("paddle_yolo_box", [zeros(1, 7, 2**40, 0), [[9, 9]]], anchors=[1, 2, 3], anchors_size=2, class_num=2)
    assert [output.shape for output in outputs] == [(1, 0, 4), (1, 0, 2)]


HEAD = (1, 18, 2, 2)
BOX = {"anchors": [1, 2, 3, 4, 5, 6], "class_num": 1}


@pytest.mark.parametrize(
    ("name", "shapes", "params", "cause", "text"),
    [
        ("yolo", [HEAD], {}, Cause.BAD_REQUEST, "missing: classes"),
        ("yolo", [HEAD], {"classes": -1}, Cause.BAD_REQUEST, "param classes"),
        ("yolo", [HEAD], {"classes": 1, "num": 0}, Cause.BAD_REQUEST, "param num"),
        ("yolo", [HEAD], {"classes": 2}, Cause.BAD_SHAPE, "21 channels, but 18 came"),
        ("yolo", [HEAD[1:]], {"classes": 1}, Cause.BAD_SHAPE, "input data"),
        (YOLOV3, [HEAD] * 4, {"num_classes": 1}, Cause.BAD_REQUEST, "1 to 3 inputs"),
        (YOLOV3, [HEAD], {"num_classes": 1, "num_inputs": 2}, Cause.BAD_REQUEST, "as num_inputs says, but 1 came"),
        (YOLOV3, [HEAD], {"num_classes": 1, "num_inputs": 0}, Cause.BAD_REQUEST, "param num_inputs"),
        (YOLOV3, [HEAD], {"num_classes": 0}, Cause.BAD_REQUEST, "param num_classes"),
        (YOLOV3, [HEAD], {"num_classes": 1, "num_boxes": 0}, Cause.BAD_REQUEST, "param num_boxes"),
        (YOLOV3, [HEAD], {"num_classes": 2}, Cause.BAD_SHAPE, "heads[0] must have shape [1, 21, H, W]"),
        (YOLOV3, [HEAD, (2, 18, 2, 2)], {"num_classes": 1}, Cause.BAD_SHAPE, "heads[1]"),
        (YOLOV3, [HEAD] * 2, {"num_classes": 1, "mask_group_size": 7}, Cause.BAD_REQUEST, "would use 7 to 9"),
        (YOLOV3, [HEAD] * 2, {"num_classes": 1, "mask_group_size": -1}, Cause.BAD_REQUEST, "would use -1 to 1"),
        (YOLOV3, [HEAD], {"num_classes": 1, "mask": [0, 1, 9]}, Cause.BAD_REQUEST, "param mask"),
        (YOLOV3, [HEAD], {"num_classes": 1, "mask": [-1]}, Cause.BAD_REQUEST, "param mask"),
        (YOLOV3, [HEAD], {"num_classes": 1, "anchors_scale": [0.49]}, Cause.BAD_REQUEST, "anchors_scale"),
        (YOLOV3, [(1, 18, 0, 2)], {"num_classes": 1}, Cause.BAD_REQUEST, "anchors_scale"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"anchors_size": 5}, Cause.BAD_REQUEST, "must be even"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"anchors_size": 0}, Cause.BAD_REQUEST, "from 2 to 98"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"anchors": [1] * 100}, Cause.BAD_REQUEST, "from 2 to 98"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"anchors_size": 8}, Cause.BAD_REQUEST, "the length of anchors"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"class_num": 0}, Cause.BAD_REQUEST, "class_num"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"downsample_ratio": 0}, Cause.BAD_REQUEST, "downsample_ratio"),
        ("paddle_yolo_box", [HEAD, (1, 2)], BOX | {"iou_aware": True}, Cause.BAD_SHAPE, "[N, 21, H, W]"),
        ("paddle_yolo_box", [HEAD, (2, 2)], BOX, Cause.BAD_SHAPE, "input img_size"),
    ],
)
def test_refusals(name, shapes, params, cause, text):
    with refused(cause, text):
        run(name, [np.zeros(shape, np.int32) for shape in shapes], **params)
