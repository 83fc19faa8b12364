"""Reductions, running totals and products of arrays."""

import builtins
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorpier._xp.elementwise import compute, promoted, typed
from tensorpier._xp.kernels import (
    cast,
    expanded,
    filled,
    flat,
    from_ordered,
    is_nan,
    joined,
    ordered,
    part,
    reshaped,
    resized,
    select,
    transposed,
    widened,
)
from tensorpier._xp.nodes import BOOL, FLOAT64, INT64, UINT8, DType, Node, Operand, constant, is_float, op, supported

Axes: TypeAlias = int | Sequence[int] | None

# ReduceSum adds in order, so a long FP32 sum drifts by percents. Sums of blocks stay as close as numpy's pairwise ones.
_BLOCK, _SMALLEST_BLOCK = 1024, 64


class _Reduction:
    """The axes of one reduction, and the shapes that follow from them."""

    def __init__(self, x: Node, axis: Axes, keepdims: bool) -> None:
        self.axes = sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim))
        self.others = [each for each in range(x.ndim) if each not in self.axes]
        self.count = math.prod(x.shape[each] for each in self.axes)
        kept = [1 if each in self.axes else size for each, size in enumerate(x.shape)]
        self.shape = kept if keepdims else [x.shape[each] for each in self.others]
        self._keepdims = int(bool(keepdims))

    def by(self, name: str, x: Node) -> Node:
        if self.count == 1:
            return reshaped(x, self.shape)
        return op(name, [x, constant(self.axes)], self.shape, keepdims=self._keepdims)

    def rows(self, x: Node) -> Node:
        """A matrix with a row for each result."""
        return reshaped(transposed(x, self.others + self.axes), [math.prod(self.shape), self.count])

    def require_values(self, name: str) -> None:
        if not self.count:
            raise ValueError(f"{name} of an empty axis has no result")


def _total_type(x: Node, dtype: Any) -> DType:
    return supported(np.sum(np.zeros(0, x.dtype)).dtype if dtype is None else dtype)


def _accumulator(x: Node) -> Node:
    """Integers wrap alike in INT64, whatever their width and sign."""
    return widened(x) if is_float(x.dtype) else cast(x, INT64)


