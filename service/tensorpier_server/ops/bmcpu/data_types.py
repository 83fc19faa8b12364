"""The vendor's codes for element types, which some params hold."""

from enum import IntEnum

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.ops.operands import NUMBERS, DType


class DataType(IntEnum):
    FLOAT32 = FP32 = 0
    FLOAT16 = FP16 = 1
    INT8 = 2
    UINT8 = 3
    INT16 = 4
    UINT16 = 5
    INT32 = 6
    UINT32 = 7
    BFLOAT16 = BF16 = 8


def kind_of(dtype: DType) -> DataType | None:
    """FLOAT32 for any float and INT32 for any integer: a struct has no code for numpy's own defaults."""
    if dtype.kind in "iu":
        return DataType.INT32
    return DataType.FLOAT32 if ElementType.of(dtype) in NUMBERS.elements else None
