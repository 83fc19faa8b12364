"""The params of the jobs that run a user op, or a segment of a computation's ops."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from tensorpier.protocol.op_call import OpCall

SEGMENT = "chain"
# The name of the result that says how many links ran. No value has this name.
PROGRESS = ""
# No link starts later than this into a run, so that the queue can choose again.
TURN_SECONDS = 0.005


class SegmentOp(NamedTuple):
    """One op. Its inputs and outputs are the names of values."""

    step: str
    key: str
    params: object
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    changed: tuple[int, ...]  # the positions of the inputs that it writes to
    spent: tuple[str, ...]  # the values that nothing needs after it
    returned: bool  # all that it makes goes to the server


class SegmentParams(NamedTuple):
    """A job's params."""

    links: tuple[bytes, ...]  # pickled once, as that takes about as long as a small op
    in_place: frozenset[str]  # the caller's resident tensors; a change to any other value is lost


class Step(Enum):
    PROCESS = auto()
    RESHAPE = auto()
    DTYPE = auto()


class UserJob(NamedTuple):
    """Only the worker imports a plug-in, so all three of its functions come as jobs, with their params unparsed."""

    step: Step
    call: OpCall
    about: Sequence[Any] = ()  # the shapes or dtypes that are asked about
