"""The elementwise functions. numpy's own ufuncs choose the types, and a table gives the steps for each kind of type."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorpier._xp import floats
from tensorpier._xp.kernels import cast, expanded, filled, gathered, is_nan, select, widened
from tensorpier._xp.nodes import (
    BOOL,
    UINT8,
    UINT64,
    DType,
    Node,
    Operand,
    apply,
    argument,
    common_shape,
    constant,
    is_float,
    supported,
)

Lowering = Callable[..., Node]
_FEWEST_EXPONENT_BITS = 4


class Rule(NamedTuple):
    """A function's ufunc, and its steps for floats, integers and booleans: an ONNX op's name, or a function."""

    ufunc: np.ufunc
    floats: Lowering | str | None = None
    integers: Lowering | str | None = None
    booleans: Lowering | str | None = None


def _same(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return x * x


def _always(value: bool) -> Lowering:
    return lambda x: filled(x.shape, value, BOOL)


def _safe_divisor(y: Node) -> tuple[Node, Node]:
    """A divisor of 0 or -1 can trap, so it becomes 1. The second result says where."""
    traps = y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)
    return select(traps, 1, y), traps


def _floor_divide(x: Node, y: Node) -> Node:
    divisor, traps = _safe_divisor(y)
    quotient = x / divisor
    if x.dtype.kind == "i":
        quotient -= cast(~(quotient * divisor).equals(x) & ((x ^ divisor) < 0), x.dtype)
    return quotient * select(~traps, 1, y)


def _power(x: Node, y: Node) -> Node:
    """By squaring, because Pow takes integers through doubles."""
    if (known := y.known) is not None:
        if (known < 0).any():
            raise ValueError("Integers to negative integer powers are not allowed.")
        bits = max(int(known.max(initial=0)).bit_length(), _FEWEST_EXPONENT_BITS)
    else:
        bits = 8 * y.dtype.itemsize
        if y.dtype.kind == "i":  # a negative exponent is an index out of range, which fails the run
            y += gathered(constant([0], y.dtype), cast(y < 0, np.dtype("i8")))
    result = constant(1, x.dtype)
    for _ in range(bits):
        result *= (x - 1) * (y & 1) + 1
        x, y = x * x, y / 2
    return result


def _shift(direction: str, x: Node, y: Node) -> Node:
    unsigned = np.dtype("u8" if x.dtype.itemsize == 8 else "u4")
    count = cast(y, unsigned)
    fits = cast(count < 8 * x.dtype.itemsize, unsigned)
    return cast(apply("BitShift", cast(x, unsigned), count * fits, direction=direction) * fits, x.dtype)


def _shift_right(x: Node, y: Node) -> Node:
    signs = -cast(x < 0, x.dtype)
    return _shift("RIGHT", x ^ signs, y) ^ signs


def _comparison(ufunc: np.ufunc, compare: Lowering) -> Rule:
    def integers(x: Node, y: Node) -> Node:
        if x.dtype == y.dtype:
            return compare(x, y)
        signed, if_negative = (y, ufunc(0, -1)) if x.dtype == UINT64 else (x, ufunc(-1, 0))
        return select(signed < 0, if_negative, compare(cast(x, UINT64), cast(y, UINT64)))

    return Rule(ufunc, compare, integers, lambda x, y: compare(cast(x, UINT8), cast(y, UINT8)))


def _logical(ufunc: np.ufunc, name: str) -> Rule:
    def lower(*inputs: Node) -> Node:
        return apply(name, *(cast(each, BOOL) for each in inputs))

    return Rule(ufunc, lower, lower, lower)


_COMPARISONS = {
    "equal": _comparison(np.equal, Node.equals),
    "not_equal": _comparison(np.not_equal, lambda x, y: ~x.equals(y)),
    "less": _comparison(np.less, operator.lt),
    "less_equal": _comparison(np.less_equal, partial(apply, "LessOrEqual")),
    "greater": _comparison(np.greater, operator.gt),
    "greater_equal": _comparison(np.greater_equal, partial(apply, "GreaterOrEqual")),
}
RULES = _COMPARISONS | {
    "abs": Rule(np.absolute, "Abs", "Abs", _same),
    "acos": Rule(np.arccos, floats.acos),
    "acosh": Rule(np.arccosh, floats.acosh),
    "add": Rule(np.add, "Add", "Add", "Or"),
    "asin": Rule(np.arcsin, floats.asin),
    "asinh": Rule(np.arcsinh, floats.asinh),
    "atan": Rule(np.arctan, floats.atan),
    "atan2": Rule(np.arctan2, floats.atan2),
    "atanh": Rule(np.arctanh, floats.atanh),
    "bitwise_and": Rule(np.bitwise_and, None, "BitwiseAnd", "And"),
    "bitwise_invert": Rule(np.invert, None, "BitwiseNot", "Not"),
    "bitwise_left_shift": Rule(np.left_shift, None, partial(_shift, "LEFT")),
    "bitwise_or": Rule(np.bitwise_or, None, "BitwiseOr", "Or"),
    "bitwise_right_shift": Rule(np.right_shift, None, _shift_right),
    "bitwise_xor": Rule(np.bitwise_xor, None, "BitwiseXor", "Xor"),
    "ceil": Rule(np.ceil, "Ceil", _same, _same),
    "conj": Rule(np.conjugate, _same, _same),
    "copysign": Rule(np.copysign, floats.copysign),
    "cos": Rule(np.cos, floats.cos),
    "cosh": Rule(np.cosh, floats.cosh),
    "divide": Rule(np.divide, "Div"),
    "exp": Rule(np.exp, "Exp"),
    "expm1": Rule(np.expm1, floats.expm1),
    "floor": Rule(np.floor, "Floor", _same, _same),
    "floor_divide": Rule(np.floor_divide, floats.floor_divide, _floor_divide),
    "hypot": Rule(np.hypot, floats.hypot),
    "isfinite": Rule(np.isfinite, lambda x: floats.absolute(x) < np.inf, _always(True), _always(True)),
    "isinf": Rule(np.isinf, "IsInf", _always(False), _always(False)),
    "isnan": Rule(np.isnan, is_nan, is_nan, is_nan),
    "log": Rule(np.log, "Log"),
    "log10": Rule(np.log10, partial(floats.logarithm, 10)),
    "log1p": Rule(np.log1p, floats.log1p),
    "log2": Rule(np.log2, partial(floats.logarithm, 2)),
    "logaddexp": Rule(np.logaddexp, floats.logaddexp),
    "logical_and": _logical(np.logical_and, "And"),
    "logical_not": _logical(np.logical_not, "Not"),
    "logical_or": _logical(np.logical_or, "Or"),
    "logical_xor": _logical(np.logical_xor, "Xor"),
    "maximum": Rule(np.maximum, "Max", lambda x, y: select(x > y, x, y), "Or"),
    "minimum": Rule(np.minimum, "Min", lambda x, y: select(x < y, x, y), "And"),
    "multiply": Rule(np.multiply, "Mul", "Mul", "And"),
    "negative": Rule(np.negative, operator.neg, operator.neg),
    "nextafter": Rule(np.nextafter, floats.nextafter),
    "positive": Rule(np.positive, _same, _same),
    "pow": Rule(np.power, "Pow", _power),
    "reciprocal": Rule(np.reciprocal, "Reciprocal"),
    "remainder": Rule(np.remainder, floats.remainder, lambda x, y: apply("Mod", x, _safe_divisor(y)[0])),
    "sign": Rule(np.sign, "Sign", lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),
    "signbit": Rule(np.signbit, floats.signbit),
    "sin": Rule(np.sin, floats.sin),
    "sinh": Rule(np.sinh, floats.sinh),
    "sqrt": Rule(np.sqrt, "Sqrt"),
    "square": Rule(np.square, _square, _square),
    "subtract": Rule(np.subtract, "Sub", "Sub"),
    "tan": Rule(np.tan, floats.tan),
    "tanh": Rule(np.tanh, "Tanh"),
    "trunc": Rule(np.trunc, floats.trunc, _same, _same),
}


def typed(operand: Operand, dtype: DType) -> Node:
    return cast(operand, dtype) if isinstance(operand, Node) else argument(operand, dtype)


def promoted(*operands: Operand) -> list[Node]:
    dtype = supported(np.result_type(*(each.dtype if isinstance(each, Node) else each for each in operands)))
    return [typed(each, dtype) for each in operands]


def compute(name: str, *operands: Operand) -> Node:
    rule = RULES[name]
    if len(operands) != rule.ufunc.nin:
        raise TypeError(f"{name} takes {rule.ufunc.nin} arrays, but {len(operands)} came")
    kinds = [each.dtype if isinstance(each, Node) else BOOL if type(each) is bool else type(each) for each in operands]
    *dtypes, result = rule.ufunc.resolve_dtypes((*kinds, None))
    nodes = [each for each in operands if isinstance(each, Node)]
    if not nodes:
        return compute(name, *promoted(*operands))
    shape = common_shape(nodes)
    try:
        inputs = [typed(each, supported(dtype)) for each, dtype in zip(operands, dtypes, strict=True)]
    except OverflowError:
        if name not in _COMPARISONS:
            raise
        # A Python integer beyond the type's range compares alike with all its values.
        samples: list[Any] = [np.zeros((), each.dtype) if isinstance(each, Node) else each for each in operands]
        return filled(shape, rule.ufunc(*samples), BOOL)
    dtype = dtypes[0]
    lowering = rule.floats if is_float(dtype) else rule.booleans if dtype == BOOL else rule.integers
    if lowering is None:
        raise TypeError(f"pier.xp has no {name} for {dtype}")
    if name != "nextafter":
        inputs = [widened(each) for each in inputs]
    return cast(apply(lowering, *inputs) if isinstance(lowering, str) else lowering(*inputs), result)


def round(x: Node, /) -> Node:
    return (
        cast(apply("Round", widened(x)), x.dtype)
        if is_float(x.dtype)
        else cast(x, np.round(np.zeros(1, x.dtype)).dtype)
    )


def imag(x: Node, /) -> Node:
    return filled(x.shape, 0, x.dtype)


def clip(x: Node, /, min: Operand | None = None, max: Operand | None = None) -> Node:
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        min = limits.min if type(min) is int and min < limits.min else min
        max = limits.max if type(max) is int and max > limits.max else max
    x = promoted(x, *(bound for bound in (min, max) if bound is not None))[0]
    x = x if min is None else compute("maximum", x, min)
    return x if max is None else compute("minimum", x, max)


def where(condition: Node, x1: Operand, x2: Operand, /) -> Node:
    chosen, other = promoted(x1, x2)
    shape = common_shape([condition, chosen, other])
    return expanded(select(cast(condition, BOOL), chosen, other), shape)
