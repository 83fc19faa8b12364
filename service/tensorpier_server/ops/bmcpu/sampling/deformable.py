"""The sampling half of deformable convolution: each kernel tap reads the image at an offset of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.sampling.image_op import ImageOp
from tensorpier_server.ops.bmcpu.sampling.points import OUTSIDE, next_run, require_addressable, write_samples
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.kernels.arguments import Floats2, Floats4, Longs2, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.operands import PIXELS, REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Choice, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_DATA = Input("data", REALS, "Images, [N, C, H, W].")
_OFFSET = Input("offset", REALS, "(dy, dx) in pixels for each deform group and tap, [N, 2*G*kh*kw, Ho, Wo].")
_COLUMNS = Output("columns", "FP32 [N, C*kh*kw, Ho, Wo]. A 1x1 convolution over it completes the deformable one.")
_DEFORM_GROUPS = "G, the number of channel groups with offsets of their own. It must divide C."
_NOTES = (
    "Ho and Wo are those of a plain convolution with the same kernel, padding, stride and dilation.",
    "An offset that is NaN or infinite samples 0. A channel of data may have at most 2**31 - 1 pixels.",
)


class Edges(IntEnum):
    MXNET = 0
    CAFFE2 = 1
    TORCHVISION = TORCH = PYTORCH = 2


@dataclass(frozen=True, kw_only=True)
class GatherParams:
    modulated: Annotated[bool, Bool("Multiply the samples by the mask.", offset=0)] = False
    deform_groups: Annotated[int, Int32(_DEFORM_GROUPS, offset=4, minimum=1)] = 1
    kh: Annotated[int, Int32("The kernel's height.", offset=8, minimum=1)]
    kw: Annotated[int, Int32("The kernel's width.", offset=12, minimum=1)]
    pad_t: Annotated[int, Int32("Padding above.", offset=16, minimum=0)] = 0
    pad_b: Annotated[int, Int32("Padding below.", offset=20, minimum=0)] = 0
    pad_l: Annotated[int, Int32("Padding on the left.", offset=24, minimum=0)] = 0
    pad_r: Annotated[int, Int32("Padding on the right.", offset=28, minimum=0)] = 0
    stride_h: Annotated[int, Int32("The step between output rows.", offset=32, minimum=1)] = 1
    stride_w: Annotated[int, Int32("The step between output columns.", offset=36, minimum=1)] = 1
    dilation_h: Annotated[int, Int32("The step between the kernel's rows.", offset=40, minimum=1)] = 1
    dilation_w: Annotated[int, Int32("The step between the kernel's columns.", offset=44, minimum=1)] = 1
    mode: Annotated[Edges, Choice("Whose rule to follow at the image's edges.", offset=48, among=Edges)] = Edges.MXNET


def _pair(what: str, offset: int) -> ListOf:
    return ListOf(f"{what} as (h, w), or one number for both.", offset=offset, count=2, entry=Int32, one_for_all=True)


@dataclass(frozen=True, kw_only=True)
class PaddleParams:
    modulated: Annotated[bool, Bool("Require a mask. One that comes is applied either way.", offset=0)] = True
    groups: Annotated[
        int, Int32("The groups of the convolution that follows. It must divide C.", offset=4, minimum=1)
    ] = 1
    deform_groups: Annotated[int, Int32(_DEFORM_GROUPS, offset=8, minimum=1)] = 1
    kh: Annotated[int, Int32("The kernel's height.", offset=12, minimum=1)]
    kw: Annotated[int, Int32("The kernel's width.", offset=16, minimum=1)]
    pad: Annotated[tuple[int, int], _pair("The padding on each side", offset=20)] = (0, 0)
    stride: Annotated[tuple[int, int], _pair("The step between output cells", offset=28)] = (1, 1)
    dilation: Annotated[tuple[int, int], _pair("The step between kernel taps", offset=36)] = (1, 1)
    im2col_step: Annotated[int, Int32("A batching hint, which changes nothing.", offset=44, minimum=1)] = 1

    def __post_init__(self) -> None:
        for name, pair, least in ("pad", self.pad, 0), ("stride", self.stride, 1), ("dilation", self.dilation, 1):
            if min(pair) < least:
                raise Cause.BAD_REQUEST.error(
                    f"param {name} must be at least {least} on both axes, but {list(pair)} came"
                )

    def for_gather(self, input_count: int) -> GatherParams:
        return GatherParams(
            modulated=self.modulated or input_count == 3,
            deform_groups=self.deform_groups,
            kh=self.kh,
            kw=self.kw,
            pad_t=self.pad[0],
            pad_b=self.pad[0],
            pad_l=self.pad[1],
            pad_r=self.pad[1],
            stride_h=self.stride[0],
            stride_w=self.stride[1],
            dilation_h=self.dilation[0],
            dilation_w=self.dilation[1],
            mode=Edges.TORCHVISION,
        )


class DeformGather(ImageOp[GatherParams]):
    name = "deform_gather"
    number = 47
    summary = "The sampling half of deformable convolution, as in MXNet, Caffe2 and torchvision's deform_conv2d."
    inputs = (
        _DATA,
        _OFFSET,
        Input("mask", PIXELS, "Factors [N, G*kh*kw, Ho, Wo]. Required if modulated, else ignored.", optional=True),
    )
    outputs = (_COLUMNS,)
    layout = ParamLayout(GatherParams, struct_size=52)
    notes = (
        "Modes mxnet and torchvision are the same: bilinear, with zeros around the image. Mode caffe2 gives 0 unless "
        "0 <= y < H and 0 <= x < W, and within that repeats the last row and column.",
        *_NOTES,
    )

    def reshape(self, shapes: Sequence[Shape], params: GatherParams) -> list[Shape]:
        return [_columns_shape(shapes, params)]

    def compute(self, inputs: Sequence[Array], params: GatherParams) -> list[Array]:
        return [_gather(inputs, params)]


class PaddleDeformConv(ImageOp[PaddleParams]):
    name = "paddle_deform_conv"
    number = 51
    summary = "The sampling half of Paddle's deformable_conv. Despite its name, it applies no filter."
    inputs = (
        _DATA,
        _OFFSET,
        Input("mask", PIXELS, "Factors [N, G*kh*kw, Ho, Wo]. Required if modulated.", optional=True),
    )
    outputs = (_COLUMNS,)
    layout = ParamLayout(PaddleParams, struct_size=48)
    notes = ("Samples are bilinear, with zeros around the image, as in deform_gather's torchvision mode.", *_NOTES)
    differences = (
        "reshape gives the true shape; the vendor's library scales the channels by im2col_step / groups, and takes "
        "the height's dilation for the width.",
        "im2col_step changes nothing; above 1, the vendor's library mixes up images and skips the last few.",
        "Without modulated, the mask may be left off; the vendor's library reads it regardless.",
    )

    def reshape(self, shapes: Sequence[Shape], params: PaddleParams) -> list[Shape]:
        shape = _columns_shape(shapes, params.for_gather(len(shapes)))
        _require_divisor("groups", params.groups, shapes[0][1])
        return [shape]

    def compute(self, inputs: Sequence[Array], params: PaddleParams) -> list[Array]:
        return [_gather(inputs, params.for_gather(len(inputs)))]


def _require_divisor(param: str, groups: int, channels: int) -> None:
    if channels % groups:
        raise Cause.BAD_SHAPE.error(
            f"param {param} must divide the {channels} channels of input data, but {groups} came"
        )


def _columns_shape(shapes: Sequence[Shape], params: GatherParams) -> Shape:
    if params.modulated and len(shapes) < 3:
        raise Cause.BAD_REQUEST.error("param modulated is on, so input mask is required, but only 2 inputs came")
    require_shape("data", shapes[0], *"NCHW")
    require_addressable("data", shapes[0])
    images, channels, height, width = shapes[0]
    _require_divisor("deform_groups", params.deform_groups, channels)
    cells = (
        _cell_count("height", height + params.pad_t + params.pad_b, params.kh, params.dilation_h, params.stride_h),
        _cell_count("width", width + params.pad_l + params.pad_r, params.kw, params.dilation_w, params.stride_w),
    )
    taps = params.kh * params.kw
    require_shape("offset", shapes[1], images, 2 * params.deform_groups * taps, *cells)
    if params.modulated:
        require_shape("mask", shapes[2], images, params.deform_groups * taps, *cells)
    return (images, channels * taps, *cells)


def _cell_count(axis: str, padded: int, taps: int, dilation: int, stride: int) -> int:
    span = dilation * (taps - 1) + 1
    if span > padded:
        raise Cause.BAD_SHAPE.error(
            f"the padded {axis} of input data must be at least {span}, that of the dilated kernel, but it is {padded}"
        )
    return (padded - span) // stride + 1


def _gather(inputs: Sequence[Array], params: GatherParams) -> Array:
    data, offset = inputs[:2]
    columns = new_output(_columns_shape([array.shape for array in inputs], params))
    if not (columns.size and data.size):
        columns.fill(0)
        return columns
    # Each deform group counts as an image, whose points are all its taps in all cells.
    groups = data.reshape(len(data) * params.deform_groups, -1, *data.shape[2:])
    offsets = offset.reshape(-1, 2, *offset.shape[2:])
    geometry = np.array(
        [
            [params.kh, params.dilation_h, params.stride_h, params.pad_t],
            [params.kw, params.dilation_w, params.stride_w, params.pad_l],
        ],
        np.int64,
    )

    def locate(first: int, positions: Array) -> None:
        _locate(offsets, geometry, first, positions)
        if params.mode is Edges.CAFFE2:
            _confine(data.shape[2], data.shape[3], positions)

    if params.modulated:
        write_samples(groups, locate, columns, gains=inputs[2].reshape(-1))
    else:
        write_samples(groups, locate, columns)
    return columns


@kernel
def _locate(offsets: Floats4, geometry: Longs2, first: int, positions: Out[Floats2]) -> None:
    """`offsets` is [tap of any group, (dy, dx), row, column]."""
    kh, dilation_h, stride_h, pad_t = geometry[0, 0], geometry[0, 1], geometry[0, 2], geometry[0, 3]
    kw, dilation_w, stride_w, pad_l = geometry[1, 0], geometry[1, 1], geometry[1, 2], geometry[1, 3]
    done = 0
    while done < positions.shape[1]:
        line, start, count = next_run(first + done, positions.shape[1] - done, offsets.shape[3])
        tap, row = divmod(line, offsets.shape[2])
        y = np.float32(row * stride_h - pad_t + tap // kw % kh * dilation_h)
        left = tap % kw * dilation_w - pad_l
        for column in range(start, start + count):
            positions[0, done] = np.float32(left + column * stride_w) + offsets[tap, 1, row, column]
            positions[1, done] = y + offsets[tap, 0, row, column]
            done += 1


@kernel
def _confine(height: int, width: int, positions: Out[Floats2]) -> None:
    """Caffe2's rule for the edges."""
    for axis, length in enumerate((width, height)):
        along, last = positions[axis], np.float32(length - 1)
        for i in range(len(along)):
            along[i] = min(along[i], last) if 0 <= along[i] < length else OUTSIDE
