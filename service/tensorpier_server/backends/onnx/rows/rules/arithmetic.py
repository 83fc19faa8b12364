"""Elementwise ops on the items of small integer tensors, as exporters use them to compute shapes."""

from collections.abc import Callable

from tensorpier_server.backends.onnx.rows.sizes import ONE, ZERO, Size, Symbols


def within_int32(symbols: Symbols, size: Size) -> Size:
    """Element types are not followed, so a number that would wrap around in the narrower one is forgotten."""
    return size if abs(size.factor) < 2**31 else symbols.depending_on(size, signed=True)


def _subtract(symbols: Symbols, left: Size, right: Size) -> Size:
    return symbols.add(left, right * Size(-1))


def _multiply(_symbols: Symbols, left: Size, right: Size) -> Size:
    return left * right


def _divide(symbols: Symbols, left: Size, right: Size) -> Size:
    natural = left.never_negative and right.never_negative
    if natural and left.known is not None and right.known:
        return Size(left.factor // right.factor)
    return left.over(right) or symbols.derived("divide", left, right, signed=not natural)


def _remainder(symbols: Symbols, left: Size, right: Size) -> Size:
    if left.known is not None and right.known and left.never_negative and right.never_negative:
        return Size(left.factor % right.factor)
    # The sign convention is an attribute, so two remainders of the same operands need not be equal.
    return symbols.depending_on(left, right, signed=True)


def _equal(symbols: Symbols, left: Size, right: Size) -> Size:
    if left == right:
        return ONE
    for one, other in ((left, right), (right, left)):
        if one.known is not None and (other.known is not None or (one.known < 0 and other.never_negative)):
            return ZERO
    return symbols.derived("equal", left, right)


def _where(symbols: Symbols, condition: Size, chosen: Size, otherwise: Size) -> Size:
    if condition.known is not None:
        return chosen if condition.known else otherwise
    return symbols.derived("where", condition, chosen, otherwise, signed=True)


ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": Symbols.add,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _divide,
    "Mod": _remainder,
    "Equal": _equal,
    "Where": _where,
}
