"""Resizing images, with the pixel positions of TensorFlow or of PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.sampling.image_op import (
    ImageOp,
    positive_lengths,
    require_pixels,
    require_size_entries,
)
from tensorpier_server.ops.bmcpu.sampling.scaling import Placement, Rule, write_scaled
from tensorpier_server.ops.checks import require_shape, sizes_in
from tensorpier_server.ops.operands import INTEGERS, PIXELS, Input, Output
from tensorpier_server.ops.param_types import Choice, Flag, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


class Method(IntEnum):
    TF_BILINEAR = TENSORFLOW_BILINEAR = BILINEAR = LINEAR = 0
    TF_NEAREST = TENSORFLOW_NEAREST = NEAREST = 1
    TORCH_BILINEAR = PYTORCH_BILINEAR = 2
    TORCH_NEAREST = PYTORCH_NEAREST = 3


class Layout(IntEnum):
    NCHW = CHANNELS_FIRST = 0
    NHWC = CHANNELS_LAST = 1


@dataclass(frozen=True, kw_only=True)
class ResizeParams:
    align_corners: Annotated[bool, Flag("Put corner pixels on corner pixels. torch_nearest ignores it.", offset=0)] = (
        False
    )
    half_pixel_centers: Annotated[bool, Flag("Sample at pixel centres. The torch methods ignore it.", offset=4)] = False
    intepolation_method: Annotated[
        Method,
        Choice("How to sample. Also spelt interpolation_method.", offset=8, among=Method, alias="interpolation_method"),
    ] = Method.TF_BILINEAR
    ifmt: Annotated[Layout, Choice("The layout of x.", offset=12, among=Layout)] = Layout.NCHW
    ofmt: Annotated[Layout, Choice("The layout of y.", offset=16, among=Layout)] = Layout.NCHW
    oh: Annotated[int, Int32("The output height. Required without a size input.", offset=20)] = 0
    ow: Annotated[int, Int32("The output width. Required without a size input.", offset=24)] = 0

    def __post_init__(self) -> None:
        tensorflow = self.intepolation_method in (Method.TF_BILINEAR, Method.TF_NEAREST)
        if tensorflow and self.align_corners and self.half_pixel_centers:
            raise Cause.BAD_REQUEST.error(
                "params align_corners and half_pixel_centers cannot both be on with a TensorFlow method"
            )


class ResizeInterpolation(ImageOp[ResizeParams]):
    name = "resize_interpolation"
    number = 18
    summary = "Resizes images, as TensorFlow's ResizeBilinear and ResizeNearestNeighbor or torch's interpolate do."
    inputs = (
        Input("x", PIXELS, "Images, [N, C, H, W] or [N, H, W, C] as ifmt says."),
        Input("size", INTEGERS, "(OH, OW), which overrides the params oh and ow.", optional=True),
    )
    outputs = (Output("y", "FP32 [N, C, OH, OW] or [N, OH, OW, C], as ofmt says."),)
    layout = ParamLayout(ResizeParams, struct_size=28, zero_extends=True)
    notes = (
        "Positions are worked out in float32, as in the frameworks. Shrinking does not anti-alias.",
        "The names bilinear and nearest stand for the TensorFlow methods, which refuse both flags at once.",
        "With an output length of 1, torch_bilinear takes the first pixel, as older versions of PyTorch did.",
        "reshape needs oh and ow, even beside a size input.",
    )
    differences = (
        "The size input is optional; the vendor's library requires it.",
        "Both flags at once are refused with tf_bilinear; the vendor's library can then read beyond the image.",
        "An unchanged size gives a copy of x with its shape; the vendor's library reports no shape then.",
    )

    def reshape(self, shapes: Sequence[Shape], params: ResizeParams) -> list[Shape]:
        if len(shapes) > 1:
            require_size_entries(shapes[1], 2)
        shape = _resized_shape(shapes[0], (params.oh, params.ow), params)
        positive_lengths("params oh and ow", (params.oh, params.ow))
        return [shape]

    def exact_shapes(self, inputs: Sequence[Array], params: ResizeParams) -> list[Shape]:
        if len(inputs) == 1:
            return self.reshape([inputs[0].shape], params)
        return [_resized_shape(inputs[0].shape, sizes_in("size", inputs[1], 2, minimum=1), params)]

    def compute(self, inputs: Sequence[Array], params: ResizeParams) -> list[Array]:
        y = new_output(self.exact_shapes(inputs, params)[0])
        if y.size:
            x = inputs[0].transpose(0, 3, 1, 2) if params.ifmt is Layout.NHWC else inputs[0]
            channels_last = params.ofmt is Layout.NHWC
            lengths, out_lengths = x.shape[2:], y.shape[1:3] if channels_last else y.shape[2:]
            if lengths == out_lengths:
                rows = columns = Placement(Rule.SAME)
            else:
                rows, columns = (_placement(*axis, params) for axis in zip(lengths, out_lengths, strict=True))
            write_scaled(x, rows, columns, y, channels_last)
        return [y]


def _resized_shape(shape: Shape, lengths: Shape, params: ResizeParams) -> Shape:
    require_shape("x", shape, *params.ifmt.name)
    sizes = dict(zip(params.ifmt.name, shape, strict=True))
    require_pixels(shape, (sizes["H"], sizes["W"]))
    sizes["H"], sizes["W"] = lengths
    return tuple(sizes[axis] for axis in params.ofmt.name)


def _placement(length: int, out_length: int, params: ResizeParams) -> Placement:
    method = params.intepolation_method
    aligned = params.align_corners and method is not Method.TORCH_NEAREST
    less = 1 if aligned and out_length > 1 else 0
    scale = float(np.float32(length - less) / np.float32(out_length - less))
    match method:
        case Method.TF_BILINEAR:
            return Placement(Rule.BLEND, scale, centred=params.half_pixel_centers)
        case Method.TF_NEAREST:
            return Placement(Rule.ROUND if aligned else Rule.FLOOR, scale, centred=params.half_pixel_centers)
        case Method.TORCH_BILINEAR:
            return Placement(Rule.BLEND, scale, centred=not aligned and out_length > 1)
    return Placement(Rule.FLOOR, scale)
