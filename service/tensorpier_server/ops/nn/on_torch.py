"""Runs a device op on the torch backend. Only its workers import this."""

from collections.abc import Sequence

import torch

from tensorpier_server.ops.nn.ascend import on_torch as ascend
from tensorpier_server.ops.nn.conv import on_torch as conv
from tensorpier_server.ops.nn.layers import on_torch as layers
from tensorpier_server.ops.nn.maths.cuda import HALVES
from tensorpier_server.ops.nn.transformer import on_torch as transformer
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import Input, beyond_float32
from tensorpier_server.ops.run_context import RunContext

_IMPLEMENTATIONS = conv.IMPLEMENTATIONS | layers.IMPLEMENTATIONS | ascend.IMPLEMENTATIONS | transformer.IMPLEMENTATIONS
# An implementation gets 16-bit floats as they came, even where its op works in FP32, since a kernel may read them.
_PASSED_AS_THEY_CAME = frozenset({torch.float32, *HALVES})


def process(op: Op, inputs: Sequence[torch.Tensor], params: object, context: RunContext) -> list[torch.Tensor]:
    """The outputs are contiguous, and share memory with nothing."""
    implementation = _IMPLEMENTATIONS[op.name]
    if all(tensor.dtype in _PASSED_AS_THEY_CAME for tensor in inputs):
        return op.process_checked(implementation, inputs, params, context)

    def convert_and_compute(tensors: Sequence[torch.Tensor], params: object) -> list[torch.Tensor]:
        declared = op.definition.inputs_for(len(tensors), params)
        return implementation(list(map(_as_declared, declared, tensors)), params)

    return op.process_checked(convert_and_compute, inputs, params, context)


def _as_declared(declared: Input, tensor: torch.Tensor) -> torch.Tensor:
    if not declared.accepts.as_float32 or tensor.dtype in _PASSED_AS_THEY_CAME:
        return tensor
    single = tensor.float()
    if tensor.dtype is torch.float64 and (single.isinf() & tensor.isfinite()).any():
        raise beyond_float32(f"input {declared.name}")
    return single
