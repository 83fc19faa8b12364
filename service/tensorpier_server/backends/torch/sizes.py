"""Turns a program's symbolic sizes, their ranges and its guards into rules on the shapes of a request."""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.archive import TreePath
from tensorpier_server.backends.torch.effects import makes_new_tensor
from tensorpier_server.spec.shape_rules import TRACED_FROM, InputAxis, OutputSize, Rule, ShapeRules, Shapes

_ALIGNED = 8
_AXIS_OR_VALUE = r"(?:\.size\(\)\[(\d+)\]|(?![.\[\w]))"
_SIZE = re.compile(r"""shape\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]\[(\d+)\]""")


class Sizes:
    """The shapes that a program takes: rules for the server to check, and examples for the self-check."""

    def __init__(
        self,
        exported: ExportedProgram,
        inputs: Mapping[str, Node],
        paths: Mapping[str, tuple[int, TreePath]],
        outputs: Mapping[str, object],
    ) -> None:
        self._ranges = exported.range_constraints
        self._dims = {name: _dims(node) for name, node in inputs.items()}
        self._inputs = inputs
        free = {
            (name, axis): size.node.expr
            for name, node in inputs.items()
            for axis, size in enumerate(_dims(node))
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        self._free = {f"shape[{name!r}][{axis}]": expression for (name, axis), expression in free.items()}
        self._solved: dict[str, str] = {}  # code for each symbol, by its name

        rules = (*self._relations(), *self._guards(exported._guards_code, paths))
        on_rows = tuple(filter(_may_fail_for_fewer_rows, rules))
        bounds = [self._bounds(free.get((name, 0))) for name in inputs]
        least = max((low for low, _ in bounds), default=0)
        most = min((high for _, high in bounds if high is not None), default=None)
        output_sizes = {
            name: tuple(_output_size(size, free) for size in value.shape)
            for name, value in outputs.items()
            if isinstance(value, torch.Tensor)
        }
        free_axes = tuple((name, axis) for name, axis in free if axis)
        self.rules = ShapeRules(rules, on_rows, least, most, free_axes, (), output_sizes)
        self.largest_tensor = self._largest_tensor(exported)

    def probe_shapes(self) -> list[Shapes]:
        """Small shapes for the self-check: two that differ in every free size, where the rules allow that."""
        first = self.example(TRACED_FROM) or self._resized(0, self._alignment)
        others = (self.example(rows, growth) for rows in (TRACED_FROM + 1, 0) for growth in (1, -1, 0))
        return [first, next(filter(None, others), first)]

    def example(self, rows: int, growth: int = 0) -> Shapes | None:
        """Shapes like those at export, with this many rows and the other free sizes grown. None if not allowed."""
        return self._if_allowed(self._resized(rows, self._alignment + growth))

    @cached_property
    def _alignment(self) -> int:
        """The growth that makes lengths multiples of 8, as in buckets. Compiled attention may depend on that."""
        for growth in range(_ALIGNED):
            shapes = self._if_allowed(self._resized(0, growth))
            if shapes and all(shapes[name][axis] % _ALIGNED == 0 for name, axis in self.rules.free_axes):
                return growth
        return 0

    def _if_allowed(self, shapes: Shapes) -> Shapes | None:
        return shapes if all(rule.holds(shapes) for rule in self.rules.rules) else None

    def _resized(self, rows: int, growth: int) -> Shapes:
        """0 rows stands for as many as at export."""
        free = [size.node for dims in self._dims.values() for size in dims if not isinstance(size, int)]
        values = {size.expr: max(TRACED_FROM, size.hint + growth) for size in free if size.expr.is_Symbol}
        if rows:
            firsts = [dims[0].node.expr for dims in self._dims.values() if dims and not isinstance(dims[0], int)]
            values |= {first: rows for first in firsts if first.is_Symbol}

        def resized(size: Any) -> int:
            if isinstance(size, int):
                return size
            return int(value if (value := size.node.expr.subs(values)).is_Integer else size.node.hint)

        return {name: tuple(map(resized, dims)) for name, dims in self._dims.items()}

    def _relations(self) -> Iterator[Rule]:
        # Plain symbols first, so that the sizes derived from them are told in their terms.
        for size, expression in sorted(self._free.items(), key=lambda item: not item[1].is_Symbol):
            least, most = self._bounds(expression)
            if least:
                yield self._rule(f"{size} >= {least}", f"{size} to be at least {least}")
            if most is not None:
                yield self._rule(f"{size} <= {most}", f"{size} to be at most {most}")
            if (known := self._code(expression)) is not None:
                yield self._rule(f"{size} == {known}", f"{size} to equal {known}")
            elif expression.is_Symbol:
                self._solved[expression.name] = size
            elif len(expression.free_symbols) == 1 and (line := expression.as_poly()) and line.is_linear:
                (symbol,), (factor, offset) = expression.free_symbols, line.all_coeffs()
                self._solved[symbol.name] = f"(({size} - {offset}) // {factor})"
                wording = f"{size} to be {factor} * n + {offset} for some integer n"
                yield self._rule(f"({size} - {offset}) % {factor} == 0", wording)

    def _bounds(self, expression: Any) -> tuple[int, int | None]:
        found = self._ranges.get(expression)
        if found is None:
            return 0, None
        least = int(found.lower) if found.lower.is_Integer and found.lower > TRACED_FROM else 0
        return least, int(found.upper) if found.upper.is_Integer else None

    def _guards(self, guards: list[str], paths: Mapping[str, tuple[int, TreePath]]) -> Iterator[Rule]:
        """What the trace assumed, such as the way that an `if` on a size went."""
        sources = {name: re.compile(_source(*tree_path) + _AXIS_OR_VALUE) for name, tree_path in paths.items()}
        for guard in dict.fromkeys(guards):
            for name, source in sources.items():
                guard = source.sub(lambda found: f"shape[{name!r}][{found[1] or 0}]", guard)  # noqa: B023
            left, _, right = guard.partition(" == ")
            repeats_a_relation = left in self._free and self._free[left] == self._free.get(right)
            # What is left of L is about strides, and a request's tensors are contiguous.
            if not repeats_a_relation and not re.search(r"\bL\[", guard):
                yield self._rule(guard, f"{ast.unparse(ast.parse(guard))}, as it was when exported")

    def _rule(self, condition: str, wording: str) -> Rule:
        def in_words(size: re.Match[str]) -> str:
            is_tensor = isinstance(self._inputs[ast.literal_eval(size[1])].meta["val"], torch.Tensor)
            return f"axis {size[2]} of " * is_tensor + f"input {size[1]}"

        names = dict.fromkeys(ast.literal_eval(name) for name, _ in _SIZE.findall(condition))
        return Rule(condition, tuple(names), _SIZE.sub(in_words, wording))

    def _code(self, expression: Any) -> str | None:
        """None if the inputs' shapes do not settle it."""
        if not all(symbol.name in self._solved for symbol in expression.free_symbols):
            return None
        printed: str = PythonPrinter().doprint(expression)
        return re.sub(r"\b\w+\b", lambda word: self._solved.get(word[0], word[0]), printed)

    def _largest_tensor(self, exported: ExportedProgram) -> str:
        """Code for the bytes of the largest tensor that every run makes, as far as shapes tell."""
        module = exported.graph_module
        made = [node for node in module.graph.nodes if node.op == "call_function" and makes_new_tensor(node)]
        values = [node.meta["val"] for node in made + nodes.nodes_in(nodes.results(module))]
        shapes = {
            (value.element_size(), *(size if isinstance(size, int) else size.node.expr for size in value.shape))
            for value in values
            if isinstance(value, torch.Tensor)
        }
        codes = {self._code(sympy.Mul(*factors)) for factors in shapes}
        return f"max([0, {', '.join(filter(None, codes))}])"


def _output_size(size: Any, free: Mapping[InputAxis, Any]) -> OutputSize | None:
    """`free` has the expression of each free size of the inputs. A symbol that is in none depends on values."""
    expression = sympy.Integer(size) if isinstance(size, int) else size.node.expr
    sources = {axis: each for axis, each in free.items() if each.free_symbols & expression.free_symbols}
    if expression.free_symbols.difference(*(each.free_symbols for each in sources.values())):
        return None
    return OutputSize(frozenset(axis for axis, each in sources.items() if each == expression), frozenset(sources))


def _may_fail_for_fewer_rows(rule: Rule) -> bool:
    condition = _SIZE.sub(lambda size: "rows" if size[2] == "0" else "other", rule.condition)
    return "rows" in condition and not re.fullmatch(r"rows == rows|rows <= \d+", condition)


def _dims(node: Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return tuple(value.shape) if isinstance(value, torch.Tensor) else (value,)


def _source(position: int, tree_path: TreePath) -> str:
    """A pattern for the ways in which a guard may spell this input."""
    argument = tree_path[0]
    roots = [f"L[{argument.key!r}]", f"L['kwargs'][{argument.key!r}]"]
    if starred := re.fullmatch(r"(\w+)_(\d+)", str(argument.key)):
        roots.append(f"L[{starred[1]!r}][{starred[2]}]")
    steps = [[f"[{key!r}]", f".{key}", f"[{key if isinstance(key, int) else at}]"] for at, key in tree_path[1:]]
    nested = "".join(f"(?:{'|'.join(map(re.escape, spellings))})" for spellings in [roots, *steps])
    return rf"(?:{nested}|L\['flat_args'\]\[{position}\])"
