"""Which sizes of a module's inputs are free, and what its trace assumed about them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from tensorpier._remote.arguments import Tensors
from tensorpier._remote.modules import BatchAxis, FreeAxes
from tensorpier.protocol.errors import Cause, OdlaError

Shapes: TypeAlias = tuple[tuple[int, ...], ...]


class Group(NamedTuple):
    """Free axes that probes vary together: those of the batch, or others of one size in the example."""

    is_batch: bool
    size: int


Axes: TypeAlias = dict[str, dict[int, Group]]


def free_axes_of(tensors: Tensors, batch_axis: BatchAxis, free_axes: FreeAxes) -> Axes:
    """An input that is not named has a batch only if that is as large as the first input's."""
    for option in (batch_axis, free_axes):
        if isinstance(option, Mapping) and (unknown := option.keys() - tensors.keys()):
            raise Cause.BAD_REQUEST.error(f"there is no input {min(unknown)!r}; the inputs are {', '.join(tensors)}")
    axes: Axes = {name: {} for name in tensors}
    for name, axis in _pairs("free_axes", tensors, free_axes):
        axes[name][axis] = Group(False, tensors[name].shape[axis])
    named = batch_axis if isinstance(batch_axis, Mapping) else {}
    default = {name: 0 for name, each in tensors.items() if each.ndim}
    has_default = isinstance(batch_axis, Mapping) or batch_axis == 0
    batch = _pairs("batch_axis", tensors, {**default, **named} if has_default else batch_axis)
    for name, axis in batch:
        if (size := tensors[name].shape[axis]) == tensors[batch[0][0]].shape[batch[0][1]] or name in named:
            axes[name][axis] = Group(True, size)
    if empty := [name for name, own in axes.items() if any(not group.size for group in own.values())]:
        raise Cause.BAD_SHAPE.error(f"a free axis of the example's {empty[0]!r} is empty")
    return axes


def _pairs(option: str, tensors: Tensors, given: Any) -> list[tuple[str, int]]:
    """Each input's name with each of its axes that the option names."""
    pairs = []
    is_by_name = isinstance(given, Mapping)
    for names, axes in [([name], own) for name, own in given.items()] if is_by_name else [(list(tensors), given)]:
        for axis in axes if isinstance(axes, Iterable) else [] if axes is None else [axes]:
            having = [name for name in names if type(axis) is int and -tensors[name].ndim <= axis < tensors[name].ndim]
            if not having:
                raise Cause.BAD_SHAPE.error(f"{option}: there is no axis {axis!r} in {' or '.join(names)}")
            pairs += [(name, axis % tensors[name].ndim) for name in having]
    return pairs


def shapes_with(tensors: Tensors, axes: Axes, sizes: Mapping[Group, int]) -> Shapes:
    return tuple(
        tuple(sizes.get(axes[name][at], size) if at in axes[name] else size for at, size in enumerate(tensor.shape))
        for name, tensor in tensors.items()
    )


def resized(tensors: Tensors, shapes: Shapes) -> Tensors:
    """Copies, cut or repeated to these shapes. New values would not be valid ids or masks."""
    copies = {}
    for (name, tensor), shape in zip(tensors.items(), shapes, strict=True):
        for axis, size in enumerate(shape):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        copies[name] = tensor.clone()
    return copies


def baked_in(axes: Axes, name: str, axis: int) -> OdlaError:
    cure = "batch_axis=None fixes the batch" if axes[name][axis].is_batch else "leave it out of free_axes"
    return Cause.BAD_SHAPE.error(f"its code holds for only one value of {name}.shape[{axis}]; {cure}")


class Assumptions:
    """The shapes for which a trace holds. An ONNX model keeps none of this, and would answer for any other too."""

    def __init__(self, program: torch.export.ExportedProgram, axes: Axes) -> None:
        nodes = {node.name: node for node in program.graph.nodes}
        shapes = [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]
        self._free: dict[Any, tuple[int, int]] = {}  # by a symbol that is named for the user: the input and the axis
        conditions, renamed, environment = [], {}, None
        for position, ((name, free), shape) in enumerate(zip(axes.items(), shapes, strict=True)):
            for axis in sorted(free):
                own, traced = sympy.Symbol(f"{name}.shape[{axis}]", integer=True), sympy.sympify(shape[axis])
                if traced.is_number:
                    raise baked_in(axes, name, axis)
                if traced.is_Symbol and traced not in renamed:
                    renamed[traced] = own
                conditions.append(sympy.Eq(own, traced))
                self._free[own], environment = (position, axis), shape[axis].node.shape_env
        for traced, bounds in program.range_constraints.items():
            conditions += [traced >= bounds.lower] if bounds.lower > 1 else []
            conditions += [traced <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
        if environment is not None:
            deferred = [each for asserts in environment.deferred_runtime_asserts.values() for each in asserts]
            conditions += [environment.replace(each.expr) for each in (*environment.guards, *deferred)]
        # Other symbols are sizes that depend on data, which the model computes for itself.
        named = dict.fromkeys(each.xreplace(renamed) for each in conditions)
        self._conditions = [each for each in named if each.free_symbols and each.free_symbols <= self._free.keys()]
        self._waived: set[Any] = set()
        self._all_broken = lru_cache(1024)(self._evaluate)

    def broken(self, shapes: Shapes) -> list[Any]:
        return [condition for condition in self._all_broken(shapes) if condition not in self._waived]

    def waive(self, shapes: Shapes) -> None:
        """Stops requiring what these shapes break. torch also notes choices that change no result."""
        self._waived.update(self._all_broken(shapes))

    def _evaluate(self, shapes: Shapes) -> list[Any]:
        sizes = {symbol: sympy.Integer(shapes[position][axis]) for symbol, (position, axis) in self._free.items()}
        return [condition for condition in self._conditions if not _holds(condition, sizes)]


def _holds(condition: Any, sizes: Mapping[Any, Any]) -> bool:
    try:
        return bool(condition.xreplace(sizes))
    except (ZeroDivisionError, AssertionError):  # which torch's Mod raises for a negative number
        return False


def in_words(condition: Any) -> str:
    is_comparison = isinstance(condition, sympy.Rel)
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_comparison else str(condition)
