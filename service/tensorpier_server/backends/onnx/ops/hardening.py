"""Nodes that are added to a program's graph, against values that would crash a kernel or give no error on a GPU."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorpier_server.backends.onnx import editing
from tensorpier_server.backends.onnx.editing import NodeWriter
from tensorpier_server.spec.onnx_programs import Operand

# It ends the name of a node that fails if an integer divisor is zero.
BY_ZERO = "by_zero"
_RANDOM = re.compile(r"Bernoulli|Multinomial|Random.*")


def harden(graph: onnx.GraphProto, known: Mapping[str, Operand], opset: int) -> None:
    """A new node's name begins with that of the node that it serves."""
    whole = NodeWriter()
    for node in graph.node:
        writer = NodeWriter(node.name)
        for body in editing.subgraphs(node):
            harden(body, known, opset)
            _enforce_shapes(NodeWriter(node.name + "arguments"), body)
        if node.op_type in ("Div", "Mod") and known[node.input[1]].dtype.kind in "iu":
            node.input[1] = _safe_divisor(writer, node, known[node.input[1]])
        elif node.op_type == "Loop":
            _require_one_condition(writer, *editing.subgraphs(node))
        elif _RANDOM.fullmatch(node.op_type) or (node.op_type == "Dropout" and opset >= 12):
            _seed(node)
        whole.nodes += [*writer.nodes, node]
    if len(whole.nodes) > len(graph.node):
        whole.replace_nodes(graph)


def _safe_divisor(writer: NodeWriter, node: onnx.NodeProto, operand: Operand) -> str:
    (dividend, divisor), add, dtype = node.input, writer.add, operand.dtype
    if operand.values is not None and (operand.values > 0).all():
        return divisor

    def constant(value: Any) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    is_zero = add("Not", add("Cast", divisor, to=TensorProto.BOOL))
    zeros = add("ReduceSum", add("Cast", is_zero, to=TensorProto.INT64), keepdims=0)
    trap = add("Reshape", writer.constant([0]), add("Add", zeros, writer.constant([1])))
    writer.nodes[-1].name += BY_ZERO
    divisor = add("Reshape", divisor, add("Add", add("Shape", divisor), add("ReduceSum", trap, keepdims=0)))
    if dtype.kind == "u" or dtype.itemsize < 4:
        return divisor
    # The least integer over -1 traps on a CPU. Over 1 it gives what wrapping around would.
    overflows = add("And", add("Equal", dividend, constant(np.iinfo(dtype).min)), add("Equal", divisor, constant(-1)))
    return add(
        "Add", divisor, add("Mul", add("Cast", overflows, to=helper.np_dtype_to_tensor_dtype(dtype)), constant(2))
    )


def _enforce_shapes(writer: NodeWriter, body: onnx.GraphProto) -> None:
    """The checks of a body's nodes rest on the shapes that its arguments state, and a loop may carry any."""
    for value in body.input:
        if value.type.tensor_type.HasField("shape"):
            shape = writer.constant([dim.dim_value for dim in value.type.tensor_type.shape.dim])  # 0 for a free size
            name, value.name = value.name, writer.new_name()
            writer.nodes.append(helper.make_node("Reshape", [value.name, shape], [name], value.name))
    writer.nodes += body.node
    writer.replace_nodes(body)


def _require_one_condition(writer: NodeWriter, body: onnx.GraphProto) -> None:
    rank = len(body.input[1].type.tensor_type.shape.dim)
    body.output[0].name = writer.add("Reshape", body.output[0].name, writer.constant([1] * rank))
    body.node.extend(writer.nodes)
    writer.nodes.clear()


def _seed(node: onnx.NodeProto) -> None:
    """ONNX Runtime has one default seed for the whole process, so tenants would draw the same numbers."""
    if all(each.name != "seed" for each in node.attribute):
        seed = secrets.randbits(31)
        node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
