"""The params of the jobs that run a user op, or a segment of a computation's ops."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from tensorpier.protocol.op_call import OpCall

SEGMENT = "segment"
# The name of the result that says how many ops ran. No value has this name.
PROGRESS = ""
# No op starts later than this into a run, so that the queue can choose again.
TURN_SECONDS = 0.005


class SegmentOp(NamedTuple):
    """One op of a segment. Its inputs and outputs are the names of values."""

    step: str
    key: str
    params: object
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    changed: tuple[int, ...]  # the positions of the inputs that it writes to
    spent: tuple[str, ...]  # the values that nothing needs after it


class SegmentParams(NamedTuple):
    """The params of a job that runs a segment."""

    ops: tuple[bytes, ...]  # pickled once, as that takes about as long as a small op
    in_place: frozenset[str]  # the caller's resident tensors; a change to any other value is lost


class Step(Enum):
    """Which of a user op's three functions a job calls."""

    PROCESS = auto()
    RESHAPE = auto()
    DTYPE = auto()


class UserJob(NamedTuple):
    """The params of a user op's job. They go unparsed, as only the worker imports the plug-in."""

    step: Step
    call: OpCall
    about: Sequence[Any] = ()  # the shapes or dtypes that are asked about
