"""Index guards: nodes added to a graph, so that an index out of range fails the request on every provider.

A GPU's kernels do not check indices: they return a wrong value, or fault and take the device down. A guard replaces
each bad index with 0 and counts it in one extra output, which is read once the run is over. That needs no wait for the
device, and so it works in a CUDA graph. A subgraph cannot add an output, so there the guard makes a node fail instead.
So do the guards of shapes on which a kernel would crash, or read beyond a table.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.onnx import editing
from tensorpier_server.backends.onnx.editing import NodeWriter


class _Lookup(NamedTuple):
    """How one input of an operator indexes another."""

    indices: int  # the positions of both among its inputs
    data: int
    axis: str = ""  # the attribute that names the axis, which is 0 without one
    from_end: bool = False  # a negative index counts from the end
    tuples: bool = False  # the last axis of the indices holds coordinates, for the axes from `axis` on
    element: int = TensorProto.INT64  # of the indices
    fixed_axis: int = 0


_ALONG_AN_AXIS = (_Lookup(1, 0, "axis", from_end=True),)
_BY_COORDINATES = (_Lookup(1, 0, "batch_dims", from_end=True, tuples=True),)
_CLASSES = (_Lookup(1, 0, fixed_axis=1),)
_EMBEDDINGS = tuple(_Lookup(*places, element=TensorProto.INT32) for places in ((0, 2), (1, 4), (8, 3)))
_LOOKUPS: dict[str, Sequence[_Lookup]] = {
    **dict.fromkeys(("Gather", "GatherElements", "Scatter", "ScatterElements"), _ALONG_AN_AXIS),
    **dict.fromkeys(("GatherND", "ScatterND", "com.microsoft.GatherND"), _BY_COORDINATES),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _CLASSES),
    "RoiAlign": (_Lookup(2, 0),),
    "RotaryEmbedding": (_Lookup(3, 1),),
    "com.microsoft.CropAndResize": (_Lookup(2, 0, element=TensorProto.INT32),),
    "com.microsoft.EmbedLayerNormalization": _EMBEDDINGS,
    "com.microsoft.GatherBlockQuantized": (_Lookup(1, 0, "gather_axis", from_end=True),),
    "com.microsoft.GroupQueryAttention": (_Lookup(9, 7),),
    "com.microsoft.QEmbedLayerNormalization": _EMBEDDINGS[:2],
    "com.microsoft.RotaryEmbedding": (_Lookup(1, 2),),
}
# These check their indices on the host under every provider. Their errors only lack the name of the model's input.
_CHECKED_ON_THE_HOST = {
    **dict.fromkeys(("SequenceAt", "SequenceErase", "MaxUnpool", "ai.onnx.ml.ArrayFeatureExtractor"), 1),
    "SequenceInsert": 2,
}
# Their kernels end the process if the first input is empty. Einsum's does so if an empty axis is in two operands.
_NEVER_EMPTY = (
    *("GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM"),
    *("com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention", "com.microsoft.QAttention"),
)
# Unless they are given positions, they read as many rows of their input 3 as the text has tokens.
_POSITIONAL = {"com.microsoft.EmbedLayerNormalization": 8, "com.microsoft.QEmbedLayerNormalization": -1}
_GUARDED = frozenset([*_LOOKUPS, *_CHECKED_ON_THE_HOST, *_NEVER_EMPTY, "Einsum"])
_SHAPE_READERS = ("Shape", "Size")
# Their results hold only elements of their first input.
_REARRANGING = ("Expand", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze")
_OLDEST_OPSET = 7  # which is ONNX Runtime's too
_EXACT_IN_FP64 = 2**53
_MOST_AXES = 64
_FIRST_TRAP = 7_000_000_000_000
_NODE_NAME = re.compile(r" node '(.*?)' failed: ")
# A user would not find such a node in the model. One with more to its name is explained by whoever named it.
_ADDED_NODE = re.compile(rf"the \S+ node '{editing.PREFIX}[0-9a-f_]+' failed: ")


class _Origin(NamedTuple):
    """The model's inputs whose values, and those whose shapes, the values of a tensor depend on."""

    values: frozenset[str] = frozenset()
    shapes: frozenset[str] = frozenset()

    def __str__(self) -> str:
        names = " or ".join(map(quoted, sorted(self.values or self.shapes)))
        return f"input {names}" if self.values else f"the shape of input {names}"


class _Tensor(NamedTuple):
    """What is known of a tensor without running the model."""

    origin: _Origin = _Origin()
    dims: Sequence[int] | None = None  # if it is a weight
    expansion: tuple[str, ...] = ()  # the inputs of the Expand node that made it


