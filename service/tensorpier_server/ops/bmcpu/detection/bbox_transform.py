"""Applying a box head's deltas to its ROIs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.decoding import caffe2_box, divided, four_at, put_four, scaled
from tensorpier_server.ops.checks import checked_indices, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

ONLY_FOR_ROTATED = "Ignored: it is for rotated boxes."
LEGACY_PLUS_ONE = "A box includes its last row and column, so its width is x2 - x1 + 1."
IM_INFO = Input("im_info", REALS, "[N, 3]: the height, width and scale of each image.")


@dataclass(frozen=True, kw_only=True)
class BboxTransformParams:
    weights: Annotated[
        tuple[float, ...], ListOf("What dx, dy, dw and dh are divided by.", offset=0, entry=Float32, count=4)
    ] = (1.0, 1.0, 1.0, 1.0)
    apply_scale: Annotated[bool, Bool("Multiply the boxes by their image's scale again.", offset=16)] = True
    rotated: Annotated[bool, Bool("Must be false: rotated boxes are not supported.", offset=17)] = False
    angle_bound_on: Annotated[bool, Bool(ONLY_FOR_ROTATED, offset=18)] = True
    angle_bound_lo: Annotated[int, Int32(ONLY_FOR_ROTATED, offset=20)] = -90
    angle_bound_hi: Annotated[int, Int32(ONLY_FOR_ROTATED, offset=24)] = 90
    clip_angle_thresh: Annotated[float, Float32(ONLY_FOR_ROTATED, offset=28, ignored=True)] = 1.0
    legacy_plus_one: Annotated[bool, Bool(LEGACY_PLUS_ONE, offset=32)] = True

    def __post_init__(self) -> None:
        if self.rotated:
            raise Cause.BAD_REQUEST.error("param rotated must be false, since rotated boxes are not supported")
        if not all(abs(weight) > 0 for weight in self.weights):
            raise Cause.BAD_REQUEST.error(
                f"param weights must be 4 numbers other than 0, but {list(self.weights)} came"
            )


class BboxTransform(OpDefinition[BboxTransformParams]):
    name = "bbox_transform"
    number = 33
    summary = "Each ROI moved and resized by the deltas of each class, as Caffe2's BBoxTransform."
    inputs = (
        Input("rois", REALS, "[R, 5]: image index, x1, y1, x2, y2. Or [R, 4], all of image 0."),
        Input("deltas", REALS, "[R, 4K]: dx, dy, dw, dh for each of K classes."),
        IM_INFO,
    )
    outputs = (
        Output("boxes", "FP32 [R, 4K]: x1, y1, x2, y2 for each class."),
        Output("batch_splits", "FP32 [N]: how many ROIs each image has."),
    )
    layout = ParamLayout(BboxTransformParams, struct_size=36)
    notes = (
        "ROIs are divided by their image's scale, and boxes are clipped to the image at that size, rounded.",
        "A side grows by a factor of 62.5 at most.",
        "Every scale must be above 0, and the image indices must never decrease down the rows.",
    )
    differences = ("Image indices that decrease are refused; the vendor's library assumes that they do not.",)

    def reshape(self, shapes: Sequence[Shape], params: BboxTransformParams) -> list[Shape]:
        rois, deltas, im_info = shapes
        if len(rois) != 2 or rois[1] not in (4, 5):
            raise Cause.BAD_SHAPE.error(f"input rois must have shape [R, 5] or [R, 4], but {list(rois)} came")
        if len(deltas) != 2 or deltas[0] != rois[0] or deltas[1] % 4:
            raise Cause.BAD_SHAPE.error(f"input deltas must have shape [{rois[0]}, 4K], but {list(deltas)} came")
        require_shape("im_info", im_info, "N", 3)
        return [deltas, im_info[:1]]

    def dtype(self, dtypes: Sequence[DType], params: BboxTransformParams) -> list[DType]:
        return [FP32, FP32]

    def compute(self, inputs: Sequence[Array], params: BboxTransformParams) -> list[Array]:
        rois, deltas, im_info = inputs
        if not (least_scale := im_info[:, 2].min(initial=np.inf)) > 0:
            raise Cause.BAD_REQUEST.error(f"the scales in input im_info must be above 0, but {least_scale} came")
        images = _images_of(rois, len(im_info))
        boxes, batch_splits = new_output(deltas.shape), new_output((len(im_info),))
        batch_splits[:] = np.bincount(images, minlength=len(im_info))
        settings = (np.array(params.weights, FP32), params.apply_scale, np.float32(params.legacy_plus_one))
        spread(
            len(rois),
            20 + deltas.shape[1] / 2,
            lambda first, last: _transform(rois, images, deltas, im_info, *settings, boxes, first, last),
        )
        return [boxes, batch_splits]


def _images_of(rois: Array, image_count: int) -> Array:
    claimed = rois[:, 0] if rois.shape[1] == 5 else np.zeros(len(rois), np.intp)
    images = checked_indices("the image indices of input rois", claimed, range(image_count))
    if (drops := images[1:] < images[:-1]).any():
        row = drops.argmax() + 1
        raise Cause.BAD_REQUEST.error(
            f"the image indices of input rois must never decrease, but row {row} has {images[row]} "
            f"after {images[row - 1]}"
        )
    return images


@kernel
def _transform(
    rois: Floats2,
    images: Longs1,
    deltas: Floats2,
    im_info: Floats2,
    weights: Floats1,
    apply_scale: bool,
    pixel: Single,
    boxes: Out[Floats2],
    first: int,
    last: int,
) -> None:
    divisors = four_at(weights, 0)
    for row in range(first, last):
        info, moves, results = im_info[images[row]], deltas[row], boxes[row]
        scale = info[2]
        height, width = np.floor(info[0] / scale + np.float32(0.5)), np.floor(info[1] / scale + np.float32(0.5))
        source = divided(four_at(rois[row, -4:], 0), (scale, scale, scale, scale))
        factor = scale if apply_scale else np.float32(1)
        for k in range(len(moves) // 4):
            box = caffe2_box(source, divided(four_at(moves, k), divisors), pixel, width, height)
            put_four(results, k, scaled(box, (factor, factor, factor, factor)))
