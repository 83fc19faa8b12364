"""Turns nodes into ONNX's own, and follows types and shapes through them."""

import pickle
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape, element_count
from tensorpier_server.backends.onnx.ops import rules
from tensorpier_server.spec.onnx_programs import Body, Node, Operand, ProgramQuery, values_read
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.signature import FREE
from tensorpier_server.spec.tensors import Tensors

_CODES = {
    element.dtype: int(helper.np_dtype_to_tensor_dtype(element.dtype))
    for element in ElementType
    if element.dtype.names is None and element.dtype.kind != "c"
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_BY_NAME = {f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": dtype for dtype, code in _CODES.items()}
_PREFERRED: tuple[np.dtype[Any], ...] = (np.dtype(np.float32), np.dtype(np.int64))
_TYPES_KEPT = 1024


class _Formal(NamedTuple):
    name: str
    group: str | None  # inputs of one group have one type
    dtypes: tuple[np.dtype[Any], ...]


class _Operator(NamedTuple):
    schema: Any
    inputs: list[_Formal]
    attribute_types: dict[str, Any]
    opsets: list[onnx.OperatorSetIdProto]


class InferenceRunner:
    """Answers a `ProgramQuery`."""

    on_device = False

    def run(self, inputs: Tensors, outputs: tuple[str, ...], params: ProgramQuery, scope: Scope) -> Tensors:
        known = dict(params.inputs)
        for node in params.nodes:
            follow(node, known)
        results = [known[name]._replace(values=None) for name in params.outputs]
        return {"operands": np.frombuffer(pickle.dumps(results), np.uint8)}

    def trim(self) -> None:
        """It keeps nothing."""


def follow(node: Node, known: dict[str, Operand]) -> onnx.NodeProto:
    """Checks a node against what is `known` of its inputs, and adds its outputs, and its bodies' values, to that."""
    try:
        operator = _operator(node.op, node.domain, node.opset)
        _check_types(node, operator, known)
        rules.check(node, [known.get(name) for name in node.inputs])
        proto = onnx.NodeProto(
            op_type=node.op, domain=node.domain, name=node.outputs[0], input=node.inputs, output=node.outputs
        )
        for name, value in node.attributes.items():
            if isinstance(value, Body):
                value = _graph(value, known, scalars=2 * (node.op == "Loop"))
            elif isinstance(value, np.ndarray):
                value = tensor_of(value.reshape(-1) if node.op == "ConstantOfShape" else value)
            proto.attribute.append(helper.make_attribute(name, value, attr_type=operator.attribute_types[name]))
        known.update(_infer(node, proto, operator, known))
    except OdlaError as error:
        raise node.blamed(error) from None
    return proto


def value_info(name: str, dtype: np.dtype[Any], shape: Shape | None) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name, type=_type_of(dtype, shape))


def tensor_of(array: Any, name: str = "") -> onnx.TensorProto:
    _code_of(array.dtype)
    return numpy_helper.from_array(array, name)


def type_names(dtypes: Iterable[np.dtype[Any]]) -> str:
    return ", ".join(dict.fromkeys(ElementType.of(dtype).name for dtype in dtypes))


@cache
def _operator(op: str, domain: str, opset: int) -> _Operator:
    schema: Any = onnx.defs.get_schema(op, opset, domain)
    inputs = [
        _Formal(
            each.name,
            each.type_str if each.is_homogeneous else None,
            tuple(dtype for name, dtype in _BY_NAME.items() if name in each.types),
        )
        for each in schema.inputs
    ]
    types = {name: int(each.type) for name, each in schema.attributes.items()}
    return _Operator(schema, inputs, types, [helper.make_opsetid(domain, opset)])


def _check_types(node: Node, operator: _Operator, known: dict[str, Operand]) -> None:
    groups: dict[str, tuple[str, np.dtype[Any]]] = {}
    for position, name in enumerate(node.inputs):
        if not name:
            continue
        formal, dtype = operator.inputs[min(position, len(operator.inputs) - 1)], known[name].dtype
        if not dtype.itemsize:  # only its shape is asked about
            dtype = next(each for each in (*_PREFERRED, *formal.dtypes) if each in formal.dtypes)
            known[name] = known[name]._replace(dtype=dtype)
        if dtype not in formal.dtypes:
            raise Cause.BAD_DTYPE.error(
                f"input {formal.name} must hold one of {type_names(formal.dtypes)}, but {type_names([dtype])} came"
            )
        if formal.group is not None and (first := groups.setdefault(formal.group, (formal.name, dtype)))[1] != dtype:
            raise Cause.BAD_DTYPE.error(
                f"inputs {first[0]} and {formal.name} must have one type, but {type_names([first[1], dtype])} came"
            )


def _graph(body: Body, known: dict[str, Operand], scalars: int) -> onnx.GraphProto:
    """So many of its first arguments are `scalars` unless they state a shape."""
    for position, (name, each) in enumerate(body.arguments.items()):
        shape = () if position < scalars and each.shape is None else each.shape
        known[name] = Operand(each.dtype, shape and tuple(size or FREE for size in shape))  # no Reshape enforces a 0
    nodes = [follow(node, known) for node in body.nodes]
    if any(known[name].dtype.hasobject for node in body.nodes for name in node.outputs):
        raise Cause.BAD_DTYPE.error("a body cannot make strings, as no limit would bound them")
    inputs = [value_info(name, known[name].dtype, known[name].shape) for name in body.arguments]
    outputs = [value_info(name, known[name].dtype, None) for name in body.outputs]
    return helper.make_graph(nodes, "body", inputs, outputs)


def _infer(node: Node, proto: onnx.NodeProto, operator: _Operator, known: Mapping[str, Operand]) -> dict[str, Operand]:
    read = values_read([node]) if node.bodies else filter(None, node.inputs)
    types = {name: _type_of(known[name].dtype, known[name].shape) for name in read}
    arrays = {name: each for name in rules.sizing(node) if (each := known[name].values) is not None}
    # Pad takes INT32 axes, which its inference cannot read.
    values = {name: tensor_of(each.astype(np.int64) if node.op == "Pad" else each) for name, each in arrays.items()}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            operator.schema, proto, types, values, opset_imports=operator.opsets
        )
    except Exception as failure:  # its C++ exceptions come under many classes
        text = str(failure)[:500].replace("[ShapeInferenceError] ", "").replace("[TypeInferenceError] ", "").strip()
        if "[ShapeInferenceError]" not in str(failure):
            raise (Cause.BAD_DTYPE if "type" in text.lower() else Cause.BAD_REQUEST).error(text) from None
        shapes = ", ".join(str(list(shape)) for name in node.inputs[:8] if name and (shape := known[name].shape))
        raise Cause.BAD_SHAPE.error(f"{text} (its inputs' shapes are {shapes})" if shapes else text) from None
    results = {}
    for position, name in enumerate(node.outputs):
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        dtype = _DTYPES.get(tensor.elem_type) if tensor.elem_type else _undeclared_type(node, position, known)
        if dtype is None:
            raise Cause.BAD_DTYPE.error(f"output {position} has ONNX's type {tensor.elem_type}, which no tensor holds")
        shape = None
        if tensor.HasField("shape"):
            sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
            element_count(f"output {position}", [1 if size is None else size for size in sizes])
            shape = tuple(FREE if size is None else size for size in sizes)
        results[name] = Operand(dtype, shape, _constant(node, dtype) if node.op == "Constant" else None)
    return results


