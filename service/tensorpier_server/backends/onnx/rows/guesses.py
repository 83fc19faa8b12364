"""Where the batch axis probably is behind a node that the proof could not follow.

A guess never proves anything. It only lets the trace go on to find a node that mixes rows, so that such a model is not
batched even if its config says that it may be.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, TensorShapeProto, helper

from tensorpier_server.backends.onnx.rows.sizes import BATCH, Size, Symbols
from tensorpier_server.backends.onnx.rows.values import Value

_BATCH_NAME, _OTHER_NAME = "batch", "other"
_WORK_ON_ALL_ELEMENTS = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "NonZero", "Unique")


def works_on_all_elements(node: onnx.NodeProto) -> bool:
    """Whether the node mixes the rows of its first input wherever the batch axis is."""
    names_axes = any(node.input[1:]) or any(attribute.name == "axes" for attribute in node.attribute)
    return node.op_type in _WORK_ON_ALL_ELEMENTS or (node.op_type.startswith("Reduce") and not names_axes)


def from_shape(shape: TensorShapeProto, batch_names: set[str], symbols: Symbols) -> Value | None:
    """The batched value of this shape, if exactly one of its dimensions has one of `batch_names`."""
    if sum(dim.dim_param in batch_names for dim in shape.dim) != 1:
        return None
    return Value(tuple(BATCH if dim.dim_param in batch_names else _size(dim, symbols) for dim in shape.dim))


def behind_unknown_op(
    model: onnx.ModelProto, node: onnx.NodeProto, read: Mapping[str, Value], symbols: Symbols
) -> dict[str, Value]:
    """The outputs as ONNX's shape inference gives them. Where it cannot tell, a batch on axis 0 stays there."""
    source = next((value for value in read.values() if value.batched), None)
    inferred = _infer(model, node, read)
    has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
    guessed: dict[str, Value | None] = {}
    if node.op_type == "Loop":
        guessed = {name: read.get(initial) for name, initial in zip(node.output, node.input[2:], strict=False)}
    if node.op_type in ("Loop", "Scan") or (source and source.batch_axis):
        source = None
    for name in filter(None, node.output):
        kind = inferred.get(name, onnx.TypeProto(tensor_type={}))
        if kind.tensor_type.HasField("shape"):
            dims = kind.tensor_type.shape.dim
            if not any(value.batched for value in read.values()):
                guessed[name] = Value(tuple(_size(dim, symbols) for dim in dims))
            elif value := from_shape(kind.tensor_type.shape, {_BATCH_NAME}, symbols):
                guessed[name] = value
            elif source and dims and not dims[0].HasField("dim_value") and dims[0].dim_param != _OTHER_NAME:
                guessed[name] = source.with_shape((source.shape[0], *(_size(dim, symbols) for dim in dims[1:])))
        elif kind.HasField("tensor_type") and not has_subgraph:
            guessed[name] = source
    return {name: value.with_shape(value.shape) for name, value in guessed.items() if name and value}


def _size(dim: TensorShapeProto.Dimension, symbols: Symbols) -> Size:
    return Size(dim.dim_value) if dim.HasField("dim_value") else symbols.fresh()


def _infer(model: onnx.ModelProto, node: onnx.NodeProto, read: Mapping[str, Value]) -> dict[str, onnx.TypeProto]:
    """Runs shape inference on the node alone. Element types are not followed, and few shapes depend on them."""
    graph = onnx.GraphProto(node=[node])
    for name, value in read.items():
        dims = [_BATCH_NAME if size.rows else _OTHER_NAME if size.symbols else size.factor for size in value.shape]
        if value.items is not None and all(item.known is not None for item in value.items):
            shape, items = [size.factor for size in value.shape], [item.factor for item in value.items]
            graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, shape, items))
        else:
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
    calls_function = any(function.name == node.op_type for function in model.functions)
    functions = model.functions if calls_function else []
    alone = onnx.ModelProto(
        ir_version=onnx.IR_VERSION, opset_import=model.opset_import, functions=functions, graph=graph
    )
    try:
        found = onnx.shape_inference.infer_shapes(alone).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return {}
    return {each.name: each.type for each in found if each.type.WhichOneof("value")}
