"""A computation that has passed its checks."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.computations.shapes import Kind
from tensorpier_server.registry.ops.onnx.served import OnnxOps
from tensorpier_server.registry.ops.served import ServedOp
from tensorpier_server.spec.onnx_programs import Node
from tensorpier_server.spec.signature import Signature


class OpStep(NamedTuple):
    """A step that runs an op. `reads` and `makes` name values."""

    name: str
    op: ServedOp
    call: OpCall
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    changed: tuple[int, ...]  # the positions of the inputs that it writes to
    params: object  # parsed, if the op is built in

    @property
    def writes(self) -> bool:
        return bool(self.changed)


class OnnxStep(NamedTuple):
    """A step that runs one of ONNX's ops. Consecutive ones run as one graph."""

    name: str
    ops: OnnxOps
    nodes: Sequence[Node]
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    changed: tuple[int, ...] = ()
    writes: bool = False


class ModelStep(NamedTuple):
    """A step that runs a model. `inputs` and `outputs` give values by the model's own names."""

    name: str
    model: str
    version: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    ranks: Mapping[str, int]  # of the inputs that gain or lose a batch axis on their way in, as in an ensemble
    changed: tuple[int, ...]  # as an op's, if the model is a computation
    writes: bool  # to those, or to resident tensors of its own, or to the state of a sequence
    streams: bool  # the model is decoupled, and the steps after it run for each of its responses
    signature: Signature  # the model's, when the step was checked
    stateful: frozenset[str]  # the names of the models with sequences that it runs, itself or through its own steps

    @property
    def reads(self) -> Collection[str]:
        return self.inputs.values()

    @property
    def makes(self) -> Collection[str]:
        return self.outputs.values()


Step: TypeAlias = OpStep | OnnxStep | ModelStep


class Graph(NamedTuple):
    """The checked steps of a computation, and what is known of its outputs."""

    steps: Sequence[Step]  # in the order in which they run
    kinds: Mapping[str, Kind]  # by output
    outputs: Mapping[str, str]
    all_steps: int  # with those of the computations that it calls
    depth: int  # 1 if it calls none
    labels: Mapping[str, Sequence[str]]  # by output, from the models that make them
    # By name, for those of an ensemble whose shape in its config is not their shape among its steps.
    reshape_argument: Mapping[str, Callable[[Array], Array]] = {}
    reshape_output: Mapping[str, Callable[[Array], Array]] = {}

    @property
    def stateful(self) -> frozenset[str]:
        return stateful_among(self.steps)

    @property
    def changed(self) -> set[str]:
        """The values that its steps write to."""
        return {[*step.reads][position] for step in self.steps for position in step.changed}


def stateful_among(steps: Iterable[Step]) -> frozenset[str]:
    return frozenset(name for step in steps if isinstance(step, ModelStep) for name in step.stateful)


def with_rank(array: Array, rank: int | None) -> Array:
    if rank is None or rank == array.ndim:
        return array
    if rank < array.ndim and len(array) != 1:
        raise Cause.BAD_SHAPE.error(f"a batch of {len(array)} rows came where a model without batches takes one")
    return array.reshape(array.shape[1:] if rank < array.ndim else (1, *array.shape))
