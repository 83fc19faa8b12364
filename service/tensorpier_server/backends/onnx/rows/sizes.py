"""Symbolic integers: the dimensions of tensors, and the values that shape arithmetic computes from them."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tensorpier_server.backends.verdicts import Unproved

_MOST_FACTORS = 16
LEAK = "computes with the batch size"


@dataclass(frozen=True, slots=True)
class Size:
    """`factor * batch ** rows * product(symbols)`.

    A symbol stands for an integer that is the same for a batch as for each of its requests alone. It may be zero unless
    `Symbols` knows better; only one with a negative id may be negative. The batch size is at least 1.
    """

    factor: int
    rows: int = 0
    symbols: tuple[int, ...] = ()

    @property
    def known(self) -> int | None:
        return None if self.rows or self.symbols else self.factor

    @property
    def never_negative(self) -> bool:
        return self.factor >= 0 and all(symbol > 0 for symbol in self.symbols)

    def __mul__(self, other: "Size") -> "Size":
        factor, rows, symbols = self.factor * other.factor, self.rows + other.rows, self.symbols + other.symbols
        if abs(factor) >= 2**63 or rows + len(symbols) > _MOST_FACTORS:
            raise Unproved("has sizes too large to follow")
        return Size(factor, rows, tuple(sorted(symbols))) if factor else ZERO

    def over(self, divisor: "Size") -> "Size | None":
        """The quotient, if the division is exact whatever the symbols stand for."""
        symbols = Counter(self.symbols)
        symbols.subtract(divisor.symbols)
        if not divisor.factor or self.factor % divisor.factor or self.rows < divisor.rows or -symbols:
            return None
        return Size(self.factor // divisor.factor, self.rows - divisor.rows, tuple(sorted(symbols.elements())))


ZERO, ONE, BATCH = Size(0), Size(1), Size(1, rows=1)

Shape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


class Symbols:
    """Names the integers that are not a plain product, so that equal computations get equal names."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._derived: dict[Hashable, Size] = {}
        self._broadcast_from: dict[Size, frozenset[Size]] = {}
        self._run_time: set[int] = set()
        self._positive: set[int] = set()
        self._cut_at: dict[Size, Size] = {}
        self._settled_by: dict[int, frozenset[int]] = {}  # for a symbol that is a function of free dimensions alone

    def fresh(self, *, signed: bool = False) -> Size:
        symbol = next(self._ids)
        return Size(1, symbols=(-symbol if signed else symbol,))

    def free_dimension(self) -> Size:
        """A dimension of an input. It is not 0, since a request with an empty input is never batched."""
        size = self.fresh()
        self._run_time.update(size.symbols)
        self._positive.update(size.symbols)
        self._settled_by[size.symbols[0]] = frozenset(size.symbols)
        return size

    def free_dimensions_in(self, *sizes: Size) -> frozenset[int] | None:
        """The symbols of the inputs' dimensions that settle these sizes, or None if something else may bear on them."""
        symbols = {symbol for size in sizes for symbol in size.symbols}
        if not symbols <= self._settled_by.keys():
            return None
        return frozenset().union(*map(self._settled_by.__getitem__, symbols))

    def is_positive(self, size: Size) -> bool:
        return size.factor > 0 and self._positive.issuperset(size.symbols)

    def smaller(self, length: Size, end: Size) -> Size:
        """The size of `x[:end]`, for a positive `end` and an axis of positive `length`."""
        size = self.derived("smaller", length, end)
        self._positive.update(size.symbols)
        self._cut_at[size] = end
        return size

    def known_only_at_run_time(self, *sizes: Size) -> bool:
        """Other symbols may stand for constants that an optimizer can work out, though the proof could not."""
        symbols = {symbol for size in sizes for symbol in size.symbols}
        return bool(symbols) and symbols <= self._run_time

    def depending_on(self, *arguments: Size, signed: bool = False) -> Size:
        if any(argument.rows for argument in arguments):
            raise Unproved(LEAK)
        size = self.fresh(signed=signed)
        if self.known_only_at_run_time(*arguments):
            self._run_time.update(size.symbols)
        return size

    def derived(self, function: Hashable, *arguments: Size, signed: bool = False) -> Size:
        key = (function, arguments)
        if key not in self._derived:
            size = self._derived[key] = self.depending_on(*arguments, signed=signed)
            if (sources := self.free_dimensions_in(*arguments)) is not None:
                self._settled_by[size.symbols[0]] = sources
        return self._derived[key]

    def add(self, left: Size, right: Size) -> Size:
        if ZERO in (left, right):
            return right if left == ZERO else left
        if (left.rows, left.symbols) == (right.rows, right.symbols):
            return Size(left.factor + right.factor) * Size(1, left.rows, left.symbols)
        natural = left.never_negative and right.never_negative
        size = self.derived("add", left, right, signed=not natural)
        if natural and (self.is_positive(left) or self.is_positive(right)):
            self._positive.update(size.symbols)
        return size

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        """The dimension that results if these, none of which holds the batch, broadcast without error."""
        candidates = [size for size in dict.fromkeys(sizes) if size != ONE]
        if len(candidates) <= 1:
            return candidates[0] if candidates else ONE
        for size in candidates:
            if size.known is not None:
                return size
        sources = frozenset().union(*(self._broadcast_from.get(size, {size}) for size in candidates))
        # A size between 1 and another source is either 1 or equal to that source, as with `positions[:length]`.
        sources = frozenset(size for size in sources if self._cut_at.get(size) not in sources)
        if len(sources) == 1:
            return next(iter(sources))
        if len(sources) > _MOST_FACTORS:
            return self.depending_on(*candidates)
        result = self.derived("broadcast", *sorted(sources, key=lambda size: (size.symbols, size.factor)))
        self._broadcast_from[result] = sources
        if all(map(self.is_positive, sources)):
            self._positive.update(result.symbols)
        return result
