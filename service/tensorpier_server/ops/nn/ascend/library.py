"""These ops are written once, in the calls that numpy and torch share. A `Library` has the few that they do not."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.run_context import new_output

Tensor: TypeAlias = Any  # numpy's or torch's
Namespace: TypeAlias = Any  # the module numpy or torch, called `xp` as in the array API standard

# A conversion makes many passes, so a core takes as many elements at once as stay in its cache. With numpy, passes
# this short gain nothing from more threads.
CACHED_PIECE = 1 << 15


class Library(Protocol):
    """An array library: numpy, or torch on one device."""

    xp: Namespace
    piece: int  # how many elements to work on at once

    def element_of(self, tensor: Tensor) -> ElementType: ...

    def new_output(self, shape: Shape, element: ElementType) -> Tensor: ...

    def product_of_halves(self, a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A product with FP32 sums and result that reads these 16-bit tensors as they are, if the device has one."""


class Numpy:
    """The `Library` of the CPU backend."""

    xp: Namespace = np
    piece = CACHED_PIECE

    def element_of(self, tensor: Array) -> ElementType:
        return ElementType.of(tensor.dtype)

    def new_output(self, shape: Shape, element: ElementType) -> Array:
        return new_output(shape, element.dtype)

    def product_of_halves(self, a: Array, b: Array) -> None:
        return None


def bits_of(xp: Namespace, tensor: Tensor) -> Tensor:
    """A view as signed integers, which every device can work on. Few can on FP8 or the wider unsigned types."""
    return tensor.view(signed_type(xp, 8 * tensor.itemsize))


def signed_type(xp: Namespace, width: int) -> Any:
    return getattr(xp, f"int{width}")
