"""The params of a window that slides over images."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorpier_server.ops.param_types import INT32_MAX, Int32, ParamType


class Size(NamedTuple):
    height: int
    width: int


class Sides(NamedTuple):
    """In NNPACK's order."""

    top: int
    right: int
    bottom: int
    left: int


@dataclass(frozen=True)
class HeightAndWidth(ParamType):
    """A stride, or a window's size. The op gets a `Size`."""

    type_name = "int32[2]"
    packing = "2i"
    expected = f"an integer from 1 to {INT32_MAX}, or [height, width]"

    def convert(self, value: object) -> Size | None:
        match _integers(value, minimum=1):
            case [both]:
                return Size(both, both)
            case [height, width]:
                return Size(height, width)
        return None


@dataclass(frozen=True)
class Padding(ParamType):
    """The op gets `Sides`."""

    type_name = "int32[4]"
    packing = "4i"
    expected = f"an integer from 0 to {INT32_MAX}, [height, width], or [top, right, bottom, left]"

    def convert(self, value: object) -> Sides | None:
        match _integers(value, minimum=0):
            case [every]:
                return Sides(every, every, every, every)
            case [height, width]:
                return Sides(height, width, height, width)
            case [top, right, bottom, left]:
                return Sides(top, right, bottom, left)
        return None


def _integers(value: object, minimum: int) -> list[int]:
    """Empty unless all are valid."""
    given = value if isinstance(value, list | tuple) else [value]
    entry = Int32("", minimum=minimum)
    valid = [number for number in map(entry.convert, given[:4]) if number is not None]
    return valid if len(valid) == len(given) else []
