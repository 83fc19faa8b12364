"""ONNX's NonMaxSuppression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.candidates import Scores
from tensorpier_server.ops.bmcpu.maths.per_class import nms_per_class
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.bmcpu.nms.common import TIES, TIES_DIFFER, BoxFormat, class_major_sizes, sorted_boxes_at
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import INT32, INTEGERS, NUMBERS, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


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
        Input("boxes", REALS, "[N, B, 4], shared by all classes. Corners may be any two opposite ones."),
        Input("scores", REALS, "[N, C, B]."),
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
            "One number from 0 to 1, or 0 if absent. A box that overlaps a kept one by more is dropped.",
            optional=True,
            scalar=True,
        ),
        Input(
            "score_threshold",
            NUMBERS,
            "One number, or 0 if absent. Only higher scores take part.",
            optional=True,
            scalar=True,
        ),
    )
    outputs = (Output("selected", "INT32 [K, 3]: rows of (image, class, box), by image, class and falling score."),)
    layout = ParamLayout(OnnxNmsParams, struct_size=8)
    sized_by_data = True
    notes = (
        TIES,
        "Unlike in ONNX Runtime, the result is INT32, a negative limit keeps every box, and an absent score_threshold"
        " drops the scores that are not above 0.",
    )
    differences = ("Center boxes work; the vendor's library aborts on them.", TIES_DIFFER)

    def reshape(self, shapes: Sequence[Shape], params: OnnxNmsParams) -> list[Shape]:
        images, classes, boxes = class_major_sizes(shapes[0], shapes[1])
        return [(images * classes * (boxes if params.max_output_size < 0 else params.max_output_size), 3)]

    def dtype(self, dtypes: Sequence[DType], params: OnnxNmsParams) -> list[DType]:
        return [INT32]

    def exact_shapes(self, inputs: Sequence[Array], params: OnnxNmsParams) -> None:
        class_major_sizes(inputs[0].shape, inputs[1].shape)
        _scalars(inputs)

    def compute(self, inputs: Sequence[Array], params: OnnxNmsParams) -> list[Array]:
        boxes, scores = inputs[:2]
        limit, iou_threshold, score_threshold = _scalars(inputs)
        if limit == 0 or scores.size == 0:
            return [new_output((0, 3), INT32)]
        kept = nms_per_class(
            Scores.class_major(scores),
            lambda candidates: sorted_boxes_at(boxes, candidates.row, params.center_point_box),
            Overlap(iou_threshold),
            floor=score_threshold,
            class_limit=limit,
        )
        selected = new_output((len(kept.row), 3), INT32)
        selected[:, 0], selected[:, 1], selected[:, 2] = kept.image, kept.label, kept.row - kept.image * boxes.shape[1]
        return [selected]


def _scalars(inputs: Sequence[Array]) -> tuple[int, float, float]:
    """The limit, from 0 to B, and the two thresholds."""
    limit, iou_threshold, score_threshold = [array.item() for array in inputs[2:]] + [0] * (5 - len(inputs))
    if not 0 <= np.float32(iou_threshold) <= 1:
        raise Cause.BAD_REQUEST.error(f"input iou_threshold must be from 0 to 1, but {iou_threshold:.8g} came")
    boxes = inputs[0].shape[1]
    return boxes if limit < 0 else min(limit, boxes), iou_threshold, score_threshold
