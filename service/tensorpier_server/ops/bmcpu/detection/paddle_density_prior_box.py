"""Prior boxes on a grid within each cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.decoding import edges, four_at, put_four
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import ANY_TYPE, FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class DensityPriorBoxParams:
    clip: Annotated[bool, Bool("Clamp all four values of a box to 0..1.", offset=0)] = False
    flatten_to_2d: Annotated[bool, Bool("Give the outputs the shape [H * W * P, 4].", offset=1)] = False
    offset: Annotated[float, Float32("Where a cell's centre lies, in steps from its corner.", offset=4)] = 0.5
    step_h: Annotated[float, Float32("The height of a cell in pixels; 0 derives it.", offset=8, minimum=0)] = 0.0
    step_w: Annotated[float, Float32("The width of a cell in pixels; 0 derives it.", offset=12, minimum=0)] = 0.0
    densities_size: Annotated[int | None, Int32("How many densities count; all by default.", offset=16)] = None
    densities: Annotated[
        tuple[int, ...],
        ListOf("For each size, the side of its grid.", offset=20, entry=Int32, count=10, length="densities_size"),
    ]

    def __post_init__(self) -> None:
        if min(self.densities, default=0) < 1:
            raise Cause.BAD_REQUEST.error(
                f"param densities must be 1 to 10 numbers of at least 1, but {list(self.densities)} came"
            )


class PaddleDensityPriorBox(OpDefinition[DensityPriorBoxParams]):
    name = "paddle_density_prior_box"
    number = 58
    summary = "Prior boxes on a square grid within each cell of a feature map, as Paddle's density_prior_box."
    inputs = (
        Input("feature", ANY_TYPE, "[N, C, H, W]. Only H and W are used."),
        Input("image", ANY_TYPE, "[N, C', Hi, Wi]. Only Hi and Wi are used."),
        Input("fixed_ratios", REALS, "[Nr]: ratios of width to height, all above 0."),
        Input("fixed_sizes", REALS, "[Ns]: sizes in pixels, one for each density."),
        Input("variances", REALS, "[4]."),
    )
    outputs = (
        Output("boxes", "FP32 [H, W, P, 4]: x1, y1, x2, y2, as fractions of the image."),
        Output("vars", "FP32, in the shape of boxes: variances in every row."),
    )
    layout = ParamLayout(DensityPriorBoxParams, struct_size=60)
    notes = (
        "P is Nr times the sum of the squared densities. A cell's priors go by size, ratio, grid row and grid column.",
        "If either step is 0, both are derived, as Wi / W and Hi / H.",
        "Even without clip, x1 and y1 are at least 0, and x2 and y2 at most 1.",
    )
    differences = (
        "Derived steps and cell centres keep their fractions, as in Paddle; the vendor's library truncates them.",
        "flatten_to_2d is honoured; the vendor's library ignores it.",
        "The datatypes of both outputs are reported; the vendor's library reports one.",
    )

    def reshape(self, shapes: Sequence[Shape], params: DensityPriorBoxParams) -> list[Shape]:
        feature, image, ratios, sizes, variances = shapes
        require_shape("feature", feature, "N", "C", "H", "W")
        require_shape("image", image, feature[0], "C'", "Hi", "Wi")
        require_shape("fixed_ratios", ratios, "Nr")
        require_shape("fixed_sizes", sizes, len(params.densities))
        require_shape("variances", variances, 4)
        height, width = feature[2:]
        priors = ratios[0] * sum(density**2 for density in params.densities)
        return [(height * width * priors, 4) if params.flatten_to_2d else (height, width, priors, 4)] * 2

    def dtype(self, dtypes: Sequence[DType], params: DensityPriorBoxParams) -> list[DType]:
        return [FP32, FP32]

    def compute(self, inputs: Sequence[Array], params: DensityPriorBoxParams) -> list[Array]:
        feature, image, ratios, sizes, variances = inputs
        if not (least_ratio := ratios.min(initial=np.inf)) > 0:
            raise Cause.BAD_REQUEST.error(f"input fixed_ratios must be above 0, but {least_ratio} came")
        boxes, repeated = map(new_output, self.reshape([array.shape for array in inputs], params))
        if boxes.size:
            height, width = feature.shape[2:]
            extents, steps = image.shape[:1:-1], (params.step_w, params.step_h)
            if not all(steps):
                steps = (extents[0] / width, extents[1] / height)
            # A prior's x depends on its column alone, and its y on its row.
            length = boxes.size // (height * width)
            across, down = np.zeros((width, length), FP32), np.zeros((height, length), FP32)
            span = np.floor((np.float32(steps[0]) + np.float32(steps[1])) / 2)
            cell = (sizes, ratios, np.array(params.densities, np.int64), span, params.offset, params.clip)
            for axis, table in enumerate((across, down)):
                _lay_out_axis(*cell, axis, steps[axis], extents[axis], table)
            results = (boxes.reshape(-1, length), repeated.reshape(-1))
            spread(
                height * width, 5 + length / 4, lambda *chunk: _fill_cells(across, down, variances, *results, *chunk)
            )
        return [boxes, repeated]


@kernel
def _lay_out_axis(
    sizes: Floats1,
    ratios: Floats1,
    densities: Longs1,
    span: Single,
    offset: Single,
    clip: bool,
    axis: int,
    step: float,
    extent: float,
    table: Out[Floats2],
) -> None:
    """Writes the two edges along one axis, 0 for x and 1 for y, of each prior at each step."""
    at = axis
    for size, density in enumerate(densities):
        gap = np.floor(span / density)
        for ratio in ratios:
            side = sizes[size] / np.sqrt(ratio) if axis else sizes[size] * np.sqrt(ratio)
            for place in range(density * density):
                shift = (offset * step - span / 2) + ((place // density if axis else place % density) + 0.5) * gap
                for position in range(len(table)):
                    low, high = edges((position * step + shift) / extent, side / extent)
                    table[position, at] = min(max(low, 0), 1 if clip else np.inf)
                    table[position, at + 2] = max(min(high, 1), 0 if clip else -np.inf)
                at += 4


@kernel
def _fill_cells(
    across: Floats2,
    down: Floats2,
    variances: Floats1,
    boxes: Out[Floats2],
    repeated: Out[Floats1],
    first: int,
    last: int,
) -> None:
    length = boxes.shape[1]
    for cell in range(first, last):
        row, column = divmod(cell, len(across))
        xs, ys, corners = across[column], down[row], boxes[cell]
        for at in range(length):
            corners[at] = xs[at] + ys[at]
    variance, copies = four_at(variances, 0), repeated[first * length : last * length]
    for prior in range(len(copies) // 4):
        put_four(copies, prior, variance)
