"""Helpers for changing an ONNX graph."""

import graphlib
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

PREFIX = "tensorpier_"  # of the names that are added to a model


class NodeWriter:
    """Collects the nodes of one graph in order, and makes new ones whose names cannot clash with the model's."""

    def __init__(self, secret: str = "") -> None:
        """The same `secret` gives the same names."""
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = f"{PREFIX}{secret or secrets.token_hex(6)}"

    def new_name(self) -> str:
        """For the next of `nodes`."""
        return f"{self._prefix}_{len(self.nodes)}"

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of the node, which is also that of its one output."""
        name = self.new_name()
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def replace_nodes(self, graph: onnx.GraphProto) -> None:
        count = len(graph.node)
        graph.node.extend(self.nodes)
        del graph.node[:count]


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def every_node(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those of its functions too."""
    return [node for body in (model.graph.node, *(each.node for each in model.functions)) for node in all_nodes(body)]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and every name that its subgraphs read."""
    returned = (value.name for each in all_nodes([node]) for graph in subgraphs(each) for value in graph.output)
    return [name for name in (*(name for each in all_nodes([node]) for name in each.input), *returned) if name]


def in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Producers before consumers. ONNX asks for that, but ONNX Runtime takes any order, and its tools write any."""
    nodes = list(graph.node)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output}
    needs = {at: {producers.get(name, at) for name in names_read(node)} - {at} for at, node in enumerate(nodes)}
    if all(earlier < at for at in needs for earlier in needs[at]):
        return nodes
    return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()]


def inline_functions(model: onnx.ModelProto) -> None:
    """Replaces calls of the model's own functions with their bodies, which then follow the model's opsets."""
    if not model.functions:
        return
    versions = {each.domain: each.version for each in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            opset.version = versions.get(opset.domain, opset.version)  # or the inliner would skip it
    _spell_out_defaults(model)
    model.CopyFrom(inliner.inline_local_functions(model))


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """The inliner drops an attribute that a call leaves to the function's default."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def called_by(node: onnx.NodeProto) -> onnx.FunctionProto:
        return functions.get((node.domain, node.op_type, node.overload), onnx.FunctionProto())

    for call in every_node(model):
        function, given = called_by(call), {attribute.name for attribute in call.attribute}
        call.attribute.extend(default for default in function.attribute_proto if default.name not in given)
        if set(function.attribute) - given and any(
            called_by(node).attribute_proto or called_by(node).attribute for node in all_nodes(function.node)
        ):
            raise NotImplementedError(f"a call of {function.name} leaves out an attribute that it may pass on")
