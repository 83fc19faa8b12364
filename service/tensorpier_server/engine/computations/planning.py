"""Cuts a graph into the stages that one request runs, and works out where each value goes and when it is freed."""

import pickle
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorpier_server.engine.computations.steps import Graph, ModelStep, OnnxStep, OpStep, Step
from tensorpier_server.registry.ops.builtin import BuiltinOp
from tensorpier_server.registry.ops.onnx.served import OnnxOps
from tensorpier_server.spec.jobs import Target
from tensorpier_server.spec.onnx_programs import Program, is_small, values_read
from tensorpier_server.spec.op_jobs import SEGMENT, TURN_SECONDS, SegmentOp
from tensorpier_server.spec.tensors import Tensors

_OPS_OF_A_CHUNK = 64


class SingleStep(NamedTuple):
    """A stage of one model or user op. It is a job of its own, batched and counted as if it were called alone."""

    step: OpStep | ModelStep
    makes: frozenset[str]  # those of its results that something needs
    spent: tuple[str, ...]
    on_device: bool


@dataclass(slots=True)
class SegmentChunk:
    """The ops of a segment that go to the worker together."""

    target: Target
    pickled: tuple[bytes, ...]
    reads: tuple[str, ...]
    changed: frozenset[str]


class OpSegment:
    """A stage of consecutive built-in ops for one worker. It runs in chunks, each of which is one job."""

    def __init__(self, whole: Target, builtins: Iterable[BuiltinOp], ops: Sequence[SegmentOp], on_device: bool) -> None:
        self.builtins = set(builtins)
        self.ops = ops
        self.on_device = on_device
        self._whole = whole
        self._pickled = tuple(map(pickle.dumps, ops))
        self._chunks: dict[int, SegmentChunk] = {}  # by their first op

    def chunk(self, start: int) -> SegmentChunk:
        return self._chunks.get(start) or self._cut(start, _OPS_OF_A_CHUNK)

    def ran(self, start: int, count: int, seconds: float) -> None:
        """Resize the chunk to what runs in one turn, so that its next job carries only the inputs that it uses."""
        offered = len(self._chunks[start].pickled)
        if count < offered:
            self._cut(start, count)
        elif seconds < TURN_SECONDS / 2 and offered < min(_OPS_OF_A_CHUNK, len(self.ops) - start):
            self._cut(start, min(2 * offered, _OPS_OF_A_CHUNK))

    def _cut(self, start: int, count: int) -> SegmentChunk:
        ops = self.ops[start : start + count]
        made = {value for op in ops for value in op.outputs}
        reads = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        changed = frozenset(op.inputs[position] for op in ops for position in op.changed)
        if (earlier := self._chunks.get(start)) is not None:
            target = earlier.target
        else:
            needs = frozenset(op.target.key for op in self.builtins)
            label, name = self._whole.label, self._whole.name
            target = Target(SEGMENT, label, on_host=not self.on_device, needs=needs, name=name, is_model=True)
        chunk = self._chunks[start] = SegmentChunk(target, self._pickled[start : start + count], tuple(reads), changed)
        return chunk


class OnnxSegment(NamedTuple):
    """A stage of consecutive ONNX ops. It is one job, and its other values never leave ONNX Runtime."""

    ops: OnnxOps
    target: Target
    pickled: bytes
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    spent: tuple[str, ...]
    steps: tuple[str, ...]  # their names


_Needed: TypeAlias = tuple[Step, frozenset[str], tuple[str, ...]]  # with what it makes for others, and what it spends
Stage: TypeAlias = SingleStep | OpSegment | OnnxSegment


class Plan(NamedTuple):
    """The stages that a request runs, in order, for one choice of outputs."""

    stages: Sequence[Stage]
    returned: frozenset[str]  # the values that the server needs; the others stay on the device


def plan(graph: Graph, whole: Target, wanted: Collection[str], keep: bool, on_torch: bool, constants: Tensors) -> Plan:
    """The stages that make the `wanted` values, which come to the server unless the request is to `keep` them."""

    def on_device(step: Step) -> bool:
        if isinstance(step, ModelStep):
            return on_torch and not (step.ranks or step.streams)
        if isinstance(step, OnnxStep):
            return step.ops.on_device
        return isinstance(step.op, BuiltinOp) and (step.op.on_device or not on_torch)

    needed, steps = set(wanted), list[_Needed]()
    for step in reversed(graph.steps):
        if step.writes or needed.intersection(step.makes):
            spent = tuple({*step.reads, *step.makes} - needed)
            steps.append((step, frozenset(needed.intersection(step.makes)), spent))
            needed.update(step.reads)
    returned = frozenset(
        [*(() if keep else wanted), *(value for step, _, _ in steps if not on_device(step) for value in step.reads)]
    )
    stages: list[Stage] = []
    builtins: list[BuiltinOp] = []
    ops: list[SegmentOp] = []
    in_worker, read = False, set[str]()

    def end_segment() -> None:
        if ops:
            stages.append(OpSegment(whole, builtins, ops[:], in_worker))
        del builtins[:], ops[:]
        read.clear()

    fused: list[_Needed] = []
    for at, (step, makes, spent) in reversed(list(enumerate(steps))):
        if isinstance(step, OnnxStep):
            end_segment()
            fused.append(steps[at])
            if not at or not isinstance(steps[at - 1][0], OnnxStep):
                stages.append(_fuse(step.ops, fused, whole, constants))
                fused = []
            continue
        if not (isinstance(step, OpStep) and isinstance(op := step.op, BuiltinOp)):
            end_segment()
            stages.append(SingleStep(step, makes, spent, on_device(step)))
            continue
        # A chunk can be run again from its start, so nothing in it may read a tensor before changing it.
        if in_worker != on_device(step) or any(step.reads[at] in read for at in step.changed):
            end_segment()
        in_worker = on_device(step)
        read.update(step.reads)
        builtins.append(op)
        ops.append(SegmentOp(step.name, op.target.key, step.params, step.reads, step.makes, step.changed, spent))
    end_segment()
    return Plan(stages, returned)


def _fuse(ops: OnnxOps, steps: Sequence[_Needed], whole: Target, constants: Tensors) -> OnnxSegment:
    nodes = [node for step, _, _ in steps if isinstance(step, OnnxStep) for node in step.nodes]
    spent = {value for _, _, values in steps for value in values}
    makes = tuple(value for step, _, _ in steps for value in step.makes if value not in spent)
    read = values_read(nodes)
    held = {value: constants[value] for value in read if value in constants and is_small(constants[value])}
    target = ops.target(nodes, whole.label, whole.name, is_model=True)
    reads = tuple(value for value in read if value not in held)
    names = tuple(step.name for step, _, _ in steps)
    return OnnxSegment(ops, target, pickle.dumps(Program(nodes, held, makes)), reads, makes, tuple(spent), names)
