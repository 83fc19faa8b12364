"""ReLU, its gradient, and softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape, resolve_axis
from tensorpier_server.ops.kernels.arguments import Floats1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.softmax import softmax
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, require_workspace


@dataclass(frozen=True, kw_only=True)
class ReluParams:
    negative_slope: Annotated[
        float, Float32("The factor where the input is negative. Also `slope`.", alias=("slope", "alpha"))
    ] = 0.0


class _Rectifier(DeviceOpDefinition[ReluParams]):
    """Scales its first input wherever its last one is negative."""

    layout = ParamLayout(ReluParams)
    notes = (
        "As in NNPACK, the input's sign bit decides, so -0.0 is negative and 0.0 is not. The slope always multiplies: "
        "with a slope of 0, -1 gives -0.0 and -inf gives NaN.",
    )

    def reshape(self, shapes: Sequence[Shape], params: ReluParams) -> list[Shape]:
        require_shape(self.inputs[0].name, shapes[0], *shapes[-1])
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: ReluParams) -> list[DType]:
        return [FP32]

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: ReluParams) -> list[Array]:
        y, slope = new_output(inputs[0].shape), np.float32(params.negative_slope)
        values, signs, out = (array.reshape(-1) for array in (inputs[0], inputs[-1], y))

        def rectify(first: int, last: int) -> None:
            _rectify(values[first:last], signs[first:last], slope, out[first:last])

        spread(y.size, 0.3, rectify)
        return [y]


class Relu(_Rectifier):
    name = "relu"
    summary = "A leaky ReLU: `x * negative_slope` where x is negative, and x elsewhere."
    inputs = (Input("x", REALS, "Any shape."),)
    outputs = (Output("y", "FP32, of x's shape."),)


class ReluGrad(_Rectifier):
    name = "relu_grad"
    summary = "The gradient of `relu`: `grad_output * negative_slope` where the input is negative, else grad_output."
    inputs = (Input("grad_output", REALS, "Of the input's shape."), Input("input", REALS, "What `relu` was given."))
    outputs = (Output("grad_input", "FP32, of the input's shape."),)


@dataclass(frozen=True, kw_only=True)
class SoftmaxParams:
    axis: Annotated[int, Int32("The axis of the channels. Also `dim`.", alias="dim")] = -1


class Softmax(DeviceOpDefinition[SoftmaxParams]):
    name = "softmax"
    summary = "A softmax over one axis, with each row's maximum subtracted first."
    inputs = (Input("x", REALS, "Any shape but a scalar's."),)
    outputs = (Output("y", "FP32, of x's shape."),)
    layout = ParamLayout(SoftmaxParams)
    notes = ("-inf gets 0. A row gives NaN throughout if it holds NaN or +inf, or nothing but -inf.",)

    def reshape(self, shapes: Sequence[Shape], params: SoftmaxParams) -> list[Shape]:
        resolve_axis("x", shapes[0], params.axis)
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: SoftmaxParams) -> list[DType]:
        return [FP32]

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: SoftmaxParams) -> list[Array]:
        y = new_output(inputs[0].shape)
        rows, target = (array.swapaxes(params.axis, -1) for array in (inputs[0], y))
        if target.flags.c_contiguous:
            softmax(rows, target)
        else:
            require_workspace(2 * y.nbytes)
            weights = np.empty(rows.shape, FP32)
            softmax(np.ascontiguousarray(rows), weights)
            target[...] = weights
        return [y]


@kernel
def _rectify(values: Floats1, signs: Floats1, slope: Single, out: Out[Floats1]) -> None:
    for i in range(len(out)):
        value = values[i]
        out[i] = value * slope if np.float32(signs[i]).view(np.int32) < 0 else value
