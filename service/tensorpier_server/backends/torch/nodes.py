"""Questions about the nodes of an exported graph."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

# These run one subgraph once, on their last arguments.
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_CPU_KEYS: tuple[Any, ...] = ("CPU", "SparseCPU", "SparseCsrCPU", "QuantizedCPU", "NestedTensorCPU")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def calls(module: GraphModule) -> Iterator[Node]:
    """Those of its subgraphs too."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def placeholders(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def results(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def aten_name(node: Node) -> str:
    """As in `add_`, or empty if it is not one of torch's own ops."""
    target = node.target
    return str(target._opname) if isinstance(target, OpOverload) and target.namespace == "aten" else ""


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def lacks_cpu_kernel(node: Node) -> bool:
    """Decomposing a program on a GPU leaves such ops, as for attention."""
    if not aten_name(node) or not torch._C._dispatch_has_kernel(name := cast(OpOverload, node.target)._name):
        return False
    return not any(torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key) for key in _CPU_KEYS)


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults."""
    assert isinstance(node.target, OpOverload)
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | dict(node.kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def nodes_in(value: object) -> list[Node]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Node)]


def subgraphs(node: Node) -> list[GraphModule]:
    owner = node.graph.owning_module
    found = [getattr(owner, str(source.target)) for source in node.all_input_nodes if source.op == "get_attr"]
    return [each for each in found if isinstance(each, GraphModule)]


def wrapped(node: Node) -> tuple[GraphModule, dict[Node, Any]] | None:
    """The body of a `no_grad` or `autocast` block, and what each of its placeholders stands for."""
    if getattr(node.target, "__name__", "") not in _WRAPPERS:
        return None
    (body,) = subgraphs(node)
    inner = placeholders(body)
    return body, dict(zip(inner, node.args[len(node.args) - len(inner) :], strict=True))


def is_random(node: Node) -> bool:
    if not has_tag(node, torch.Tag.nondeterministic_seeded):
        return False
    given = arguments(node)
    return not (given.get("train") is False or given.get("training") is False or given.get("dropout_p") == 0)


def symbols_of(node: Node) -> set[Any]:
    """The symbols that its value's shape, or its value as a number, depends on."""
    found: set[Any] = set()
    for value in tree_leaves(node.meta.get("val")):
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                found |= size.node.expr.free_symbols
    return found


def depends_on_data(node: Node) -> bool:
    """Whether the host must read values from the device to go on."""
    unbacked = any(symbol.name.startswith(("u", "zuf")) for symbol in symbols_of(node))
    return unbacked or has_tag(node, torch.Tag.data_dependent_output) or aten_name(node) in ("item", "is_nonzero")


def set_argument(node: Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


class Origin(NamedTuple):
    """The program's inputs that a value depends on."""

    values: frozenset[str] = frozenset()
    sizes: frozenset[str] = frozenset()  # it may depend on nothing but their shapes

    def names(self) -> list[str]:
        """The likeliest culprits when it is invalid."""
        return sorted(self.values or self.sizes)


def origins(module: GraphModule, inputs: Mapping[str, Node]) -> dict[Node, Origin]:
    """For every node, those of subgraphs too."""
    found = {node: Origin(frozenset([name])) for name, node in inputs.items()}
    _follow_origins(module, found)
    return found


def _follow_origins(module: GraphModule, found: dict[Node, Origin]) -> None:
    for node in module.graph.nodes:
        if node in found:
            continue
        values = frozenset[str]().union(*(found[source].values for source in node.all_input_nodes))
        sizes = frozenset[str]().union(*(found[source].sizes for source in node.all_input_nodes))
        reads_a_size = aten_name(node) in ("sym_size", "sym_numel")
        found[node] = Origin(sizes=values | sizes) if reads_a_size else Origin(values, sizes)
        operands = block[1] if (block := wrapped(node)) else {}
        for body in subgraphs(node):
            found |= {inner: found.get(operands.get(inner, node), Origin()) for inner in placeholders(body)}
            _follow_origins(body, found)
