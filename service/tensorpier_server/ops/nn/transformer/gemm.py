"""The general matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import store, widened_tile
from tensorpier_server.ops.nn.maths.products import spread_product
from tensorpier_server.ops.nn.maths.tiles import Tile
from tensorpier_server.ops.nn.transformer.operands import FLOATS, ROUNDING_NOTE, common_type, require_batched
from tensorpier_server.ops.operands import DType, Input, Output
from tensorpier_server.ops.param_types import Float32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class GemmParams:
    alpha: Annotated[float, Float32("The factor of the product.")] = 1.0
    beta: Annotated[float | None, Float32("The factor of c: by default 1 if c is given. With 0, c is not read.")] = None

    def factor_of_c(self, input_count: int) -> float:
        return float(input_count == 3) if self.beta is None else self.beta


class Gemm(DeviceOpDefinition[GemmParams]):
    name = "gemm"
    summary = "Multiplies matrices: `alpha * a @ b + beta * c`."
    inputs = (
        Input("a", FLOATS, "[M, K] or [B, M, K]."),
        Input("b", FLOATS, "[K, N] or [B, K, N]. In a or b, a batch of 1 or none broadcasts."),
        Input("c", FLOATS, "Of the result's shape. It is needed unless beta is 0.", optional=True),
    )
    outputs = (Output("y", "[M, N], or [B, M, N] if a or b has a batch."),)
    layout = ParamLayout(GemmParams)
    notes = (ROUNDING_NOTE,)
    differences = ("The result is a new tensor, and c stays as it was; InfiniCore writes into c.",)

    def reshape(self, shapes: Sequence[Shape], params: GemmParams) -> list[Shape]:
        a, b, *c = shapes
        require_batched("a", a, "M", "K")
        require_batched("b", b, "K", "N")
        if a[-1] != b[-2]:
            raise Cause.BAD_SHAPE.error(f"input a {list(a)} must have as many columns as b {list(b)} has rows")
        batches = {a[:-2], b[:-2]} - {(), (1,)}
        if len(batches) > 1:
            raise Cause.BAD_SHAPE.error(f"inputs a {list(a)} and b {list(b)} must have one batch size, or one of 1")
        y = (*(batches.pop() if batches else max(a[:-2], b[:-2])), a[-2], b[-1])
        if c:
            require_shape("c", c[0], *y)
        elif params.beta:
            raise Cause.BAD_REQUEST.error(f"param beta is {params.beta:g}, so input c is needed")
        return [y]

    def dtype(self, dtypes: Sequence[DType], params: GemmParams) -> list[DType]:
        return [common_type(self.inputs, dtypes)]

    def cpu_kernel(self) -> str:
        return "BLAS on tiles; fused loops for a few rows"

    def compute(self, inputs: Sequence[Array], params: GemmParams) -> list[Array]:
        y = new_output(self.exact_shapes(inputs, params)[0], *self.dtype([inputs[0].dtype], params))
        a, b, *c, out = (array if array.ndim == 3 else array[None] for array in (*inputs, y))
        beta = params.factor_of_c(len(inputs))

        def finish(tile: Tile, values: Array) -> None:
            if params.alpha != 1:
                values *= params.alpha
            if beta:
                values += beta * widened_tile(c[0], tile)
            store(values, out[tile])

        if y.size:
            spread_product(a, b, False, finish)
        return [y]
