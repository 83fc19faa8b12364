"""What the proof knows about one tensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorpier_server.backends.onnx.rows.sizes import ONE, Shape, Size
from tensorpier_server.backends.verdicts import Mixes, Unproved

MOST_ITEMS = 64
_HIGHEST_RANK = 32


@dataclass(frozen=True, slots=True)
class Numbering:
    """How a tensor made from `arange(batch)` depends on a row's position in the batch.

    Each element of row `r` is `r * stride` more than that row would give alone.
    """

    stride: Size | None
    """None if the elements depend on the position in another way, so that only the tensor's shape is of use."""
    column: int | None = None
    """In a tensor of index tuples, the one position on the last axis that is numbered. It holds `r` itself."""


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of one of four kinds.

    - Batched: one dimension is a multiple of the batch size. Seen as `[laps, batch, rest]`, that axis holds at each
      batch index exactly what the row would give alone.
    - Shared: the same for a batch as for each request alone, like a weight or the sequence length.
    - Batch-sized: a small integer tensor, such as a shape, with the batch size among its `items`.
    - Numbered: batched, but for the difference that its `numbering` describes. Only `row_numbers.py` sees these.
    """

    shape: Shape
    laps: Size = ONE
    """How often the batch axis runs through the rows: 1 for `[B, S]` flattened, S for `[S, B]` flattened."""
    items: tuple[Size, ...] | None = None
    """The elements of a small integer or boolean tensor, flattened."""
    reals: tuple[float, ...] | None = None
    """The elements of a small float constant, flattened."""
    bound: Size | None = None
    """For an integer tensor, a number that all of a lone row's elements are below. None of them is negative."""
    numbering: Numbering | None = None

    def __post_init__(self) -> None:
        if len(self.shape) > _HIGHEST_RANK:
            raise Unproved("has too many axes to follow")
        if sum(size.rows for size in self.shape) > 1:
            raise Unproved("uses the batch size twice in one shape")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def batch_axis(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape) if size.rows), None)

    @property
    def batched(self) -> bool:
        return self.batch_axis is not None

    @property
    def batch_sized(self) -> bool:
        return any(item.rows for item in self.items or ())

    def axis(self, index: int) -> int:
        """An axis that may count from the end, counted from the start."""
        return range(self.rank)[index]

    def with_shape(self, shape: Iterable[Size]) -> "Value":
        """A tensor with the same order of rows, and elements that are not known."""
        return Value(tuple(shape), self.laps)

    def resized(self, sizes: dict[int, Size]) -> "Value":
        return self.with_shape(sizes.get(axis, size) for axis, size in enumerate(self.shape))

    def forbid_batch_on(self, axes: Iterable[int], action: str) -> None:
        if self.batch_axis in [self.axis(axis) for axis in axes]:
            raise Mixes(f"{action} the batch axis")

    def require_batch_first(self) -> None:
        if self.batch_axis not in (None, 0):
            raise Unproved(f"has the batch on axis {self.batch_axis}")


def small_dims(shape: Shape) -> tuple[int, ...] | None:
    """The dimensions, if they are all known and the tensor is small enough to follow its elements."""
    dims = tuple(size.factor for size in shape)
    fixed = all(size.known is not None and 0 <= size.factor <= MOST_ITEMS for size in shape)
    return dims if fixed and math.prod(dims) <= MOST_ITEMS else None


def from_array(array: NDArray[np.object_] | Size) -> Value:
    items = np.asarray(array, dtype=object)
    shape = tuple(map(Size, items.shape))
    return Value(shape, items=tuple(items.flat))
