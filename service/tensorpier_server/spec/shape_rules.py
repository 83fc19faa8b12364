"""What an exported program asks of its free dimensions, in a form that needs no torch."""

import math
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape

Shapes: TypeAlias = Mapping[str, Shape]
InputAxis: TypeAlias = tuple[str, int]

# torch traces as if every free size were at least this, and then accepts smaller ones all the same.
TRACED_FROM = 2
# What torch's printers call, beside Python's own operators.
_NAMES = {
    "math": math,
    "inf": math.inf,
    "torch": SimpleNamespace(sym_max=max, sym_min=min, sym_float=float, sym_int=int, _sym_sqrt=math.sqrt),
}
# Trying each row count is the only way to know that a rule holds for all of them.
_MOST_ROWS_TRIED = 256


@lru_cache(4096)
def _compiled(code: str) -> CodeType:
    return compile(code, "<shape rule>", "eval")


def evaluate(code: str, shapes: Shapes) -> Any:
    """Evaluates an expression in which `shape['x'][0]` is a size.

    It comes from the operator's file, so torch would run it too.
    """
    return eval(_compiled(code), _NAMES, {"shape": shapes})


class Rule(NamedTuple):
    """One condition on the inputs' shapes, as Python code, with the inputs that it reads and its text for errors."""

    condition: str
    inputs: tuple[str, ...]
    wording: str

    def holds(self, shapes: Shapes) -> bool:
        try:
            return bool(evaluate(self.condition, shapes))
        except ArithmeticError:
            return False


class OutputSize(NamedTuple):
    """The size of one axis of an output, where the inputs' shapes alone settle it."""

    equals: frozenset[InputAxis]
    depends_on: frozenset[InputAxis]


# By output and then by axis. What the model's graph does not show is left out, or None.
OutputSizes: TypeAlias = Mapping[str, tuple[OutputSize | None, ...]]


class ShapeRules(NamedTuple):
    """An exported program's conditions on its inputs' shapes, which the server checks before it queues a request.

    An integer input counts as a shape of that one size, and its rules are skipped until its value is given in that
    form.
    """

    rules: tuple[Rule, ...]
    on_rows: tuple[Rule, ...]  # those that might hold for a request, and not for a part of its rows
    least_rows: int
    most_rows: int | None
    free_axes: tuple[InputAxis, ...]  # beyond the first, each with its input
    equal_axes: tuple[tuple[InputAxis, ...], ...] = ()  # groups to which the row proof gave one size
    output_sizes: OutputSizes | None = None  # for shapes that were traced

    def check(self, label: str, shapes: Shapes) -> None:
        for rule in self.rules:
            if all(shapes[name] for name in rule.inputs) and not rule.holds(shapes):
                came = " and ".join(f"{list(shapes[name])} came for {name!r}" for name in rule.inputs)
                raise Cause.BAD_SHAPE.error(f"{label} needs {rule.wording}, but {came}")

    def were_traced(self, shapes: Shapes) -> bool:
        """Whether the row proof covers these shapes.

        torch runs a free size of 1, but its trace says nothing of it: a `squeeze` may then drop that axis.
        """
        equal = all(len({shapes[name][axis] for name, axis in group}) == 1 for group in self.equal_axes)
        return equal and all(shapes[name][axis] >= TRACED_FROM for name, axis in self.free_axes)

    def allow_chunks(self, shapes: Shapes, rows: int) -> bool:
        """Whether the rules also hold for every smaller number of rows."""
        if not self.on_rows:
            return True
        parts = ({name: (count, *shape[1:]) for name, shape in shapes.items()} for count in range(1, rows))
        return rows <= _MOST_ROWS_TRIED and all(rule.holds(part) for part in parts for rule in self.on_rows)
