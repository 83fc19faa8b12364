"""MXNet's box_nms, which works on records that hold a box, a score and perhaps a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.boxes import corners_from_centres
from tensorpier_server.ops.bmcpu.maths.candidates import Scores
from tensorpier_server.ops.bmcpu.maths.per_class import limit_from
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms
from tensorpier_server.ops.bmcpu.nms.common import TIES, BoxFormat
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Flag, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class BoxNmsParams:
    overlap_thresh: Annotated[float, Float32("A box whose IoU with a kept one is above this is dropped.", 0)] = 0.5
    valid_thresh: Annotated[float, Float32("Only higher scores take part.", 4)] = 0.0
    topk: Annotated[int, Int32("How many of a list's best records take part, or negative for all.", 8)] = -1
    coord_start: Annotated[int, Int32("The first of the box's four columns.", 12, minimum=0)] = 2
    score_index: Annotated[int, Int32("The score's column.", 16, minimum=0)] = 1
    id_index: Annotated[int, Int32("The class's column, or negative for none.", 20)] = -1
    background_id: Annotated[int, Int32("The class whose records are dropped.", 24)] = -1
    force_suppress: Annotated[bool, Flag("Lets a box suppress those of other classes too.", 28)] = False
    in_format: Annotated[
        BoxFormat,
        Choice("Whether a box is (x1, y1, x2, y2) or (center x, center y, width, height).", 32, among=BoxFormat),
    ] = BoxFormat.CORNERS
    out_format: Annotated[BoxFormat, Choice("The same for the output.", 36, among=BoxFormat)] = BoxFormat.CORNERS

    @property
    def box_columns(self) -> slice:
        return slice(self.coord_start, self.coord_start + 4)


class BoxNms(OpDefinition[BoxNmsParams]):
    name = "boxnms"
    number = 6
    summary = "Greedy non-maximum suppression on lists of records, as MXNet contrib.box_nms does."
    inputs = (Input("data", REALS, "[..., M, K]: independent lists of M records."),)
    outputs = (Output("kept", "FP32, in the shape of data: each list's kept records by falling score, then -1."),)
    layout = ParamLayout(BoxNmsParams, struct_size=40)
    notes = (
        TIES,
        "Two records are of one class if their classes are equal once truncated to integers.",
        "As in MXNet, a box whose first number is negative is not converted to out_format.",
    )
    differences = (
        "Center boxes are intersected exactly; the vendor's library truncates their half sizes to integers.",
        "Records with negative scores are kept like any other; the vendor's library can put record 0 in their place.",
    )

    def reshape(self, shapes: Sequence[Shape], params: BoxNmsParams) -> list[Shape]:
        [shape] = shapes
        if len(shape) < 2:
            raise Cause.BAD_SHAPE.error(f"input data must have shape [..., M, K], but {list(shape)} came")
        for name, width in (("score_index", 1), ("id_index", 1), ("coord_start", 4)):
            if (column := getattr(params, name)) + width > shape[-1]:
                raise Cause.BAD_REQUEST.error(
                    f"param {name} must be at most {shape[-1] - width} for records of {shape[-1]}, but {column} came"
                )
        return [shape]

    def dtype(self, dtypes: Sequence[DType], params: BoxNmsParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: BoxNmsParams) -> list[Array]:
        [data] = inputs
        output = new_output(data.shape)
        if data.size:
            lists = data.reshape(-1, *data.shape[-2:])
            records, list_of = _candidates(lists, params)
            kept = _survivors(records, list_of, params)
            records, list_of = records.take(kept, axis=0), list_of[kept]
            if params.in_format != params.out_format:
                _convert(records[:, params.box_columns], params.out_format)
            output.fill(-1)
            output.reshape(lists.shape)[list_of, np.arange(len(kept)) - list_of.searchsorted(list_of)] = records
        return [output]


def _candidates(lists: Array, params: BoxNmsParams) -> tuple[Array, Array]:
    """Copies of the records that take part, by list and score, and the list of each."""
    records = lists.reshape(-1, lists.shape[2])
    scores = Scores.class_major(lists[:, None, :, params.score_index].copy())
    keys = scores.keys_above(params.valid_thresh)
    if params.id_index >= 0:
        keys = keys[records[scores.rows_of(keys), params.id_index] != params.background_id]
    keys.sort()
    candidates, _ = scores.ranked(keys, limit_from(params.topk))
    return records.take(candidates.row, axis=0), candidates.image


def _survivors(records: Array, list_of: Array, params: BoxNmsParams) -> Array:
    by_class = params.id_index >= 0 and not params.force_suppress
    classes = np.trunc(records[:, params.id_index]) if by_class else np.zeros(len(records), FP32)
    # A stable sort by class leaves each list's records of that class together, and in score order.
    order = by_score(classes)
    classes, list_of, boxes = classes[order], list_of[order], records[order, params.box_columns]
    is_start = np.ones(len(order) + 1, bool)
    is_start[1:-1] = (classes[1:] != classes[:-1]) | (list_of[1:] != list_of[:-1])
    corners = corners_from_centres(boxes) if params.in_format is BoxFormat.CENTER else boxes
    return np.sort(order[greedy_nms(corners, Overlap(params.overlap_thresh), starts=is_start.nonzero()[0])])


def _convert(boxes: Array, target: BoxFormat) -> None:
    if target is BoxFormat.CORNERS:
        converted = corners_from_centres(boxes)
    else:
        converted = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    np.copyto(boxes, converted, where=boxes[:, :1] >= 0)
