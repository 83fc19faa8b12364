"""Integer division, as C does it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import zip_longest
from typing import Annotated

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.data_types import DataType, kind_of
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Ints1, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, INT32, NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import INT32_MAX, INT32_MIN, Choice
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_WIDE_TYPES = (np.dtype(np.int64), np.dtype(np.float64))


class Wanted(IntEnum):
    MOD = REM = REMAINDER = 0
    DIV = QUOTIENT = 1


@dataclass(frozen=True, kw_only=True)
class BinaryParams:
    op: Annotated[Wanted, Choice("The remainder (mod) or the quotient (div).", offset=0, among=Wanted)]
    dtype: Annotated[
        DataType | None,
        Choice(
            "If given, both inputs must be floats (float32) or both integers (int32).",
            offset=4,
            among=DataType,
            only=(DataType.FP32, DataType.INT32),
        ),
    ] = None


class Binary(OpDefinition[BinaryParams]):
    name = "binary"
    number = 30
    summary = "The integer remainder or quotient of each pair of elements, as C's % and / give."
    inputs = (
        Input("a", NUMBERS, "The dividends, of any shape."),
        Input("b", NUMBERS, "The divisors, of a shape that broadcasts with that of a."),
    )
    outputs = (
        Output(
            "output",
            "The broadcast shape; INT64 or FP64 if both inputs are that, else INT32 if both are integers, else FP32.",
        ),
    )
    layout = ParamLayout(BinaryParams, struct_size=8, zero_extends=True)
    notes = (
        "Floats too are first truncated toward zero to 32-bit integers: 7.9 and 2.5 give quotient 3 and remainder 1.",
        "The quotient is truncated toward zero, and the remainder has the sign of a: -7 and 2 give -3 and -1.",
        "Refused are NaN, a number outside the range of INT32, a divisor that truncates to 0, and -2147483648 with -1.",
        "The inputs may differ in datatype, but FP32 with INT32 is refused.",
        "A result beyond 16777216 is rounded if the output is FP32.",
    )
    differences = (
        "A divisor of 0 is refused; it ends the process of the vendor's library.",
        "A dtype other than float32 and int32 is refused; the vendor's library reports success and writes nothing.",
        "Shapes broadcast by numpy's rules; the vendor's library checks none, and makes 1 of the sizes 0 and 1.",
    )

    def reshape(self, shapes: Sequence[Shape], params: BinaryParams) -> list[Shape]:
        a, b = shapes
        pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
        if any(left != right and 1 not in (left, right) for left, right in pairs):
            raise Cause.BAD_SHAPE.error(f"inputs a and b must broadcast together, but {list(a)} and {list(b)} came")
        return [tuple(right if left == 1 else left for left, right in reversed(pairs))]

    def dtype(self, dtypes: Sequence[DType], params: BinaryParams) -> list[DType]:
        a, b = dtypes
        if {a, b} == {FP32, INT32}:
            raise Cause.BAD_DTYPE.error("inputs a and b must be both FP32 or both INT32, but one of each came")
        codes = list(map(kind_of, dtypes))
        for name, dtype, code in zip("ab", dtypes, codes, strict=True):
            if params.dtype is not None and params.dtype is not code:
                due = "integers" if params.dtype is DataType.INT32 else "floats"
                raise Cause.BAD_DTYPE.error(
                    f"param dtype says that input {name} holds {due}, but {ElementType.of(dtype).name} came"
                )
        if a == b and a in _WIDE_TYPES:
            return [a]
        return [FP32 if DataType.FP32 in codes else INT32]

    def compute(self, inputs: Sequence[Array], params: BinaryParams) -> list[Array]:
        [shape], [dtype] = (
            self.reshape([x.shape for x in inputs], params),
            self.dtype([x.dtype for x in inputs], params),
        )
        output = new_output(shape, dtype)
        a, b = map(_truncated, "ab", inputs)
        if np.count_nonzero(b) < b.size:
            raise Cause.BAD_REQUEST.error("input b must not hold 0, or a float that truncates to 0")
        if output.size:
            _divide_into(output.ravel(), _flat(a, shape), b.ravel() if b.size == 1 else _flat(b, shape), params.op)
        return [output]


def _truncated(name: str, operand: Array) -> Array:
    if operand.size and not np.can_cast(operand.dtype, INT32):
        for extreme in (operand.min().item(), operand.max().item()):
            if not INT32_MIN - 1 < extreme < INT32_MAX + 1:
                raise Cause.BAD_REQUEST.error(
                    f"input {name} must hold numbers from {INT32_MIN} to {INT32_MAX}, but {extreme} came"
                )
    return operand.astype(INT32, copy=False)


def _flat(operand: Array, shape: Shape) -> Array:
    return (operand if operand.shape == shape else np.broadcast_to(operand, shape)).ravel()


def _divide_into(output: Array, a: Array, b: Array, wanted: Wanted) -> None:
    def divide(first: int, last: int) -> None:
        results = output[first:last] if output.dtype == INT32 else np.empty(last - first, INT32)
        if _divide(a[first:last], b if len(b) == 1 else b[first:last], wanted is Wanted.REMAINDER, results):
            raise Cause.BAD_REQUEST.error(f"inputs a and b pair {INT32_MIN} with -1, whose quotient is beyond INT32")
        if output.dtype != INT32:
            output[first:last] = results

    spread(len(output), 0.4, divide)


@kernel
def _divide(a: Ints1, b: Ints1, remainder: bool, results: Out[Ints1]) -> bool:
    """`b` is as long as `a`, or one divisor for all. Returns whether a quotient overflowed."""
    overflowed, only = np.int32(0), b[0]
    for position in range(len(a)):
        dividend, divisor = a[position], only if len(b) == 1 else b[position]
        overflowed = np.int32(overflowed | ((dividend == INT32_MIN) & (divisor == -1)))
        # Dividing in float64 is exact enough for all of int32. Unlike integer division, it vectorizes and never traps.
        quotient = np.int32(min(np.float64(dividend) / np.float64(divisor), np.float64(INT32_MAX)))
        results[position] = dividend - quotient * divisor if remainder else quotient
    return bool(overflowed)
