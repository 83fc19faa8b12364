"""Pooling to a given output size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.sampling.image_op import (
    ImageOp,
    positive_lengths,
    require_pixels,
    require_size_entries,
)
from tensorpier_server.ops.bmcpu.sampling.windows import write_maxima, write_means
from tensorpier_server.ops.checks import require_shape, sizes_in
from tensorpier_server.ops.operands import INTEGERS, PIXELS, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_INDEXED_PIXELS = 2**24

_PLANE_INPUTS = (
    Input("x", PIXELS, "Images, [N, C, H, W]."),
    Input("size", INTEGERS, "(OH, OW), which overrides the param output_shape.", optional=True),
)
_WINDOW_NOTES = (
    "On an axis of I pixels and O cells, cell o covers the pixels from floor(o*I/O) up to but not including "
    "ceil((o+1)*I/O). Windows may overlap, and O may exceed I.",
    "With a size input, reshape answers with the larger of each input length and its output_shape entry.",
)


@dataclass(frozen=True, kw_only=True)
class PoolParams:
    output_shape: Annotated[
        tuple[int, ...],
        ListOf(
            "The output length of each pooled axis, or one number for all. Required without a size input.",
            offset=0,
            count=3,
            entry=Int32,
            one_for_all=True,
        ),
    ] = (0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class MaxPoolParams(PoolParams):
    return_indices: Annotated[bool, Bool("Also return where each maximum lies.")] = False


Params = TypeVar("Params", bound=PoolParams)


class _AdaptivePool(ImageOp[Params]):
    pooled_axes = "HW"

    def reshape(self, shapes: Sequence[Shape], params: Params) -> list[Shape]:
        x, rank = shapes[0], len(self.pooled_axes)
        require_shape("x", x, "N", "C", *self.pooled_axes)
        require_pixels(x, x[2:])
        if len(shapes) == 1:
            lengths = positive_lengths("param output_shape", params.output_shape[:rank])
        else:
            require_size_entries(shapes[1], rank)
            lengths = tuple(map(max, x[2:], params.output_shape))
        return [(*x[:2], *lengths)] * len(self.output_names(len(shapes), params))

    def exact_shapes(self, inputs: Sequence[Array], params: Params) -> list[Shape]:
        bounds = self.reshape([array.shape for array in inputs], params)
        if len(inputs) == 1:
            return bounds
        lengths = sizes_in("size", inputs[1], len(self.pooled_axes), minimum=1)
        return [(*bound[:2], *lengths) for bound in bounds]


class AdaptiveAveragePool(_AdaptivePool[PoolParams]):
    name = "adaptive_average_pool"
    number = 15
    summary = "Averages each plane down or up to a given size, as torch.nn.AdaptiveAvgPool2d does."
    inputs = _PLANE_INPUTS
    outputs = (Output("y", "FP32 [N, C, OH, OW], the mean of each window."),)
    layout = ParamLayout(PoolParams, struct_size=12, zero_extends=True)
    notes = _WINDOW_NOTES

    def compute(self, inputs: Sequence[Array], params: PoolParams) -> list[Array]:
        means = new_output(self.exact_shapes(inputs, params)[0])
        if means.size:
            write_means(inputs[0], means)
        return [means]


class AdaptiveAveragePool3d(AdaptiveAveragePool):
    name = "adaptive_average_pool_3d"
    number = 55
    summary = "Averages each volume down or up to a given size, as torch.nn.AdaptiveAvgPool3d does."
    inputs = (
        Input("x", PIXELS, "Volumes, [N, C, D, H, W]."),
        Input("size", INTEGERS, "(OD, OH, OW), which overrides the param output_shape.", optional=True),
    )
    outputs = (Output("y", "FP32 [N, C, OD, OH, OW], the mean of each window."),)
    pooled_axes = "DHW"


class AdaptiveMaxPool(_AdaptivePool[MaxPoolParams]):
    name = "adaptive_max_pool"
    number = 16
    summary = "Pools each plane to a given size by its maxima, as torch.nn.AdaptiveMaxPool2d does."
    inputs = _PLANE_INPUTS
    outputs = (
        Output("values", "FP32 [N, C, OH, OW], the maximum of each window."),
        Output("indices", "FP32 [N, C, OH, OW]: h*W + w of each maximum within its plane.", optional=True),
    )
    layout = ParamLayout(MaxPoolParams, struct_size=12, zero_extends=True)
    notes = (
        *_WINDOW_NOTES,
        "Of equal maxima, the one with the smallest index wins. The result for a window that holds NaN is unspecified.",
        "Indices are refused for planes of more than 2**24 pixels, where FP32 could not hold them exactly.",
    )
    differences = (
        "Values and indices are laid out as in PyTorch; the vendor's library scrambles both when it returns indices.",
        "A maximum in a window's first pixel gets that pixel's index; the vendor's library gives it 0.",
        "reshape and dtype cover the indices too; the vendor's library leaves them out.",
    )

    def output_names(self, input_count: int, params: MaxPoolParams) -> list[str]:
        return ["values", "indices"] if params.return_indices else ["values"]

    def reshape(self, shapes: Sequence[Shape], params: MaxPoolParams) -> list[Shape]:
        bounds = super().reshape(shapes, params)
        height, width = shapes[0][2:]
        if params.return_indices and height * width > _MOST_INDEXED_PIXELS:
            raise Cause.BAD_SHAPE.error(
                f"input x has planes of {height} x {width} pixels, but with return_indices the limit is "
                f"{_MOST_INDEXED_PIXELS}, beyond which FP32 indices are not exact"
            )
        return bounds

    def compute(self, inputs: Sequence[Array], params: MaxPoolParams) -> list[Array]:
        outputs = [new_output(shape) for shape in self.exact_shapes(inputs, params)]
        if outputs[0].size:
            write_maxima(inputs[0], outputs)
        return outputs
