"""Small steps that the lowerings share, each right for every element type."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorpier._xp.nodes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    ONNX_TYPES,
    SMALL_BYTES,
    UINT8,
    UINT64,
    DType,
    Node,
    Operand,
    apply,
    argument,
    constant,
    is_float,
    op,
    supported,
)

_INPUTS_OF_A_CONCAT = 128
_SIGN_BIT = -(2**63)
# Wider types for those that ReduceMax, ArgMax and TopK lack.
_ORDERED_AS: dict[DType, DType] = {
    BOOL: UINT8,
    np.dtype("i2"): INT32,
    np.dtype("u2"): INT32,
    np.dtype("u4"): INT64,
    **dict.fromkeys(HALVES, FLOAT32),
}


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if (
        (known := x.known) is not None
        and x.size * dtype.itemsize <= SMALL_BYTES
        and (x.size <= 1 or x.dtype.kind != "f")
    ):
        with np.errstate(all="ignore"):
            return argument(known.astype(supported(dtype)))
    if x.dtype == FLOAT64 and dtype == HALVES[0]:
        x = _rounded_to_odd(x)
    return op("Cast", [x], x.shape, dtype, to=ONNX_TYPES[supported(dtype)])


def _rounded_to_odd(x: Node) -> Node:
    """ONNX Runtime goes from FP64 to FP16 by way of FP32. From this FP32, the second rounding is the only one."""
    near = cast(x, FLOAT32)
    back = cast(near, FLOAT64)
    bits = bits_of(near) - cast(apply("Abs", back) > apply("Abs", x), INT32)
    return from_bits(bits | cast(~back.equals(x), INT32), FLOAT32)


def widened(x: Node) -> Node:
    """16-bit floats are computed in FP32 and rounded once, as in numpy."""
    return cast(x, FLOAT32) if x.dtype in HALVES else x


def bits_of(x: Node) -> Node:
    """A float's bits, as a signed integer."""
    return from_bits(x, np.dtype(f"i{x.dtype.itemsize}"))


def from_bits(x: Node, dtype: DType) -> Node:
    return op("BitCast", [x], x.shape, dtype, to=ONNX_TYPES[dtype])


def select(condition: Node, chosen: Operand, other: Node) -> Node:
    """ONNX Runtime's Where lacks most types, turns -0.0 into 0.0, and takes 20 times as long on a random mask."""
    if not isinstance(chosen, Node):
        chosen = constant(chosen, other.dtype)
    if other.dtype == BOOL:
        return other ^ (condition & (chosen ^ other))
    if is_float(other.dtype):
        return from_bits(select(condition, bits_of(chosen), bits_of(other)), other.dtype)
    return other + (chosen - other) * cast(condition, other.dtype)


def is_nan(x: Node) -> Node:
    return apply("IsNaN", x) if is_float(x.dtype) else filled(x.shape, False, BOOL)


def ordered(x: Node) -> Node:
    """Values in the same order, of a type that ONNX Runtime can sort."""
    return cast(x, INT64) ^ _SIGN_BIT if x.dtype == UINT64 else cast(x, _ORDERED_AS.get(x.dtype, x.dtype))


def from_ordered(x: Node, dtype: DType) -> Node:
    return cast(x ^ _SIGN_BIT if dtype == UINT64 else x, dtype)


def reshaped(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if (known := x.known) is not None:
        return Node(known.reshape(shape), shape, x.dtype)
    return op("Reshape", [x, constant(shape)], shape)


def flat(x: Node) -> Node:
    return reshaped(x, [x.size])


def transposed(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    shape, moved = [x.shape[axis] for axis in axes], [axis for axis in axes if x.shape[axis] != 1]
    return reshaped(x, shape) if moved == sorted(moved) else op("Transpose", [x], shape, perm=axes)


def expanded(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) == x.size:
        return reshaped(x, shape)
    return cast(op("Expand", [widened(x) if x.dtype == HALVES[1] else x, constant(shape)], shape), x.dtype)


def filled(shape: Iterable[int], value: object, dtype: DType) -> Node:
    return expanded(argument(value, supported(dtype)), shape)


def counting(count: int) -> Node:
    return op("Range", [constant(0), constant(count), constant(1)], [count])


def resized(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def gathered(x: Node, indices: Node, axis: int = 0) -> Node:
    return op("Gather", [x, indices], resized(x.shape, axis, *indices.shape), axis=axis)


def scattered(x: Node, positions: Node, values: Node) -> Node:
    """`x` with these values at these positions in C order. Of several for one position, the last stays."""
    if not positions.size:
        return x
    return reshaped(op("ScatterElements", [flat(x), flat(positions), flat(values)], [x.size]), x.shape)


def sliced(x: Node, ranges: dict[int, range], given: Callable[[list[int]], Node] = constant) -> Node:
    """`ranges` are by axis, and `given` makes nodes of their bounds."""
    ranges = {axis: taken for axis, taken in ranges.items() if taken != range(x.shape[axis])}
    if not ranges:
        return x
    shape = [len(ranges[axis]) if axis in ranges else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return filled(shape, 0, x.dtype)
    starts = [taken.start for taken in ranges.values()]
    # ONNX counts an end of -1 from the back.
    ends = [taken.stop if taken.stop >= 0 else -x.shape[axis] - 1 for axis, taken in ranges.items()]
    steps = [max(-x.shape[axis], min(taken.step, x.shape[axis])) for axis, taken in ranges.items()]
    return op("Slice", [x, given(starts), given(ends), constant([*ranges]), constant(steps)], shape)


def part(x: Node, axis: int, start: int | None, stop: int | None) -> Node:
    return sliced(x, {axis: range(x.shape[axis])[start:stop]})


def joined(parts: Sequence[Node], axis: int) -> Node:
    parts = [each for each in parts if each.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _INPUTS_OF_A_CONCAT:
        starts = range(0, len(parts), _INPUTS_OF_A_CONCAT)
        return joined([joined(parts[start : start + _INPUTS_OF_A_CONCAT], axis) for start in starts], axis)
    return op("Concat", parts, resized(parts[0].shape, axis, sum(each.shape[axis] for each in parts)), axis=axis)


def stand_in(x: Node) -> np.ndarray[tuple[int, ...], DType]:
    """An array of the same shape and type that takes no memory, for numpy to check arguments on."""
    return np.ndarray(x.shape, x.dtype, bytes(x.dtype.itemsize), strides=(0,) * x.ndim)
