"""Winograd's minimal filtering, from its interpolation points: 0, pairs of opposite numbers, and infinity."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.nn.conv.scheme import ColumnGroup, Scheme

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Vector


class Winograd(Scheme):
    """`points` has the positive one of each pair."""

    def __init__(self, points: Sequence[float], kernel_side: int) -> None:
        self._points = points
        self._kernel_side = kernel_side
        self.side = 2 * len(points) + 2
        self.groups = [ColumnGroup(self.side, 1, self.side, self._split_column, self._join_column)]

    def fits(self, height: int, width: int) -> bool:
        return height == width == self._kernel_side

    def split_row(self, values: Sequence[Vector]) -> list[Vector]:
        """Each point's product takes the coefficients of the polynomial whose roots are the other points."""
        every = _with_roots(point**2 for point in self._points)
        split = [_weighted(every, values[0::2])]
        for point in self._points:
            others = _with_roots(other**2 for other in self._points if other != point)
            even, odd = _weighted(others, values[2::2]), _weighted(others, values[1:-1:2])
            split += [even + odd * point, even - odd * point]
        return [*split, _weighted(every, values[1::2])]

    def join_row(self, values: Sequence[Vector]) -> list[Vector]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
        powers = range(self.side - self._kernel_side + 1)
        joined = [_weighted([point**power for point in self._points], by_parity[power % 2]) for power in powers]
        return [joined[0] + values[0], *joined[1:-1], joined[-1] + values[-1]]

    def kernel_matrix(self, height: int, width: int) -> Array:
        points = np.array([0, *(sign * point for point in self._points for sign in (1, -1))])
        distances = (points[:, None] - points + np.eye(len(points))).prod(axis=1, keepdims=True)
        along = np.vstack([np.vander(points, width, increasing=True) / distances, np.eye(width)[-1]])
        return np.einsum("ui,vj->vuij", along, along).reshape(self.products, -1)  # type: ignore[no-any-return]

    def _split_column(self, columns: Sequence[Sequence[Vector]]) -> list[Vector]:
        return self.split_row(columns[0])

    def _join_column(self, products: Sequence[Vector]) -> list[list[Vector]]:
        return [self.join_row(products)]


def _with_roots(roots: Iterable[float]) -> list[float]:
    """A polynomial's coefficients, the constant first."""
    return np.polynomial.polynomial.polyfromroots(list(roots)).tolist()


def _weighted(weights: Sequence[float], vectors: Sequence[Vector]) -> Vector:
    # With a weight of 1 first, every other multiply fuses with an add.
    terms = sorted(zip(weights, vectors, strict=True), key=lambda term: abs(term[0]) != 1)
    return reduce(operator.add, (vector * weight for weight, vector in terms))
