"""Runs a program's `autocast` blocks on another type of device than the one that it was exported on.

A block holds its ops but not their casts, and each type of device casts other ops. The export did record the type of
every result, so an op whose types differ computes in FP32 here, and its result is cast to the recorded type.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.rewrites import PRODUCTS

_NARROW = (torch.float16, torch.bfloat16)


def port(module: GraphModule, exported_on: str, device: str) -> None:
    """Takes types of device, such as `cuda`. The caller recompiles the module."""
    calls = list(nodes.calls(module))
    blocks = [node for node in calls if node.target is torch.ops.higher_order.wrap_with_autocast]
    inside = {node for block in blocks if block.args[2] for node in nodes.calls(*nodes.subgraphs(block))}
    outside = [node for node in calls if node not in inside]
    if any(map(_was_narrowed, outside)):  # the export itself ran under autocast, which leaves no block
        _keep_recorded_types(outside)
    for block in blocks:
        _port_block(block, exported_on, device)
    for node in calls:
        if nodes.aten_name(node) in ("_softmax", "_log_softmax") and device != exported_on:
            _port_softmax(node)


def _port_block(block: Node, exported_on: str, device: str) -> None:
    named, _, enabled, _, *body_and_operands = block.args
    if not enabled and device != exported_on:
        block.update_arg(0, device)  # this torch may not know the exporter's device
    elif enabled and not named == exported_on == device:
        _keep_recorded_types(nodes.calls(*nodes.subgraphs(block)))
        block.target, block.args = _call, tuple(body_and_operands)


def _port_softmax(node: Node) -> None:
    """A decomposed program has its casts spelled out, but for this one, which only CUDA's kernel makes."""
    if nodes.arguments(node)["half_to_float"]:
        nodes.set_argument(node, "half_to_float", False)
        _compute_in_fp32(node)


def _was_narrowed(node: Node) -> bool:
    """Without autocast, a product with an FP32 operand has no 16-bit result."""
    return nodes.aten_name(node) in PRODUCTS and _types_of(node)[0] in _NARROW and _mixes_types(node)


def _keep_recorded_types(calls: Iterable[Node]) -> None:
    for node in filter(_mixes_types, calls):
        _compute_in_fp32(node)


def _mixes_types(node: Node) -> bool:
    """Autocast leaves alone the ops that write to an argument or may return one."""
    if not isinstance(node.target, OpOverload) or any(each.alias_info for each in node.target._schema.arguments):
        return False
    types = {each for source in (node, *node.all_input_nodes) for each in _types_of(source)}
    return len(types & {*_NARROW, torch.float32}) > 1


def _types_of(node: Node) -> list[torch.dtype | None]:
    return [getattr(leaf, "dtype", None) for leaf in tree_leaves(node.meta.get("val"))]


def _compute_in_fp32(node: Node) -> None:
    op: Any = node.target
    node.target, node.args = _run_widened, (op, _types_of(node), *node.args)


def _run_widened(op: Any, types: list[torch.dtype | None], /, *arguments: Any, **options: Any) -> Any:
    arguments, options = tree_map_only(torch.Tensor, _widened, (arguments, options))
    results = op(*arguments, **options)
    if isinstance(results, tuple | list):
        return [each if dtype is None else each.to(dtype) for each, dtype in zip(results, types, strict=True)]
    return results if types[0] is None else results.to(types[0])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


def _call(body: GraphModule, *operands: Any) -> Any:
    return body.forward(*operands)
