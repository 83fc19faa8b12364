"""Normalisation by the root mean square."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Out
from tensorpier_server.ops.kernels.kernel import routine, summing_kernel
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import by_rows, widened
from tensorpier_server.ops.nn.maths.softmax import RUN
from tensorpier_server.ops.nn.transformer.operands import FLOATS, ROUNDING_NOTE, common_type, require_batched
from tensorpier_server.ops.operands import FP32, DType, Input, Output
from tensorpier_server.ops.param_types import Float32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_WEIGHTS = Input("w", FLOATS, "[D]. Any of these types beside FP16 or BF16 data, and FP32 beside FP32.")


@dataclass(frozen=True, kw_only=True)
class NormParams:
    epsilon: Annotated[float, Float32("Added to the mean square. Also `eps`.", minimum=0, alias="eps")] = 1e-5


class _Norm(DeviceOpDefinition[NormParams]):
    """Its last input is the weights, and it has an output for each of the others."""

    layout = ParamLayout(NormParams)

    def reshape(self, shapes: Sequence[Shape], params: NormParams) -> list[Shape]:
        *data, w = shapes
        require_batched(self.inputs[0].name, data[0], "N", "D")
        for declared, shape in zip(self.inputs, data, strict=False):
            require_shape(declared.name, shape, *data[0])
        require_shape("w", w, data[0][-1])
        return data

    def dtype(self, dtypes: Sequence[DType], params: NormParams) -> list[DType]:
        result = common_type(self.inputs, dtypes[:-1])
        if result == FP32:
            common_type(self.inputs, dtypes)
        return [result] * len(self.outputs)

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: NormParams) -> list[Array]:
        *data, w = inputs
        outputs = [new_output(data[0].shape, dtype) for dtype in self.dtype([each.dtype for each in inputs], params)]
        weights, normalise = widened(w), _normalise if len(data) == 1 else _add_and_normalise
        by_rows(lambda _, *rows: normalise(weights, params.epsilon, *rows), len(w), 0.4 * len(data), data, outputs)
        return outputs


class RmsNorm(_Norm):
    name = "rms_norm"
    summary = "Scales each row to a root mean square of 1, and then by weights: `x * w / sqrt(mean(x^2) + epsilon)`."
    inputs = (Input("x", FLOATS, "[N, D] or [B, N, D]."), _WEIGHTS)
    outputs = (Output("y", "As x."),)
    notes = (ROUNDING_NOTE,)


class AddRmsNorm(_Norm):
    name = "add_rms_norm"
    summary = "Adds a residual, and returns the sum's `rms_norm` and the sum."
    inputs = (Input("a", FLOATS, "[N, D] or [B, N, D]."), Input("b", FLOATS, "As a."), _WEIGHTS)
    outputs = (Output("y", "As a: the normalised sum."), Output("sum", "As a: a + b."))
    notes = (ROUNDING_NOTE, "y comes from the sum in FP32, before that is rounded.")


@summing_kernel
def _normalise(w: Floats1, epsilon: float, x: Floats2, y: Out[Floats2]) -> None:
    for row in range(len(x)):
        _normalise_row(x[row], w, epsilon, y[row])


@summing_kernel
def _add_and_normalise(w: Floats1, epsilon: float, a: Floats2, b: Floats2, y: Out[Floats2], sums: Out[Floats2]) -> None:
    for row in range(len(a)):
        for i in range(len(w)):
            sums[row, i] = a[row, i] + b[row, i]
        _normalise_row(sums[row], w, epsilon, y[row])


@routine
def _normalise_row(x: Array, w: Array, epsilon: float, y: Array) -> None:
    total = np.float64(0)
    for start in range(0, len(x), RUN):
        subtotal = np.float32(0)
        for i in range(np.uint64(start), np.uint64(min(start + RUN, len(x)))):
            subtotal += x[i] * x[i]
        total += subtotal
    scale = np.float32(1 / np.sqrt(total / len(x) + epsilon))
    for i in range(len(x)):
        y[i] = x[i] * scale * w[i]
