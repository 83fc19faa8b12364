"""Merging the proposals of a feature pyramid's levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.anchor_grid import at_most
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.numeric.lanes import rank_lanes
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_LEVEL_COUNTS = range(1, 65)
_ROIS = Input("rois", NUMBERS, "[R, 5] for each level, from the lowest up. R may be 0.", repeats=_LEVEL_COUNTS)
_SCORES = Input("scores", NUMBERS, "[R] for each level, in the same order.", repeats=_LEVEL_COUNTS)


@dataclass(frozen=True, kw_only=True)
class CollectParams:
    rpn_max_level: Annotated[int, Int32("The highest level.", offset=0)] = 6
    rpn_min_level: Annotated[int, Int32("The lowest level.", offset=4)] = 2
    rpn_post_nms_topn: Annotated[int, Int32("The most rows to keep; 0 or less for all.", offset=8)] = 2000

    def __post_init__(self) -> None:
        if self.levels not in _LEVEL_COUNTS:
            raise Cause.BAD_REQUEST.error(
                f"params rpn_min_level and rpn_max_level must span 1 to {_LEVEL_COUNTS[-1]} levels, "
                f"but {self.rpn_min_level} and {self.rpn_max_level} came"
            )

    @property
    def levels(self) -> int:
        return self.rpn_max_level - self.rpn_min_level + 1


class CollectRpnProposals(OpDefinition[CollectParams]):
    name = "collect_rpn_proposals"
    number = 35
    summary = "The ROIs with the best scores over all levels of a pyramid, as Caffe2's CollectRpnProposals."
    inputs = (_ROIS, _SCORES)
    outputs = (Output("rois", "[K, 5] by score, in the datatype of rois. Mixed types widen to FP32 or FP64."),)
    layout = ParamLayout(CollectParams, struct_size=12)
    notes = (
        "The ROIs of all levels come first, and then the scores of all levels. "
        f"There may be {_LEVEL_COUNTS[-1]} levels at most.",
        "Of equal scores the lower level comes first, and then the earlier row.",
        "The limit is for the whole batch: rows are copied without a look at their image index. There is no NMS.",
    )

    def inputs_for(self, count: int, params: CollectParams) -> Sequence[Input]:
        if count != 2 * params.levels:
            raise Cause.BAD_REQUEST.error(
                f"takes {2 * params.levels} inputs (rois..., scores...) for levels {params.rpn_min_level} to "
                f"{params.rpn_max_level}, but {count} came"
            )
        return [*_ROIS.times(params.levels), *_SCORES.times(params.levels)]

    def reshape(self, shapes: Sequence[Shape], params: CollectParams) -> list[Shape]:
        rows = 0
        for level, (rois, scores) in enumerate(zip(shapes, shapes[params.levels :], strict=False)):
            if rois[1:] != (5,) or scores != rois[:1]:
                require_shape(f"rois[{level}]", rois, "R", 5)
                require_shape(f"scores[{level}]", scores, rois[0])
            rows += rois[0]
        require_int32_positions("scores", rows)
        return [(at_most(rows, params.rpn_post_nms_topn), 5)]

    def dtype(self, dtypes: Sequence[DType], params: CollectParams) -> list[DType]:
        return [_common_type(dtypes[: params.levels])]

    def compute(self, inputs: Sequence[Array], params: CollectParams) -> list[Array]:
        rois, scores = _joined(inputs[: params.levels]), _joined(inputs[params.levels :])
        best = new_output((at_most(len(rois), params.rpn_post_nms_topn), 5), rois.dtype)
        # The default mode would write to a buffer first.
        rois.take(_best_rows(scores, len(best)), 0, best, mode="clip")
        return [best]


def _best_rows(scores: Array, count: int) -> Array:
    if scores.dtype == FP32:
        return by_score(scores, count)
    rows = np.empty(count, INT32)
    rank_lanes(scores, 0, {"indices": rows}, descending=True)
    return rows


def _common_type(dtypes: Sequence[DType]) -> DType:
    return dtypes[0] if len(set(dtypes)) == 1 else reduce(np.promote_types, dtypes, FP32)


def _joined(levels: Sequence[Array]) -> Array:
    return np.concatenate(levels, dtype=_common_type([level.dtype for level in levels]), casting="unsafe")
