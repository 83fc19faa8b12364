"""The recorded graph: immutable values with a shape and a type, each made by one ONNX op or already known."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tensorpier._resident import Leased
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape

DType: TypeAlias = np.dtype[Any]

BOOL, UINT8, INT32, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "u1", "i4", "i8", "u8", "f4", "f8"))
HALVES: tuple[DType, ...] = (np.dtype("f2"), np.dtype(ml_dtypes.bfloat16))
ONNX_TYPES: dict[DType, int] = {
    **{np.dtype(code): number for number, code in enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8"), 1)},
    **{np.dtype(code): number for number, code in enumerate(("?", "f2", "f8", "u4", "u8"), 9)},
    HALVES[1]: 16,
}
# Up to this size, a value is cheaper inside a request or a reply than as a resident tensor.
SMALL_BYTES = 64 * 1024
# The calls that may wait in one chain. A resident tensor that the chain keeps alive counts as several.
MAX_BACKLOG = 200
_BYTES_OF_A_CALL, _MOST_CALLS_OF_A_TENSOR = 2**21, 40
MAX_DIMENSIONS, _MAX_ELEMENTS = 32, 2**31
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")


class Step(NamedTuple):
    """The ONNX op that makes a node, which is its output number `output` of `outputs`."""

    op: str
    inputs: tuple["Node", ...]
    params: tuple[tuple[str, Any], ...]
    output: int = 0
    outputs: int = 1


class Constant(NamedTuple):
    """A few numbers that belong to a graph, such as axes. Any other array is an argument of its runs."""

    dtype: DType
    shape: Shape
    data: bytes

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Source: TypeAlias = Step | Constant | Array | Leased
Failure: TypeAlias = tuple[Cause, str]  # not the error, whose traceback would keep tensors alive


class Node:
    """A value. Its `source` changes from a step to the result, once that is known.

    Its operators are ONNX's own, on one type: they do not promote, and a Python number becomes a constant.
    """

    __slots__ = ("backlog", "dtype", "failure", "hold", "shape", "source", "was_read", "was_run")

    def __init__(self, source: Source, shape: Shape, dtype: DType, backlog: int = 0) -> None:
        self.source = source
        self.shape = shape
        self.dtype = dtype
        self.backlog = backlog
        self.hold: weakref.ref[Any] | None = None  # alive while an array of the user's has this value
        self.failure: Failure | None = None  # why it could not be computed while its inputs lasted
        self.was_read = self.was_run = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_small(self) -> bool:
        return self.size * self.dtype.itemsize <= SMALL_BYTES

    @property
    def is_held(self) -> bool:
        return self.hold is not None and self.hold() is not None

    @property
    def is_pending(self) -> bool:
        return type(self.source) is Step

    @property
    def known(self) -> Array | None:
        """Its values, if the client has them."""
        source = self.source
        return source if isinstance(source, np.ndarray) else None

    def __add__(self, other: "Operand") -> "Node":
        return apply("Add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("Sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("Sub", constant(other, self.dtype), self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("Div", self, other)

    def __neg__(self) -> "Node":
        return apply("Neg", self) if is_float(self.dtype) else 0 - self

    def __lt__(self, other: "Operand") -> "Node":
        return apply("Less", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("Greater", self, other)

    def __and__(self, other: "Operand") -> "Node":
        return apply("And" if self.dtype == BOOL else "BitwiseAnd", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return apply("Or" if self.dtype == BOOL else "BitwiseOr", self, other)

    def __xor__(self, other: "Operand") -> "Node":
        return apply("Xor" if self.dtype == BOOL else "BitwiseXor", self, other)

    def __invert__(self) -> "Node":
        return apply("Not" if self.dtype == BOOL else "BitwiseNot", self)

    def equals(self, other: "Operand") -> "Node":
        return apply("Equal", self, other)


Operand: TypeAlias = Node | float


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in HALVES


def supported(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in ONNX_TYPES:
        raise TypeError(f"pier.xp has no arrays of {found}; it has booleans, integers, and floats of 16 to 64 bits")
    return found


def argument(value: Any, dtype: DType | None = None) -> Node:
    """A copy of a small value. It travels with each run, so a loop can change it and keep its graph."""
    array = np.array(value, dtype, order="C")
    return Node(array, array.shape, array.dtype)


def constant(value: Any, dtype: DType = INT64) -> Node:
    array = np.asarray(value, dtype)
    return Node(Constant(dtype, array.shape, array.tobytes()), array.shape, dtype)


def resident(tensor: Leased) -> Node:
    return Node(tensor, tensor.shape, tensor.dtype)


def record(step: Step, shape: Iterable[int], dtype: DType) -> Node:
    """An empty result needs no step, so ONNX Runtime never meets its many special cases for those."""
    shape = tuple(shape)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array may have {MAX_DIMENSIONS} dimensions, but this one would have {len(shape)}")
    if 0 in shape:
        return argument(np.empty(shape, supported(dtype)))
    if math.prod(shape) >= _MAX_ELEMENTS:
        raise ValueError(f"an array of shape {shape} is too large: an op's result must have under 2**31 elements")
    backlog = kept_alive = 0
    for each in step.inputs:
        backlog = max(backlog, each.backlog)
        if not each.was_read:
            each.was_read = True
            if isinstance(each.source, Leased):
                kept_alive += min(each.size * each.dtype.itemsize // _BYTES_OF_A_CALL, _MOST_CALLS_OF_A_TENSOR)
    return Node(step, shape, dtype, backlog + kept_alive)


def op(name: str, inputs: Sequence[Node], shape: Iterable[int], dtype: DType | None = None, **params: Any) -> Node:
    """The result has the first input's type, unless `dtype` says otherwise."""
    return record(Step(name, tuple(inputs), tuple(params.items())), shape, inputs[0].dtype if dtype is None else dtype)


def apply(name: str, first: Node, *others: Operand, **params: Any) -> Node:
    """An elementwise op."""
    inputs = [first, *(each if isinstance(each, Node) else constant(each, first.dtype) for each in others)]
    return op(name, inputs, common_shape(inputs), BOOL if name in _COMPARISONS else first.dtype, **params)


def common_shape(nodes: Sequence[Node]) -> Shape:
    shapes = [node.shape for node in nodes]
    distinct = {*shapes} - {()}
    return np.broadcast_shapes(*shapes) if len(distinct) > 1 else next(iter(distinct), ())
