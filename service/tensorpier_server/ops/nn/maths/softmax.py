"""The softmax of rows."""

from functools import partial

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.scalars import exp
from tensorpier_server.ops.kernels.arguments import Floats2, Out, Single
from tensorpier_server.ops.kernels.kernel import routine, summing_kernel
from tensorpier_server.ops.nn.maths.precision import by_rows

SOFTMAX_NANOSECONDS = 1.0
# Runs of this length add up well enough in FP32. A whole long row would drift.
RUN = 1024
_LOWEST_EXPONENT = np.float32(-87)


def softmax(x: Array, y: Array, causal_rows: int = 1, scale: float = 1) -> None:
    """Writes that of `x * scale` along the last axis, for a positive scale.

    Of every `causal_rows` rows, the last sees all columns, and each earlier one sees one fewer. So there
    must be that many columns.
    """
    by_rows(partial(_softmax, causal_rows, np.float32(scale)), x.shape[-1], SOFTMAX_NANOSECONDS, [x], [y])


@summing_kernel
def _softmax(period: int, scale: Single, first_row: int, x: Floats2, y: Out[Floats2]) -> None:
    for row in range(len(x)):
        seen = x.shape[1] - period + 1 + (first_row + row) % period
        values, weights, hidden = x[row, :seen], y[row, :seen], y[row, seen:]
        largest, total = _maximum(values), np.float64(0)
        for start in range(0, seen, RUN):
            subtotal = np.float32(0)
            for i in range(np.uint64(start), np.uint64(min(start + RUN, seen))):
                weight = _weight((values[i] - largest) * scale)
                weights[i] = weight
                subtotal += weight
            total += subtotal
        share = np.float32(1 / total)
        for i in range(len(weights)):
            weights[i] *= share
        for i in range(len(hidden)):
            hidden[i] = 0


@routine
def _weight(exponent: Single) -> Single:
    """What would be subnormal is 0. An underflow takes a CPU a hundred cycles, and masked rows are full of them."""
    negligible = exponent < _LOWEST_EXPONENT
    return exp(np.float32(0) if negligible else exponent) - np.float32(negligible)


@routine
def _maximum(values: Array) -> Single:
    """The compiler vectorizes a maximum of integers, but not one of floats."""
    largest = np.int32(-(2**31))
    for i in range(len(values)):
        largest = max(largest, _reordered(np.float32(values[i]).view(np.int32)))
    return np.int32(_reordered(largest)).view(np.float32)


@routine
def _reordered(bits: np.int32) -> np.int32:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))
