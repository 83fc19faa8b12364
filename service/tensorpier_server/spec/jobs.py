"""What a target and a job are: the seam between the front ends, the queue, the worker and the things that run.

A model and an op are both targets. The engine holds a `Target` for each and queues `Job`s for it;
the worker process holds the matching `Runner`.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from tensorpier.protocol.tensors import Shape
from tensorpier_server.spec.signature import FREE
from tensorpier_server.spec.tensors import Tensors

# In the shapes of `Padding.outputs`: the padded length, and any size but that.
LENGTH, NOT_LENGTH = -2, -3


class Timing(NamedTuple):
    """The seconds that one run spent reading its inputs, computing, and writing its outputs."""

    input: float
    compute: float
    output: float


class RunObserver(Protocol):
    """Is told of each batch that a target has run, for its statistics."""

    def ran(self, rows: int, timing: Timing) -> None: ...


class Padding(NamedTuple):
    """Lets requests of unequal length share a batch. The length is axis 1 of the inputs that are named here."""

    inputs: dict[str, int | float]  # with the value that each is padded with
    outputs: dict[str, Shape]  # only those for which it is known which axes have the length

    def fits(self, name: str, shape: Shape, length: int) -> bool:
        """Whether an output of a padded batch has the shape that was expected of it."""
        expected = self.outputs[name]
        return len(shape) >= len(expected) and all(
            size != length if due == NOT_LENGTH else due == FREE or size == (length if due == LENGTH else due)
            for due, size in zip(expected, shape, strict=False)
        )

    def trim(self, name: str, length: int) -> tuple[slice, ...]:
        """The index that cuts an output back to this length."""
        return tuple([slice(length if due == LENGTH else None) for due in self.outputs[name]])


class QueueLimit(NamedTuple):
    """How long a request may wait for its first batch."""

    seconds: float
    overridable: bool  # by a request's own timeout


@dataclass(eq=False, slots=True, weakref_slot=True)
class Target:
    """Something that the worker runs. `key` finds its runner there, and `label` names it in messages."""

    key: str
    label: str
    max_batch_size: int = 0  # the most rows of a batch; 0 where requests must run alone and whole
    observer: RunObserver | None = None
    padding: Padding | None = None
    on_host: bool = False  # beside the torch backend, it runs in a CPU worker of its own
    needs: frozenset[str] = frozenset()  # the keys of other runners that its own calls
    name: str = ""  # of its model or op, in the metrics
    uploaded: bool = False  # by a tenant, who chose that name
    queue_limit: QueueLimit | None = None
    is_model: bool = False  # or a computation; an op may have the same name
    takes_client_tensors: bool = False  # a job's inputs are the request's own, so an error may list them
    pool: Any = None  # the queue of a Python model's or a user op's own processes, which the scheduler has made


class Overlap(NamedTuple):
    """What the scheduler calls for a job of a sequence whose next job may start before this one's last response."""

    on_returned: Callable[[], None]  # `execute` has, and the job is still open
    on_answered: Callable[[], None]  # its last response has come


class SequenceStep(NamedTuple):
    """A job's place in a sequence, for a model whose instances hold the state."""

    id: int | str  # as the model sees it; no two live sequences of a model have the same
    start: bool
    end: bool
    slot: "SequenceSlot"
    # The inputs of a request that stands in for an empty slot before this one. None unless positions matter.
    filler: Callable[[], Tensors] | None = None
    overlap: Overlap | None = None


@dataclass(eq=False, slots=True)
class SequenceSlot:
    """Where a sequence's state is, from its first job to its last."""

    instance: int
    position: int  # among that instance's slots
    # Set by the scheduler at the first job. A later job that finds another process there fails with WORKER_LOST.
    process: object = None
    is_lost: bool = False  # the scheduler has found that this process has ended


# Takes outputs that a model sends ahead of its last. If the reader is behind, the sender awaits what this returns.
OnPartial: TypeAlias = Callable[[Tensors], Awaitable[None] | None]


class Job(Struct, eq=False):
    """A checked request. `outputs` names what it wants back, and `params` goes to the runner as it is."""

    target: Target
    inputs: Tensors
    outputs: tuple[str, ...]
    size: int  # bytes of input
    params: object = None
    rows: int = 1
    # Every input has `rows` rows and the target keeps them apart, so it may be batched or chunked.
    by_rows: bool = False
    row_shapes: Hashable = None  # `row_shapes_of` its inputs, where that is known already
    length: int = 0  # that of its padded inputs, if it may be padded
    may_chunk: bool = True  # not where its rows are only declared independent
    private: bool = False  # only its own tenant's jobs may share its batch
    result_size: int = 0  # where it is known before the run
    on_partial: OnPartial | None = None
    sequence: SequenceStep | None = None


class JobResult(Struct):
    """A job's outputs, and what it cost."""

    outputs: Tensors
    queue_seconds: float
    device_seconds: float  # what its tenant was charged
    timing: Timing
