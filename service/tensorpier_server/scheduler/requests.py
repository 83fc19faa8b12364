"""The scheduler's records: a request from its arrival to its response, and the batches in which it runs."""

import asyncio
import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.strings import Steps
from tensorpier_server.scheduler.admission import Admission
from tensorpier_server.scheduler.batching import Chunks
from tensorpier_server.scheduler.costs import CostModel
from tensorpier_server.scheduler.fair_queue import QueueEntry
from tensorpier_server.scheduler.job_records import JobRecord
from tensorpier_server.scheduler.pages import Generation
from tensorpier_server.spec.jobs import Job, Target, Timing
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

# A batch that is predicted to take less than this costs about as much as its round trip to the worker.
TINY_SECONDS = 0.001
_NO_TIME = Timing(0.0, 0.0, 0.0)
# A rerun starts with the worker to itself. After that others go on beside it, as it may be endless.
_EXCLUSIVE_SECONDS = 0.5


class AdmittedSequence(NamedTuple):
    """A decoder's sequence, and the admission that has given it pages."""

    generation: Generation
    admission: Admission

    def group(self, job: Job) -> Hashable | None:
        if job.target.max_batch_size < 2:
            return None
        return (self.admission, self.generation.caller.tenant) if job.private else self.admission


class Request(Struct, eq=False):
    """A job in the scheduler, from its arrival until its result. A client's request may make several."""

    job: Job
    part: Job  # what its latest batch was given: the job, or a chunk of it
    caller: Caller
    principal: Hashable
    reply: asyncio.Future[Tensors | Chunks]
    context: RequestContext
    costs: CostModel  # its target's
    bindings: TensorBindings | None = None
    decoding: AdmittedSequence | None = None  # it then runs a step at a time, and `part` is its piece of one
    chunks: Chunks | None = None
    device_seconds: float = 0.0  # what it is billed
    timing: Timing = _NO_TIME  # of all the batches that answered it
    run_seconds: float = 0.0  # the sum of that
    unread: tuple[Steps[None], ...] = ()  # what is left to do before its outputs' strings have their values
    deaths: int = 0  # how many workers died while running it
    crashes: int = 0  # how many of them by their own fault
    lost_seconds: float = 0.0  # in those batches
    main_lane_only: bool = False  # it was refused memory beside another run, and is rerun with the device to itself
    was_in_failed_batch: bool = False  # with others, so if it now fails alone, it was the cause
    has_responded: bool = False  # with partial outputs, which a rerun would repeat
    started_at: float = math.inf  # its latest batch
    is_turn: bool = False  # it is not run: the device is lent to a Python model until that gives it back
    record: JobRecord | None = None  # while its context has a timeline to put it on

    @property
    def must_run(self) -> bool:
        """One that saw a crash is rerun even if its caller has left, or leaving would escape the blame.

        A decoder's sequence cannot be, as its pages have gone with its caller.
        """
        return (self.crashes > 0 and self.decoding is None) or not self.reply.done()

    @property
    def runs_once(self) -> bool:
        """It cannot start again: it would read resident tensors or a sequence half changed, or repeat its outputs."""
        return (
            self.has_responded or self.job.sequence is not None or (self.bindings is not None and self.bindings.writes)
        )

    @property
    def exclusive_seconds(self) -> float:
        """For how much of its next batch nothing else may run on the device."""
        return _EXCLUSIVE_SECONDS if self.deaths or self.main_lane_only else 0.0

    @property
    def may_chunk(self) -> bool:
        job = self.job
        return job.by_rows and job.may_chunk and job.target.max_batch_size > 0

    @property
    def is_half_done(self) -> bool:
        return self.chunks is not None or (self.decoding is not None and self.decoding.generation.has_begun)

    @property
    def rows_left(self) -> int:
        return self.job.rows if self.chunks is None else self.job.rows - self.chunks.rows

    def clear_suspicion(self) -> None:
        self.deaths = self.crashes = 0

    def predict(self) -> float:
        """The device time of what is left of it."""
        job = self.job
        if self.decoding is not None:  # the least that a step takes
            return self.costs.predict(job.size)
        size = job.size if self.chunks is None else job.size * self.rows_left // job.rows
        return self.costs.predict(size, self.principal)

    def least_seconds(self) -> float:
        """A low estimate of its device time in a long queue, where batches are as full as they can be."""
        job = self.job
        if not job.by_rows or not job.target.max_batch_size:
            return self.costs.least_alone(job.size, self.principal)
        return self.costs.least_in_batches(job.size, job.size * job.target.max_batch_size // job.rows)

    def succeed(self, outputs: Tensors | Chunks) -> None:
        if not self.reply.done():
            self.reply.set_result(outputs)

    def fail(self, error: OdlaError) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


Entry: TypeAlias = QueueEntry[Request]


def has_rivals(entry: Entry, now: float) -> bool:
    """Whether its principal competes with another."""
    return entry.tenant.has_rivals(now) or (not entry.item.caller.tenant.keyed and entry.client.has_rivals(now))


class Batch(Struct, eq=False):
    """Requests that were sent to a worker as one call of a runner."""

    entries: list[Entry]
    size: int  # bytes of input, with any padding
    predicted: float
    started: float  # when it became the oldest in its lane
    shape: Hashable  # equal for batches that a library would plan alike
    long: bool  # by its prediction, or as it has turned out
    shared_seconds: float = 0.0  # device time that the other lane was charged meanwhile
    overdue_at: float | None = None  # when it was told to stop for passing max_run_seconds
    overran: bool = False  # it is far past its prediction, so it makes way and runs again if it can
    unwanted_at: float = math.inf  # when it should have stopped, for any reason
    frozen_seconds: float = 0.0  # in which the server or the worker stood still; its other times leave these out

    def skip(self, seconds: float) -> None:
        """Take a freeze that has just ended out of its times."""
        self.frozen_seconds += seconds
        self.started += seconds
        self.unwanted_at += seconds
        if self.overdue_at is not None:
            self.overdue_at += seconds


class Meter(Protocol):
    """Is told what each job costs, for the metrics."""

    def waited(self, caller: Caller, target: Target, seconds: float) -> None: ...

    def charged(self, caller: Caller, target: Target, seconds: float, started: float) -> None:
        """As a run ends. `started` is infinite if it never did start."""

    def ran(self, caller: Caller, target: Target, rows: int) -> None:
        """Once for a batch, with the caller of its first member."""

    def used_tokens(self, caller: Caller, target: Target, prompt: int, generated: int) -> None:
        """Adds to the tenant's totals too. It is cheap enough to call for each token."""


class Limits(NamedTuple):
    """The settings that the scheduler obeys, which a reload may change."""

    max_run_seconds: float
    max_result_bytes: int
    quarantine_seconds: float
    short_lane: bool


def overdue(job: Job, max_run_seconds: float) -> OdlaError:
    return Cause.TIMEOUT.error(
        f"{job.target.label} was stopped at the limit of {max_run_seconds:g} seconds (max_run_seconds)"
    )
