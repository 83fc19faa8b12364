"""TensorFlow's NonMaxSuppressionV3 and V5, which work on one list of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores
from tensorpier_server.ops.bmcpu.maths.per_class import nms_per_class
from tensorpier_server.ops.bmcpu.maths.soft_suppression import soft_nms
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.bmcpu.nms.common import TIES, TIES_DIFFER, as_output, require_rankable, sorted_boxes_at
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, INTEGERS, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_BOXES = Input("boxes", REALS, "[B, 4]: rows of (y1, x1, y2, x2), any two opposite corners.")
_SCORES = Input("scores", REALS, "[B].")
_LARGEST_LIMIT = "Read only by reshape: the largest limit that will be sent, or negative for B."
_EMPTY_BOXES_DIFFER = "A box of no area is selected once at most; the vendor's library repeats it up to the limit."


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    iou_threshold: Annotated[
        float, Float32("A box whose IoU with a selected one is at least this is dropped.", 0, minimum=0, maximum=1)
    ] = 0.5
    score_threshold: Annotated[float, Float32("Only higher scores take part.", 4)] = float(np.finfo(FP32).min)


@dataclass(frozen=True, kw_only=True)
class NonMaxSuppressionParams(Thresholds):
    max_output_size: Annotated[int, Int32(_LARGEST_LIMIT, 8)] = -1


@dataclass(frozen=True, kw_only=True)
class NmsV5Params(Thresholds):
    soft_nms_sigma: Annotated[
        float, Float32("If above 0, a selected box scales the others' scores by exp(-IoU² / (2 sigma)).", 8, minimum=0)
    ] = 0.0
    pad_to_max_output_size: Annotated[bool, Bool("Pads both outputs with zeros to the length of limit.", 12)] = False
    max_output_size: Annotated[int, Int32(_LARGEST_LIMIT, 16)] = -1


class NonMaxSuppression(OpDefinition[NonMaxSuppressionParams]):
    name = "non_max_suppression"
    number = 10
    summary = "Greedy non-maximum suppression of one list of boxes, as TensorFlow NonMaxSuppressionV3 does."
    inputs = (
        _BOXES,
        _SCORES,
        Input("limit", INTEGERS, "The most boxes to select, from 0. Absent selects all.", optional=True, scalar=True),
    )
    outputs = (Output("selected", "INT32 [K]: positions in boxes, by falling score."),)
    layout = ParamLayout(NonMaxSuppressionParams, struct_size=12)
    sized_by_data = True
    notes = (TIES, "Unlike in TensorFlow, an IoU equal to the threshold suppresses, so 0 selects only the best box.")
    differences = (
        _EMPTY_BOXES_DIFFER,
        "Without a limit, reshape gives B; the vendor's library gives max_output_size, which a run can exceed.",
        TIES_DIFFER,
    )

    def reshape(self, shapes: Sequence[Shape], params: NonMaxSuppressionParams) -> list[Shape]:
        count = _box_count(shapes[0], shapes[1])
        return [(min(count, params.max_output_size) if len(shapes) == 3 and params.max_output_size >= 0 else count,)]

    def dtype(self, dtypes: Sequence[DType], params: NonMaxSuppressionParams) -> list[DType]:
        return [INT32]

    def exact_shapes(self, inputs: Sequence[Array], params: NonMaxSuppressionParams) -> None:
        _limit(inputs)

    def compute(self, inputs: Sequence[Array], params: NonMaxSuppressionParams) -> list[Array]:
        return [as_output(_greedy(inputs[0], inputs[1], _limit(inputs), params).row, INT32)]


class TensorflowNmsV5(OpDefinition[NmsV5Params]):
    name = "tensorflow_nms_v5"
    number = 31
    summary = "Greedy or Gaussian soft non-maximum suppression, as TensorFlow NonMaxSuppressionV5 does."
    inputs = (_BOXES, _SCORES, Input("limit", INTEGERS, "The most boxes to select, from 0.", scalar=True))
    outputs = (
        Output("selected", "INT32 [K]: positions in boxes, in the order of selection."),
        Output("selected_scores", "FP32 [K]: the score that each box had when it was selected."),
    )
    layout = ParamLayout(NmsV5Params, struct_size=20)
    sized_by_data = True
    notes = (
        TIES,
        "Unlike in TensorFlow, an IoU at or above iou_threshold drops a box in soft mode too, and there is no count.",
        "A box is dropped once its score has decayed to score_threshold. Soft mode is not meant for negative scores.",
        "With padding, reshape needs max_output_size; a run does not.",
    )
    differences = (_EMPTY_BOXES_DIFFER, TIES_DIFFER)

    def reshape(self, shapes: Sequence[Shape], params: NmsV5Params) -> list[Shape]:
        count = _box_count(shapes[0], shapes[1])
        if params.max_output_size < 0 and params.pad_to_max_output_size:
            raise Cause.BAD_REQUEST.error(
                f"with padding, reshape needs a param max_output_size of at least 0, but {params.max_output_size} came"
            )
        return [(count if params.max_output_size < 0 else params.max_output_size,)] * 2

    def dtype(self, dtypes: Sequence[DType], params: NmsV5Params) -> list[DType]:
        return [INT32, FP32]

    def exact_shapes(self, inputs: Sequence[Array], params: NmsV5Params) -> list[Shape] | None:
        limit = _limit(inputs)
        return [(limit,)] * 2 if params.pad_to_max_output_size else None

    def compute(self, inputs: Sequence[Array], params: NmsV5Params) -> list[Array]:
        boxes, scores, limit = inputs[0], inputs[1], _limit(inputs)
        if params.soft_nms_sigma > 0:
            pool = np.flatnonzero(scores > params.score_threshold)
            rule = params.iou_threshold, params.soft_nms_sigma, params.score_threshold
            positions, recorded = soft_nms(sorted_boxes_at(boxes, pool), scores[pool], *rule, limit)
            selected = pool[positions]
        else:
            _, _, selected, recorded = _greedy(boxes, scores, limit, params)
        length = limit if params.pad_to_max_output_size else len(selected)
        return [_padded(selected, length, INT32), _padded(recorded, length, FP32)]


def _box_count(boxes: Shape, scores: Shape) -> int:
    require_shape("boxes", boxes, "B", 4)
    require_shape("scores", scores, boxes[0])
    require_rankable("scores", scores)
    return boxes[0]


def _limit(inputs: Sequence[Array]) -> int:
    count = _box_count(inputs[0].shape, inputs[1].shape)
    limit = inputs[2].item() if len(inputs) == 3 else count
    if limit < 0:
        raise Cause.BAD_REQUEST.error(f"input limit must be at least 0, but {limit} came")
    return limit


def _greedy(boxes: Array, scores: Array, limit: int, thresholds: Thresholds) -> Detections:
    if not len(boxes):
        return Detections.none()
    return nms_per_class(
        Scores.class_major(scores[None, None]),
        lambda candidates: sorted_boxes_at(boxes, candidates.row),
        Overlap(thresholds.iou_threshold, inclusive=True),
        floor=thresholds.score_threshold,
        class_limit=min(limit, len(boxes)),
    )


def _padded(values: Array, length: int, dtype: DType) -> Array:
    output = new_output((length,), dtype)
    output[: len(values)], output[len(values) :] = values, 0
    return output
