"""Follows the batch axis through a graph, node by node."""

import contextlib
import graphlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import onnx

from tensorpier_server.backends.onnx.rows import guesses, row_numbers
from tensorpier_server.backends.onnx.rows.rules import RULES, elementwise, indexing
from tensorpier_server.backends.onnx.rows.rules.constants import constant_value
from tensorpier_server.backends.onnx.rows.sizes import BATCH, Size, Symbols
from tensorpier_server.backends.onnx.rows.step import Step
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Mixes, Unproved

_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.
_LONGEST_NAME = 80
SHAPE_READERS = ("Shape", "Size")
# onnxruntime loads graphs with ranks and axes that it rejects only when they run.
_MISFITS = (LookupError, ValueError, TypeError, ArithmeticError)

Axes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Refusal:
    """A node that the proof could not follow, or that certainly mixes rows."""

    position: int
    reason: str
    mixes: bool


def quoted(name: str) -> str:
    return repr(name if len(name) <= _LONGEST_NAME else name[-_LONGEST_NAME:])


class Trace:
    """The value of every tensor that could be followed, and the nodes at which following stopped.

    It goes on past a refusal, with guesses at the node's outputs, since a later node may show that rows are certainly
    mixed. Each group of `equal_axes` is taken to have one size.
    Raises Unproved, with a whole sentence, if there is nowhere to start.
    """

    def __init__(self, model: onnx.ModelProto, equal_axes: Iterable[Axes] = ()) -> None:
        self.values: dict[str, Value] = {}
        self.refusals: list[Refusal] = []
        self._model = model
        self._guessed: dict[str, Value] = {}
        self.symbols = Symbols()
        self._free: dict[tuple[str, int], Size] = {}
        for group in equal_axes:
            self._free |= dict.fromkeys(group, self.symbols.free_dimension())
        self._opset = _standard_opset(model)
        self._functions = {(_domain(function.domain), function.name) for function in model.functions}
        self._declarations: dict[str, list[onnx.TensorShapeProto]] = {}
        self._misdeclared: set[str] = set()

        graph = model.graph
        for declared in (*graph.value_info, *graph.output):
            if declared.type.tensor_type.HasField("shape"):
                self._declarations.setdefault(declared.name, []).append(declared.type.tensor_type.shape)
        self._read_initializers(graph)
        self.inputs = [declared for declared in graph.input if declared.name not in self.values]
        for declared in self.inputs:
            self._define(declared.name, self._input_value(declared))
        self._batch_names = {declared.type.tensor_type.shape.dim[0].dim_param for declared in self.inputs} - {""}
        for position, node in _in_running_order(graph):
            if all(name in self.values for name in node.input if name):
                self._follow(position, node)
            else:
                self._look_for_mixing(position, node)

    def _read_initializers(self, graph: onnx.GraphProto) -> None:
        tensors: list[onnx.TensorProto | onnx.SparseTensorProto] = [*graph.initializer, *graph.sparse_initializer]
        for tensor in tensors:
            name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
            try:
                self._define(name, constant_value(tensor))
            except Unproved as error:
                raise Unproved(f"initializer {quoted(name)} {error}") from None

    def _input_value(self, declared: onnx.ValueInfoProto) -> Value:
        dims = declared.type.tensor_type.shape.dim
        try:
            if not dims:
                raise Unproved("is not declared as a tensor with an axis 0")
            if _is_fixed(dims[0]):
                raise Unproved(f"has the fixed size {dims[0].dim_value} on axis 0")
            # A free dimension gets its own symbol: nothing enforces that equal names mean equal sizes.
            shape = [BATCH]
            for axis, dim in enumerate(dims[1:], 1):
                assumed = self._free.get((declared.name, axis))
                shape.append(Size(dim.dim_value) if _is_fixed(dim) else assumed or self.symbols.free_dimension())
            return Value(tuple(shape))
        except Unproved as error:
            raise Unproved(f"input {quoted(declared.name)} {error}") from None

    def _follow(self, position: int, node: onnx.NodeProto) -> None:
        try:
            self._check_declarations(node)
            for name, value in self._outputs(node, [self.values.get(name) for name in node.input]).items():
                self._define(name, value)
        except Unproved as error:
            self._refuse(position, node, str(error), mixes=isinstance(error, Mixes))
            self._look_for_mixing(position, node)
        except _MISFITS:
            self._refuse(position, node, "has arguments that do not fit its inputs", mixes=False)

    def _look_for_mixing(self, position: int, node: onnx.NodeProto) -> None:
        """Follows a node at or behind a refusal. Nothing is proved any more, so only mixing is of interest."""
        read = {name: self.values.get(name) or self._guessed.get(name) for name in names_read(node)}
        inputs = [read.get(name) for name in node.input]
        if inputs and inputs[0] is None and guesses.works_on_all_elements(node):
            inputs[0] = read[node.input[0]] = Value((BATCH,))
        try:
            if None not in read.values():
                self._guessed |= self._outputs(node, inputs)
                return
        except Mixes as error:
            # Guessed indices may be those by which each row picks itself.
            picks_by_guess = node.op_type in indexing.RULES and not self._guessed.keys().isdisjoint(node.input[1:])
            if not picks_by_guess:
                self._refuse(position, node, str(error), mixes=True)
        except (Unproved, *_MISFITS):
            pass
        with contextlib.suppress(Unproved, *_MISFITS):
            self._guess(node, read)

    def _guess(self, node: onnx.NodeProto, read: dict[str, Value | None]) -> None:
        known = {name: value for name, value in read.items() if value is not None}
        if not self._has_rule(node) and len(known) == len(read):
            self._guessed |= guesses.behind_unknown_op(self._model, node, known, self.symbols)
        elif node.op_type in elementwise.RULES and (batched := [value for value in known.values() if value.batched]):
            widest = max(batched, key=lambda value: value.rank)
            self._guessed[node.output[0]] = widest.with_shape(widest.shape)
        for name in node.output:
            for shape in self._declarations.get(name, ()):
                if value := guesses.from_shape(shape, self._batch_names, self.symbols):
                    self._guessed[name] = value

    def _has_rule(self, node: onnx.NodeProto) -> bool:
        key = (_domain(node.domain), node.op_type)
        return key in RULES and key not in self._functions

    def _outputs(self, node: onnx.NodeProto, inputs: list[Value | None]) -> dict[str, Value]:
        if not self._has_rule(node):
            raise Unproved("is not known to keep rows apart")
        rule = RULES[_domain(node.domain), node.op_type]
        # The usual rules know nothing of row numbers, and must not pass them on unawares.
        plain = [value and replace(value, numbering=None) for value in inputs]
        step = Step(node, plain, self._opset, self.symbols)
        outputs = step.apply(rule if plain == inputs else row_numbers.rule_for(step, inputs, rule))
        if row_numbers.copies_elements(step) and inputs[0]:
            return {name: replace(value, bound=inputs[0].bound) for name, value in outputs.items()}
        return outputs

    def _check_declarations(self, node: onnx.NodeProto) -> None:
        if not self._misdeclared.isdisjoint(node.input):
            # onnxruntime replaces such a node with the declared sizes, right or wrong.
            if node.op_type in SHAPE_READERS:
                raise Unproved("reads a shape that the model declares differently")
            self._misdeclared.update(filter(None, node.output))

    def _define(self, name: str, value: Value) -> None:
        if name in self.values:
            raise Unproved("redefines a name")
        self.values[name] = value
        if not all(_agrees(declared, value) for declared in self._declarations.get(name, ())):
            self._misdeclared.add(name)

    def _refuse(self, position: int, node: onnx.NodeProto, problem: str, *, mixes: bool) -> None:
        name = quoted(node.name) if node.name else f"#{position}"
        self.refusals.append(Refusal(position, f"node {name} ({quoted(node.op_type)}) {problem}", mixes))


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the tensors that its subgraphs take from the enclosing graph."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {name for inner in graph.node for name in inner.output}
        own |= {declared.name for declared in graph.input} | {tensor.name for tensor in graph.initializer}
        names += [name for inner in graph.node for name in names_read(inner) if name not in own]
    return list(filter(None, names))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _standard_opset(model: onnx.ModelProto) -> int:
    versions = {opset.version for opset in model.opset_import if not _domain(opset.domain)}
    uses_standard_ops = any(not _domain(node.domain) for node in model.graph.node)
    if uses_standard_ops and (len(versions) != 1 or min(versions) < _OLDEST_OPSET):
        raise Unproved(f"the model does not name a single opset of {_OLDEST_OPSET} or later")
    return max(versions, default=0)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _agrees(declared: onnx.TensorShapeProto, value: Value) -> bool:
    return len(declared.dim) == value.rank and all(
        dim.dim_value == size.known for dim, size in zip(declared.dim, value.shape, strict=True) if _is_fixed(dim)
    )


def _in_running_order(graph: onnx.GraphProto) -> Iterator[tuple[int, onnx.NodeProto]]:
    """onnxruntime accepts nodes in any order."""
    nodes = list(graph.node)
    producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}

    def producers_of(names: Iterable[str]) -> list[int]:
        return [producers[name] for name in names if name in producers]

    needs = {position: producers_of(names_read(node)) for position, node in enumerate(nodes)}
    sorter = graphlib.TopologicalSorter(needs)
    return ((position, nodes[position]) for position in sorter.static_order())
