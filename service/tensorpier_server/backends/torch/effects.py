"""What a program may write to, and which fast paths it can take. Every answer errs on the safe side."""

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node

from tensorpier_server.backends.torch import nodes

# An op that is made of other ops may return its argument without saying so, as `dropout` does. These never do.
_ALWAYS_NEW = nodes.names(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul batch_norm layer_norm "
    "group_norm instance_norm rms_norm max_pool1d max_pool2d max_pool3d adaptive_avg_pool2d softmax log_softmax "
    "scaled_dot_product_attention _convolution lstm gru"
)
_CHECKED_ON_THE_HOST = nodes.names("inverse linalg_inv linalg_solve linalg_cholesky linalg_svd linalg_eigh")
# These return a view or a copy, as their argument's strides decide.
_VIEW_OR_COPY = nodes.names("view _unsafe_view view_as reshape reshape_as flatten ravel contiguous")
# Normalisations in training mode update these, and do not say so either.
STATISTICS = ("running_mean", "running_var")


def written_placeholders(module: GraphModule) -> set[Node]:
    shares: dict[Node, set[Node]] = {}  # the placeholders whose memory each value may lie in
    written: set[Node] = set()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            shares[node] = {node}
        elif node.op == "call_function":
            written.update(*(shares.get(target, ()) for target in _written_by(node)))
            shares[node] = set().union(*(shares.get(source, ()) for source in _viewed_by(node)))
    return written


def writes_depend_on_strides(module: GraphModule) -> bool:
    """Whether it writes to memory that a reshaped tensor shares with its source, and would not in another layout."""
    shares: dict[Node, set[Node]] = {}  # the values whose memory each value may lie in
    reshaped: set[Node] = set()
    for node in module.graph.nodes:
        shares[node] = {node}
        if node.op != "call_function":
            continue
        if any(shares[target] & reshaped for target in _written_by(node)):
            return True
        if any(map(writes_depend_on_strides, nodes.subgraphs(node))):
            return True
        shares[node].update(*(shares[source] for source in _viewed_by(node)))
        if nodes.aten_name(node) in _VIEW_OR_COPY or "memory_format" in node.kwargs or nodes.subgraphs(node):
            reshaped |= shares[node]
    return False


def makes_new_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and not _viewed_by(node)


def why_not_checkable(module: GraphModule) -> str:
    """Empty if probe inputs can stand for all others, and are safe to run. Every fast path needs that."""
    for node in nodes.calls(module):
        if isinstance(node.target, HigherOrderOperator) and nodes.wrapped(node) is None:
            return f"node {node.name!r} is control flow"
        if nodes.is_random(node):
            return f"node {node.name!r} is random"
        if nodes.aten_name(node) == "_assert_async":
            return f"node {node.name!r} asserts on the device"
    return ""


def why_not_compilable(module: GraphModule) -> str:
    """Empty if no input can make a check fail inside compiled code, where that ends the process."""
    for node in nodes.calls(module):
        if nodes.depends_on_data(node):
            return f"node {node.name!r} reads values from the device"
        if _divides_integers(node):
            return f"node {node.name!r} divides by integers that may be zero"
    return why_not_checkable(module)


def why_not_replayable(module: GraphModule) -> str:
    """Empty if every run on inputs of one shape launches the same kernels, and never waits for them."""
    for node in nodes.calls(module):
        if nodes.depends_on_data(node) or _waits_unannounced(node):
            return f"node {node.name!r} reads values from the device"
        if isinstance(node.target, OpOverload) and not nodes.aten_name(node):
            return f"node {node.name!r} is not one of torch's own ops"
    return why_not_checkable(module)


def _divides_integers(node: Node) -> bool:
    if nodes.aten_name(node).removesuffix("_") not in ("div", "divide", "floor_divide", "remainder", "fmod"):
        return False
    divisor = nodes.arguments(node)["other"]
    by_tensor = isinstance(divisor, Node) and isinstance(divisor.meta["val"], torch.Tensor)
    return by_tensor and not (node.meta["val"].is_floating_point() or node.meta["val"].is_complex())


def _waits_unannounced(node: Node) -> bool:
    """On CUDA these read a mask, a number or an error code back. A failed capture would leak its memory."""
    name = nodes.aten_name(node).removesuffix("_")
    if name == "index_put":
        return any(index.meta["val"].dtype is torch.bool for index in nodes.nodes_in(nodes.arguments(node)["indices"]))
    if name in ("masked_fill", "index_fill"):
        return isinstance(nodes.arguments(node)["value"], Node)
    return name in _CHECKED_ON_THE_HOST


def _written_by(node: Node) -> list[Node]:
    if block := nodes.wrapped(node):
        body, operands = block
        return nodes.nodes_in([operands[inner] for inner in written_placeholders(body)])
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes if any(map(written_placeholders, nodes.subgraphs(node))) else []
    given = nodes.arguments(node)
    names = [each.name for each in node.target._schema.arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):
        names += STATISTICS
    return nodes.nodes_in([given.get(name) for name in names])


def _viewed_by(node: Node) -> list[Node]:
    name, target = nodes.aten_name(node), node.target
    if not name or "unsafe" in name or name == "set_":
        return node.all_input_nodes
    assert isinstance(target, OpOverload)
    if declared := [each.name for each in target._schema.arguments if each.alias_info]:
        return nodes.nodes_in([nodes.arguments(node)[name] for name in declared])
    return node.all_input_nodes if may_return_an_argument(target) else []


def may_return_an_argument(target: OpOverload) -> bool:
    """For one of torch's own ops, whose schema does not say that it does."""
    name = target._schema.name.removeprefix("aten::")
    if "unsafe" in name or name in ("set_", "lift"):
        return True
    composite = torch._C._dispatch_has_kernel(target._name) and target.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    return composite and name not in _ALWAYS_NEW
