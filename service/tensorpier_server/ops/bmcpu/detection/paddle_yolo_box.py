"""Boxes and class scores for every cell of a YOLO head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.yolo import FIRST_CLASS, OBJECTNESS, WIDTH, X, sigmoids
from tensorpier_server.ops.bmcpu.maths.decoding import edges
from tensorpier_server.ops.bmcpu.maths.scalars import exp, sigmoid
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Floats3, Out, Single
from tensorpier_server.ops.kernels.intrinsics import prefetch
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, INTEGERS, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_ANCHOR_NUMBERS = 98
_CELLS_PER_CACHE_LINE = 16


@dataclass(frozen=True, kw_only=True)
class PaddleYoloBoxParams:
    anchors: Annotated[
        tuple[int, ...],
        ListOf("The width and height of each anchor.", offset=0, entry=Int32, count=100, length="anchors_size"),
    ]
    conf_thresh: Annotated[float, Float32("An entry with a lower confidence is all zeros.", offset=400)] = 0.01
    class_num: Annotated[int, Int32("How many class logits each anchor has.", offset=404, minimum=1)]
    downsample_ratio: Annotated[int, Int32("The stride of the head.", offset=408, minimum=1)] = 32
    anchors_size: Annotated[int | None, Int32("How many numbers of anchors count; all by default.", offset=412)] = None
    iou_aware: Annotated[bool, Bool("x starts with an IoU logit for each anchor.", offset=416)] = False
    clip_bbox: Annotated[bool, Bool("Cut the boxes off at the image's border.", offset=417)] = True
    iou_aware_factor: Annotated[float, Float32("The weight of the IoU in the confidence.", offset=420)] = 0.5
    scale: Annotated[float, Float32("Stretches a centre's range in its cell.", offset=424, alias="scale_x_y")] = 1.0

    def __post_init__(self) -> None:
        if len(self.anchors) not in range(2, _MOST_ANCHOR_NUMBERS + 1, 2):
            raise Cause.BAD_REQUEST.error(
                f"param anchors_size, the length of anchors, must be even and from 2 to {_MOST_ANCHOR_NUMBERS}, "
                f"but {len(self.anchors)} came"
            )


class PaddleYoloBox(OpDefinition[PaddleYoloBoxParams]):
    name = "paddle_yolo_box"
    number = 49
    summary = "A box and class scores for each anchor at each cell of a raw YOLO head, as Paddle's yolo_box."
    inputs = (
        Input("x", REALS, "[N, A * (5 + C), H, W]; each anchor has x, y, w, h, objectness, and then C class logits."),
        Input("img_size", INTEGERS, "[N, 2]: the height and width of each image."),
    )
    outputs = (
        Output("boxes", "FP32 [N, A * H * W, 4]: x1, y1, x2, y2 in pixels, by anchor, then row, then column."),
        Output("scores", "FP32 [N, A * H * W, C]: the confidence times the sigmoid of each class logit."),
    )
    layout = ParamLayout(PaddleYoloBoxParams, struct_size=428)
    notes = (
        "The confidence is sigmoid(objectness). With iou_aware, x has A more channels in front, and the confidence is "
        "sigmoid(objectness) ** (1 - iou_aware_factor) * sigmoid(IoU logit) ** iou_aware_factor.",
        "clip_bbox raises x1 and y1 to 0, and lowers x2 and y2 to the last pixel. It limits no value on both sides.",
        f"There may be {_MOST_ANCHOR_NUMBERS // 2} anchors at most.",
    )
    differences = (
        "iou_aware is honoured; the vendor's library ignores it, and so reads the wrong channels.",
        "The datatypes of both outputs are reported; the vendor's library reports one.",
    )

    def reshape(self, shapes: Sequence[Shape], params: PaddleYoloBoxParams) -> list[Shape]:
        anchors = len(params.anchors) // 2
        require_shape("x", shapes[0], "N", anchors * (params.iou_aware + FIRST_CLASS + params.class_num), "H", "W")
        images, _, height, width = shapes[0]
        require_shape("img_size", shapes[1], images, 2)
        return [(images, anchors * height * width, columns) for columns in (4, params.class_num)]

    def dtype(self, dtypes: Sequence[DType], params: PaddleYoloBoxParams) -> list[DType]:
        return [FP32, FP32]

    def compute(self, inputs: Sequence[Array], params: PaddleYoloBoxParams) -> list[Array]:
        x, img_size = inputs
        boxes, scores = map(new_output, self.reshape([x.shape, img_size.shape], params))
        if x.size:
            images, channels, height, width = x.shape
            anchors = np.array(params.anchors, FP32).reshape(-1, 2) / np.float32(params.downsample_ratio)
            heads = x.reshape(images, channels, -1)
            arguments = (heads, width, _confidences(heads, params), params.conf_thresh, img_size.astype(FP32), anchors)
            results = (boxes.reshape(-1, 4), scores.reshape(-1, params.class_num))
            spread(
                images * len(anchors) * height,
                width * (20 + params.class_num),
                lambda first, last: _decode_rows(*arguments, params.scale, params.clip_bbox, *results, first, last),
            )
        return [boxes, scores]


def _confidences(heads: Array, params: PaddleYoloBoxParams) -> Array:
    """One for each entry of the outputs."""
    iou_channels = len(params.anchors) // 2 * params.iou_aware
    confidences = sigmoids(heads[:, iou_channels + OBJECTNESS :: FIRST_CLASS + params.class_num])
    if params.iou_aware:
        factor = np.float32(params.iou_aware_factor)
        confidences = confidences ** (1 - factor) * sigmoids(heads[:, :iou_channels]) ** factor
    return confidences.reshape(-1)


@kernel
def _decode_rows(
    heads: Floats3,
    width: int,
    confidences: Floats1,
    threshold: Single,
    image_sizes: Floats2,
    anchors: Floats2,
    scale: Single,
    clip: bool,
    boxes: Out[Floats2],
    scores: Out[Floats2],
    first: int,
    last: int,
) -> None:
    """Rows of cells are counted over images and anchors. `anchors` are in units of cells."""
    _, channels, cells = heads.shape
    height, classes = cells // width, scores.shape[1]
    for line in range(first, last):
        plane, row = divmod(line, height)
        image, anchor = divmod(plane, len(anchors))
        head = heads[image, channels - (len(anchors) - anchor) * (FIRST_CLASS + classes) :]
        for column in range(width):
            cell, entry = row * width + column, line * width + column
            box, class_scores, confidence = boxes[entry], scores[entry], confidences[entry]
            if cell % _CELLS_PER_CACHE_LINE == 0:
                # The hardware cannot follow this many streams.
                for channel in range(FIRST_CLASS + classes):
                    prefetch(head, channel * cells + cell + 2 * _CELLS_PER_CACHE_LINE)
            if confidence < threshold:
                box[0] = box[1] = box[2] = box[3] = 0
                for k in range(classes):
                    class_scores[k] = 0
                continue
            for axis, (position, count) in enumerate(((column, width), (row, height))):
                extent = image_sizes[image, 1 - axis]
                offset = sigmoid(head[X + axis, cell]) * scale - (scale - np.float32(1)) * np.float32(0.5)
                centre = (np.float32(position) + offset) * extent / np.float32(count)
                size = exp(head[WIDTH + axis, cell]) * anchors[anchor, axis] * extent / np.float32(count)
                low, high = edges(centre, size)
                box[axis] = max(low, np.float32(0)) if clip else low
                box[axis + 2] = min(high, extent - np.float32(1)) if clip else high
            for k in range(classes):
                class_scores[k] = head[FIRST_CLASS + k, cell]
            for k in range(classes):
                class_scores[k] = confidence * sigmoid(class_scores[k])
