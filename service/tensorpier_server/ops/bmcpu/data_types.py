"""The vendor's codes for element types, which some params hold."""

from enum import IntEnum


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
