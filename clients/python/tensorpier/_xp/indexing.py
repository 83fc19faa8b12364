"""numpy's indexing. An index is a tuple of integers, slices, None, Ellipsis and nodes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorpier._xp.evaluation import Evaluator
from tensorpier._xp.kernels import (
    cast,
    counting,
    expanded,
    flat,
    gathered,
    reshaped,
    resized,
    sliced,
    stand_in,
    transposed,
)
from tensorpier._xp.nodes import BOOL, INT64, Node, argument, common_shape, op
from tensorpier._xp.searching import nonzero

Index: TypeAlias = tuple[Any, ...]


def is_basic(index: Index) -> bool:
    return not any(isinstance(each, Node) for each in index)


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Node) and entry.dtype == BOOL:
        return entry.ndim
    return int(entry is not None and entry is not Ellipsis)


def _skipped(x: Node, index: Index) -> int:
    """How many axes an ellipsis stands for."""
    if (taken := sum(map(_axes_taken, index))) > x.ndim:
        raise IndexError(f"too many indices: the array has {x.ndim} dimensions, but {taken} were indexed")
    return x.ndim - taken


def basic(x: Node, index: Index) -> Node:
    shape = stand_in(x)[index if Ellipsis in index else (*index, ...)].shape
    ranges, axis = {}, 0
    for entry in index:
        if entry is Ellipsis:
            axis += _skipped(x, index)
        elif entry is not None:
            taken = range(x.shape[axis])[entry]
            ranges[axis] = taken if isinstance(taken, range) else range(taken, taken + 1)
            axis += 1
    return reshaped(sliced(x, ranges, lambda bounds: argument(bounds, INT64)), shape)


def _checked(indices: Node, size: int, axis: int) -> Node:
    """Indices that only the server has are checked by the op that takes them."""
    if indices.size and indices.dtype.kind not in "iu":
        raise IndexError(f"an array of indices must be of integers, but is of {indices.dtype}")
    known = indices.known
    if known is not None and (outside := known[(known < -size) | (known >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    if indices.size and not size:
        raise IndexError(f"axis {axis} is empty, so every index is out of bounds")
    return cast(indices, INT64)


def advanced(evaluator: Evaluator, x: Node, index: Index) -> Node:
    """The slices go first. One Gather then takes the indexed axes, joined into one."""
    slices: list[Any] = []
    arrays: dict[int, Node] = {}  # by axis of the sliced array
    axis = new_axis = 0
    for entry in index:
        spanned = _skipped(x, index) if entry is Ellipsis else _axes_taken(entry)
        found: Sequence[Node] = ()
        if isinstance(entry, int):
            entry = argument(entry, INT64)
        if not isinstance(entry, Node):
            slices.append(entry)
            new_axis += 1 if entry is None else spanned
        elif entry.dtype != BOOL:
            _skipped(x, index)
            found = [_checked(entry, x.shape[axis], axis)]
        elif entry.shape != x.shape[axis : axis + spanned]:
            raise IndexError(f"a mask of shape {entry.shape} does not fit the shape {x.shape} at axis {axis}")
        else:
            found = nonzero(evaluator, entry if entry.ndim else flat(entry))
        for indices in found:
            slices.append(slice(None) if spanned else None)
            arrays[new_axis] = indices
            new_axis += 1
        axis += spanned
    x = basic(x, tuple(slices))
    try:
        shape = common_shape([*arrays.values()])
    except ValueError:
        raise IndexError(f"indices of the shapes {[each.shape for each in arrays.values()]} do not broadcast") from None
    places = [place for place, entry in enumerate(index) if isinstance(entry, Node | int)]
    first = min(arrays) if places[-1] - places[0] == len(places) - 1 else 0
    others = [each for each in range(x.ndim) if each not in arrays]
    sizes = [x.shape[each] for each in others]
    moved = transposed(x, [*others[:first], *arrays, *others[first:]])
    merged = reshaped(moved, [*sizes[:first], math.prod(x.shape[each] for each in arrays), *sizes[first:]])
    positions = None
    for each, indices in arrays.items():
        # Gather wraps a negative index and refuses one out of bounds, which a sum of indices would hide.
        within = gathered(counting(x.shape[each]), indices) if len(arrays) > 1 else indices
        positions = within if positions is None else positions * x.shape[each] + within
    assert positions is not None
    return gathered(merged, expanded(positions, shape), first)


def take(x: Node, indices: Node, /, *, axis: int | None = None) -> Node:
    x = flat(x) if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    return gathered(x, _checked(indices, x.shape[axis], axis), axis)


def take_along_axis(x: Node, indices: Node, /, *, axis: int = -1) -> Node:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError(f"the indices need {x.ndim} dimensions, as the array has, but have {indices.ndim}")
    shape = np.broadcast_shapes(resized(x.shape, axis, 1), indices.shape)
    inputs = [expanded(x, resized(shape, axis, x.shape[axis])), expanded(_checked(indices, x.shape[axis], axis), shape)]
    return op("GatherElements", inputs, shape, axis=axis)
