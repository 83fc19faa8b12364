"""The types that a param can have: how each reads a caller's value, lies in a C struct and shows in a schema."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any

from tensorpier.protocol.documents import OpParam
from tensorpier.protocol.errors import quoted

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
_NOT_JSON_NUMBERS = ("infinity", "-infinity", "inf", "-inf", "nan")


@dataclass(frozen=True)
class ParamType(ABC):
    """`offset` is the param's place in the op's C struct. A param without one is an extra, given only by name."""

    summary: str
    offset: int | None = None
    _: KW_ONLY
    alias: str | tuple[str, ...] = ()

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.alias,) if isinstance(self.alias, str) else self.alias

    @property
    @abstractmethod
    def type_name(self) -> str: ...

    @property
    @abstractmethod
    def packing(self) -> str:
        """Its format for the `struct` module."""

    @property
    @abstractmethod
    def expected(self) -> str:
        """The valid values, in words that follow "must be"."""

    @abstractmethod
    def convert(self, value: object) -> Any:
        """The value as kernels get it, or None if it is not valid."""

    def unpack(self, whole: bytes, offset: int) -> object:
        return struct.unpack_from(f"<{self.packing}", whole, offset)[0]

    def describe(self, name: str, required: bool) -> OpParam:
        return OpParam(name=name, summary=self.summary, type=self.type_name, required=required)


@dataclass(frozen=True, kw_only=True)
class Int32(ParamType):
    minimum: int = INT32_MIN
    maximum: int = INT32_MAX

    type_name = "int32"
    packing = "i"

    @property
    def expected(self) -> str:
        return f"an integer from {self.minimum} to {self.maximum}"

    def convert(self, value: object) -> int | None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        return int(value) if self.minimum <= value <= self.maximum and value == int(value) else None

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        if self.minimum != type(self).minimum:
            described["minimum"] = self.minimum
        if self.maximum != type(self).maximum:
            described["maximum"] = self.maximum
        return described


@dataclass(frozen=True, kw_only=True)
class Int64(Int32):
    minimum: int = -(2**63)
    maximum: int = 2**63 - 1

    type_name = "int64"
    packing = "q"


@dataclass(frozen=True, kw_only=True)
class Float32(ParamType):
    """Rounded to float32, so that a param means the same by name as in a struct. Only an `ignored` one may be NaN."""

    minimum: float = -math.inf
    maximum: float = math.inf
    positive: bool = False
    ignored: bool = False

    type_name = "float32"
    packing = "f"

    @property
    def expected(self) -> str:
        if self.positive:
            return "a number above 0 that float32 can hold"
        if self.minimum > -math.inf or self.maximum < math.inf:
            return f"a number from {self.minimum:g} to {self.maximum:g}"
        return "a number that float32 can hold"

    def convert(self, value: object) -> float | None:
        if isinstance(value, str) and value.lower() in _NOT_JSON_NUMBERS:
            value = float(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        try:
            rounded: float = struct.unpack("<f", struct.pack("<f", float(value)))[0]
        except OverflowError:
            return None
        valid = 0 < rounded < math.inf if self.positive else self.minimum <= rounded <= self.maximum
        return rounded if valid or self.ignored else None

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        if self.minimum > -math.inf:
            described["minimum"] = self.minimum
        if self.maximum < math.inf:
            described["maximum"] = self.maximum
        return described


class Bool(ParamType):
    type_name = "bool"
    packing = "?"
    expected = "true, false, 1 or 0"

    def convert(self, value: object) -> bool | None:
        return bool(value) if value in (0, 1) else None


class Flag(ParamType):
    """A C int that is on unless it is 0."""

    type_name = "int32"
    packing = "i"
    expected = "true, false or an integer"

    def convert(self, value: object) -> bool | None:
        return bool(value) if isinstance(value, bool) or Int32("").convert(value) is not None else None


@dataclass(frozen=True, kw_only=True)
class Choice(ParamType):
    """A C enum, given by number or by name. One whose numbers are 0 and 1 is also a flag, and takes true or false.

    `only` narrows the enum for one op. With `unlisted`, other integers pass as they are, for the op to judge.
    """

    among: type[IntEnum]
    only: tuple[IntEnum, ...] | None = None
    unlisted: bool = False

    type_name = "int32"
    packing = "i"

    @property
    def members(self) -> tuple[IntEnum, ...]:
        return self.only or tuple(self.among)

    @property
    def expected(self) -> str:
        return " or ".join(f"{member.value} ({member.name.lower()})" for member in self.members)

    def convert(self, value: object) -> int | None:
        if isinstance(value, str):
            by_name = {name.lower(): member for name, member in self.among.__members__.items()}
            value = by_name.get(value.lower().replace("-", "_").replace(" ", "_"))
        if isinstance(value, bool) and set(self.among) != {0, 1}:
            return None
        unlisted = Int32("").convert(value) if self.unlisted else None
        return next((member for member in self.members if member == value), unlisted)

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        described["choices"] = {member.name.lower(): member.value for member in self.members}
        return described


@dataclass(frozen=True, kw_only=True)
class Series(ParamType):
    """A C array of `count` entries, of which a shorter value fills the first.

    The op gets all of them, padded with zeros, unless the param that `length` names says how many are in use. That
    param's default is None, which stands for the length given.
    """

    count: int
    length: str | None = None


@dataclass(frozen=True, kw_only=True)
class ListOf(Series):
    """The op checks the range of the entries that it uses. Where `one_for_all`, a bare number fills the list."""

    entry: type[Int32] | type[Float32]
    one_for_all: bool = False

    @property
    def type_name(self) -> str:
        return f"{self._entry.type_name}[{self.count}]"

    @property
    def packing(self) -> str:
        return f"{self.count}{self._entry.packing}"

    @property
    def expected(self) -> str:
        return f"a list of at most {self.count} {self._entry.type_name} numbers"

    @property
    def _entry(self) -> ParamType:
        return Float32("", ignored=True) if self.entry is Float32 else self.entry("")

    def unpack(self, whole: bytes, offset: int) -> object:
        return struct.unpack_from(f"<{self.packing}", whole, offset)

    def convert(self, value: object) -> tuple[Any, ...] | None:
        if not isinstance(value, list | tuple):
            value = [value] * (self.count if self.one_for_all else 1)
        # People write anchors as pairs.
        flat = [entry for row in value for entry in (row if isinstance(row, list | tuple) else [row])]
        if len(flat) > self.count:
            return None
        entries = tuple(map(self._entry.convert, flat if self.length else flat + [0] * (self.count - len(flat))))
        return None if None in entries else entries


class Text(Series):
    @property
    def type_name(self) -> str:
        return f"char[{self.count}]"

    @property
    def packing(self) -> str:
        return f"{self.count}s"

    @property
    def expected(self) -> str:
        return f"a string of at most {self.count} characters"

    def convert(self, value: object) -> str | None:
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        return text if isinstance(text, str) and len(text) <= self.count else None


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
        case list() | tuple() if len(value) <= 8 and all(isinstance(entry, int | float | str) for entry in value):
            return f"[{', '.join(map(shown, value))}]"
        case list() | tuple():
            return f"a list of length {len(value)}"
        case _:
            return f"a {type(value).__name__}"
