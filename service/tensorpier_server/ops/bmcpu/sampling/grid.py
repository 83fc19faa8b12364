"""Sampling images at the points of a grid, whose coordinates run from -1 to 1 across the image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.bilinear import clamped
from tensorpier_server.ops.bmcpu.sampling.image_op import ImageOp, require_pixels
from tensorpier_server.ops.bmcpu.sampling.points import require_addressable, write_samples
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.operands import PIXELS, REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Choice
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


class Mode(IntEnum):
    BILINEAR = LINEAR = TRILINEAR = 0
    NEAREST = 1


class Padding(IntEnum):
    ZEROS = ZERO = 0
    BORDER = 1
    REFLECTION = REFLECT = 2


@dataclass(frozen=True, kw_only=True)
class SamplerParams:
    mode: Annotated[Mode, Choice("How to sample; bilinear is trilinear in a volume.", offset=0, among=Mode)] = (
        Mode.BILINEAR
    )
    padding_mode: Annotated[Padding, Choice("What lies beyond the image.", offset=4, among=Padding)] = Padding.ZEROS
    align_corners: Annotated[
        bool, Bool("-1 and 1 are the centres of the image's end pixels, not their outer edges.", offset=8)
    ] = False


SAMPLER_NOTES = (
    "Nearest sampling rounds halves away from zero, where current PyTorch rounds them to even. Bicubic is refused.",
    "The value at a grid point that is NaN, infinite or beyond 1e6 in magnitude is unspecified.",
    "A channel of x may have at most 2**31 - 1 pixels.",
)


class GridSampler(ImageOp[SamplerParams]):
    name = "grid_sampler"
    number = 40
    summary = "Samples images or volumes at the points of a grid, as torch.nn.functional.grid_sample does."
    inputs = (
        Input("x", PIXELS, "Images [N, C, H, W], or volumes [N, C, D, H, W]."),
        Input("grid", REALS, "Points (x, y) in [N, OH, OW, 2], or (x, y, z) in [N, OD, OH, OW, 3]; -1 to 1 spans x."),
    )
    outputs = (Output("y", "FP32 [N, C, OH, OW] or [N, C, OD, OH, OW]."),)
    layout = ParamLayout(SamplerParams, struct_size=12, zero_extends=True)
    notes = SAMPLER_NOTES
    differences = ("reshape gives all five axes for volumes; the vendor's library drops the last.",)

    def reshape(self, shapes: Sequence[Shape], params: SamplerParams) -> list[Shape]:
        x, grid = shapes
        if len(x) not in (4, 5):
            raise Cause.BAD_SHAPE.error(f"input x must have shape [N, C, H, W] or [N, C, D, H, W], but {list(x)} came")
        rank = len(x) - 2
        require_shape("grid", grid, x[0], *("OD", "OH", "OW")[-rank:], rank)
        require_pixels(x, x[2:])
        require_addressable("x", x)
        return [(*x[:2], *grid[1:-1])]

    def compute(self, inputs: Sequence[Array], params: SamplerParams) -> list[Array]:
        x, grid = inputs
        y = new_output(self.reshape([x.shape, grid.shape], params)[0])
        if y.size:
            points = grid.reshape(-1, grid.shape[-1])
            sample_grid(x, lambda first, count: points[first : first + count], params, y)
        return [y]


def sample_grid(x: Array, points_at: Callable[[int, int], Array], params: SamplerParams, y: Array) -> None:
    """`points_at(first, count)` gives that part of the grid, whose points are numbered through all images."""
    lengths = np.array(x.shape[:1:-1], np.int64)

    def locate(first: int, positions: Array) -> None:
        points = points_at(first, positions.shape[1]).reshape(-1)
        _locate(points, lengths, params.align_corners, params.padding_mode.value, positions)

    write_samples(x, locate, y, nearest=params.mode is Mode.NEAREST)


@kernel
def _locate(points: Floats1, lengths: Longs1, aligned: bool, padding: int, positions: Out[Floats2]) -> None:
    for axis in range(len(lengths)):
        along, components, length = positions[axis], points[axis:], lengths[axis]
        # Only a constant stride vectorizes.
        if len(lengths) == 2:
            for i in range(len(along)):
                along[i] = _in_pixels(components[np.uint64(2 * i)], length, aligned)
        else:
            for i in range(len(along)):
                along[i] = _in_pixels(components[np.uint64(3 * i)], length, aligned)
        if padding == Padding.REFLECTION:
            for i in range(len(along)):
                along[i] = _reflected(along[i], length, aligned)
        if padding != Padding.ZEROS:
            for i in range(len(along)):
                along[i] = clamped(along[i], np.float32(0), np.float32(length - 1))


@routine
def _in_pixels(component: Single, length: int, aligned: bool) -> Single:
    span, less = np.float32(length - aligned), np.float32(not aligned)
    return ((component + np.float32(1)) * span - less) * np.float32(0.5)


@routine
def _reflected(position: Single, length: int, aligned: bool) -> Single:
    """An aligned axis of one pixel has no period, and gives NaN, which clamping turns into 0."""
    edge, period = np.float32(0 if aligned else -0.5), 2.0 * (length - aligned)
    distance = np.float64(abs(position - edge))
    rest = distance - np.floor(distance / period) * period
    return edge + np.float32(min(rest, period - rest))
