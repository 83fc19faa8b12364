"""How the types that can be cast lie in their bits."""

from typing import NamedTuple

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.ops.operands import INTEGERS, Accepted


class FloatFormat(NamedTuple):
    """A code is a value's bits without the sign. Codes rise with the magnitude, and end in infinity and the NaNs."""

    width: int
    mantissa_bits: int
    has_infinity: bool = True

    @property
    def bias(self) -> int:
        return (1 << (self.width - self.mantissa_bits - 2)) - 1

    @property
    def code_mask(self) -> int:
        return (1 << (self.width - 1)) - 1

    @property
    def largest_code(self) -> int:
        """Of a finite value. The next code is infinity, or NaN where there is none."""
        return self.code_mask - (1 << self.mantissa_bits if self.has_infinity else 1)

    @property
    def nan_code(self) -> int:
        """The quiet one without a payload."""
        return self.largest_code + 1 + (1 << (self.mantissa_bits - 1) if self.has_infinity else 0)


class IntegerFormat(NamedTuple):
    width: int
    signed: bool

    @property
    def largest(self) -> int:
        return (1 << (self.width - self.signed)) - 1


SINGLE = FloatFormat(32, 23)
FORMATS: dict[ElementType, FloatFormat | IntegerFormat] = {
    ElementType.FP8E4M3: FloatFormat(8, 3, has_infinity=False),
    ElementType.FP8E5M2: FloatFormat(8, 2),
    ElementType.FP16: FloatFormat(16, 10),
    ElementType.BF16: FloatFormat(16, 7),
    ElementType.FP32: SINGLE,
    ElementType.FP64: FloatFormat(64, 52),
    **{
        element: IntegerFormat(np.iinfo(element.dtype).bits, signed=element.dtype.kind == "i")
        for element in ElementType
        if element in INTEGERS.elements
    },
}
FP8 = (ElementType.FP8E4M3, ElementType.FP8E5M2)
NUMBERS_AND_FP8 = Accepted("number or FP8", "floats or integers", frozenset(FORMATS))
