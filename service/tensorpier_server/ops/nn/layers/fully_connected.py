"""The fully connected layer."""

from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape, resolve_axis
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import ALTERNATIVE_HALF
from tensorpier_server.ops.nn.maths.products import spread_product
from tensorpier_server.ops.operands import FP32, NUMBERS, REALS, DType, Input, Output
from tensorpier_server.ops.params import NoParams, ParamLayout
from tensorpier_server.ops.run_context import new_output


class FullyConnected(DeviceOpDefinition[NoParams]):
    name = "fully_connected"
    summary = "A fully connected layer without a bias: `x @ w^T`."
    inputs = (
        Input("x", REALS, "[..., in]."),
        Input("w", NUMBERS, "[out, in]. Any type but FP32 is rounded or widened to that, a block at a time."),
    )
    outputs = (Output("y", "FP32 [..., out]."),)
    layout = ParamLayout(NoParams)
    notes = (
        "As in NNPACK, FP16 weights are read as ARM's alternative half, whose highest exponent holds ordinary numbers. "
        "Finite weights mean what they always do, but the bits of inf mean 65536, and those of NaN up to 131008.",
    )

    def reshape(self, shapes: Sequence[Shape], params: NoParams) -> list[Shape]:
        x, w = shapes
        require_shape("w", w, "out", x[resolve_axis("x", x, -1)])
        return [(*x[:-1], w[0])]

    def dtype(self, dtypes: Sequence[DType], params: NoParams) -> list[DType]:
        return [FP32]

    def cpu_kernel(self) -> str:
        return "BLAS on tiles; fused loops for a few rows"

    def compute(self, inputs: Sequence[Array], params: NoParams) -> list[Array]:
        x, w = inputs
        y = new_output(self.exact_shapes(inputs, params)[0])
        if y.size:
            out = y.reshape(1, -1, len(w))
            weights = w.view(ALTERNATIVE_HALF) if w.dtype == np.float16 else w
            spread_product(x.reshape(*out.shape[:2], x.shape[-1]), weights[None], True, out.__setitem__)
        return [y]
