"""A request from its arrival to its answer, and the batches in which it runs."""

import asyncio
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.scheduler import costs
from tensorpier_server.scheduler.chunks import Chunks
from tensorpier_server.scheduler.fair_queue import QueueEntry
from tensorpier_server.spec.jobs import Job, Target, Timing
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

_NO_TIME = Timing(0.0, 0.0, 0.0)
# A rerun starts with the worker to itself. After that others go on beside it, as it may be endless.
_PRIVATE_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Request:
    job: Job
    piece: Job  # what its latest run was given: the job, or a slice of it
    caller: Caller
    principal: Hashable
    reply: asyncio.Future[Tensors | Chunks]
    context: RequestContext
    bindings: TensorBindings | None = None
    chunks: Chunks | None = None
    device_seconds: float = 0.0
    timing: Timing = _NO_TIME  # of all the runs that answered it
    deaths: int = 0  # how many workers died while running it
    crashes: int = 0  # how many of them by their own fault
    lost_seconds: float = 0.0  # in those runs
    main_lane_only: bool = False
    started_at: float = math.inf  # its latest run

    @property
    def must_run(self) -> bool:
        """One that saw a crash is rerun even if its caller has left, or leaving would escape the blame."""
        return self.crashes > 0 or not self.reply.done()

    @property
    def writes(self) -> bool:
        """To resident tensors. Such a run cannot start again, since it would read them half changed."""
        return self.bindings is not None and self.bindings.writes

    @property
    def private_seconds(self) -> float:
        """For how much of its next run nothing may run beside it."""
        return _PRIVATE_SECONDS if self.deaths or self.main_lane_only else 0.0

    def clear_suspicion(self) -> None:
        self.deaths = self.crashes = 0

    @property
    def rows_left(self) -> int:
        return self.job.rows if self.chunks is None else self.job.rows - self.chunks.rows

    def predict(self) -> float:
        """The device time of what is left of it."""
        job = self.job
        return costs.predict(job.target, job.size * self.rows_left // job.rows, self.principal)

    def fail(self, error: OdlaError) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


Batch: TypeAlias = list[QueueEntry[Request]]


@dataclass(slots=True)
class Submission:
    """What one lane was given. Its first run is in progress, and the others follow."""

    runs: deque[Batch]
    predicted: float
    started: float
    long: bool  # by its prediction, or as it has turned out
    shared_seconds: float = 0.0  # device time that the other lane was charged meanwhile
    overdue_at: float | None = None  # when it was told to stop for passing max_run_seconds
    overran: bool = False  # it is far past its prediction; unless it writes, it makes way and runs again


class Meter:
    """Is told what each job costs. This one takes no note of it."""

    def waited(self, caller: Caller, target: Target, seconds: float) -> None: ...

    def charged(self, caller: Caller, target: Target, seconds: float) -> None: ...

    def ran(self, caller: Caller, target: Target, rows: int) -> None:
        """Once for a merged run, with the caller of its first member."""


class Limits(NamedTuple):
    max_run_seconds: float
    max_result_bytes: int
    quarantine_seconds: float
    short_lane: bool


def timed_out(timeout: float) -> OdlaError:
    return Cause.TIMEOUT.error(f"the timeout of {round(timeout * 1e6)} microseconds ({timeout:g} s) ran out")


def overdue(job: Job, max_run_seconds: float) -> OdlaError:
    return Cause.TIMEOUT.error(
        f"{job.target.label} was stopped at the limit of {max_run_seconds:g} seconds (max_run_seconds)"
    )
