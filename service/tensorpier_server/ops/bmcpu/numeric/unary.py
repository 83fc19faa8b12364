"""Functions of each element."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, NUMBERS, DType, Input, Output, to_float32
from tensorpier_server.ops.param_types import Choice
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

# Pi in two parts, of which the first times any count of half turns below the limit is exact.
_PI_HIGH = round(math.pi * 2**27) / 2**27
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_REDUCIBLE_BELOW = np.float32(2**24)
# Added to a float64, this rounds it to a whole number and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**52
# (sin(r) - r) / r**3 as a polynomial in r**2, fitted for r within a quarter turn so that cos(0) is exactly 1.
_SINE_SERIES = tuple(map(np.float32, (-0.1666666, 0.008333064, -0.0001980935, 2.6052908e-06)))
_BLOCK = 512


class Function(IntEnum):
    SIN = SINE = 0
    COS = COSINE = 1
    IS_FINITE = ISFINITE = 2
    CEIL = CEILING = 3
    FLOOR = 4
    ROUND = 5


@dataclass(frozen=True, kw_only=True)
class UnaryParams:
    unary_op: Annotated[Function, Choice("The function to apply.", offset=0, among=Function)]


class Unary(OpDefinition[UnaryParams]):
    name = "unary"
    number = 23
    summary = "Applies a function to each element, as TensorFlow's Sin, Cos, IsFinite, Ceil, Floor and Round do."
    inputs = (Input("x", NUMBERS, "Numbers of any shape; angles are in radians."),)
    outputs = (Output("output", "FP32, in the shape of x."),)
    layout = ParamLayout(UnaryParams, struct_size=4, zero_extends=True)
    notes = (
        "round takes halves away from zero, where TensorFlow, PyTorch and numpy take them to the even number.",
        "is_finite gives 1.0 or 0.0. The sine and cosine of NaN and infinities are NaN; the others pass them through.",
        "FP64 and wide integers are worked on in FP64. A result beyond the range of FP32 is refused.",
    )

    def reshape(self, shapes: Sequence[Shape], params: UnaryParams) -> list[Shape]:
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: UnaryParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: UnaryParams) -> list[Array]:
        output = new_output(inputs[0].shape)
        x, y = inputs[0].ravel(), output.ravel()

        def apply(first: int, last: int) -> None:
            if np.can_cast(x.dtype, FP32):
                _FUNCTIONS[params.unary_op](x[first:last].astype(FP32, copy=False), y[first:last])
            else:
                y[first:last] = to_float32("input x", _WIDE_FUNCTIONS[params.unary_op](x[first:last].astype(float)))

        spread(x.size, 0.3 if x.dtype == FP32 else 5, apply)
        return [output]


def _wave(x: Array, y: Array, phase: float, exactly: np.ufunc) -> None:
    if _shifted_sine(x, phase, y):
        far = ~(np.abs(x) < _REDUCIBLE_BELOW)
        y[far] = exactly(x[far], dtype=np.float64)


@kernel
def _shifted_sine(x: Floats1, phase: float, y: Out[Floats1]) -> bool:
    """sin(x + phase * pi). Returns whether some x was too large for it."""
    too_large = np.int32(0)
    # The processor overlaps the steps of two short loops better than those of one long one.
    for start in range(0, len(x), _BLOCK):
        angles, results = x[start : start + _BLOCK], y[start : start + _BLOCK]
        for position in range(len(angles)):
            too_large = np.int32(too_large | (abs(angles[position]) >= _REDUCIBLE_BELOW))
            results[position] = _reduced(np.float64(angles[position]), phase)
        for position in range(len(results)):
            results[position] = _small_sine(results[position])
    return bool(too_large)


@routine
def _reduced(angle: float, phase: float) -> Single:
    """The angle within a quarter turn of 0 that has the sine of angle + phase * pi."""
    rounded = angle * (1 / math.pi) + phase + _ROUNDER
    half_turns = rounded - _ROUNDER - phase
    rest = np.float64(angle - half_turns * _PI_HIGH - half_turns * _PI_LOW)
    sign_if_odd = np.float64(rounded).view(np.int64) << 63
    return np.float32(np.int64(rest.view(np.int64) ^ sign_if_odd).view(np.float64))


@routine
def _small_sine(angle: Single) -> Single:
    square = angle * angle
    series = _SINE_SERIES[0] + square * (_SINE_SERIES[1] + square * (_SINE_SERIES[2] + square * _SINE_SERIES[3]))
    sine = angle + angle * square * series
    return np.copysign(np.float32(1) if abs(sine) > np.float32(1) else sine, angle)


@kernel
def _round(x: Floats1, y: Out[Floats1]) -> None:
    for position in range(len(x)):
        y[position] = round_away(x[position])


_FUNCTIONS: dict[Function, Callable[[Array, Array], object]] = {
    Function.SIN: lambda x, y: _wave(x, y, 0.0, np.sin),
    Function.COS: lambda x, y: _wave(x, y, 0.5, np.cos),
    Function.IS_FINITE: np.isfinite,
    Function.CEIL: np.ceil,
    Function.FLOOR: np.floor,
    Function.ROUND: _round,
}
_WIDE_FUNCTIONS: dict[Function, Callable[[Array], Array]] = {
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.IS_FINITE: np.isfinite,
    Function.CEIL: np.ceil,
    Function.FLOOR: np.floor,
    Function.ROUND: lambda x: np.trunc(x + np.copysign(np.nextafter(0.5, 0), x)),
}
