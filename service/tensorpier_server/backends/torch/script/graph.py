"""Rewrites a module's `forward` into one function that suits the device, and that can be stopped."""

from collections.abc import Iterator
from typing import Any

import torch

_jit: Any = torch._C
_CHECKPOINT = """
def checkpoint(stop: Tensor):
    if bool(stop):
        raise RuntimeError("it was interrupted")
"""
_OPS_BETWEEN_CHECKPOINTS = 4


def nodes_in(block: Any) -> Iterator[Any]:
    """Those of its inner blocks too."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_in(inner)


def forward_graph(module: Any, device: torch.device) -> Any:
    """A copy with its calls inlined, without the branches for training, and on `device` in place of any accelerator."""
    graph = module.forward.inlined_graph
    _jit._jit_pass_inline_fork_wait(graph)
    _jit._jit_pass_inline(graph)
    if not any(node.s("name") == "training" for node in graph.findAllNodes("prim::SetAttr")):
        for node in graph.findAllNodes("prim::GetAttr"):
            if node.s("name") == "training" and node.output().type().kind() == "BoolType":
                _replace(graph, node, False)
    _jit._jit_pass_constant_propagation_immutable_types(graph)
    for node in list(nodes_in(graph)):
        if node.kind() == "aten::cuda" and device.type != "cuda":
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insert("aten::to", [node.input(), graph.insertConstant(device)]))
            node.destroy()
        elif _names_an_accelerator(node):
            _replace(graph, node, device)
    return graph


def copy_before_use(graph: Any, constant: Any) -> None:
    """Gives each run its own copy of a constant tensor."""
    with graph.insert_point_guard(constant):
        original = graph.insertNode(graph.createClone(constant, lambda value: value)).output()
        constant.output().replaceAllUsesWith(graph.insert("aten::clone", [original]))
    constant.destroy()


def stoppable_function(graph: Any) -> Any:
    """Its arguments are the module, those of `forward`, and a flag on the host. It fails once that is set."""
    checkpoint, stop = _jit.CompilationUnit(_CHECKPOINT).checkpoint.graph, graph.addInput("stop")
    stop.setType(_jit.TensorType.get())
    nodes = list(nodes_in(graph))
    ops = [node for node in nodes if not node.kind().startswith("prim::") and _makes_a_tensor(node)]
    turns = [next(node.blocks()).returnNode() for node in nodes if node.kind() == "prim::Loop"]
    for node in (*ops[::_OPS_BETWEEN_CHECKPOINTS], *turns):
        with graph.insert_point_guard(node):
            graph.insertGraph(checkpoint, [stop])
    return _jit._create_function_from_graph("forward", graph)


def _makes_a_tensor(node: Any) -> bool:
    return any(value.type().kind() == "TensorType" for value in node.outputs())


def _names_an_accelerator(node: Any) -> bool:
    """A trace writes its device into the code, and `map_location` moves only tensors."""
    if node.outputsSize() != 1 or node.output().type().kind() != "DeviceObjType":
        return False
    return bool(node.kind() == "prim::GetAttr" or (node.kind() == "prim::Constant" and node.s("value") != "cpu"))


def _replace(graph: Any, node: Any, constant: object) -> None:
    with graph.insert_point_guard(node):
        node.output().replaceAllUsesWith(graph.insertConstant(constant))
    node.destroy()
