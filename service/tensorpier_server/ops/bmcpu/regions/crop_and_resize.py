"""Boxes of an image, resampled to a fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.regions.pooling import GRID_LIMIT, PoolingOp, pool
from tensorpier_server.ops.bmcpu.regions.taps import INTERPOLATED, NEAREST, Axis
from tensorpier_server.ops.checks import checked_indices, require_shape
from tensorpier_server.ops.operands import INTEGERS, REALS, Input, Output
from tensorpier_server.ops.param_types import Choice, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


class Method(IntEnum):
    BILINEAR = LINEAR = 0
    NEAREST = NEAREST_NEIGHBOR = 1


@dataclass(frozen=True, kw_only=True)
class CropAndResizeParams:
    method: Annotated[Method, Choice("How to read between pixels.", offset=0, among=Method)] = Method.BILINEAR
    # It is only copied, so NaN is as good as any number.
    extrapolation_value: Annotated[float, Float32("What a sample outside the image gives.", offset=4, ignored=True)] = (
        0.0
    )
    crop_h: Annotated[int, Int32("Rows of each crop.", offset=8, minimum=1)]
    crop_w: Annotated[int, Int32("Columns of each crop.", offset=12, minimum=1)]


class CropAndResize(PoolingOp[CropAndResizeParams]):
    name = "crop_and_resize"
    number = 8
    summary = "Resamples each box to a fixed size, as TensorFlow's CropAndResize does, but with channels first."
    inputs = (
        Input("image", REALS, "Images [N, C, H, W]."),
        Input("boxes", REALS, "[R, 4] rows of (y1, x1, y2, x2), where 0 and 1 are the first and last pixel centres."),
        Input("box_index", INTEGERS, "[R]: the image of each box."),
    )
    outputs = (Output("output", "FP32 [R, C, crop_h, crop_w]."),)
    layout = ParamLayout(CropAndResizeParams, struct_size=16)
    notes = (
        "A box with y1 > y2 or x1 > x2 gives a flipped crop, and a crop of one row or column samples the box's middle.",
        "Nearest rounds halves upward.",
        GRID_LIMIT,
    )
    differences = (
        "A box_index outside the batch is refused; the vendor's library does not check it.",
        "Methods 2 and 3 are refused; the vendor's library runs them as nearest.",
    )

    def reshape(self, shapes: Sequence[Shape], params: CropAndResizeParams) -> list[Shape]:
        image, boxes, box_index = shapes
        require_shape("image", image, "N", "C", "H", "W")
        require_shape("boxes", boxes, "R", 4)
        require_shape("box_index", box_index, boxes[0])
        return [(boxes[0], image[1], params.crop_h, params.crop_w)]

    def compute(self, inputs: Sequence[Array], params: CropAndResizeParams) -> list[Array]:
        image, boxes, box_index = inputs
        images = checked_indices("the entries of input box_index", box_index, range(len(image)))
        out = new_output((len(boxes), image.shape[1], params.crop_h, params.crop_w))
        y1, x1, y2, x2 = boxes.T
        rule = NEAREST if params.method is Method.NEAREST else INTERPOLATED
        rows = _axis(rule, y1, y2, params.crop_h, image.shape[2])
        columns = _axis(rule, x1, x2, params.crop_w, image.shape[3])
        pool(image, images, rows, columns, out, params.extrapolation_value)
        return [out]


def _axis(rule: int, first: Array, last: Array, samples: int, length: int) -> Axis:
    """The grouping matters: float32's rounding decides whether a sample on the border is inside."""
    span = np.float32(length - 1)
    if samples == 1:
        return Axis(rule, np.float32(0.5) * (first + last) * span, np.zeros(len(first), np.float32), 1, length)
    return Axis(rule, first * span, (last - first) * (span / np.float32(samples - 1)), samples, length)
