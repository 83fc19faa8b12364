"""ONNX's own node tests, as calls of ops."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorpier import ElementType, OdlaError
from tensorpier_server.registry.ops.onnx import schemas


class Case(NamedTuple):
    name: str
    op: str
    inputs: list
    params: dict
    expected: list = ()  # None for an output that the node leaves out
    model: bytes = b""
    feed: dict | None = None
    tolerances: tuple = ()


class NotOnTensorsError(Exception):
    pass


@cache
def node_cases():
    """Those of one node on tensors that can cross the wire. The onnx package computes them, which takes a while."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        generated = collect_testcases(None)
    cases = []
    for each in generated:
        if len(each.model.graph.node) == 1 and "_expanded" not in each.name:
            try:
                cases.append(_case(each))
            except NotOnTensorsError:
                continue
    return cases


def _case(test):
    graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
    [node] = graph.node
    feed = {value.name: _array(given) for value, given in zip(graph.input, inputs, strict=True)}
    results = {value.name: _array(given) for value, given in zip(graph.output, outputs, strict=True)}
    step = _step(node)
    opset = next(each.version for each in test.model.opset_import if each.domain == node.domain)
    params = step["params"] | {"opset": max(opset, 1 if node.domain else 7), "outputs": len(node.output)}
    given, expected = [feed.get(name) for name in node.input], [results.get(name) for name in node.output]
    return Case(
        test.name, step["op"], given, params, expected, test.model.SerializeToString(), feed, (test.rtol, test.atol)
    )


def _array(given):
    if not isinstance(given, onnx.TensorProto | np.ndarray | np.generic):
        raise NotOnTensorsError
    array = numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)
    _datatype(array.dtype)
    return array


def _datatype(dtype):
    try:
        return ElementType.of(dtype).name
    except OdlaError:
        raise NotOnTensorsError from None


def _step(node):
    if f"onnx.{node.op_type}".lower() not in schemas.names():
        raise NotOnTensorsError
    params = {each.name: _param(helper.get_attribute_value(each)) for each in node.attribute}
    return {"op": f"onnx.{node.op_type}", "inputs": list(node.input), "outputs": list(node.output), "params": params}


def _param(value):
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    if not isinstance(value, onnx.GraphProto):
        return value
    if not all(each.type.HasField("tensor_type") for each in (*value.input, *value.output)):
        raise NotOnTensorsError
    arguments = [
        {"name": each.name, "datatype": _datatype(helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type))}
        for each in value.input
    ]
    return {"arguments": arguments, "steps": list(map(_step, value.node)), "outputs": [x.name for x in value.output]}