def _row_sums(rows: Node) -> Node:
    height, width = rows.shape
    if width <= 4 * _BLOCK:
        return op("ReduceSum", [rows, constant([1])], [height], keepdims=0)
    block = next((size for size in range(_BLOCK, _SMALLEST_BLOCK, -1) if width % size == 0), _BLOCK)
    whole = width - width % block
    blocks = _row_sums(reshaped(part(rows, 1, 0, whole), [height * whole // block, block]))
    return _row_sums(joined([reshaped(blocks, [height, whole // block]), part(rows, 1, whole, None)], 1))


def sum(x: Node, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Node:
    over, dtype = _Reduction(x, axis, keepdims), _total_type(x, dtype)
    if not x.size:
        return filled(over.shape, 0, dtype)
    terms = _accumulator(cast(x, dtype))
    if is_float(dtype):
        # numpy too adds in order along any axis but the last.
        is_long = over.count > 4 * _BLOCK and math.prod(x.shape[over.axes[-1] + 1 :]) == 1
        total = _row_sums(over.rows(terms)) if is_long else over.by("ReduceSum", terms)
    elif x.dtype.itemsize <= 2 and x.dtype.kind in "biu" and dtype.itemsize == 8:
        total = over.by("ReduceSum", terms)  # it adds in doubles, which hold such sums exactly
    else:
        total = matmul(over.rows(terms), filled([over.count], 1, INT64))
    return cast(reshaped(total, over.shape), dtype)


def prod(x: Node, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Node:
    over, dtype = _Reduction(x, axis, keepdims), _total_type(x, dtype)
    if not x.size:
        return filled(over.shape, 1, dtype)
    if is_float(dtype):
        return cast(over.by("ReduceProd", widened(cast(x, dtype))), dtype)
    # ReduceProd takes integers through doubles.
    return reshaped(part(cumulative_prod(over.rows(x), axis=1, dtype=dtype), 1, -1, None), over.shape)


def _extreme(name: str, x: Node, over: _Reduction) -> Node:
    over.require_values(name.lower())
    found = over.by(f"Reduce{name}", keys := ordered(x))
    if is_float(x.dtype):  # ONNX Runtime passes over some NaNs
        found = select(cast(over.by("ReduceMax", cast(is_nan(keys), UINT8)), BOOL), math.nan, found)
    return from_ordered(found, x.dtype)


def max(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    return _extreme("Max", x, _Reduction(x, axis, keepdims))


def min(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    return _extreme("Min", x, _Reduction(x, axis, keepdims))


def _position(name: str, x: Node, axis: int | None, keepdims: bool) -> Node:
    axis = None if axis is None else normalize_axis_index(axis, x.ndim)
    over = _Reduction(x, axis, keepdims)
    over.require_values(name.lower())
    keys, along = ordered(flat(x) if axis is None else x), axis or 0
    shape = resized(keys.shape, along)
    found = op(name, [keys], shape, INT64, axis=along, keepdims=0)
    if is_float(x.dtype):
        nans = cast(is_nan(keys), UINT8)
        found = select(any(nans, axis=along), op("ArgMax", [nans], shape, INT64, axis=along, keepdims=0), found)
    return reshaped(found, over.shape)


def argmax(x: Node, /, *, axis: int | None = None, keepdims: bool = False) -> Node:
    return _position("ArgMax", x, axis, keepdims)


def argmin(x: Node, /, *, axis: int | None = None, keepdims: bool = False) -> Node:
    return _position("ArgMin", x, axis, keepdims)


def _truth(name: str, if_empty: bool, x: Node, over: _Reduction) -> Node:
    if not x.size:
        return filled(over.shape, if_empty, BOOL)
    return cast(over.by(name, x if x.dtype == UINT8 else cast(cast(x, BOOL), UINT8)), BOOL)


def any(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    return _truth("ReduceMax", False, x, _Reduction(x, axis, keepdims))


def all(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    return _truth("ReduceMin", True, x, _Reduction(x, axis, keepdims))


def count_nonzero(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    return sum(cast(x, BOOL), axis=axis, keepdims=keepdims)


def _inexact(x: Node) -> tuple[Node, DType]:
    """The values to average, and the result's type."""
    return (widened(x), x.dtype) if is_float(x.dtype) else (cast(x, FLOAT64), FLOAT64)


def mean(x: Node, /, *, axis: Axes = None, keepdims: bool = False) -> Node:
    values, dtype = _inexact(x)
    return cast(sum(values, axis=axis, keepdims=keepdims) / _Reduction(x, axis, keepdims).count, dtype)


def var(x: Node, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Node:
    values, dtype = _inexact(x)
    deviations = values - mean(values, axis=axis, keepdims=True)
    freedom = builtins.max(_Reduction(x, axis, keepdims).count - correction, 0)
    return cast(sum(deviations * deviations, axis=axis, keepdims=keepdims) / typed(freedom, values.dtype), dtype)


def std(x: Node, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Node:
    values, dtype = _inexact(x)
    return cast(compute("sqrt", var(values, axis=axis, correction=correction, keepdims=keepdims)), dtype)


def _running(name: str, initial: int | None, x: Node, axis: int | None, dtype: Any) -> Node:
    if axis is None and x.ndim > 1:
        raise ValueError("an array of several dimensions needs an axis")
    x, dtype = reshaped(x, x.shape or [1]), _total_type(x, dtype)
    axis = normalize_axis_index(axis or 0, x.ndim)
    totals = cast(op(name, [_accumulator(cast(x, dtype)), constant(axis)], x.shape), dtype)
    return totals if initial is None else joined([filled(resized(x.shape, axis, 1), initial, dtype), totals], axis)


def cumulative_sum(x: Node, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Node:
    return _running("CumSum", 0 if include_initial else None, x, axis, dtype)


def cumulative_prod(x: Node, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Node:
    return _running("CumProd", 1 if include_initial else None, x, axis, dtype)


def diff(x: Node, /, *, axis: int = -1, n: int = 1, prepend: Node | None = None, append: Node | None = None) -> Node:
    if n < 0:
        raise ValueError(f"n must not be negative, but is {n}")
    if not n:
        return x
    axis = normalize_axis_index(axis, x.ndim)
    given = [each for each in (prepend, x, append) if each is not None]
    parts = [each if each.ndim else expanded(each, resized(x.shape, axis, 1)) for each in given]
    if builtins.any(each.ndim != x.ndim or resized(each.shape, axis) != resized(x.shape, axis) for each in parts):
        raise ValueError(f"prepend and append must have the shape {x.shape}, but for axis {axis}")
    x = joined(promoted(*parts), axis)
    for _ in range(builtins.min(n, x.shape[axis])):
        x = compute("not_equal" if x.dtype == BOOL else "subtract", part(x, axis, 1, None), part(x, axis, None, -1))
    return x


def matmul(x1: Operand, x2: Operand, /) -> Node:
    a, b = promoted(x1, x2)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul cannot multiply the shapes {a.shape} and {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if not a.shape[-1]:
        return filled(shape, 0, a.dtype)
    return cast(op("MatMul", [_accumulator(a), _accumulator(b)], shape), a.dtype)


def tensordot(x1: Node, x2: Node, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Node:
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    mine, theirs = normalize_axis_tuple(mine, x1.ndim), normalize_axis_tuple(theirs, x2.ndim)
    sizes = [x1.shape[axis] for axis in mine]
    if sizes != [x2.shape[axis] for axis in theirs]:
        raise ValueError(f"tensordot cannot sum the axes {mine} of {x1.shape} with the axes {theirs} of {x2.shape}")
    left, right = _Reduction(x1, mine, False), _Reduction(x2, theirs, False)
    a = reshaped(transposed(x1, [*left.others, *mine]), [math.prod(left.shape), left.count])
    b = reshaped(transposed(x2, [*theirs, *right.others]), [left.count, math.prod(right.shape)])
    return reshaped(matmul(a, b), left.shape + right.shape)


def vecdot(x1: Node, x2: Node, /, *, axis: int = -1) -> Node:
    mine, theirs = _Reduction(x1, axis, False), _Reduction(x2, axis, False)
    if mine.count != theirs.count:
        raise ValueError(f"vecdot needs equal sizes on axis {axis}, but the shapes are {x1.shape} and {x2.shape}")
    a, b = promoted(transposed(x1, mine.others + mine.axes), transposed(x2, theirs.others + theirs.axes))
    return cast(sum(_accumulator(a) * _accumulator(b), axis=-1), a.dtype)