_UNKNOWN = _Tensor()


class _Guard(NamedTuple):
    """A node's indices, as an error describes them."""

    origin: _Origin
    node: str
    size: int | None = None  # of the axis, where it is fixed

    def error(self, index: int | None = None) -> OdlaError:
        what = "an index that is" if index is None else f"the index {index}, which is"
        where = "" if self.size is None else f" for an axis of size {self.size}"
        return Cause.BAD_REQUEST.error(f"{self.origin} gives {self.node} {what} out of range{where}")


class Guards:
    """The guards of one model, and the errors that they stand for."""

    def __init__(self) -> None:
        self.output: str | None = None  # for each of `flagged`, the number of bad indices and their sum
        self.trusts_constants = True  # otherwise indices that depend on no input are checked too
        self.flagged: list[_Guard] = []
        self.traps: dict[int, _Guard] = {}  # the guards in subgraphs, by the size in their error
        self.lookups: dict[str, _Origin] = {}  # the model's own nodes that may fail on an index, by name
        self.shape_checks: dict[str, str] = {}  # our nodes that fail on a shape, by name, each with its message

    def check(self, flags: Array) -> None:
        """Raises for the first guard that met a bad index. Later ones may only have followed from it."""
        values = flags.ravel().tolist()
        if any(values):
            for guard, count, total in zip(self.flagged, values[::2], values[1::2], strict=True):
                if count:
                    raise guard.error(int(total) if count == 1 and abs(total) < _EXACT_IN_FP64 else None)

    def explain(self, failure: OdlaError) -> OdlaError:
        """The error of a failed run, with the input named if a bad index was the cause."""
        text = str(failure)
        for size, guard in self.traps.items():
            if f"{{{size}}}" in text:
                return guard.error()
        nodes = _NODE_NAME.findall(text)
        if nodes and nodes[-1] in self.shape_checks:
            return Cause.BAD_REQUEST.error(self.shape_checks[nodes[-1]])
        if nodes and nodes[-1] in self.lookups and failure.cause is Cause.BAD_REQUEST:
            return Cause.BAD_REQUEST.error(f"{text} (its indices come from {self.lookups[nodes[-1]]})")
        return type(failure)(failure.cause, _ADDED_NODE.sub("", text))


def has_lookups(nodes: Sequence[onnx.NodeProto], opset: int) -> bool:
    return opset >= _OLDEST_OPSET and not _GUARDED.isdisjoint(map(_op_of, nodes))


def add_guards(
    model: onnx.ModelProto, secret: str, overrides: Container[str] = (), trusts_constants: bool = True
) -> Guards:
    """Guards each lookup whose indices depend on a request, which may replace `overrides`. It reads no weights.

    The guards' names follow from `secret`, so that one session of a model can take another's place.
    """
    opset = editing.opset_of(model)
    if any(has_lookups(list(editing.all_nodes(function.node)), opset) for function in model.functions):
        editing.inline_functions(model)
    guards, graph = Guards(), model.graph
    guards.trusts_constants = trusts_constants
    inputs = {value.name: _Tensor(_Origin(frozenset([value.name]))) for value in graph.input}
    secrets = (f"{secret}_{number}" for number in itertools.count())
    _GuardWriter(guards, secrets, opset, ChainMap(inputs), in_subgraph=False).rewrite(graph, overrides)
    return guards


