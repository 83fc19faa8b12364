"""Makes an exported graph fit for the server, and writes it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

_BF16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def coarsest_type(model: ir.Model) -> torch.dtype:
    types = {value.dtype for value in _values(model)}
    return torch.bfloat16 if _BF16 in types else torch.float16 if ir.DataType.FLOAT16 in types else torch.float32


def write(program: torch.onnx.ONNXProgram, inputs: list[str], outputs: list[str], path: Path) -> None:
    """Weights go into a file beside the model, as ONNX's own holds at most 2 GiB."""
    _widen_bf16(program.model)
    program.optimize()
    # Last, as the exporter renames an input that is also returned.
    graph = program.model.graph
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    NameFixPass()(program.model)
    # The exporter notes the user's source lines and paths on each node.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=True)
    if (weights := path.with_name(f"{path.name}.data")).exists() and not weights.stat().st_size:
        weights.unlink()


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _widen_bf16(model: ir.Model) -> None:
    """ONNX Runtime has few BF16 kernels, and on a CPU almost none."""
    for value in _values(model):
        if value.dtype == _BF16:
            value.dtype = _FP32
        if value.const_value is not None and value.const_value.dtype == _BF16:
            value.const_value = _widened(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _BF16:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
            elif name in ("to", "dtype") and attribute.value == _BF16:
                node.attributes[name] = ir.AttrInt64(name, int(_FP32))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Lazy, so that the weights are not all in memory a second time."""
    return ir.LazyTensor(partial(_as_fp32, tensor), _FP32, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _as_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
