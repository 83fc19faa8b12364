"""Makes an index out of range raise a flag. Unguarded, it kills a CUDA context, or aborts a compiled model's process.

A guard clamps the index before the op uses it, and notes whether that changed anything. It never waits for the device.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tensorpier_server.backends.torch import nodes

_MASKS = (torch.bool, torch.uint8)
# These call their subgraphs under vmap, which a flag cannot leave.
_VECTORISED = nodes.names("flex_attention associative_scan")

# The flags of the run on this thread, by the number of their guard.
flags: ContextVar[dict[int, torch.Tensor]] = ContextVar("flags")


class Guard(NamedTuple):
    """What an error says about one guarded index."""

    node: str
    inputs: Sequence[str]  # those that it comes from
    size: int | None  # of the axis that it indexes, if that is fixed


class _Use(NamedTuple):
    """How an op uses one of its tensors as an index."""

    indices: Node
    size: Callable[..., Any] | None  # of `operands`; None if only negative values are out of range
    operands: tuple[Any, ...]
    wraps: bool = False  # negative values count from the end, as the op's CPU kernel has it
    ignored: int | None = None  # a value that is allowed besides


def add_guards(module: GraphModule, inputs: Mapping[str, Node]) -> list[Guard]:
    """Returns the guards by their numbers. The caller recompiles the module."""
    guards: list[Guard] = []
    origins = nodes.origins(module, inputs)
    for node in list(_guardable(module)):
        for argument, position, use in list(_uses(node)):
            with node.graph.inserting_before(node):
                size = use.size and node.graph.call_function(use.size, use.operands)
                if argument == "offsets":
                    safe = node.graph.call_function(_ordered, (len(guards), use.indices, size))
                elif argument == "mask":
                    target = nodes.arguments(node)["self"]
                    safe = node.graph.call_function(_thinned, (len(guards), use.indices, size, target))
                else:
                    safe = node.graph.call_function(_clamped, (len(guards), use.indices, size, use.wraps, use.ignored))
                    if nodes.aten_name(node) == "take_along_dim":  # torch 2.9 would assert on a negative index
                        safe = node.graph.call_function(torch.remainder, (safe, size))
            given = nodes.arguments(node)[argument]
            nodes.set_argument(
                node, argument, safe if position is None else [*given[:position], safe, *given[position + 1 :]]
            )
            fixed = use.size and use.size(*torch.fx.map_arg(use.operands, lambda each: each.meta["val"]))
            blamed = origins[use.indices].names() or origins[node].names() or list(inputs)
            guards.append(Guard(node.name, blamed, fixed if isinstance(fixed, int) else None))
    return guards


def _guardable(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        if nodes.aten_name(node):
            yield node
        elif node.op == "call_function" and getattr(node.target, "__name__", "") not in _VECTORISED:
            for body in nodes.subgraphs(node):
                yield from _guardable(body)


def _uses(node: Node) -> Iterator[tuple[str, int | None, _Use]]:
    """Each with the name of its argument, and its position if that is a list."""
    given = nodes.arguments(node)
    match name := nodes.aten_name(node).strip("_"):
        case "embedding":
            yield "indices", None, _Use(given["indices"], _axis, (given["weight"], 0))
        case "embedding_renorm":
            yield "indices", None, _Use(given["indices"], _axis, (given["self"], 0), wraps=True)
        case "embedding_bag" | "embedding_bag_forward_only":
            yield "indices", None, _Use(given["indices"], _axis, (given["weight"], 0))
            yield "offsets", None, _Use(given["offsets"], _axis, (given["indices"], 0))
        case "index_select" | "gather" | "scatter" | "scatter_add" | "scatter_reduce":
            yield "index", None, _Use(given["index"], _axis, (given["self"], given["dim"]))
        case "index_add" | "index_copy" | "index_reduce" | "index_fill":
            yield "index", None, _Use(given["index"], _axis, (given["self"], given["dim"]), name == "index_fill")
        case "take" | "put":
            yield "index", None, _Use(given["index"], _axis, (given["self"], None), wraps=True)
        case "take_along_dim":
            wraps = given["dim"] is not None
            yield "indices", None, _Use(given["indices"], _axis, (given["self"], given["dim"]), wraps)
        case "masked_scatter":
            yield "mask", None, _Use(given["mask"], _axis, (given["source"], None))
        case "one_hot":
            classes = given["num_classes"]
            yield "self", None, _Use(given["self"], None if classes == -1 else _product, ([classes],))
        case "max_unpool2d" | "max_unpool3d":
            yield "indices", None, _Use(given["indices"], _product, (given["output_size"],))
        case "searchsorted" if given.get("sorter") is not None:
            yield "sorter", None, _Use(given["sorter"], _axis, (given["sorted_sequence"], -1))
        case _ if name.startswith(("nll_loss", "cross_entropy_loss")) and _is_index(given["target"]):
            axis = min(1, given["self"].meta["val"].ndim - 1)
            yield "target", None, _Use(given["target"], _axis, (given["self"], axis), ignored=given["ignore_index"])
        case "index" | "index_put" | "index_put_impl":
            axis = 0
            for position, index in enumerate(given["indices"]):
                if index is not None and not _is_index(index):
                    axis += index.meta["val"].ndim
                    continue
                if index is not None:
                    yield "indices", position, _Use(index, _axis, (given["self"], axis), wraps=True)
                axis += 1


def _is_index(node: Node) -> bool:
    dtype = node.meta["val"].dtype
    return dtype not in _MASKS and not dtype.is_floating_point


def _axis(tensor: torch.Tensor, dim: int | None) -> Any:
    """The size of one axis, or of the flattened tensor."""
    return tensor.numel() if dim is None or not tensor.ndim else tensor.shape[dim]


def _product(sizes: Sequence[Any]) -> Any:
    return math.prod(sizes)


def _clamped(number: int, index: torch.Tensor, size: Any, wraps: bool, ignored: int | None) -> torch.Tensor:
    if size is None:
        return _noted(number, index, index.clamp(min=0))
    if size == 0 and index.numel():
        raise IndexError("index out of range: the axis is empty")
    safe = index.clamp(-size if wraps else 0, size - 1)
    return _noted(number, index, safe if ignored is None else torch.where(index == ignored, index, safe))


def _ordered(number: int, offsets: torch.Tensor, size: Any) -> torch.Tensor:
    """The offsets of bags must start at 0, never fall, and stay within the indices."""
    safe = offsets.clamp(0, size)
    safe[:1].zero_()
    return _noted(number, offsets, safe.cummax(0).values)


def _thinned(number: int, mask: torch.Tensor, size: Any, target: torch.Tensor) -> torch.Tensor:
    """Each place that a mask selects takes the next element of the source, of which there are `size`."""
    mask = mask & torch.ones_like(target, dtype=torch.bool)
    return _noted(number, mask, mask & (mask.flatten().cumsum(0).reshape(mask.shape) <= size))


def _noted(number: int, index: torch.Tensor, safe: torch.Tensor) -> torch.Tensor:
    raised, flag = flags.get(), (safe != index).any()
    raised[number] = raised[number] | flag if number in raised else flag  # a loop passes its guards many times
    return safe
