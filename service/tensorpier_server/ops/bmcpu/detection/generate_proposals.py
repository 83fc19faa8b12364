"""Caffe2's region proposals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.anchor_grid import anchor_and_deltas, at_most
from tensorpier_server.ops.bmcpu.detection.bbox_transform import IM_INFO, LEGACY_PLUS_ONE, ONLY_FOR_ROTATED
from tensorpier_server.ops.bmcpu.maths.decoding import caffe2_box, centre_and_size, put_four
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class GenerateProposalsParams:
    spatial_scale: Annotated[float, Float32("Cells for each pixel: 1 / stride.", offset=0, positive=True)] = 0.0625
    rpn_pre_nms_topn: Annotated[int, Int32("The most candidates in an image; 0 or less for all.", offset=4)] = 6000
    rpn_post_nms_topn: Annotated[int, Int32("The most ROIs in an image; 0 or less for all.", offset=8)] = 300
    rpn_nms_thresh: Annotated[float, Float32("An IoU above this suppresses a box.", offset=12)] = 0.7
    rpn_min_size: Annotated[float, Float32("The shortest side, before the image's scale applies.", offset=16)] = 16.0
    angle_bound_on: Annotated[bool, Bool(ONLY_FOR_ROTATED, offset=20)] = True
    angle_bound_lo: Annotated[int, Int32(ONLY_FOR_ROTATED, offset=24)] = -90
    angle_bound_hi: Annotated[int, Int32(ONLY_FOR_ROTATED, offset=28)] = 90
    clip_angle_thresh: Annotated[float, Float32(ONLY_FOR_ROTATED, offset=32, ignored=True)] = 1.0
    legacy_plus_one: Annotated[bool, Bool(LEGACY_PLUS_ONE, offset=36)] = True


class GenerateProposals(OpDefinition[GenerateProposalsParams]):
    name = "generate_proposals"
    number = 32
    summary = "The best regions of each image, from anchors and deltas, as Caffe2's GenerateProposals."
    inputs = (
        Input("scores", REALS, "[N, A, H, W]."),
        Input("deltas", REALS, "[N, 4A, H, W]: dx, dy, dw, dh for each anchor."),
        IM_INFO,
        Input("anchors", REALS, "[A, 4]: x1, y1, x2, y2 at the first cell. Rotated anchors are refused."),
    )
    outputs = (
        Output("rois", "FP32 [K, 5]: image index, x1, y1, x2, y2, by image and then by score."),
        Output("probs", "FP32 [K]: their scores."),
    )
    layout = ParamLayout(GenerateProposalsParams, struct_size=40)
    sized_by_data = True
    notes = (
        "Equal scores go by anchor, row and column.",
        "A side grows by a factor of 62.5 at most, and boxes are clipped to the image.",
        "rpn_pre_nms_topn applies first. Then boxes go whose side is too short, or whose centre is outside the image.",
    )
    differences = ("Reshape allows for every image of the batch; the vendor's library allows for one.",)

    def reshape(self, shapes: Sequence[Shape], params: GenerateProposalsParams) -> list[Shape]:
        scores, deltas, im_info, anchors = shapes
        require_shape("scores", scores, "N", "A", "H", "W")
        images, count, height, width = scores
        require_shape("anchors", anchors, count, 4)
        require_shape("deltas", deltas, images, 4 * count, height, width)
        require_shape("im_info", im_info, images, 3)
        require_int32_positions("scores", math.prod(scores))
        most = images * at_most(count * height * width, params.rpn_pre_nms_topn, params.rpn_post_nms_topn)
        return [(most, 5), (most,)]

    def dtype(self, dtypes: Sequence[DType], params: GenerateProposalsParams) -> list[DType]:
        return [FP32, FP32]

    def compute(self, inputs: Sequence[Array], params: GenerateProposalsParams) -> list[Array]:
        if not inputs[0].size:
            return [new_output((0, 5)), new_output((0,))]
        boxes, scores, starts = _candidates(inputs, params)
        # Boxes that do not meet leave each other alone, even under a negative threshold.
        rule = Overlap(max(params.rpn_nms_thresh, 0), offset=params.legacy_plus_one)
        kept = greedy_nms(boxes, rule, at_most(len(boxes), params.rpn_post_nms_topn), starts)
        rois, probs = new_output((len(kept), 5)), new_output((len(kept),))
        rois[:, 0], rois[:, 1:], probs[:] = starts[1:].searchsorted(kept, "right"), boxes.take(kept, 0), scores[kept]
        return [rois, probs]


def _candidates(inputs: Sequence[Array], params: GenerateProposalsParams) -> tuple[Array, Array, Array]:
    """Their boxes and scores by image and score, and where each image starts."""
    all_scores, deltas, im_info, anchors = inputs
    images, _, height, width = all_scores.shape
    scores = all_scores.reshape(images, -1)
    limit = at_most(scores.shape[1], params.rpn_pre_nms_topn)
    xs, ys = (np.arange(size, dtype=FP32) / params.spatial_scale for size in (width, height))
    settings = (anchors.reshape(-1), xs, ys, params.rpn_min_size, np.float32(params.legacy_plus_one))
    found: dict[int, tuple[Array, Array]] = {}

    def propose(first: int, last: int) -> None:
        for image in range(first, last):
            order, boxes = by_score(scores[image], limit), np.empty((limit, 4), FP32)
            count = _propose(order, deltas[image], im_info[image], *settings, boxes.reshape(-1))
            found[image] = boxes[:count], scores[image].take(order[:count])

    spread(images, 10_000 + 3 * scores.shape[1] + 30 * limit, propose)
    boxes, best = zip(*map(found.__getitem__, range(images)), strict=True)
    return np.concatenate(boxes), np.concatenate(best), np.cumsum([0, *map(len, best)])


@kernel
def _propose(
    order: Out[Longs1],
    deltas: Floats3,
    im_info: Floats1,
    anchors: Floats1,
    xs: Floats1,
    ys: Floats1,
    min_size: Single,
    pixel: Single,
    boxes: Out[Floats1],
) -> int:
    """Writes the boxes that pass, moves their positions to the front of `order`, and counts them."""
    image_height, image_width, shortest = im_info[0], im_info[1], min_size * im_info[2]
    count = 0
    for position in order:
        anchor, moves = anchor_and_deltas(position, anchors, xs, ys, deltas)
        box = caffe2_box(anchor, moves, pixel, image_width, image_height)
        (x, width), (y, height) = centre_and_size(box[0], box[2], pixel), centre_and_size(box[1], box[3], pixel)
        put_four(boxes, count, box)
        order[count] = position
        count += (width >= shortest) & (height >= shortest) & (x < image_width) & (y < image_height)
    return count
