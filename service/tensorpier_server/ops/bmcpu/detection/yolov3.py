"""From the raw heads of YOLOv3 to detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.table import TABLE_NOTE, detection_table, empty_table, table_shape
from tensorpier_server.ops.bmcpu.detection.yolo import FIRST_CLASS, HEIGHT, OBJECTNESS, WIDTH, X, Y
from tensorpier_server.ops.bmcpu.maths.candidates import grouped
from tensorpier_server.ops.bmcpu.maths.decoding import edges
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.maths.scalars import exp, sigmoid
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import (
    Floats1,
    Floats2,
    Floats3,
    Floats4,
    Ints1,
    Ints2,
    Longs1,
    Out,
    Single,
)
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Float32, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout

_ANCHORS = 9
_BLOCK = 256
_MOST_DETECTIONS = 200
_HEAD = Input(
    "heads",
    REALS,
    "One to three of [N, A * (5 + C), H, W]; each box has x, y, w, h, objectness, and then the class logits.",
    repeats=range(1, 4),
)


@dataclass(frozen=True, kw_only=True)
class Yolov3Params:
    num_inputs: Annotated[
        int | None, Int32("How many heads come; by default, as many as do.", offset=0, minimum=1, maximum=3)
    ] = None
    num_classes: Annotated[int, Int32("C: how many class logits each box has.", offset=4, minimum=1)]
    num_boxes: Annotated[int, Int32("A: how many boxes each cell has.", offset=8, minimum=1)] = 3
    confidence_threshold: Annotated[float, Float32("A candidate's score is above this.", offset=12)] = 0.01
    nms_threshold: Annotated[float, Float32("An IoU of at least this suppresses a box.", offset=16)] = 0.45
    mask_group_size: Annotated[int, Int32("How far apart the heads' entries in mask start.", offset=20)] = 3
    biases: Annotated[
        tuple[float, ...],
        ListOf("The width and height of nine anchors, in pixels.", offset=24, entry=Float32, count=18),
    ] = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
    anchors_scale: Annotated[
        tuple[float, ...], ListOf("The stride of each head.", offset=96, entry=Float32, count=3)
    ] = (32, 16, 8)
    mask: Annotated[
        tuple[float, ...],
        ListOf("The anchor of each box of each head, from 0 to 8.", offset=108, entry=Float32, count=9),
    ] = (6, 7, 8, 3, 4, 5, 0, 1, 2)

    def anchors_of(self, head: int) -> list[tuple[float, ...]]:
        first = head * self.mask_group_size
        if not 0 <= first <= _ANCHORS - self.num_boxes:
            raise Cause.BAD_REQUEST.error(
                f"params mask_group_size and num_boxes must select positions 0 to {_ANCHORS - 1} of mask, "
                f"but head {head} would use {first} to {first + self.num_boxes - 1}"
            )
        numbers = self.mask[first : first + self.num_boxes]
        if not all(0 <= number <= _ANCHORS - 1 for number in numbers):
            raise Cause.BAD_REQUEST.error(
                f"param mask must hold anchors from 0 to {_ANCHORS - 1}, but {list(numbers)} came for head {head}"
            )
        return [self.biases[2 * int(number) :][:2] for number in numbers]

    def image_size(self, head: int, shape: Shape) -> list[Single]:
        """The width and height of the network's input, as this head implies them."""
        size = [np.float32(cells) * self.anchors_scale[head] // 1 for cells in shape[:1:-1]]
        if not (size[0] >= 1 and size[1] >= 1):
            raise Cause.BAD_REQUEST.error(
                f"the height and width of input heads[{head}], times its entry in param anchors_scale, must be at "
                f"least 1, but {list(shape[2:])} and {self.anchors_scale[head]} came"
            )
        return size


class Yolov3DetectionOutput(OpDefinition[Yolov3Params]):
    name = "yolov3_detection_output"
    number = 13
    summary = "Decodes the raw heads of YOLOv3 and keeps the best boxes by NMS, as Caffe's Yolov3DetectionOutput."
    inputs = (_HEAD,)
    outputs = (Output("detections", "FP32 [1, 1, K, 7]: image, class, score, centre x, centre y, width, height."),)
    layout = ParamLayout(Yolov3Params, struct_size=144)
    sized_by_data = True
    notes = (
        "A box's class is the first with the largest logit. Its score is sigmoid(objectness) * sigmoid(that logit).",
        f"NMS runs across classes, and keeps at most {_MOST_DETECTIONS} boxes in an image.",
        "Rows go by image and score. Equal scores go by head, box, row and column.",
        TABLE_NOTE,
        "Boxes are fractions of the image, and are not clipped.",
    )

    def inputs_for(self, count: int, params: Yolov3Params) -> Sequence[Input]:
        if params.num_inputs not in (None, count):
            raise Cause.BAD_REQUEST.error(f"takes {params.num_inputs} inputs, as num_inputs says, but {count} came")
        return super().inputs_for(count, params)

    def reshape(self, shapes: Sequence[Shape], params: Yolov3Params) -> list[Shape]:
        images = shapes[0][0] if shapes[0] else 0
        channels = params.num_boxes * (FIRST_CLASS + params.num_classes)
        for head, shape in enumerate(shapes):
            require_shape(f"heads[{head}]", shape, images, channels, "H", "W")
            # These two are called for their refusals.
            params.anchors_of(head)
            params.image_size(head, shape)
        require_int32_positions("heads", sum(map(math.prod, shapes)) // (FIRST_CLASS + params.num_classes))
        return [table_shape(_MOST_DETECTIONS * images)]

    def dtype(self, dtypes: Sequence[DType], params: Yolov3Params) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: Yolov3Params) -> list[Array]:
        images = len(inputs[0])
        if not images:
            return [empty_table(0)]
        scores, labels, boxes = _entries(inputs, params)
        per_image = len(scores) // images
        rows = (scores > params.confidence_threshold).nonzero()[0]
        rows = rows[by_score(scores[rows])]
        order, starts = grouped(rows // per_image, images)
        rows = rows[order]
        corners, rule = np.empty((len(rows), 4), FP32), Overlap(params.nms_threshold, inclusive=True)
        _corners(boxes, rows, corners)
        rows = rows[greedy_nms(corners, rule, _MOST_DETECTIONS, starts)]
        return [detection_table(images, rows // per_image, labels[rows], scores[rows], boxes.take(rows, 0))]


def _entries(heads: Sequence[Array], params: Yolov3Params) -> tuple[Array, Array, Array]:
    """The scores, labels and boxes of all images. Only entries with a score above the threshold are finished."""
    images, slots = len(heads[0]), params.num_boxes
    cells = [math.prod(head.shape[2:]) for head in heads]
    shape = (images, slots * sum(cells))
    scores, labels, boxes = np.empty(shape, FP32), np.empty(shape, np.int32), np.empty((*shape, 4), FP32)
    layouts = [
        (
            head.reshape(images, slots, -1, cells[number]),
            head.shape[3],
            np.array(params.anchors_of(number), FP32) / params.image_size(number, head.shape),
            slots * sum(cells[:number]),
        )
        for number, head in enumerate(heads)
    ]

    def decode(first: int, last: int) -> None:
        best_logits = np.empty(_BLOCK, FP32)
        for layout in layouts:
            _decode(*layout, params.confidence_threshold, best_logits, scores, labels, boxes, first, last)

    spread(images * slots, sum(cells) * (2 + params.num_classes / 8), decode)
    return scores.reshape(-1), labels.reshape(-1), boxes.reshape(-1, 4)


@kernel
def _decode(
    head: Floats4,
    width: int,
    anchors: Floats2,
    first_entry: int,
    threshold: Single,
    best_logits: Out[Floats1],
    scores: Out[Floats2],
    labels: Out[Ints2],
    boxes: Out[Floats3],
    first: int,
    last: int,
) -> None:
    """Planes of cells are counted over images and slots. `anchors` are fractions of the image."""
    _, slots, _, cells = head.shape
    for plane in range(first, last):
        image, slot = divmod(plane, slots)
        channels = head[image, slot]
        for start in range(0, cells, _BLOCK):
            entry, objectness = first_entry + slot * cells + start, channels[OBJECTNESS, start : start + _BLOCK]
            block_scores, hopeful = scores[image, entry:], False
            for at in range(len(objectness)):
                block_scores[at] = sigmoid(objectness[at])
                hopeful |= block_scores[at] > threshold
            # No score is above its objectness, so empty parts of an image need no look at their classes.
            if not hopeful:
                continue
            _best_classes(channels[FIRST_CLASS:], start, best_logits[: len(objectness)], labels[image, entry:])
            for at in range(len(objectness)):
                block_scores[at] *= sigmoid(best_logits[at])
            for at in range(len(objectness)):
                if block_scores[at] > threshold:
                    cell, box = start + at, boxes[image, entry + at]
                    box[0] = (np.float32(cell % width) + sigmoid(channels[X, cell])) / np.float32(width)
                    box[1] = (np.float32(cell // width) + sigmoid(channels[Y, cell])) / np.float32(cells // width)
                    box[2] = exp(channels[WIDTH, cell]) * anchors[slot, 0]
                    box[3] = exp(channels[HEIGHT, cell]) * anchors[slot, 1]


@kernel
def _corners(boxes: Floats2, rows: Longs1, corners: Out[Floats2]) -> None:
    for at, row in enumerate(rows):
        for axis in range(2):
            corners[at, axis], corners[at, axis + 2] = edges(boxes[row, axis], boxes[row, axis + 2])


@routine
def _best_classes(logits: Floats2, start: int, best_logits: Floats1, best_labels: Ints1) -> None:
    """For the cells from `start` on. It goes class by class, which is the order in memory."""
    for at in range(len(best_logits)):
        best_logits[at], best_labels[at] = -np.inf, 0
    for label in range(len(logits)):
        plane = logits[label, start:]
        for at in range(len(best_logits)):
            logit, best = plane[at], best_logits[at]
            best_labels[at] = max(best_labels[at], np.int32(label if logit > best else 0))
            best_logits[at] = max(best, logit)
