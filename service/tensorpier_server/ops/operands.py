"""How an op declares its inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tensorpier.protocol.documents import OpTensor
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape, element_count

DType: TypeAlias = np.dtype[Any]

FP32 = np.dtype(np.float32)
INT32 = np.dtype(np.int32)

_FLOATS = frozenset({ElementType.FP16, ElementType.BF16, ElementType.FP32, ElementType.FP64})
_INTEGERS = frozenset(element for element in ElementType if element.dtype.kind in "iu")


class Accepted(NamedTuple):
    """The element types that an input takes. `label` names them in schemas, and `wording` follows "must hold"."""

    label: str
    wording: str
    elements: frozenset[ElementType]
    as_float32: bool = False  # otherwise the op gets the type that came


REALS = Accepted("real", "floats or integers", _FLOATS | _INTEGERS, as_float32=True)
NUMBERS = Accepted("number", "floats or integers", _FLOATS | _INTEGERS)
INTEGERS = Accepted("integer", "integers", _INTEGERS)
MASKS = Accepted("mask", "bools, floats or integers", _FLOATS | _INTEGERS | {ElementType.BOOL})
PIXELS = Accepted("pixel", MASKS.wording, MASKS.elements, as_float32=True)
FIXED_WIDTH = Accepted("fixed-width", "any type but strings", frozenset(ElementType) - {ElementType.BYTES})
ANY_TYPE = Accepted("any", "any type", frozenset(ElementType))


@dataclass(frozen=True)
class Input:
    """Optional inputs come last, and are left off from the end. A `scalar` holds exactly one element.

    `repeats` is how many tensors may come in this one's place. The op writes into one that is `modified`, and
    must be able to repeat that write, as it is run again if its worker dies.
    """

    name: str
    accepts: Accepted
    summary: str
    optional: bool = False
    scalar: bool = False
    repeats: range | None = None
    modified: bool = False

    def times(self, count: int) -> Sequence[Self]:
        return self._numbered[:count]

    @cached_property
    def _numbered(self) -> list[Self]:
        return [replace(self, name=f"{self.name}[{position}]") for position in range(max(self.repeats or [0]))]

    @cached_property
    def _dtypes(self) -> frozenset[DType]:
        return frozenset(element.dtype for element in self.accepts.elements)

    def check_shape(self, shape: Shape) -> None:
        element_count(f"input {self.name}", shape)
        if self.scalar and math.prod(shape) != 1:
            raise Cause.BAD_SHAPE.error(f"input {self.name} must hold one element, but its shape is {list(shape)}")

    def check_dtype(self, dtype: DType) -> None:
        if dtype not in self._dtypes and (element := ElementType.of(dtype)) not in self.accepts.elements:
            raise Cause.BAD_DTYPE.error(f"input {self.name} must hold {self.accepts.wording}, but {element.name} came")

    def for_kernels(self, array: Array) -> Array:
        if self.accepts.as_float32 and array.dtype != FP32:
            return to_float32(f"input {self.name}", array)
        flags = array.flags
        usable = flags.c_contiguous and flags.aligned and (flags.writeable or not self.modified)
        return array if usable else array.copy(order="C")

    def describe(self) -> OpTensor:
        described = OpTensor(name=self.name, summary=self.summary, optional=self.optional, accepts=self.accepts.label)
        if self.repeats is not None:
            described["repeated"] = True
        if self.modified:
            described["modified"] = True
        return described


@dataclass(frozen=True)
class Output:
    """An optional output is one that the params can turn off. A repeated one stands for several tensors."""

    name: str
    summary: str
    optional: bool = False
    repeated: bool = False

    def describe(self) -> OpTensor:
        described = OpTensor(name=self.name, summary=self.summary, optional=self.optional)
        if self.repeated:
            described["repeated"] = True
        return described


def to_float32(label: str, array: Array) -> Array:
    """Rounds, but refuses to turn a finite number into an infinity."""
    try:
        with np.errstate(over="raise"):
            return array.astype(FP32, order="C")
    except FloatingPointError:
        raise beyond_float32(label) from None


def beyond_float32(label: str) -> OdlaError:
    return Cause.BAD_REQUEST.error(f"{label} holds a number beyond the range of FP32, in which this op works")
