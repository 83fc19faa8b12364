"""Caffe2's BoxWithNMSLimit, the last step of a Faster R-CNN box head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores
from tensorpier_server.ops.bmcpu.maths.per_class import nms_per_class
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.bmcpu.nms.common import TIES_DIFFER, as_output, boxes_at, require_rankable, tally
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, NUMBERS, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class BoxWithNmsLimitParams:
    score_thresh: Annotated[float, Float32("Only higher scores take part.", 0)] = 0.05
    nms: Annotated[float, Float32("A box whose IoU with a kept one of its class is above this is dropped.", 4)] = 0.3
    detections_per_im: Annotated[int, Int32("The most detections of an image; 0 or less keeps all.", 8)] = 100
    soft_nms_enabled: Annotated[bool, Bool("Must be false.", 12)] = False
    soft_nms_method: Annotated[int, Int32("Ignored.", 16)] = 1
    soft_nms_sigma: Annotated[float, Float32("Ignored.", 20, ignored=True)] = 0.5
    soft_nms_min_score_thres: Annotated[float, Float32("Ignored.", 24, ignored=True)] = 0.001
    rotated: Annotated[bool, Bool("Must be false.", 28)] = False
    cls_agnostic_bbox_reg: Annotated[bool, Bool("A row has one box for all classes.", 29)] = False
    input_boxes_include_bg_cls: Annotated[
        bool, Bool("The background has the first score and box. Otherwise it has the last score, and no box.", 30)
    ] = True
    output_classes_include_bg_cls: Annotated[bool, Bool("Output classes count from 1, not from 0.", 31)] = True
    legacy_plus_one: Annotated[bool, Bool("Adds 1 to each width and height.", 32)] = True

    def __post_init__(self) -> None:
        for name in ("soft_nms_enabled", "rotated"):
            if getattr(self, name):
                raise Cause.BAD_REQUEST.error(f"param {name} must be false, but true came")

    def boxes_per_row(self, classes: int) -> int:
        return 1 if self.cls_agnostic_bbox_reg else classes - (not self.input_boxes_include_bg_cls)


class BoxWithNmsLimit(OpDefinition[BoxWithNmsLimitParams]):
    name = "box_with_nms_limit"
    number = 34
    summary = "Non-maximum suppression for each class, then each image's best, as Caffe2 BoxWithNMSLimit does."
    inputs = (
        Input("scores", REALS, "[R, C], where C counts the background."),
        Input("boxes", REALS, "[R, 4B]: (x1, y1, x2, y2) for each class that has a box."),
        Input("batch_splits", NUMBERS, "[N]: how many rows each image has. Absent means one image.", optional=True),
    )
    outputs = (
        Output("scores", "FP32 [K], by image, class and falling score."),
        Output("boxes", "FP32 [K, 4]."),
        Output("classes", "FP32 [K]."),
        Output("batch_splits", "FP32 [N]: how many detections each image has."),
        Output("keeps", "INT32 [K]: each detection's row, counted from the first row of its image."),
        Output("keeps_size", "INT32 [N, C]: the detections of each class, with the background in column 0."),
    )
    layout = ParamLayout(BoxWithNmsLimitParams, struct_size=36)
    sized_by_data = True
    notes = (
        "Of equal scores the lower class comes first, then the lower row. A NaN score is never selected.",
        "Boxes that do not overlap never suppress each other, even if nms is negative.",
    )
    differences = (
        "Each image of a batch uses its own rows; the vendor's library mixes images and reads out of bounds.",
        "reshape works without batch_splits and without a limit; that of the vendor's library does not.",
        TIES_DIFFER,
    )

    def reshape(self, shapes: Sequence[Shape], params: BoxWithNmsLimitParams) -> list[Shape]:
        scores, boxes, splits = [*shapes, (1,)][:3]
        require_shape("scores", scores, "R", "C")
        require_rankable("scores", scores)
        rows, classes = scores
        if classes == 0:
            raise Cause.BAD_SHAPE.error(f"input scores must have a column for the background, but {list(scores)} came")
        require_shape("boxes", boxes, rows, 4 * params.boxes_per_row(classes))
        require_shape("batch_splits", splits, "N")
        most = splits[0] * params.detections_per_im if params.detections_per_im > 0 else rows * (classes - 1)
        return [(most,), (most, 4), (most,), splits, (most,), (splits[0], classes)]

    def dtype(self, dtypes: Sequence[DType], params: BoxWithNmsLimitParams) -> list[DType]:
        return [FP32, FP32, FP32, FP32, INT32, INT32]

    def compute(self, inputs: Sequence[Array], params: BoxWithNmsLimitParams) -> list[Array]:
        scores, boxes = inputs[:2]
        rows, classes = scores.shape
        splits = _checked_splits(inputs[2], rows) if len(inputs) == 3 else np.array([rows])
        keeps_size = new_output((len(splits), classes), INT32)

        def boxes_of(found: Detections) -> Array:
            shared = params.cls_agnostic_bbox_reg
            return boxes_at(boxes, found.row if shared else found.row * params.boxes_per_row(classes) + found.label)

        kept = Detections.none()
        if rows:
            # Each image and class needs scratch memory, so images without rows are left out.
            present = np.flatnonzero(splits)
            kept = nms_per_class(
                Scores.ragged(scores, splits[present]),
                boxes_of,
                Overlap(max(params.nms, 0), offset=params.legacy_plus_one),
                floor=params.score_thresh,
                background=0 if params.input_boxes_include_bg_cls else classes - 1,
                image_limit=params.detections_per_im if params.detections_per_im > 0 else None,
            )
            kept = kept._replace(image=present[kept.image])
        labels = kept.label + (not params.input_boxes_include_bg_cls)
        return [
            as_output(kept.score, FP32),
            as_output(boxes_of(kept), FP32),
            as_output(labels - (not params.output_classes_include_bg_cls), FP32),
            as_output(np.bincount(kept.image, minlength=len(splits)), FP32),
            as_output(kept.row - (splits.cumsum() - splits)[kept.image], INT32),
            tally(kept.image * classes + labels, keeps_size),
        ]


def _checked_splits(batch_splits: Array, rows: int) -> Array:
    splits = batch_splits.astype(np.float64)
    if len(wrong := splits[~(splits >= 0) | (splits != np.trunc(splits))]):
        raise Cause.BAD_REQUEST.error(f"input batch_splits must hold whole numbers from 0, but {wrong[0]:.8g} came")
    if (total := splits.sum()) != rows:
        raise Cause.BAD_REQUEST.error(f"input batch_splits must add up to the {rows} rows, but adds up to {total:.12g}")
    return splits.astype(np.int64)