class _GuardWriter(NodeWriter):
    """Rewrites one graph. It uses only operators that CUDA's provider has at every opset, and no copy to the host."""

    def __init__(
        self, guards: Guards, secrets: Iterator[str], opset: int, tensors: ChainMap[str, _Tensor], in_subgraph: bool
    ) -> None:
        super().__init__(next(secrets))
        self._secrets = secrets
        self._guards = guards
        self._opset = opset
        self._tensors = tensors
        self._in_subgraph = in_subgraph
        self._flags: list[str] = []
        self._declared: dict[str, list[int]] = {}  # the shapes that the graph states, with 0 for a free size

    def rewrite(self, graph: onnx.GraphProto, overrides: Container[str] = ()) -> None:
        fixed = (weight for weight in graph.initializer if weight.name not in overrides)
        self._tensors.update({weight.name: _Tensor(dims=tuple(weight.dims)) for weight in fixed})
        for value in (*graph.input, *graph.value_info):
            if dims := value.type.tensor_type.shape.dim:
                self._declared[value.name] = [dim.dim_value for dim in dims]
        for node in editing.in_order(graph):
            made = self._follow(node)
            for body in editing.subgraphs(node):
                # A loop may carry into its inputs anything that it reads.
                tensors = self._tensors.new_child({value.name: made for value in body.input})
                _GuardWriter(self._guards, self._secrets, self._opset, tensors, in_subgraph=True).rewrite(body)
            self._guard(node)
            self.nodes.append(node)
            self._tensors.update({name: made for name in node.output if name})
        if self._flags:
            self._guards.output = self.add("Concat", *self._flags, axis=0)
            graph.output.append(helper.make_tensor_value_info(self._guards.output, TensorProto.DOUBLE, None))
        self.replace_nodes(graph)

    def _tensor(self, name: str) -> _Tensor:
        tensor = self._tensors.get(name, _UNKNOWN)
        if self._guards.trusts_constants or any(tensor.origin) or not name:
            return tensor
        return tensor._replace(origin=_Origin(frozenset([name])))

    def _follow(self, node: onnx.NodeProto) -> _Tensor:
        """What is known of a node's outputs."""
        origins = [self._tensor(name).origin for name in editing.names_read(node)]
        values = frozenset[str]().union(*(origin.values for origin in origins))
        shaping = origins[:1] if node.op_type in _REARRANGING else origins
        shapes = frozenset[str]().union(*(origin.shapes for origin in shaping))
        if node.op_type in _SHAPE_READERS:
            return _Tensor(_Origin(shapes=values | shapes))
        return _Tensor(_Origin(values, shapes), expansion=tuple(node.input) if node.op_type == "Expand" else ())

    def _guard(self, node: onnx.NodeProto) -> None:
        op, inputs = _op_of(node), dict(enumerate(node.input))
        label = f"the {node.op_type} node {quoted(node.name)}" if node.name else f"a {node.op_type} node"
        origins = [self._tensor(inputs.get(_CHECKED_ON_THE_HOST[op], "")).origin] if op in _CHECKED_ON_THE_HOST else []
        for lookup in _LOOKUPS.get(op, ()):
            if not inputs.get(lookup.indices) or not inputs.get(lookup.data):
                continue
            indices, data = self._tensor(inputs[lookup.indices]), self._tensor(inputs[lookup.data])
            # Arithmetic on shapes runs on the host, where ONNX Runtime checks it, and where fusions look for it.
            on_shapes = data.origin.shapes and not data.origin.values
            origin = indices.origin if indices.origin.values or not on_shapes else _Origin()
            if not any(origin) and data.origin.values and not self._has_fixed_axis(node, lookup):
                origin = _Origin(shapes=data.origin.values)  # a constant index, which a short request may not reach
            if any(origin):
                origins.append(origin)
                # A repeated index is checked once.
                source, *shape = (not lookup.tuples and indices.expansion) or [inputs[lookup.indices]]
                safe = self._checked(node, lookup, source, _Guard(origin, label))
                node.input[lookup.indices] = self.add("Expand", safe, *shape) if shape else safe
        if inputs.get(0) and any(first := self._tensor(inputs[0]).origin):
            self._guard_shapes(node, label, first)
        # A guarded node can still fail: in an empty axis, even 0 is out of range.
        if len(origins) == 1 and any(origins[0]):
            node.name = node.name or self.new_name()
            self._guards.lookups[node.name] = origins[0]

    def _has_fixed_axis(self, node: onnx.NodeProto, lookup: _Lookup) -> bool:
        dims, axis = self._declared.get(node.input[lookup.data], []), _axis_of(node, lookup)
        return not lookup.tuples and -len(dims) <= axis < len(dims) and dims[axis] > 0

    def _guard_shapes(self, node: onnx.NodeProto, label: str, first: _Origin) -> None:
        """`first` is the origin of its first input. Shapes are on the host, so the run can fail before the kernel."""
        op, add, given = _op_of(node), self.add, dict(enumerate(node.input))
        if op in _NEVER_EMPTY or (op == "Einsum" and len(given) > 1):
            operands = node.input if op == "Einsum" else node.input[:1]
            flags = [add("Equal", add("Size", name), self.constant(0)) for name in operands]
            count = reduce(partial(add, "Add"), [add("Cast", flag, to=TensorProto.INT64) for flag in flags])
            bad, what = self._less(self.constant(int(op == "Einsum")), count), "an empty tensor, which it cannot take"
        elif op in _POSITIONAL and not given.get(_POSITIONAL[op]):
            sizes = (add("Gather", add("Shape", given[at]), self.constant(axis)) for at, axis in ((3, 0), (0, 1)))
            bad, what = self._less(*sizes), "more tokens than it has positions for"
        else:
            return
        # With every axis one longer, the Reshape fails.
        shape = add("Add", add("Shape", given[0]), add("Cast", bad, to=TensorProto.INT64))
        node.input[0] = add("Reshape", given[0], shape)
        self._guards.shape_checks[node.input[0]] = f"{first} gives {label} {what}"

    def _checked(self, node: onnx.NodeProto, lookup: _Lookup, source: str, guard: _Guard) -> str:
        """Adds one guard, and returns the indices that are safe to use."""
        add = self.add
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        data, axis = node.input[lookup.data], _axis_of(node, lookup)
        dims = self._tensor(data).dims
        if lookup.tuples:
            size = self._sizes(data, axis, source)
        elif dims is not None and -len(dims) <= axis < len(dims):
            size, guard = self.constant(dims[axis]), guard._replace(size=dims[axis])
        else:
            size = add("Reshape", self._size(data, axis), self.constant([]))

        index = given = add("Cast", source, to=TensorProto.INT64)
        if lookup.from_end:
            # The operator gets them counted from the start, which is all that a fused embedding understands.
            negative = add("Cast", self._less(index, self.constant(0)), to=TensorProto.INT64)
            index = add("Add", index, add("Mul", negative, size))
        good = add("And", self._less(self.constant(-1), index), self._less(index, size))
        if "ignore_index" in attributes:
            good = add("Or", good, add("Equal", index, self.constant(attributes["ignore_index"])))
        safe = add("Mul", index, add("Cast", good, to=TensorProto.INT64))

        # Sums are products with a row of flags, since providers differ on reducing an empty tensor.
        bad = add("Cast", add("Not", good), to=TensorProto.DOUBLE)
        row, column = add("Reshape", bad, self.constant([1, -1])), self.constant([-1, 1])
        count = add("MatMul", row, add("Reshape", bad, column))
        if self._in_subgraph:
            safe = add("Add", safe, self._zero_unless(count, guard))
        else:
            total = add("MatMul", row, add("Reshape", add("Cast", given, to=TensorProto.DOUBLE), column))
            self._flags += [count, total]
            self._guards.flagged.append(guard)
        return safe if lookup.element == TensorProto.INT64 else add("Cast", safe, to=lookup.element)

    def _size(self, data: str, axis: int) -> str:
        """Of shape [1]. Shapes are on the host, and a Range brings one to the device with no copy, as graphs need."""
        shape = self.add("Shape", data)
        if self._opset < 11:
            return self.add("Gather", shape, self.constant([axis]))
        size, one = self.add("Gather", shape, self.constant(axis)), self.constant(1)
        return self.add("Range", size, self.add("Add", size, one), one)

    def _sizes(self, data: str, first: int, indices: str) -> str:
        """Those of the axes that the coordinates in `indices` address."""
        if 0 < (count := self._declared.get(indices, [0])[-1]) <= _MOST_AXES:
            return self.add("Concat", *(self._size(data, first + axis) for axis in range(count)), axis=0)
        start = self.constant([first])
        end = self.add("Add", start, self.add("Gather", self.add("Shape", indices), self.constant([-1])))
        return self.add("Slice", self.add("Shape", data), start, end)

    def _less(self, *operands: str) -> str:
        if self._opset < 9:  # it takes no integers
            operands = tuple(self.add("Cast", each, to=TensorProto.DOUBLE) for each in operands)
        return self.add("Less", *operands)

    def _zero_unless(self, count: str, guard: _Guard) -> str:
        """A scalar 0, by way of a Reshape that fails unless `count` is 0.

        The size that it then asks for identifies the guard, since a node loses its name if its branch is inlined.
        """
        size = _FIRST_TRAP + len(self._guards.traps)
        self._guards.traps[size] = guard
        any_bad = self.add("Cast", self.add("Cast", count, to=TensorProto.BOOL), to=TensorProto.INT64)
        more = self.add("Mul", self.add("Reshape", any_bad, self.constant([1])), self.constant(size - 1))
        zero = self.add("Reshape", self.constant([0]), self.add("Add", more, self.constant(1)))
        return self.add("ReduceSum", zero, keepdims=0)  # a second Reshape would be fused with it, and never fail


def _axis_of(node: onnx.NodeProto, lookup: _Lookup) -> int:
    return next((each.i for each in node.attribute if each.name == lookup.axis), lookup.fixed_axis)


def _op_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
