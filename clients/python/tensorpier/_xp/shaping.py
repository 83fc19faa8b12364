"""The functions that make arrays, or move their elements. numpy checks the arguments, on arrays without memory."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorpier._xp.elementwise import promoted
from tensorpier._xp.kernels import (
    cast,
    counting,
    expanded,
    flat,
    gathered,
    joined,
    reshaped,
    resized,
    select,
    sliced,
    stand_in,
    transposed,
    widened,
)
from tensorpier._xp.nodes import FLOAT64, INT64, Node, Operand, apply, argument, is_float, supported
from tensorpier._xp.reductions import Axes

Sizes = int | Sequence[int]


def full(shape: Sizes, fill_value: Operand, *, dtype: Any = None) -> Node:
    value = fill_value if isinstance(fill_value, Node) else argument(fill_value, dtype)
    return broadcast_to(cast(value, supported(value.dtype if dtype is None else dtype)), shape)


def zeros(shape: Sizes, *, dtype: Any = None) -> Node:
    return full(shape, 0.0, dtype=dtype)


def ones(shape: Sizes, *, dtype: Any = None) -> Node:
    return full(shape, 1.0, dtype=dtype)


def full_like(x: Node, /, fill_value: Operand, *, dtype: Any = None) -> Node:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def zeros_like(x: Node, /, *, dtype: Any = None) -> Node:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Node, /, *, dtype: Any = None) -> Node:
    return full_like(x, 1, dtype=dtype)


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Node:
    start, stop = (0, start) if stop is None else (start, stop)
    is_whole = all(isinstance(each, int | np.integer) for each in (start, stop, step))
    dtype = supported((INT64 if is_whole else FLOAT64) if dtype is None else dtype)
    count = len(range(start, stop, step)) if is_whole else max(math.ceil((stop - start) / step), 0)
    if count <= 2 or dtype.kind == "b":
        return argument(np.arange(start, stop, step, dtype=dtype))
    ends = np.array([start, start + step], dtype)
    first, stride = (widened(argument(each)) for each in (ends[0], np.diff(ends)[0]))
    return cast(cast(counting(count), first.dtype) * stride + first, dtype)


def linspace(start: Any, stop: Any, /, num: int, *, dtype: Any = None, endpoint: bool = True) -> Node:
    dtype, start, stop = supported(dtype), float(start), float(stop)
    if num <= 1:
        return argument(np.linspace(start, stop, num, endpoint, dtype=dtype))
    positions = counting(operator.index(num))
    values = cast(positions, FLOAT64) * argument((stop - start) / (num - endpoint)) + argument(start)
    values = select(positions.equals(num - 1), argument(stop), values) if endpoint else values
    return cast(values if is_float(dtype) else apply("Floor", values), dtype)


def _diagonals(rows: int, columns: int) -> Node:
    """The number of each element's diagonal."""
    if rows < 0 or columns < 0:
        raise ValueError("negative dimensions are not allowed")
    return counting(columns) - reshaped(counting(rows), [rows, 1])


def _offset(k: int) -> Node:
    return argument(operator.index(k), INT64)


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None) -> Node:
    rows, columns = operator.index(n_rows), operator.index(n_rows if n_cols is None else n_cols)
    return cast(_diagonals(rows, columns).equals(_offset(k)), supported(dtype))


def _require_matrices(x: Node) -> tuple[int, int]:
    if x.ndim < 2:
        raise ValueError(f"the array needs two dimensions or more, but has the shape {x.shape}")
    return x.shape[-2], x.shape[-1]


def tril(x: Node, /, *, k: int = 0) -> Node:
    return select(_diagonals(*_require_matrices(x)) > _offset(k), 0, x)


def triu(x: Node, /, *, k: int = 0) -> Node:
    return select(_diagonals(*_require_matrices(x)) < _offset(k), 0, x)


def meshgrid(*arrays: Node, indexing: str = "xy") -> list[Node]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', but is {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [arrays[axis].size for axis in axes]
    lines = (reshaped(x, resized([1] * len(axes), axis, x.size)) for x, axis in zip(arrays, axes, strict=True))
    return [expanded(line, shape) for line in lines]


def broadcast_to(x: Node, /, shape: Sizes) -> Node:
    return expanded(x, np.broadcast_to(stand_in(x), shape).shape)


def reshape(x: Node, /, shape: Sizes) -> Node:
    return reshaped(x, stand_in(x).reshape(shape).shape)


def expand_dims(x: Node, /, axis: Sizes = 0) -> Node:
    return reshaped(x, np.expand_dims(stand_in(x), axis).shape)


def squeeze(x: Node, /, axis: int | tuple[int, ...] | None = None) -> Node:
    return reshaped(x, np.squeeze(stand_in(x), axis).shape)


def permute_dims(x: Node, /, axes: Sequence[int]) -> Node:
    stand_in(x).transpose(axes)
    return transposed(x, normalize_axis_tuple(axes, x.ndim))


def matrix_transpose(x: Node, /) -> Node:
    _require_matrices(x)
    return moveaxis(x, -1, -2)


def moveaxis(x: Node, source: Sizes, destination: Sizes, /) -> Node:
    numbered = np.broadcast_to(0, range(x.ndim))  # each axis has its number for a size
    return transposed(x, np.moveaxis(numbered, source, destination).shape)


def flip(x: Node, /, *, axis: Axes = None) -> Node:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return sliced(x, {each: range(x.shape[each])[::-1] for each in axes})


def real(x: Node, /) -> Node:
    return x


def concat(arrays: Sequence[Node], /, *, axis: int | None = 0) -> Node:
    if not arrays:
        raise ValueError("there must be at least one array to join")
    if axis is None:
        arrays, axis = [flat(each) for each in arrays], 0
    axis = normalize_axis_index(axis, arrays[0].ndim)
    for each in arrays:
        if each.ndim != arrays[0].ndim or resized(each.shape, axis) != resized(arrays[0].shape, axis):
            raise ValueError(f"the shapes {arrays[0].shape} and {each.shape} cannot be joined along axis {axis}")
    return joined(promoted(*arrays), axis)


def stack(arrays: Sequence[Node], /, *, axis: int = 0) -> Node:
    if len(shapes := {each.shape for each in arrays}) > 1:
        raise ValueError(f"arrays to stack must have one shape, but have {sorted(shapes)}")
    return concat([expand_dims(each, axis) for each in arrays], axis=axis)


def roll(x: Node, /, shift: Sizes, *, axis: Axes = None) -> Node:
    if axis is None:
        return reshaped(roll(flat(x), shift, axis=0), x.shape)
    for places, along in np.broadcast(shift, normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)):
        if size := x.shape[along]:
            x = gathered(x, counting(size) - _offset(places % size), int(along))
    return x


def tile(x: Node, repetitions: Sizes, /) -> Node:
    counts = np.broadcast_to(0, repetitions).shape
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spaced = reshaped(x, [each for _, size in pairs for each in (1, size)])
    return reshaped(expanded(spaced, [each for pair in pairs for each in pair]), map(math.prod, pairs))
