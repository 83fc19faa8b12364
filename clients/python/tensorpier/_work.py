"""A call that carries tensors, before it is known which way it will travel."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple, TypeAlias

from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.parameters import SEQUENCE_ID, ParameterValue
from tensorpier.protocol.tensors import Array

# An array, or the id of a resident tensor.
Input: TypeAlias = Array | str


class Work(NamedTuple):
    """An infer, op, put or read, with its inputs and options."""

    kind: Literal["infer", "run_op", "put", "read"]
    target: str = ""  # a model, an op, or a resident tensor
    inputs: Sequence[tuple[str, Input]] = ()
    size: int = 0  # the inputs' bytes
    keep: str = ""  # a residency's name or empty. With one, the outputs are `Kept` instead of arrays
    priority: int = 0
    version: str = ""
    outputs: Sequence[str] = ()
    parameters: Mapping[str, ParameterValue] = MappingProxyType({})  # of an infer: custom ones, and its sequence's
    op: OpCall = OpCall("", {}, None)
    reply_size: int = 0  # where it is known
    stacked: int = 0  # how many infers it holds along its rows, if several

    @property
    def in_sequence(self) -> bool:
        return SEQUENCE_ID in self.parameters

    def with_own_inputs(self) -> "Work":
        inputs = [(name, each if isinstance(each, str) else each.copy()) for name, each in self.inputs]
        return Work(self.kind, self.target, inputs, *self[3:])  # cheaper than `_replace`
