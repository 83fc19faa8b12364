"""Follows the batch axis through a graph, node by node."""

import graphlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx

from tensorpier_server.backends.onnx.rows.rules import RULES
from tensorpier_server.backends.onnx.rows.rules.constants import constant_value
from tensorpier_server.backends.onnx.rows.sizes import BATCH, Size, Symbols
from tensorpier_server.backends.onnx.rows.step import Step
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Mixes, Unproved

_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.
_LONGEST_NAME = 80
SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Refusal:
    position: int
    reason: str
    mixes: bool


def quoted(name: str) -> str:
    return repr(name if len(name) <= _LONGEST_NAME else name[-_LONGEST_NAME:])


class Trace:
    """The value of every tensor that could be followed, and the nodes at which following stopped.

    It goes on past a refusal along the other branches, since one of them may show that rows are certainly mixed.
    Raises Unproved, with a whole sentence, if there is nowhere to start.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.values: dict[str, Value] = {}
        self.refusals: list[Refusal] = []
        self._symbols = Symbols()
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
        for position, node in _in_running_order(graph):
            if all(name in self.values for name in node.input if name):
                self._follow(position, node)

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
            # Each free dimension gets its own symbol: nothing enforces that equal names mean equal sizes.
            return Value(
                (
                    BATCH,
                    *(Size(dim.dim_value) if _is_fixed(dim) else self._symbols.free_dimension() for dim in dims[1:]),
                )
            )
        except Unproved as error:
            raise Unproved(f"input {quoted(declared.name)} {error}") from None

    def _follow(self, position: int, node: onnx.NodeProto) -> None:
        try:
            for name, value in self._outputs(node).items():
                self._define(name, value)
        except Unproved as error:
            self._refuse(position, node, str(error), mixes=isinstance(error, Mixes))
        except (LookupError, ValueError, TypeError, ArithmeticError):
            # onnxruntime loads graphs with ranks and axes that it rejects only when they run.
            self._refuse(position, node, "has arguments that do not fit its inputs", mixes=False)

    def _outputs(self, node: onnx.NodeProto) -> dict[str, Value]:
        key = (_domain(node.domain), node.op_type)
        if key not in RULES or key in self._functions:
            raise Unproved("is not known to keep rows apart")
        if not self._misdeclared.isdisjoint(node.input):
            # onnxruntime replaces such a node with the declared sizes, right or wrong.
            if node.op_type in SHAPE_READERS:
                raise Unproved("reads a shape that the model declares differently")
            self._misdeclared.update(filter(None, node.output))
        inputs = [self.values[name] if name else None for name in node.input]
        return Step(node, inputs, self._opset, self._symbols).apply(RULES[key])

    def _define(self, name: str, value: Value) -> None:
        if name in self.values:
            raise Unproved("redefines a name")
        self.values[name] = value
        if not all(_agrees(declared, value) for declared in self._declarations.get(name, ())):
            self._misdeclared.add(name)

    def _refuse(self, position: int, node: onnx.NodeProto, problem: str, *, mixes: bool) -> None:
        name = quoted(node.name) if node.name else f"#{position}"
        self.refusals.append(Refusal(position, f"node {name} ({quoted(node.op_type)}) {problem}", mixes))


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

    sorter = graphlib.TopologicalSorter({position: producers_of(node.input) for position, node in enumerate(nodes)})
    return ((position, nodes[position]) for position in sorter.static_order())
