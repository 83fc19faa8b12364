"""Functions on FP32 and FP64 that ONNX lacks, or that ONNX Runtime has only for FP32. Each is good to a few ulps."""

import math
from collections.abc import Callable
from functools import partial

from tensorpier._xp.kernels import bits_of, cast, from_bits, is_nan, select
from tensorpier._xp.nodes import FLOAT32, Node, apply, constant

absolute, exp, log, sqrt, floor, is_inf, larger, smaller = (
    partial(apply, name) for name in ("Abs", "Exp", "Log", "Sqrt", "Floor", "IsInf", "Max", "Min")
)
_LN2 = math.log(2)
# Beyond these, exp(-x) vanishes beside exp(x), and 1 beside x * x.
_LARGE_EXPONENT, _LARGE = 20, 1e9
# Their sum is pi. The first three have 26 bits, so their products with up to 2**26 half turns are exact.
_PARTS_OF_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467864107189e-16, 1.27366343270219e-24)
_LARGEST_REDUCED = 2e8


def _in_fp32(name: str) -> Callable[[Callable[[Node], Node]], Callable[[Node], Node]]:
    """The op `name` serves FP32, and the decorated function FP64."""
    return lambda composed: lambda x: apply(name, x) if x.dtype == FLOAT32 else composed(x)


def signbit(x: Node) -> Node:
    return bits_of(x) < 0


def copysign(x: Node, y: Node) -> Node:
    sign = -(2 ** (8 * x.dtype.itemsize - 1))
    return from_bits((bits_of(x) & ~sign) | (bits_of(y) & sign), x.dtype)


def nextafter(x: Node, y: Node) -> Node:
    """Takes 16-bit floats as they are."""
    wide_x, wide_y = (cast(each, FLOAT32) if each.dtype.itemsize == 2 else each for each in (x, y))
    bits = bits_of(x)
    moved = from_bits(select((wide_x < wide_y) ^ (wide_x < 0), bits + 1, bits - 1), x.dtype)
    least = copysign(from_bits(constant(1, bits.dtype), x.dtype), y)
    return select(
        is_nan(x) | is_nan(y), math.nan, select(wide_x.equals(wide_y), y, select(wide_x.equals(0), least, moved))
    )


def trunc(x: Node) -> Node:
    return copysign(floor(absolute(x)), x)


def expm1(x: Node) -> Node:
    """Kahan's method: the logarithm undoes the rounding of the exponential. `log1p` is its mirror image."""
    u = exp(x)
    less_one = u - 1
    return select(u.equals(1), x, select(less_one.equals(-1) | is_inf(u), less_one, less_one * (x / log(u))))


def log1p(x: Node) -> Node:
    u = x + 1
    return select(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def logarithm(base: int, x: Node) -> Node:
    """Exact for the base's powers, as callers round it down."""
    close = log(x) / math.log(base)
    whole = apply("Round", close)
    return select(
        apply("Pow", constant(base, x.dtype), whole).equals(x) & (absolute(close - whole) < 1e-3), whole, close
    )


def logaddexp(x: Node, y: Node) -> Node:
    return select(x.equals(y), x + _LN2, larger(x, y) + log1p(exp(-absolute(x - y))))


def hypot(x: Node, y: Node) -> Node:
    a, b = absolute(x), absolute(y)
    long = larger(a, b)
    ratio = smaller(a, b) / long
    return select(is_inf(x) | is_inf(y), math.inf, select(long.equals(0), 0, long * sqrt(ratio * ratio + 1)))


def _wave(name: str, x: Node, phase: float) -> Node:
    """sin(x + phase * pi), by Cody and Waite's reduction. Near a zero, the FP64 kernels alone lose all digits."""
    turns = apply("Round", x / math.pi + phase)
    multiple, rest = turns - phase, x
    for part in _PARTS_OF_PI:
        rest -= multiple * part
    sign = 1 - (turns - floor(turns / 2) * 2) * 2
    a = absolute(x)
    return select((a > 1) & (a < _LARGEST_REDUCED), apply("Sin", rest) * sign, apply(name, x))


@_in_fp32("Sin")
def sin(x: Node) -> Node:
    return _wave("Sin", x, 0)


@_in_fp32("Cos")
def cos(x: Node) -> Node:
    return _wave("Cos", x, 0.5)


@_in_fp32("Tan")
def tan(x: Node) -> Node:
    return sin(x) / cos(x)


@_in_fp32("Atan")
def atan(x: Node) -> Node:
    """FP32 gives a first guess. Adding the tangent of its error leaves a third of that error's cube, under 1e-21."""
    a = smaller(absolute(x), 1e30)
    guess = cast(apply("Atan", cast(a, FLOAT32)), x.dtype)
    s, c = apply("Sin", guess), apply("Cos", guess)
    return copysign(guess + (a * c - s) / (c + a * s), x)


@_in_fp32("Asin")
def asin(x: Node) -> Node:
    return atan(x / sqrt((1 - x) * (x + 1)))


@_in_fp32("Acos")
def acos(x: Node) -> Node:
    return atan(sqrt((1 - x) / (x + 1))) * 2


def atan2(y: Node, x: Node) -> Node:
    ratio = select(is_inf(x) & is_inf(y), 1, select(x.equals(0) & y.equals(0), 0, absolute(y / x)))
    angle = atan(ratio)
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def _half_exp(a: Node) -> Node:
    """exp(a) / 2, which is finite a little further than exp(a)."""
    root = exp(a / 2)
    return root / 2 * root


@_in_fp32("Sinh")
def sinh(x: Node) -> Node:
    a = absolute(x)
    t = expm1(a)
    return copysign(select(a > _LARGE_EXPONENT, _half_exp(a), (t + t / (t + 1)) / 2), x)


@_in_fp32("Cosh")
def cosh(x: Node) -> Node:
    a = absolute(x)
    return select(a > _LARGE_EXPONENT, _half_exp(a), (exp(a) + exp(-a)) / 2)


@_in_fp32("Asinh")
def asinh(x: Node) -> Node:
    a = absolute(x)
    square = a * a
    return copysign(select(a > _LARGE, log(a) + _LN2, log1p(a + square / (sqrt(square + 1) + 1))), x)


@_in_fp32("Acosh")
def acosh(x: Node) -> Node:
    t = x - 1
    return select(x > _LARGE, log(x) + _LN2, log1p(t + sqrt(t) * sqrt(x + 1)))


@_in_fp32("Atanh")
def atanh(x: Node) -> Node:
    a = absolute(x)
    return copysign(log1p(a * 2 / (1 - a)) / 2, x)


def _truncated_remainder(x: Node, y: Node) -> tuple[Node, Node]:
    """C's fmod, and where it has the wrong sign for Python's."""
    rest = apply("Mod", x, y, fmod=1)
    return rest, ~rest.equals(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Node, y: Node) -> Node:
    rest, is_wrong = _truncated_remainder(x, y)
    return copysign(select(is_wrong, rest + y, rest), y)


def floor_divide(x: Node, y: Node) -> Node:
    """As in Python, 1 // 0.1 is 9, which floor(1 / 0.1) is not."""
    rest, is_wrong = _truncated_remainder(x, y)
    close, quotient = (x - rest) / y - cast(is_wrong, x.dtype), x / y
    whole = floor(close)
    return select(y.equals(0), quotient, copysign(whole + cast(close - whole > 0.5, x.dtype), quotient))
