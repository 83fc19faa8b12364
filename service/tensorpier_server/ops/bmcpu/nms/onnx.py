"""Ops that thin out overlapping boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.boxes import corners_from_centres, sorted_corners
from tensorpier_server.ops.bmcpu.maths.candidates import Scores
from tensorpier_server.ops.bmcpu.maths.per_class import nms_per_class
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import INTEGERS, NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Int32
from tensorpier_server.ops.params import ParamLayout


class BoxFormat(IntEnum):
    CORNERS = 0
    CENTER = 1


@dataclass(frozen=True, kw_only=True)
class OnnxNmsParams:
    center_point_box: Annotated[
        BoxFormat,
        Choice("Whether a box is (y1, x1, y2, x2) or (center x, center y, width, height).", offset=0, among=BoxFormat),
    ] = BoxFormat.CORNERS
    max_output_size: Annotated[
        int, Int32("Read only by reshape: the largest limit that will be sent, or negative for B.", offset=4)
    ] = -1


class OnnxNms(OpDefinition[OnnxNmsParams]):
    name = "onnx_nms"
    number = 46
    summary = "Greedy non-maximum suppression for each image and class, as ONNX NonMaxSuppression does."
    inputs = (
        Input("boxes", NUMBERS, "Floats [N, B, 4]."),
        Input("scores", NUMBERS, "Floats [N, C, B]."),
        Input(
            "limit",
            INTEGERS,
            "One integer: the most boxes to keep for each image and class. Negative keeps all; absent keeps none.",
            optional=True,
            scalar=True,
        ),
        Input(
            "iou_threshold",
            NUMBERS,
            "One float from 0 to 1, or 0 if absent. A box that overlaps a kept one by more is dropped.",
            optional=True,
            scalar=True,
        ),
        Input(
            "score_threshold",
            NUMBERS,
            "One float, or 0 if absent. Only higher scores take part.",
            optional=True,
            scalar=True,
        ),
    )
    outputs = (Output("selected", "INT32 [K, 3]: rows of (image, class, box), by image, class and falling score."),)
    layout = ParamLayout(OnnxNmsParams, struct_size=8)
    sized_by_data = True

    def reshape(self, shapes: Sequence[Shape], params: OnnxNmsParams) -> list[Shape]:
        images, classes, boxes = _sizes(shapes[0], shapes[1])
        return [(images * classes * (boxes if params.max_output_size < 0 else params.max_output_size), 3)]

    def dtype(self, dtypes: Sequence[DType], params: OnnxNmsParams) -> list[DType]:
        return [np.dtype(np.int32)]

    def exact_shapes(self, inputs: Sequence[Array], params: OnnxNmsParams) -> None:
        _sizes(inputs[0].shape, inputs[1].shape)
        _scalars(inputs)

    def compute(self, inputs: Sequence[Array], params: OnnxNmsParams) -> list[Array]:
        limit, iou_threshold, score_threshold = _scalars(inputs)
        if limit == 0 or inputs[1].size == 0:
            return [np.empty((0, 3), np.int32)]
        boxes, scores = (np.asarray(array, np.float32) for array in inputs[:2])
        corners = sorted_corners(corners_from_centres(boxes) if params.center_point_box is BoxFormat.CENTER else boxes)
        kept = nms_per_class(
            Scores.class_major(scores),
            lambda found: corners.reshape(-1, 4).take(found.row, axis=0),
            Overlap(float(iou_threshold)),
            floor=float(score_threshold),
            class_limit=limit,
        )
        return [np.stack([kept.image, kept.label, kept.row % boxes.shape[1]], axis=1, dtype=np.int32)]


def _sizes(boxes: Shape, scores: Shape) -> Shape:
    require_shape("boxes", boxes, "N", "B", 4)
    require_shape("scores", scores, boxes[0], "C", boxes[1])
    require_int32_positions("scores", max(scores))
    return scores


def _scalars(inputs: Sequence[Array]) -> tuple[int, np.float32, np.float32]:
    """The limit, from 0 to B, and the two thresholds."""
    limit, iou_threshold, score_threshold = [array.item() for array in inputs[2:]] + [0] * (5 - len(inputs))
    if not 0 <= np.float32(iou_threshold) <= 1:
        raise Cause.BAD_REQUEST.error(f"input iou_threshold must be from 0 to 1, but {iou_threshold:.8g} came")
    boxes = inputs[0].shape[1]
    return boxes if limit < 0 else min(limit, boxes), np.float32(iou_threshold), np.float32(score_threshold)
