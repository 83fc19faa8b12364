"""How an op declares its inputs and outputs."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorpier.protocol.documents import OpTensor
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape, element_count

DType: TypeAlias = np.dtype[Any]

FLOATS = (ElementType.FP16, ElementType.BF16, ElementType.FP32, ElementType.FP64)
INTEGERS = tuple(element for element in ElementType if element.dtype.kind in "iu")
ANY_TYPE = tuple(ElementType)


@dataclass(frozen=True)
class Input:
    """Optional inputs come last, and are left off from the end. A `scalar` holds exactly one element."""

    name: str
    accepts: tuple[ElementType, ...]
    summary: str
    optional: bool = False
    scalar: bool = False

    def check_shape(self, shape: Shape) -> None:
        element_count(f"input {self.name}", shape)
        if self.scalar and math.prod(shape) != 1:
            raise Cause.BAD_SHAPE.error(f"input {self.name} must hold one element, but its shape is {list(shape)}")

    def check_dtype(self, dtype: DType) -> None:
        element = ElementType.of(dtype)
        if element not in self.accepts:
            accepted = ", ".join(accepted.name for accepted in self.accepts)
            raise Cause.BAD_DTYPE.error(f"input {self.name} must be one of {accepted}, but {element.name} came")

    def describe(self) -> OpTensor:
        return OpTensor(name=self.name, summary=self.summary, optional=self.optional)


@dataclass(frozen=True)
class Output:
    """An optional output is one that the params can turn off."""

    name: str
    summary: str
    optional: bool = False

    def describe(self) -> OpTensor:
        return OpTensor(name=self.name, summary=self.summary, optional=self.optional)
