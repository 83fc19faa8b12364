"""Keeps a run's writes to its module from every other run. What may be written is found on the safe side."""

import copy
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import torch

from tensorpier_server.backends.torch import effects
from tensorpier_server.backends.torch.script.graph import copy_before_use, nodes_in

_jit: Any = torch._C
_IMMUTABLE = frozenset(
    f"{kind}Type" for kind in ("Bool", "Int", "Float", "Complex", "Number", "String", "None", "DeviceObj", "SymInt")
)
# They pass their arguments on or only look at them. Any other node without a schema may write to all that it is given.
_NEVER_WRITE = frozenset(
    f"prim::{name}"
    for name in (
        *("Constant", "ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "TupleIndex", "TupleSlice"),
        *("DictConstruct", "CreateObject", "Uninitialized", "unchecked_cast", "isinstance", "tolist", "Print"),
        *("RaiseException", "ConstantChunk", "ModuleContainerIndex"),
    )
)
_NO_SCHEMA = "(no schema)"
# Normalisations in training mode update their statistics, and do not say so.
_TRAINING_SWITCHES = ("training", "use_input_stats")


class RunState:
    """Gives each run the module as it was saved. Runs share all that none of them can write."""

    def __init__(self, module: Any, graph: Any) -> None:
        """Takes over the module, and edits its graph."""
        writes = _Writes(graph, {part._c.qualified_name for part in module.modules()})
        for constant in writes.constants():
            copy_before_use(graph, constant)
        self.written = writes.attributes()
        self.is_copied = writes.to_unknown_attributes or bool(self.written)
        self._module = module._c
        self._shared: list[tuple[list[str], torch.Tensor]] = []
        if self.is_copied and not writes.to_unknown_attributes:
            self._take_out_unwritten(module)

    def for_a_run(self) -> Any:
        if not self.is_copied:
            return self._module
        module = copy.deepcopy(self._module)
        for path, tensor in self._shared:
            _owner(module, path).setattr(path[-1], tensor)
        return module

    def _take_out_unwritten(self, module: Any) -> None:
        """So that a deep copy does not copy them."""
        named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        tensors = [(name.split("."), tensor) for name, tensor in named if tensor.layout is torch.strided]
        written = {tensor.untyped_storage().data_ptr() for path, tensor in tensors if path[-1] in self.written}
        self._shared = [each for each in tensors if each[1].untyped_storage().data_ptr() not in written]
        nothing = torch.empty(0)
        for path, _ in self._shared:
            _owner(self._module, path).setattr(path[-1], nothing)


def _owner(module: Any, path: list[str]) -> Any:
    for name in path[:-1]:
        module = module.getattr(name)
    return module


class _Writes:
    """Groups the values of a graph that may share memory or hold each other, and notes the groups that are written."""

    def __init__(self, graph: Any, module_types: Collection[str]) -> None:
        self.to_unknown_attributes = False
        self._module_types = module_types
        self._groups: dict[int, int] = {}  # a forest over the values' numbers
        self._targets: list[Any] = []
        self._assigned: set[str] = set()
        self._attributes: dict[str, list[Any]] = {}  # by name, whichever submodule has it
        self._nodes = list(nodes_in(graph))
        for node in self._nodes:
            self._follow(node)
        for values in self._attributes.values():
            self._join(*values)
        self._written = {self._group(value) for value in self._targets if _is_mutable(value.type())}

    def attributes(self) -> set[str]:
        return self._assigned | {name for name, values in self._attributes.items() if self._is_written(values[0])}

    def constants(self) -> Iterator[Any]:
        for node in self._nodes:
            is_tensor = node.kind() == "prim::Constant" and node.output().type().kind() == "TensorType"
            if is_tensor and self._is_written(node.output()):
                yield node

    def _follow(self, node: Any) -> None:
        kind, inputs, outputs = node.kind(), list(node.inputs()), list(node.outputs())
        if kind in ("prim::GetAttr", "prim::SetAttr") and self._is_module(inputs[0]):
            self._attributes.setdefault(node.s("name"), []).extend([*outputs, *inputs[1:]])
            if not outputs:
                self._assigned.add(node.s("name"))
        elif kind == "prim::GetAttr":
            self._join(*inputs, *outputs)
        elif kind in ("prim::If", "prim::Loop"):
            # Their values line up from the end, after a loop's count and condition.
            blocks = (values for block in node.blocks() for values in (block.inputs(), block.outputs()))
            columns = [list(values)[::-1] for values in (inputs[2:], *blocks)]
            for at, value in enumerate(reversed(outputs)):
                self._join(value, *(column[at] for column in columns if column))
        elif kind in _NEVER_WRITE or node.schema() == _NO_SCHEMA:
            self._join(*inputs, *outputs)
            if kind not in _NEVER_WRITE:
                self._targets += inputs
                self.to_unknown_attributes |= any(map(self._is_module, inputs))
        else:
            self._follow_op(_parsed(node.schema()), inputs, outputs)

    def _follow_op(self, schema: Any, inputs: list[Any], outputs: list[Any]) -> None:
        given = list(zip(schema.arguments, inputs, strict=False))
        written = [value for each, value in given if each.alias_info and each.alias_info.is_write]
        if any(each.name in _TRAINING_SWITCHES and value.toIValue() is not False for each, value in given):
            self._targets += [value for each, value in given if each.name in effects.STATISTICS]
        if schema.name.endswith("_") and not schema.name.endswith("__"):  # not all of these say that they write
            self._targets += inputs[:1]
            self._join(*inputs[:1], *outputs)
        self._targets += written
        if any(value.type().kind() != "TensorType" for value in written):  # a container takes in what it is given
            self._join(*inputs, *outputs)
        elif (declared := [value for each, value in given if each.alias_info]) and schema.name != "aten::set_":
            self._join(*declared, *outputs)
        elif _may_return_an_argument(schema.name, schema.overload_name) and any(
            _is_mutable(value.type()) for value in outputs
        ):
            self._join(*inputs, *outputs)

    def _is_module(self, value: Any) -> bool:
        return value.type().kind() == "InterfaceType" or value.type().annotation_str in self._module_types

    def _is_written(self, value: Any) -> bool:
        return self._group(value) in self._written

    def _group(self, value: Any) -> int:
        at: int = value.unique()
        while (parent := self._groups.get(at, at)) != at:
            self._groups[at] = self._groups.get(parent, parent)
            at = parent
        return at

    def _join(self, *values: Any) -> None:
        groups = [self._group(value) for value in values if _is_mutable(value.type())]
        for group in groups:
            self._groups[group] = groups[0]


def _is_mutable(kind: Any) -> bool:
    if kind.kind() in ("OptionalType", "TupleType"):
        return any(map(_is_mutable, kind.containedTypes()))
    return kind.kind() not in _IMMUTABLE


@cache
def _parsed(schema: str) -> Any:
    return _jit.parse_schema(schema)


@cache
def _may_return_an_argument(name: str, overload: str) -> bool:
    namespace, _, op = name.partition("::")
    if namespace == "quantized":
        return "pack" in op or "dropout" in op
    if namespace != "aten" or not _jit._dispatch_has_kernel(f"{name}.{overload}" if overload else name):
        return True  # the interpreter's own ops, such as those on lists, and other libraries'
    return effects.may_return_an_argument(getattr(getattr(torch.ops.aten, op), overload or "default"))
