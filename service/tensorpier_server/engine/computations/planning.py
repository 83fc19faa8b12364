"""Cuts a graph into the stages that one request runs, and works out where each value goes and when it is freed."""

import pickle
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorpier_server.engine.computations.steps import Graph, ModelStep, OpStep, Step
from tensorpier_server.registry.ops.builtin import BuiltinOp
from tensorpier_server.spec.jobs import Target
from tensorpier_server.spec.op_jobs import SEGMENT, TURN_SECONDS, SegmentOp

_LINKS_OF_A_LEG = 64


class Single(NamedTuple):
    """A model or a user op, which is a job of its own: it merges, is counted and is blamed as when called alone."""

    step: Step
    makes: frozenset[str]  # those of its results that something needs
    spent: tuple[str, ...]
    on_device: bool


@dataclass(slots=True)
class SegmentChunk:
    """The links of a stretch that go to the worker together."""

    target: Target
    pickled: tuple[bytes, ...]
    reads: tuple[str, ...]
    changed: frozenset[str]


class OpSegment:
    """Consecutive built-in ops for one worker."""

    def __init__(self, whole: Target, ops: Iterable[BuiltinOp], links: Sequence[SegmentOp], on_device: bool) -> None:
        self.ops = set(ops)
        self.links = links
        self.on_device = on_device
        self._whole = whole
        self._pickled = tuple(map(pickle.dumps, links))
        self._legs: dict[int, SegmentChunk] = {}  # by their first link

    def leg(self, start: int) -> SegmentChunk:
        return self._legs.get(start) or self._cut(start, _LINKS_OF_A_LEG)

    def ran(self, start: int, count: int, seconds: float) -> None:
        """Fits the leg to a turn, so that its next job carries only the inputs that it will get to."""
        offered = len(self._legs[start].pickled)
        if count < offered:
            self._cut(start, count)
        elif seconds < TURN_SECONDS / 2 and offered < min(_LINKS_OF_A_LEG, len(self.links) - start):
            self._cut(start, min(2 * offered, _LINKS_OF_A_LEG))

    def _cut(self, start: int, count: int) -> SegmentChunk:
        links = self.links[start : start + count]
        made = {value for link in links for value in link.outputs}
        reads = dict.fromkeys(value for link in links for value in link.inputs if value not in made)
        changed = frozenset(link.inputs[position] for link in links for position in link.changed)
        if (earlier := self._legs.get(start)) is not None:
            target = earlier.target
        else:
            needs = frozenset(op.target.key for op in self.ops)
            target = Target(SEGMENT, self._whole.label, on_host=not self.on_device, needs=needs, name=self._whole.name)
        leg = self._legs[start] = SegmentChunk(target, self._pickled[start : start + count], tuple(reads), changed)
        return leg


Stage: TypeAlias = Single | OpSegment


class Plan(NamedTuple):
    stages: Sequence[Stage]
    returned: frozenset[str]  # the values that the server needs; the others stay on the device


def plan(graph: Graph, whole: Target, wanted: Collection[str], keep: bool, on_torch: bool) -> Plan:
    """`wanted` holds values. Unless it is to `keep` them, they come to the server."""

    def on_device(step: Step) -> bool:
        if isinstance(step, ModelStep):
            return on_torch and not step.ranks
        return isinstance(step.op, BuiltinOp) and (step.op.on_device or not on_torch)

    needed, steps = set(wanted), list[tuple[Step, frozenset[str], tuple[str, ...]]]()
    for step in reversed(graph.steps):
        if step.writes or needed.intersection(step.makes):
            spent = tuple({*step.reads, *step.makes} - needed)
            steps.append((step, frozenset(needed.intersection(step.makes)), spent))
            needed.update(step.reads)
    returned = frozenset(
        [*(() if keep else wanted), *(value for step, _, _ in steps if not on_device(step) for value in step.reads)]
    )
    stages: list[Stage] = []
    ops: list[BuiltinOp] = []
    links: list[SegmentOp] = []
    in_worker, read = False, set[str]()

    def end_stretch() -> None:
        if links:
            stages.append(OpSegment(whole, ops, links[:], in_worker))
        del ops[:], links[:]
        read.clear()

    for step, makes, spent in reversed(steps):
        if not (isinstance(step, OpStep) and isinstance(op := step.op, BuiltinOp)):
            end_stretch()
            stages.append(Single(step, makes, spent, on_device(step)))
            continue
        # A leg can be run again from its start, so nothing in it may read a tensor before changing it.
        if in_worker != on_device(step) or any(step.reads[at] in read for at in step.changed):
            end_stretch()
        in_worker, is_due = on_device(step), bool(makes) and makes <= returned
        read.update(step.reads)
        ops.append(op)
        links.append(
            SegmentOp(step.name, op.target.key, step.params, step.reads, step.makes, step.changed, spent, is_due)
        )
    end_stretch()
    return Plan(stages, returned)
