"""When an ATen op keeps rows apart, given that its result has them on axis 0 and on no other."""

from collections.abc import Set
from typing import Any

import torch
from torch.fx import Node

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.verdicts import Mixes, Unproved

# Beside those that torch tags as pointwise.
_ELEMENTWISE = nodes.names(
    "alias clone contiguous detach to _to_copy type_as copy fill dropout feature_dropout relu relu6 gelu silu mish elu "
    "selu celu leaky_relu hardtanh hardswish hardsigmoid softplus log_sigmoid where masked_fill rsub floor_divide "
    "__and__ __or__ zeros_like ones_like full_like"
)
_RESHAPES = nodes.names("view reshape _unsafe_view flatten unflatten")
_FILLS = nodes.names("zeros ones full new_zeros new_ones new_full")
# The one argument that may hold rows, and the least rank at which its axis 0 is not among those that the op works on.
_ONE_OPERAND = {
    **dict.fromkeys(nodes.names("linear group_norm native_group_norm"), ("input", 2)),
    **dict.fromkeys(nodes.names("layer_norm native_layer_norm rms_norm"), ("input", 2)),
    **dict.fromkeys(nodes.names("batch_norm _native_batch_norm_legit_no_training"), ("input", 2)),
    **dict.fromkeys(nodes.names("conv1d conv_transpose1d convolution"), ("input", 3)),
    **dict.fromkeys(nodes.names("conv2d conv_transpose2d upsample_nearest2d upsample_bilinear2d"), ("input", 4)),
    **dict.fromkeys(nodes.names("conv3d conv_transpose3d"), ("input", 5)),
    **dict.fromkeys(nodes.names("prelu mm max_pool1d avg_pool1d adaptive_avg_pool1d"), ("self", 2)),
    **dict.fromkeys(nodes.names("max_pool2d max_pool2d_with_indices avg_pool2d adaptive_max_pool2d"), ("self", 3)),
    **dict.fromkeys(nodes.names("adaptive_avg_pool2d _adaptive_avg_pool2d tril triu"), ("self", 3)),
    **dict.fromkeys(nodes.names("max_pool3d avg_pool3d adaptive_avg_pool3d pixel_shuffle"), ("self", 4)),
    "addmm": ("mat1", 2),
    "embedding": ("indices", 1),
}
_COMBINE_ALONG = nodes.names(
    "softmax _softmax log_softmax _log_softmax sum mean prod amax amin max min argmax argmin any all var std "
    "logsumexp linalg_vector_norm cumsum cumprod topk sort argsort flip roll glu"
)
_MOVE_ALONG = nodes.names(
    "cat concat stack unsqueeze squeeze select slice narrow split split_with_sizes chunk unbind transpose"
)
_SIZE_ARGUMENTS = ("size", "shape", "sizes")
_TO_THE_END = 2**63 - 1


def check_op(node: Node, rows: Set[Node], counts: Set[Node]) -> None:
    """`rows` are its operands that hold rows, and `counts` those that depend on their number."""
    name, given = nodes.aten_name(node), nodes.arguments(node)
    name = name if name.endswith("__") else name.removesuffix("_")
    holders = {key for key, value in given.items() if rows & set(nodes.nodes_in(value))}
    counted = {key for key, value in given.items() if counts & set(nodes.nodes_in(value))}
    if counted - {*_SIZE_ARGUMENTS, *["N"] * (name == "native_group_norm")}:
        raise Unproved("uses the number of rows as a value")
    if name == "batch_norm" and given["training"]:
        raise Mixes("takes its statistics across the rows; export the model in eval mode")
    if _may_write_shared_memory(node, given) or not _keeps_rows(node, name, given, rows, holders):
        raise Unproved("is not known to keep rows apart")


def _may_write_shared_memory(node: Node, given: dict[str, Any]) -> bool:
    """The rows of an expanded tensor all lie in one place."""
    if not node.target._schema.is_mutable:  # type: ignore[union-attr]
        return False
    value = node.meta.get("val")
    return "out" in given or not isinstance(value, torch.Tensor) or "0" in map(str, value.stride()[:1])


def _keeps_rows(node: Node, name: str, given: dict[str, Any], rows: Set[Node], holders: set[str]) -> bool:
    ranks = {_rank(operand) for operand in rows}
    if name in _ELEMENTWISE or nodes.has_tag(node, torch.Tag.pointwise) or name == "expand":
        return ranks <= {_rank(node)}
    if name in _RESHAPES or name in _FILLS:
        return name in _FILLS or ("dtype" not in given and holders == {"self"})
    if name in _ONE_OPERAND:
        operand, least_rank = _ONE_OPERAND[name]
        return holders == {operand} and min(ranks) >= least_rank
    if name in ("matmul", "bmm", "scaled_dot_product_attention"):
        # Axis 0 is a batch axis of all that hold rows, or else the rows of the left matrix.
        stacked = ranks == {_rank(node)} and _rank(node) >= 3 and min(map(_rank, nodes.nodes_in(node.args[:2]))) >= 2
        stacked = stacked and not (given.get("enable_gqa") and _rank(node) == 3)
        return stacked or (name == "matmul" and holders == {"self"} and min(ranks) >= 2 >= _rank(given["other"]))
    if holders not in ({"self"}, {"tensors"}) or len(ranks) != 1:
        return False
    (rank,) = ranks
    if name == "permute":
        return bool(given["dims"][0] % rank == 0)
    if name in ("pad", "constant_pad_nd"):
        return len(given["pad"]) < 2 * rank
    if name not in _COMBINE_ALONG | _MOVE_ALONG:
        return False
    if name == "slice" and not given["start"] and given["step"] == 1 and given["end"] in (None, _TO_THE_END):
        return True
    axes = [given[key] for key in ("dim", "dims", "dim0", "dim1") if given.get(key) is not None]
    axes = [axis for each in axes for axis in (each if isinstance(each, list | tuple) else [each])]
    if not all(isinstance(axis, int) for axis in axes):
        return False
    rank += name in ("stack", "unsqueeze")
    apart = bool(axes) and all(axis % rank for axis in axes)
    if not apart and name in _COMBINE_ALONG:
        raise Mixes("works across the rows")
    return apart


def _rank(node: Node) -> int:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, torch.Tensor) else -1
