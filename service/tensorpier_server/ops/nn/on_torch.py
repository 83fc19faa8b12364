"""Runs a device op on the torch backend. Only its workers import this."""

from collections.abc import Sequence

import torch

from tensorpier_server.ops.nn.ascend import on_torch as ascend
from tensorpier_server.ops.nn.conv import on_torch as conv
from tensorpier_server.ops.nn.layers import on_torch as layers
from tensorpier_server.ops.nn.transformer import on_torch as transformer
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import Input, beyond_float32
from tensorpier_server.ops.run_context import RunContext

_IMPLEMENTATIONS = conv.IMPLEMENTATIONS | layers.IMPLEMENTATIONS | ascend.IMPLEMENTATIONS | transformer.IMPLEMENTATIONS


def process(op: Op, inputs: Sequence[torch.Tensor], params: object, context: RunContext) -> list[torch.Tensor]:
    def compute(tensors: Sequence[torch.Tensor], params: object) -> list[torch.Tensor]:
        declared = op.definition.inputs_for(len(tensors), params)
        return _IMPLEMENTATIONS[op.name](list(map(_as_declared, declared, tensors)), params)

    return op.process_checked(compute, inputs, params, context)


def _as_declared(declared: Input, tensor: torch.Tensor) -> torch.Tensor:
    if not declared.accepts.as_float32:
        return tensor
    single = tensor.float()
    if tensor.dtype is torch.float64 and (single.isinf() & tensor.isfinite()).any():
        raise beyond_float32(f"input {declared.name}")
    return single
