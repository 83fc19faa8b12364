"""Calls with the module's own answers, which its export must give too."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tensorpier._remote.arguments import Structure, Tensors, tensors_of
from tensorpier._remote.interface import Interface
from tensorpier._remote.shapes import Assumptions, Axes, Group, Shapes, in_words, resized, shapes_with
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array

# Of an output's norm, by the coarsest type in the model. That of FP32 allows for a GPU's TF32.
TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.03, torch.float32: 0.01}
_SMALLEST_SCALE = 1e-4  # an output that should be all zeros has no norm to compare with
# An assumption that only a larger probe would break is checked at each call.
_LARGEST_SIZE = 64
_MOST_ELEMENTS = 2**22
_MOST_PROBES = 12


class Probe(NamedTuple):
    """Inputs, and what the module gave for them."""

    inputs: Tensors
    structure: Structure
    expected: list[torch.Tensor]
    tolerance: float
    broken: list[Any]  # the trace's assumptions that do not hold for it

    def __str__(self) -> str:
        return ", ".join(f"{name} of {list(tensor.shape)}" for name, tensor in self.inputs.items())

    def check(self, interface: Interface, outputs: Mapping[str, Array]) -> None:
        if fault := self.difference(interface.structure, interface.decode(outputs)):
            cause = f"; its trace holds only where {in_words(self.broken[0])}" if self.broken else ""
            raise Cause.BAD_REQUEST.error(f"the export of {interface.title} is wrong for {self}: {fault}{cause}")

    def difference(self, structure: Structure, results: list[torch.Tensor]) -> str | None:
        if not structure.matches(self.structure):
            return "the structure of its results differs"
        for label, got, due in zip(structure.labels, results, self.expected, strict=True):
            if got.shape != due.shape:
                return f"{label} has the shape {list(got.shape)} in place of {list(due.shape)}"
            if not (error := _relative_error(got.cpu(), due.cpu())) <= self.tolerance:
                return f"{label} has a relative error of {error:.2g}"
        return None


def _relative_error(got: torch.Tensor, due: torch.Tensor) -> float:
    """For integers it is the share that differ, as rounding may settle a near tie the other way."""
    if not due.is_floating_point():
        return int((got != due).sum()) / max(due.numel(), 1)
    # The lowest number masks scores as an infinity does, and would hide any error beside it.
    is_ordinary = due.abs() < torch.finfo(due.dtype).max / 2
    got, due = got.double(), due.double()
    if not torch.allclose(got[~is_ordinary], due[~is_ordinary], rtol=0.01, equal_nan=True):
        return math.inf
    got, due = got[is_ordinary], due[is_ordinary]
    return float((got - due).norm() / (due.norm() + _SMALLEST_SCALE * math.sqrt(due.numel() + 1)))


def make_probes(
    run: Callable[[Tensors], Any], tensors: Tensors, axes: Axes, assumptions: Assumptions, tolerance: float
) -> list[Probe]:
    """The example comes first. Assumptions that a probe breaks are waived, since the probe decides for them."""

    def probe(shapes: Shapes) -> Probe:
        result = run(resized(tensors, shapes))  # on copies, which the module may change
        expected = [each.detach().clone() for each in tensors_of(result)]
        return Probe(resized(tensors, shapes), Structure(result), expected, tolerance, assumptions.broken(shapes))

    given = shapes_with(tensors, axes, {})
    probes, again = {given: probe(given)}, probe(given)
    if fault := again.difference(probes[given].structure, probes[given].expected):
        raise Cause.BAD_REQUEST.error(f"it gives other results on each call, so an export cannot be checked: {fault}")
    assumptions.waive(given)
    tried = {given}
    for shapes in _other_shapes(tensors, axes, assumptions):
        if shapes not in tried and len(probes) < _MOST_PROBES:
            tried.add(shapes)
            try:
                probes[shapes] = probe(shapes)
            except Exception:  # the module does not take these sizes either
                continue
            assumptions.waive(shapes)
    batches = {shapes[at][axis] for shapes in probes for at, own in enumerate(axes.values()) for axis in _batch(own)}
    if len(batches) == 1:
        raise Cause.BAD_SHAPE.error(f"it takes no batch size but {min(batches)}; batch_axis=None fixes the batch")
    return list(probes.values())


def _batch(axes: Mapping[int, Group]) -> list[int]:
    return [axis for axis, group in axes.items() if group.is_batch]


def _other_shapes(tensors: Tensors, axes: Axes, assumptions: Assumptions) -> Iterator[Shapes]:
    """For each group of axes: a size that was not traced, the size 1, and sizes that break the trace's assumptions."""
    for group in dict.fromkeys(group for own in axes.values() for group in own.values()):
        sizes = (3, 4, 6) if group.is_batch else (group.size + 1, group.size - 1, group.size // 2, group.size * 2)
        others = [shapes_with(tensors, axes, {group: size}) for size in sizes if size > 2 and size != group.size]
        yield from [shapes for shapes in others if not assumptions.broken(shapes)][:1]
        yield shapes_with(tensors, axes, {group: 1})
        seen: set[Any] = set()
        for size in range(2, _LARGEST_SIZE + 1):
            shapes = shapes_with(tensors, axes, {group: size})
            broken = frozenset(assumptions.broken(shapes))
            if broken and broken not in seen and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
                seen.add(broken)
                yield shapes
