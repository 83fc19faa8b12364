"""A program's inputs and outputs, under the names that clients use."""

from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.archive import Program, TreePath
from tensorpier_server.backends.torch.sizes import Sizes
from tensorpier_server.devices.torch_types import FROM_TORCH
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec

_NUMBERS = (
    (bool | torch.SymBool, ElementType.BOOL),
    (int | torch.SymInt, ElementType.INT64),
    (float | torch.SymFloat, ElementType.FP64),
)


class Interface:
    """A program as exported: its graph, its weights and its signature. Rewrites work on copies of the graph."""

    def __init__(self, program: Program) -> None:
        exported = program.exported
        self.module: GraphModule = exported.graph_module
        self.exported_on = program.exported_on
        self.inputs: dict[str, Node] = {}
        self.fixed: dict[Node, Any] = {}  # weights, and the arguments that were constant at export
        self.outputs: dict[str, int] = {}  # positions among the graph's results
        paths: dict[str, tuple[int, TreePath]] = {}

        state, given = {**exported.state_dict, **exported.constants}, enumerate(program.input_paths)
        for node, spec in zip(nodes.placeholders(self.module), exported.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.TOKEN:
                raise Cause.NOT_OFFERED.error("the program has ops with side effects, such as printing")
            if spec.kind is not InputKind.USER_INPUT:
                self.fixed[node] = state[str(spec.target)]
                continue
            position, tree_path = next(given)
            if isinstance(spec.arg, ConstantArgument):
                self.fixed[node] = spec.arg.value
            else:
                name = _unique(_name(tree_path), self.inputs)
                self.inputs[name], paths[name] = node, (position, tree_path)

        values = [each.meta["val"] if isinstance(each, Node) else each for each in nodes.results(self.module)]
        specs = exported.graph_signature.output_specs
        returned = [position for position, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT]
        for position, tree_path in zip(returned, program.output_paths, strict=True):
            if values[position] is not None and not isinstance(values[position], str):
                self.outputs[_unique(_name(tree_path), self.outputs)] = position

        self.signature = Signature(
            {name: _spec(name, node.meta["val"]) for name, node in self.inputs.items()},
            {name: _spec(name, values[position]) for name, position in self.outputs.items()},
        )
        results = {name: values[position] for name, position in self.outputs.items()}
        self.sizes = Sizes(exported, self.inputs, paths, results)


def _name(tree_path: TreePath) -> str:
    parts = [str(step.position if step.key is None else step.key) for step in tree_path] or ["0"]
    unnamed = not tree_path or tree_path[0].key is None
    return "output" * unnamed + ".".join(parts)


def _unique(name: str, taken: dict[str, Any]) -> str:
    if name in taken:
        raise Cause.BAD_REQUEST.error(f"two of its tensors would both be named {name!r}")
    return name


def _spec(name: str, value: object) -> TensorSpec:
    if isinstance(value, torch.Tensor) and value.dtype in FROM_TORCH and value.layout is torch.strided:
        shape = tuple(size if isinstance(size, int) else size.node.maybe_as_int() for size in value.shape)
        dims = tuple(FREE if size is None else size for size in shape)
        return TensorSpec(name, ElementType.of(FROM_TORCH[value.dtype]), dims)
    for kinds, element in _NUMBERS:
        if isinstance(value, kinds):
            return TensorSpec(name, element, ())
    kind = f"{value.layout} tensor of {value.dtype}" if isinstance(value, torch.Tensor) else type(value).__name__
    raise Cause.BAD_DTYPE.error(f"{name!r} is a {kind}, which cannot cross the wire")
