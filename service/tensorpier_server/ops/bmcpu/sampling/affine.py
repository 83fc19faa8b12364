"""Grids made by affine transforms, and sampling through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.sampling.grid import SAMPLER_NOTES, SamplerParams, sample_grid
from tensorpier_server.ops.bmcpu.sampling.image_op import (
    ImageOp,
    positive_lengths,
    require_pixels,
    require_size_entries,
)
from tensorpier_server.ops.bmcpu.sampling.points import require_addressable
from tensorpier_server.ops.checks import require_shape, sizes_in
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import INTEGERS, PIXELS, REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32
from tensorpier_server.ops.params import Nested, ParamLayout
from tensorpier_server.ops.run_context import new_output

_THETA = Input("theta", REALS, "One affine transform for each image, [N, 2, 3].")


@dataclass(frozen=True, kw_only=True)
class GeneratorParams:
    align_corners: Annotated[
        bool, Bool("-1 and 1 are the centres of the grid's end cells, not their outer edges.", offset=0)
    ] = False
    n: Annotated[int, Int32("Ignored: theta gives N.", offset=4)] = 0
    h: Annotated[int, Int32("The grid's height, unless a size input gives it.", offset=8)] = 0
    w: Annotated[int, Int32("The grid's width, unless a size input gives it.", offset=12)] = 0


@dataclass(frozen=True, kw_only=True)
class AffineSamplerParams:
    generator: Annotated[GeneratorParams, Nested(GeneratorParams, offset=0)]
    sampler: Annotated[SamplerParams, Nested(SamplerParams, offset=16)]


class AffineGridGenerator(ImageOp[GeneratorParams]):
    name = "affine_grid_generator"
    number = 39
    summary = "The 2-D sampling grids of affine transforms, as torch.nn.functional.affine_grid makes them."
    inputs = (_THETA, Input("size", INTEGERS, "(N, C, H, W), which overrides h and w. C is not used.", optional=True))
    outputs = (Output("grid", "FP32 [N, H, W, 2], of points (x, y)."),)
    layout = ParamLayout(GeneratorParams, struct_size=16, zero_extends=True)
    notes = (
        "An axis of length 1 has the base coordinate 0, whatever align_corners says.",
        "reshape needs h and w, even beside a size input.",
    )
    differences = (
        "The size input is optional; the vendor's library requires it.",
        "Base coordinates are as exact as float32 allows; those of the vendor's library drift by a few millionths.",
    )

    def reshape(self, shapes: Sequence[Shape], params: GeneratorParams) -> list[Shape]:
        require_shape("theta", shapes[0], "N", 2, 3)
        if len(shapes) > 1:
            require_size_entries(shapes[1], 4)
        return [(shapes[0][0], *positive_lengths("params h and w", (params.h, params.w)), 2)]

    def exact_shapes(self, inputs: Sequence[Array], params: GeneratorParams) -> list[Shape]:
        if len(inputs) == 1:
            return self.reshape([inputs[0].shape], params)
        theta, size = inputs
        require_shape("theta", theta.shape, "N", 2, 3)
        lengths = _grid_lengths(size)
        if (images := size.item(0)) != len(theta):
            raise Cause.BAD_SHAPE.error(f"input size must start with {len(theta)}, the N of theta, but {images} came")
        return [(len(theta), *lengths, 2)]

    def compute(self, inputs: Sequence[Array], params: GeneratorParams) -> list[Array]:
        grid = new_output(self.exact_shapes(inputs, params)[0])
        if grid.size:
            vs, us = (_base_coordinates(length, params.align_corners) for length in grid.shape[1:3])
            flat = grid.reshape(-1)
            spread(
                len(flat) // 2,
                0.3,
                lambda first, last: _transform(inputs[0], vs, us, first, flat[2 * first : 2 * last]),
            )
        return [grid]


class AffineGridSampler(ImageOp[AffineSamplerParams]):
    name = "affine_grid_sampler"
    number = 41
    summary = "Warps images by affine transforms: torch's affine_grid and then grid_sample, without storing the grid."
    inputs = (
        _THETA,
        Input("size", INTEGERS, "(N, C, OH, OW), of which only the last two are read."),
        Input("x", PIXELS, "Images, [N, C, H, W]."),
    )
    outputs = (Output("y", "FP32 [N, C, OH, OW]."),)
    layout = ParamLayout(AffineSamplerParams, struct_size=28, zero_extends=True)
    notes = (
        "The result equals that of affine_grid_generator followed by grid_sampler. Each has its own align_corners.",
        "Only reshape reads generator.h and generator.w, and it needs both.",
        *SAMPLER_NOTES,
    )
    differences = ("Border and reflection padding work as in grid_sampler; the vendor's library ends the process.",)

    def reshape(self, shapes: Sequence[Shape], params: AffineSamplerParams) -> list[Shape]:
        theta, size, x = shapes
        _require_warpable(theta, x)
        require_size_entries(size, 4)
        lengths = positive_lengths("params generator.h and generator.w", (params.generator.h, params.generator.w))
        return [(*x[:2], *lengths)]

    def exact_shapes(self, inputs: Sequence[Array], params: AffineSamplerParams) -> list[Shape]:
        theta, size, x = inputs
        _require_warpable(theta.shape, x.shape)
        return [(*x.shape[:2], *_grid_lengths(size))]

    def compute(self, inputs: Sequence[Array], params: AffineSamplerParams) -> list[Array]:
        theta, _, x = inputs
        y = new_output(self.exact_shapes(inputs, params)[0])
        if y.size:
            vs, us = (_base_coordinates(length, params.generator.align_corners) for length in y.shape[2:])

            def points_at(first: int, count: int) -> Array:
                points = np.empty(2 * count, np.float32)
                _transform(theta, vs, us, first, points)
                return points

            sample_grid(x, points_at, params.sampler, y)
        return [y]


def _require_warpable(theta: Shape, x: Shape) -> None:
    require_shape("x", x, *"NCHW")
    require_shape("theta", theta, x[0], 2, 3)
    require_pixels(x, x[2:])
    require_addressable("x", x)


def _grid_lengths(size: Array) -> Shape:
    require_size_entries(size.shape, 4)
    return sizes_in("size", size.ravel()[2:], 2, minimum=1)


def _base_coordinates(length: int, aligned: bool) -> Array:
    return (np.arange(1.0 - length, length, 2) / max(length - aligned, 1)).astype(np.float32)


@kernel
def _transform(theta: Floats3, vs: Floats1, us: Floats1, first: int, points: Out[Floats1]) -> None:
    """Writes (x, y) pairs from point `first` on, counting through all grids."""
    line, start = divmod(first, len(us))
    image, row = divmod(line, len(vs))
    while len(points):
        run, matrix = us[start:][: len(points) // 2], theta[image]
        x_slope, x_of_row, x_shift = matrix[0, 0], matrix[0, 1] * vs[row], matrix[0, 2]
        y_slope, y_of_row, y_shift = matrix[1, 0], matrix[1, 1] * vs[row], matrix[1, 2]
        for i in range(len(run)):
            u = run[i]
            points[np.uint64(2 * i)] = x_slope * u + x_of_row + x_shift
            points[np.uint64(2 * i + 1)] = y_slope * u + y_of_row + y_shift
        points, start = points[2 * len(run) :], 0
        image, row = (image, row + 1) if row + 1 < len(vs) else (image + 1, 0)
