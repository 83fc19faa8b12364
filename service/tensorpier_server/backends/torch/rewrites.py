"""Rewrites that make a program faster and change its results only by rounding: channels last, and reduced precision."""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map_only

from tensorpier_server.backends.torch import effects, nodes

aten = torch.ops.aten

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_CONVOLUTIONS = nodes.names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
# Autocast runs these in 16 bits on every device.
PRODUCTS = _CONVOLUTIONS | nodes.names("linear matmul mm bmm addmm baddbmm")
_VIEWS = nodes.names("t permute transpose expand view")
# The arguments that may hold an additive attention mask, which autocast would round to minus infinity.
_MASKS = {"scaled_dot_product_attention": "attn_mask", "baddbmm": "self"}


class Rewrites(NamedTuple):
    """Which rewrites a form of a program has."""

    channels_last: bool = False
    precision: str | None = None

    def __str__(self) -> str:
        return " and ".join(filter(None, [self.precision, "channels last" * self.channels_last]))


def suits_channels_last(module: GraphModule) -> bool:
    """It has 2-D convolutions, and no op whose result depends on strides."""
    calls = list(nodes.calls(module))
    reads_strides = any(nodes.aten_name(node).startswith("as_strided") for node in calls)
    return any(map(_is_conv2d, calls)) and not reads_strides and not effects.writes_depend_on_strides(module)


def to_channels_last(module: GraphModule, weights: dict[Node, Any]) -> None:
    """A convolution takes its layout from its weight, and the ops after it keep that layout."""
    for node, weight in weights.items():
        if isinstance(weight, torch.Tensor) and weight.ndim == 4 and _feeds_only(node, _CONVOLUTIONS):
            weights[node] = weight.to(memory_format=torch.channels_last)
    for node in nodes.calls(module):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the same, but it copies where the new strides allow no view


def to_precision(module: GraphModule, weights: dict[Node, Any], dtype: torch.dtype, device: torch.device) -> None:
    """Readies a program to run under autocast. Weights are cast now, so that autocast need not do so in each run."""
    _keep_positions_exact(module, weights, device)
    for node, weight in weights.items():
        if isinstance(weight, torch.Tensor) and weight.dtype is torch.float32 and _feeds_only(node, PRODUCTS):
            weights[node] = weight.to(dtype)
    masks: dict[Node, Node] = {}
    for node in list(nodes.calls(module)):
        name = nodes.aten_name(node)
        if getattr(node.target, "__name__", "") == "wrap_with_autocast" and not node.args[2]:
            node.update_arg(0, device.type)  # a block that must stay in FP32 names the device that it was exported on
        elif name in _MASKS and _is_fp32(mask := nodes.arguments(node)[_MASKS[name]]):
            if mask not in masks:
                with node.graph.inserting_before(node):
                    masks[mask] = node.graph.call_function(_mask_in, (mask, dtype))
            nodes.set_argument(node, _MASKS[name], masks[mask])
        elif name and _is_fp32(node):
            _keep_large_constants(node, dtype)


def drop_layout_asserts(module: GraphModule) -> None:
    """They assert the exported types and strides, which both rewrites change."""
    for node in list(nodes.calls(module)):
        if nodes.aten_name(node) == "_assert_tensor_metadata":
            node.graph.erase_node(node)


def _is_conv2d(node: Node) -> bool:
    return nodes.aten_name(node) in _CONVOLUTIONS and node.meta["val"].ndim == 4


def _is_fp32(value: object) -> bool:
    return isinstance(value, Node) and getattr(value.meta.get("val"), "dtype", None) is torch.float32


def _feeds_only(node: Node, ops: frozenset[str]) -> bool:
    """Whether only these ops read a value, directly or through views and `no_grad` blocks."""

    def is_one(user: Node) -> bool:
        if getattr(user.target, "__name__", "") == "wrap_with_set_grad_enabled" and (block := nodes.wrapped(user)):
            return all(_feeds_only(inner, ops) for inner, outer in block[1].items() if outer is node)
        name = nodes.aten_name(user)
        return name in ops or (name in _VIEWS and _feeds_only(user, ops))

    return bool(node.users) and all(map(is_one, node.users))


def _keep_positions_exact(module: GraphModule, weights: dict[Node, Any], device: torch.device) -> None:
    """A product that reads the inputs' sizes and not their values stays in FP32, as a rotary embedding's angles must.

    In 16 bits it would pass the self-check, whose inputs are short, and be wrong for a long text.
    """
    inputs = {node.name: node for node in nodes.placeholders(module) if node not in weights}
    for node, origin in nodes.origins(module, inputs).items():
        if nodes.aten_name(node) in (*PRODUCTS, "einsum") and origin.sizes and not origin.values and _is_fp32(node):
            op: Any = node.target
            node.target, node.args = _in_fp32, (device.type, op, *node.args)


def _in_fp32(device_type: str, op: Any, *arguments: Any, **options: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return op(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **options)


def _keep_large_constants(node: Node, dtype: torch.dtype) -> None:
    """As in `scores.masked_fill(mask, -1e9)`, which overflows once the scores have 16 bits."""
    given, most = nodes.arguments(node), torch.finfo(dtype).max
    large = [name for name, value in given.items() if isinstance(value, int | float) and most < abs(value) < torch.inf]
    if not large or nodes.aten_name(node) in ("slice", "slice_scatter", "view", "reshape", "select", "narrow"):
        return
    with node.graph.inserting_before(node):
        if nodes.aten_name(node).endswith("_"):  # in place, so the type must stay
            for name in large:
                nodes.set_argument(node, name, node.graph.call_function(_number_in, (given[name], given["self"])))
        else:
            for name, value in given.items():
                if _is_fp32(value):
                    nodes.set_argument(node, name, node.graph.call_function(aten.to.dtype, (value, torch.float32)))


def _number_in(number: float, tensor: torch.Tensor) -> float:
    most = torch.finfo(tensor.dtype).max
    return max(-most, min(number, most))


def _mask_in(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite values stay finite, or a row that is masked entirely would give NaN. Half leaves room for the scores."""
    return torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min / 2)).to(dtype)
