"""An ONNX form of torch's attention that agrees with it where a query may attend to nothing, as left padding does."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_types import TensorType

_op: Any = opset18


def _attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch gives zeros for such a query, and the exporter's own form the mean of the values, or NaN."""
    result = aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None:
        return result
    barred = 0.0 if attn_mask.dtype == ir.DataType.BOOL else -math.inf
    best = _op.ReduceMax(_op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1])
    return _op.Where(_op.Equal(best, barred), _op.CastLike(0.0, query), result)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention
}
