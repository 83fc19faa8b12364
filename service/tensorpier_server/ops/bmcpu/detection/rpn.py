"""Caffe's region proposals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.anchor_grid import anchor_and_deltas, at_most
from tensorpier_server.ops.bmcpu.maths.decoding import clipped, edges, moved, put_four
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Float32, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_ROIS = 200


@dataclass(frozen=True, kw_only=True)
class RpnParams:
    feat_stride: Annotated[int, Int32("The pixels from one cell to the next.", offset=0, minimum=1)] = 16
    min_size: Annotated[int, Int32("The shortest side, before it is multiplied by the image's scale.", offset=4)] = 16
    pre_nms_topn: Annotated[int, Int32("The most candidates; 0 or less for no limit.", offset=8)] = 6000
    post_nms_topn: Annotated[int, Int32(f"The most ROIs; 0 or less for {_MOST_ROIS}.", offset=12)] = 300
    nms_thresh: Annotated[float, Float32("An IoU of at least this suppresses a box.", offset=16)] = 0.7
    score_thresh: Annotated[float, Float32("A candidate's score is at least this.", offset=20)] = 0.0
    base_size: Annotated[int, Int32("The side of the square that anchors come from.", offset=24, minimum=1)] = 16
    scales_num: Annotated[int, Int32("How many of anchor_scales count.", offset=28, minimum=1, maximum=5)] = 3
    ratios_num: Annotated[int, Int32("How many of ratios count.", offset=32, minimum=1, maximum=5)] = 3
    anchor_scales: Annotated[
        tuple[int, ...], ListOf("The anchors' sizes, in units of base_size.", offset=36, entry=Int32, count=5)
    ] = (8, 16, 32)
    ratios: Annotated[
        tuple[float, ...], ListOf("The anchors' ratios of height to width.", offset=56, entry=Float32, count=5)
    ] = (0.5, 1.0, 2.0)
    num_outputs: Annotated[int, Int32("2 also returns the scores.", minimum=1, maximum=2)] = 1

    def __post_init__(self) -> None:
        for name, entries, length_name, length in (
            ("anchor_scales", self.anchor_scales, "scales_num", self.scales_num),
            ("ratios", self.ratios, "ratios_num", self.ratios_num),
        ):
            if not all(entry > 0 for entry in entries[:length]):
                raise Cause.BAD_REQUEST.error(
                    f"param {name} must start with {length_name} = {length} numbers above 0, but {list(entries)} came"
                )


class Rpn(OpDefinition[RpnParams]):
    name = "rpn"
    number = 2
    summary = "The best regions of one image, from anchors and deltas, as the Proposal layer of Caffe's Faster R-CNN."
    inputs = (
        Input("scores", REALS, "[1, 2A, H, W]: the background scores of all anchors, then their foreground scores."),
        Input("deltas", REALS, "[1, 4A, H, W]: dx, dy, dw, dh for each anchor."),
        Input("im_info", REALS, "[1, 3], to which dimensions of 1 may be added: the image's height, width and scale."),
    )
    outputs = (
        Output("rois", "FP32 [R, 5, 1, 1]: 0, x1, y1, x2, y2, by score."),
        Output("roi_scores", "FP32 [R, 1, 1, 1].", optional=True),
    )
    layout = ParamLayout(RpnParams, struct_size=76)
    sized_by_data = True
    notes = (
        "A is ratios_num * scales_num, and anchors go by ratio, then scale. Equal scores go by anchor, row and column.",
        f"R is {_MOST_ROIS} at most, whatever post_nms_topn says, and may be 0.",
        "Unlike the original layer, it tests min_size before clipping, takes no 1 off x2 and y2, and clips to the "
        "image's width and height themselves. For NMS, a box's width is x2 - x1 + 1.",
    )
    differences = ("A batch of more than one image is refused; the vendor's library answers for the first alone.",)

    def output_names(self, input_count: int, params: RpnParams) -> list[str]:
        return super().output_names(input_count, params)[: params.num_outputs]

    def reshape(self, shapes: Sequence[Shape], params: RpnParams) -> list[Shape]:
        scores, deltas, im_info = shapes
        anchors = params.ratios_num * params.scales_num
        require_shape("scores", scores, 1, 2 * anchors, "H", "W")
        require_shape("deltas", deltas, 1, 4 * anchors, *scores[2:])
        require_shape("im_info", im_info, 1, 3, *[1] * (len(im_info) - 2))
        require_int32_positions("scores", anchors * math.prod(scores[2:]))
        return [(_MOST_ROIS, columns, 1, 1) for columns in (5, 1)[: params.num_outputs]]

    def dtype(self, dtypes: Sequence[DType], params: RpnParams) -> list[DType]:
        return [FP32] * params.num_outputs

    def compute(self, inputs: Sequence[Array], params: RpnParams) -> list[Array]:
        boxes, scores = _candidates(inputs, params)
        rule = Overlap(params.nms_thresh, offset=1, inclusive=True)
        kept = greedy_nms(boxes, rule, at_most(_MOST_ROIS, params.post_nms_topn))
        rois = new_output((len(kept), 5, 1, 1))
        rois[:, 0], rois[:, 1:, 0, 0] = 0, boxes[kept]
        if params.num_outputs == 1:
            return [rois]
        roi_scores = new_output((len(kept), 1, 1, 1))
        roi_scores[:, 0, 0, 0] = scores[kept]
        return [rois, roi_scores]


def _candidates(inputs: Sequence[Array], params: RpnParams) -> tuple[Array, Array]:
    """Their boxes and scores, best first."""
    both, deltas, im_info = inputs
    scores = both.reshape(-1)[both.size // 2 :]
    boxes = np.empty((at_most(len(scores), params.pre_nms_topn), 4), FP32)
    if not len(scores):
        return boxes, scores
    order = by_score(scores)[: np.count_nonzero(scores >= params.score_thresh)]
    ys, xs = (np.arange(size, dtype=FP32) * params.feat_stride for size in both.shape[2:])
    count = _propose(order, _anchors(params), xs, ys, deltas[0], im_info.reshape(3), params.min_size, boxes.reshape(-1))
    return boxes[:count], scores.take(order[:count])


def _anchors(params: RpnParams) -> Array:
    ratios = np.array(params.ratios[: params.ratios_num], FP32)
    widths = round_away(np.sqrt(params.base_size**2 / ratios))
    shapes = np.stack([widths, round_away(widths * ratios)], axis=1)
    reach = (shapes[:, None] * np.array(params.anchor_scales[: params.scales_num])[:, None] - 1) / 2
    corners: Array = np.trunc((params.base_size - 1) / 2 + np.concatenate([-reach, reach], axis=2))
    return corners.astype(FP32).reshape(-1)


@kernel
def _propose(
    order: Out[Longs1],
    anchors: Floats1,
    xs: Floats1,
    ys: Floats1,
    deltas: Floats3,
    im_info: Floats1,
    min_size: Single,
    boxes: Out[Floats1],
) -> int:
    """Fills `boxes` with those that are large enough, moves their positions to the front, and counts them."""
    bottom, right, shortest = np.trunc(im_info[0]), np.trunc(im_info[1]), min_size * im_info[2]
    count = 0
    for position in order:
        if 4 * count == len(boxes):
            break
        (x1, y1, x2, y2), (dx, dy, dw, dh) = anchor_and_deltas(position, anchors, xs, ys, deltas)
        x, width = moved(x1, x2, dx, dw, np.float32(1))
        y, height = moved(y1, y2, dy, dh, np.float32(1))
        (x1, x2), (y1, y2) = edges(x, width), edges(y, height)
        put_four(boxes, count, clipped((x1, y1, x2, y2), right, bottom))
        order[count] = position
        count += (width >= shortest) & (height >= shortest)
    return count
