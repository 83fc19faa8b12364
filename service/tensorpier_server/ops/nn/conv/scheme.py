"""What Winograd and FFT have in common: a tile and a kernel are transformed, multiplied element by element, and
the products transformed back. A tile is transformed along its rows and then its columns, and back in reverse.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorpier.protocol.tensors import Array

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Code, Integer, Vector


class ColumnGroup(NamedTuple):
    """Columns that are transformed alike: `repeats` times, `width` of them give this many `products`."""

    repeats: int
    width: int
    products: int
    split: Callable[[Sequence[Sequence[Vector]]], list[Vector]]
    join: Callable[[Sequence[Vector]], list[list[Vector]]]


class Scheme(ABC):
    side: int
    groups: Sequence[ColumnGroup]

    @property
    def products(self) -> int:
        """The real multiplications for each tile, channel and filter."""
        return sum(group.repeats * group.products for group in self.groups)

    def columns(self, code: Code) -> Iterator[tuple[ColumnGroup, Integer, Integer]]:
        """Loops over a tile's columns. Gives the group, its first column and its first product."""
        column = product = 0
        for group in self.groups:
            for number in code.loop(group.repeats):
                yield group, number * group.width + column, number * group.products + product
            column, product = column + group.repeats * group.width, product + group.repeats * group.products

    @abstractmethod
    def fits(self, height: int, width: int) -> bool:
        """Whether it takes a kernel of this size."""

    @abstractmethod
    def split_row(self, values: Sequence[Vector]) -> list[Vector]: ...

    @abstractmethod
    def join_row(self, values: Sequence[Vector]) -> list[Vector]:
        """The row's outputs, which may be followed by some that mean nothing."""

    @abstractmethod
    def kernel_matrix(self, height: int, width: int) -> Array:
        """[products, height * width]: a kernel's factor in each product, as a sum of its taps."""
