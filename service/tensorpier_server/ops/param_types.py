"""The types that a param can have: how each reads a caller's value, lies in a C struct and shows in a schema."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from tensorpier.protocol.documents import OpParam
from tensorpier.protocol.errors import quoted

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class ParamType(ABC):
    """`offset` is the param's place in the op's C struct. A param without one is an extra, given only by name."""

    summary: str
    offset: int | None = None

    type_name: ClassVar[str]
    packing: ClassVar[struct.Struct]

    @property
    @abstractmethod
    def expected(self) -> str:
        """The valid values, in words that follow "must be"."""

    @abstractmethod
    def convert(self, value: object) -> object | None:
        """The value as kernels get it, or None if it is not valid."""

    def describe(self, name: str, required: bool) -> OpParam:
        described = OpParam(name=name, summary=self.summary, type=self.type_name, required=required)
        if self.offset is not None:
            described["offset"] = self.offset
        return described


@dataclass(frozen=True, kw_only=True)
class Int32(ParamType):
    minimum: int = INT32_MIN
    maximum: int = INT32_MAX

    type_name = "int32"
    packing = struct.Struct("<i")

    @property
    def expected(self) -> str:
        return f"an integer from {self.minimum} to {self.maximum}"

    def convert(self, value: object) -> int | None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        return int(value) if self.minimum <= value <= self.maximum and value == int(value) else None

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        if self.minimum != INT32_MIN:
            described["minimum"] = self.minimum
        if self.maximum != INT32_MAX:
            described["maximum"] = self.maximum
        return described


class Float32(ParamType):
    """Rounded to float32, so that a param means the same by name as in a struct."""

    type_name = "float32"
    packing = struct.Struct("<f")
    expected = "a number that float32 can hold"

    def convert(self, value: object) -> float | None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        try:
            rounded: float = self.packing.unpack(self.packing.pack(float(value)))[0]
        except OverflowError:
            return None
        return None if math.isnan(rounded) else rounded


class Bool(ParamType):
    type_name = "bool"
    packing = struct.Struct("<?")
    expected = "true, false, 1 or 0"

    def convert(self, value: object) -> bool | None:
        return bool(value) if value in (0, 1) else None


@dataclass(frozen=True, kw_only=True)
class Choice(ParamType):
    """A C enum, given by number or by name. One whose numbers are 0 and 1 is also a flag, and takes true or false."""

    among: type[IntEnum]

    type_name = "int32"
    packing = struct.Struct("<i")

    @property
    def expected(self) -> str:
        return " or ".join(f"{member.value} ({member.name.lower()})" for member in self.among)

    def convert(self, value: object) -> IntEnum | None:
        if isinstance(value, str):
            return self.among.__members__.get(value.upper())
        if isinstance(value, bool) and set(self.among) != {0, 1}:
            return None
        return next((member for member in self.among if member == value), None)

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        described["choices"] = {member.name.lower(): member.value for member in self.among}
        return described


def shown(value: object) -> str:
    """A caller's JSON value, short enough to repeat in a message."""
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return quoted(value)
        case int() if value.bit_length() > 64:
            return f"an integer of {value.bit_length()} bits"
        case int() | float():
            return str(value)
        case _:
            return f"a {type(value).__name__}"
