"""Sorting and searching, and the functions whose shapes depend on values. Those have to wait for the server."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorpier._xp.elementwise import promoted
from tensorpier._xp.evaluation import Evaluator
from tensorpier._xp.kernels import (
    cast,
    counting,
    expanded,
    filled,
    flat,
    gathered,
    is_nan,
    joined,
    ordered,
    part,
    reshaped,
    resized,
    scattered,
    select,
)
from tensorpier._xp.nodes import BOOL, INT64, Node, Step, apply, argument, constant, is_float, op, record
from tensorpier._xp.reductions import count_nonzero, cumulative_sum, diff, min, sum


class UniqueAllResult(NamedTuple):
    """What `unique_all` returns."""

    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` returns."""

    values: Any
    counts: Any


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` returns."""

    values: Any
    inverse_indices: Any


def argsort(x: Node, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Node:
    """TopK is always stable, and takes NaN for the largest value."""
    axis = normalize_axis_index(axis, x.ndim)
    params = (("axis", axis), ("largest", int(bool(descending))))
    return record(Step("TopK", (ordered(x), constant([x.shape[axis]])), params, 1, 2), x.shape, INT64)


def sort(x: Node, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Node:
    order = argsort(x, axis=axis, descending=descending)
    return op("GatherElements", [x, order], x.shape, axis=normalize_axis_index(axis, x.ndim))


def searchsorted(x1: Node, x2: Node, /, *, side: str = "left", sorter: Node | None = None) -> Node:
    if x1.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f"searchsorted needs one dimension, and 'left' or 'right'; {x1.shape} and {side!r} came")
    if sorter is not None:
        if sorter.shape != x1.shape or sorter.dtype.kind not in "iu":
            raise ValueError(f"sorter must be integers of the shape {x1.shape}")
        x1 = gathered(x1, cast(sorter, INT64))
    keys, wanted = map(ordered, promoted(x1, x2))

    def precedes(a: Node, b: Node) -> Node:
        return (a < b) | (is_nan(b) & ~is_nan(a)) if is_float(a.dtype) else a < b

    def is_passed(positions: Node) -> Node:
        key = gathered(keys, positions)
        return cast(precedes(key, wanted) if side == "left" else ~precedes(wanted, key), INT64)

    found, left = filled(x2.shape, 0, INT64), x1.size
    while left > 1:
        half = left // 2
        found, left = found + is_passed(found + half) * half, left - half
    return found + is_passed(found) if left else found


def true_positions(evaluator: Evaluator, x: Node) -> Node:
    """Where the flattened array is not zero."""
    x = cast(x, BOOL)
    evaluator.settle(x)  # computed again, it might round differently and have another count
    if (known := x.known) is not None:
        return evaluator.snapshot(np.flatnonzero(known))
    count = int(evaluator.fetch(count_nonzero(x)))
    return reshaped(op("NonZero", [flat(x)], [1, count], INT64), [count])


def nonzero(evaluator: Evaluator, x: Node, /) -> tuple[Node, ...]:
    if not x.ndim:
        raise ValueError("nonzero needs an array of one dimension or more")
    positions, found = true_positions(evaluator, x), list[Node]()
    for size in x.shape[:0:-1]:
        found.append(apply("Mod", positions, size))
        positions /= size
    return (positions, *reversed(found))


def unique_all(evaluator: Evaluator, x: Node, /) -> UniqueAllResult:
    evaluator.settle(x)
    evaluator.settle(order := argsort(flat(x)))
    values = gathered(flat(x), order)
    keys = ordered(values)
    differs = ~part(keys, 0, 1, None).equals(part(keys, 0, None, -1))
    is_first = joined([filled([1 if x.size else 0], True, BOOL), differs], 0)
    starts = true_positions(evaluator, is_first)
    inverse = scattered(order, order, cumulative_sum(is_first) - 1)
    counts = diff(starts, append=argument(x.size, INT64))
    return UniqueAllResult(gathered(values, starts), gathered(order, starts), reshaped(inverse, x.shape), counts)


def unique_counts(evaluator: Evaluator, x: Node, /) -> UniqueCountsResult:
    found = unique_all(evaluator, x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(evaluator: Evaluator, x: Node, /) -> UniqueInverseResult:
    found = unique_all(evaluator, x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(evaluator: Evaluator, x: Node, /) -> Node:
    values: Node = unique_all(evaluator, x).values
    return values


def repeat(evaluator: Evaluator, x: Node, repeats: Node, /, *, axis: int | None = None) -> Node:
    x = flat(x) if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    size, known = x.shape[axis], repeats.known
    if (repeats.size and repeats.dtype.kind not in "biu") or repeats.shape not in ((), (1,), (size,)):
        raise ValueError(f"repeats must be one integer, or {size} of them")
    counts = expanded(cast(repeats, INT64), [size])
    if not size:
        return x
    if known is None:
        evaluator.settle(counts)
        total = int(evaluator.fetch(select(min(counts) < 0, -1, sum(counts))))
    else:
        total = -1 if (known < 0).any() else int(np.broadcast_to(known, size).sum())
    if total < 0:
        raise ValueError("repeats must not be negative")
    if repeats.size > 1:
        return gathered(x, searchsorted(cumulative_sum(counts), counting(total), side="right"), axis)
    copies = expanded(reshaped(x, resized(x.shape, axis, size, 1)), resized(x.shape, axis, size, total // size))
    return reshaped(copies, resized(x.shape, axis, total))