def _constant(node: Node, dtype: np.dtype[Any]) -> Array | None:
    [value] = node.attributes.values()  # inference has refused any other number
    return None if dtype.hasobject else np.asarray(value, dtype)


def _undeclared_type(node: Node, position: int, known: Mapping[str, Operand]) -> np.dtype[Any] | None:
    """Some operators have no inference, and others give up without their inputs' shapes."""
    schema = _operator(node.op, node.domain, node.opset).schema
    formal = schema.outputs[min(position, len(schema.outputs) - 1)]
    if len(formal.types) == 1:
        return _BY_NAME.get(min(formal.types))
    alike = (name for name, each in zip(node.inputs, schema.inputs, strict=False) if each.type_str == formal.type_str)
    return next((known[name].dtype for name in alike if name), None)


@lru_cache(_TYPES_KEPT)
def _type_of(dtype: np.dtype[Any], shape: Shape | None) -> onnx.TypeProto:
    sizes = None if shape is None else [None if size == FREE else size for size in shape]
    return helper.make_tensor_type_proto(_code_of(dtype), sizes)


def _code_of(dtype: np.dtype[Any]) -> int:
    if dtype not in _CODES:
        raise Cause.BAD_DTYPE.error(f"ONNX Runtime has no tensors of {type_names([dtype])}")
    return _CODES[dtype]
