"""The element types that cross the wire, and how ODLA, InfiniCore and numpy each know them."""

from enum import Enum, IntEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tensorpier.protocol.errors import Cause, quoted


class OdlaElementType(IntEnum):
    """ODLA's element types, with its numbers."""

    INT8 = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    UINT8 = 4
    UINT16 = 5
    UINT32 = 6
    UINT64 = 7
    QINT8 = 8
    QINT16 = 9
    QINT32 = 10
    QINT64 = 11
    QUINT8 = 12
    QUINT16 = 13
    QUINT32 = 14
    QUINT64 = 15
    FLOAT16 = 16
    BFLOAT16 = 17
    FLOAT32 = 18
    FLOAT64 = 19
    BOOL = 20
    STRING = 21


class InfiniDtype(IntEnum):
    """InfiniCore's element types, with its numbers."""

    INVALID = 0
    BYTE = 1
    BOOL = 2
    I8 = 3
    I16 = 4
    I32 = 5
    I64 = 6
    U8 = 7
    U16 = 8
    U32 = 9
    U64 = 10
    F8 = 11
    F16 = 12
    F32 = 13
    F64 = 14
    C16 = 15
    C32 = 16
    C64 = 17
    C128 = 18
    BF16 = 19


_Odla, _Infini = OdlaElementType, InfiniDtype
_FP8 = ml_dtypes.float8_e4m3fn


class ElementType(Enum):
    """A tensor's element type. Its name is the `datatype` on the wire.

    Types that numpy lacks are structured dtypes, so that an array keeps both its bits and its type:
    `int8_array.view(ElementType.QINT8.dtype)`.
    """

    BOOL = (np.bool_, None, _Infini.BOOL, True)
    INT8 = (np.int8, _Odla.INT8, _Infini.I8, True)
    INT16 = (np.int16, _Odla.INT16, _Infini.I16, True)
    INT32 = (np.int32, _Odla.INT32, _Infini.I32, True)
    INT64 = (np.int64, _Odla.INT64, _Infini.I64, True)
    UINT8 = (np.uint8, _Odla.UINT8, _Infini.U8, True)
    UINT16 = (np.uint16, _Odla.UINT16, _Infini.U16, True)
    UINT32 = (np.uint32, _Odla.UINT32, _Infini.U32, True)
    UINT64 = (np.uint64, _Odla.UINT64, _Infini.U64, True)
    FP16 = (np.float16, _Odla.FLOAT16, _Infini.F16, True)
    BF16 = (ml_dtypes.bfloat16, _Odla.BFLOAT16, _Infini.BF16, True)
    FP32 = (np.float32, _Odla.FLOAT32, _Infini.F32, True)
    FP64 = (np.float64, _Odla.FLOAT64, _Infini.F64, True)
    BYTES = (np.object_, _Odla.STRING, None, True)
    QINT8 = ([("qint8", "i1")], _Odla.QINT8, None, False)
    QINT16 = ([("qint16", "i2")], _Odla.QINT16, None, False)
    QINT32 = ([("qint32", "i4")], _Odla.QINT32, None, False)
    QINT64 = ([("qint64", "i8")], _Odla.QINT64, None, False)
    QUINT8 = ([("quint8", "u1")], _Odla.QUINT8, None, False)
    QUINT16 = ([("quint16", "u2")], _Odla.QUINT16, None, False)
    QUINT32 = ([("quint32", "u4")], _Odla.QUINT32, None, False)
    QUINT64 = ([("quint64", "u8")], _Odla.QUINT64, None, False)
    BOOL32 = ([("bool32", "u4")], _Odla.BOOL, None, False)  # odla_bool is four bytes wide
    RAW8 = ([("raw8", "u1")], None, _Infini.BYTE, False)
    FP8E4M3 = (_FP8, None, _Infini.F8, False)
    FP8E5M2 = (ml_dtypes.float8_e5m2, None, None, False)
    COMPLEX16 = ([("real", _FP8), ("imag", _FP8)], None, _Infini.C16, False)
    COMPLEX32 = ([("real", "f2"), ("imag", "f2")], None, _Infini.C32, False)
    COMPLEX64 = (np.complex64, None, _Infini.C64, False)
    COMPLEX128 = (np.complex128, None, _Infini.C128, False)

    def __init__(
        self, dtype: DTypeLike, odla: OdlaElementType | None, infini: InfiniDtype | None, in_open_protocol: bool
    ) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.odla = odla
        self.infini = infini
        self.in_open_protocol = in_open_protocol

    @staticmethod
    def named(name: str) -> "ElementType":
        """The type with this wire name, ODLA name (`ODLA_FLOAT32`) or InfiniCore name (`INFINI_DTYPE_F32`)."""
        found = _BY_NAME.get(name.upper())
        if found is None:
            known = ", ".join(ElementType.__members__)
            raise Cause.BAD_DTYPE.error(f"unknown datatype {quoted(name)}; the datatypes are {known}")
        return found

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "ElementType":
        """The type that holds this numpy dtype."""
        found = _BY_DTYPE.get(dtype)
        if found is not None:
            return found
        if dtype.kind in "SUT":
            return ElementType.BYTES
        if not dtype.isnative:
            return ElementType.of(dtype.newbyteorder("="))
        raise Cause.BAD_DTYPE.error(f"no tensor datatype holds numpy's {dtype}")


_BY_DTYPE = {element.dtype: element for element in ElementType}
_BY_NAME = {
    **ElementType.__members__,
    **{f"ODLA_{element.odla.name}": element for element in ElementType if element.odla is not None},
    **{f"INFINI_DTYPE_{element.infini.name}": element for element in ElementType if element.infini is not None},
}
