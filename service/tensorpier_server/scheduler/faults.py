"""Fault attribution: which request, if any, a worker's death is put down to, and the quarantine of repeat offenders."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.tracing import fault
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.scheduler.requests import Batch, Request, overdue
from tensorpier_server.spec.jobs import Target
from tensorpier_server.tenants.tenant import Caller, Tenant

# Blame a request that was running at this many crashes, even if it never ran alone.
_CRASHES_IN_COMPANY = 3
# A request can bring a kill from outside only by exhausting the host's memory. That takes time, and a run that is going
# like its sender's earlier ones is not doing it.
_SHORTEST_FATAL_SECONDS = 0.2
_UNUSUAL_FACTOR = 4
# However unlucky it is, a request cannot be rerun for ever.
_MOST_DEATHS = 25
# Quarantine follows this many proven deaths of a worker, or this many offences of any kind. The lesser kinds are a hang
# that obeys its interrupt, a run that blocks the second lane, and a crash under a request that cannot be rerun.
_PROVEN_OFFENCES = 3
_OFFENCES = 5

log = logging.getLogger(__name__)


def attribute(batches: Sequence[Batch], death: WorkerExit, now: float, max_run_seconds: float) -> list[Request]:
    """Fail the culprits among the requests that were running, and return them. The rest become suspects."""
    running = [(batch, entry.item) for batch in batches for entry in batch.entries]
    if death.reason is ExitReason.HUNG:
        running = [(batch, request) for batch, request in running if batch.overdue_at is not None]
    for batch, request in running:
        request.lost_seconds += (now - batch.started - batch.shared_seconds) / len(batch.entries)
        request.deaths += 1
        request.crashes += death.reason in (ExitReason.CRASHED, ExitReason.OUT_OF_MEMORY)
    culprits = []
    for batch, request in running:
        others = [other for _, other in running if other is not request]
        if _is_guilty(request, batch, others, death, now - batch.started):
            request.fail(_error(request, death, max_run_seconds))
            culprits.append(request)
    return culprits


def fail_unless_it_may_rerun(request: Request, death: WorkerExit) -> bool:
    """For a request that was running at a death. Returns whether it has failed."""
    if request.has_responded:
        why = "it has already sent some of its responses"
    elif request.job.sequence is not None:
        why = "its sequence's state was lost"
    elif request.bindings is not None and not request.bindings.may_rerun:
        why = "it needs resident tensors that were lost with the worker"
    else:
        return False
    request.clear_suspicion()
    request.fail(
        Cause.WORKER_LOST.error(
            f"the worker died ({death.description}) during this request on {request.job.target.label}, which "
            f"is not rerun: {why}"
        )
    )
    return True


def log_hang(request: Request, max_run_seconds: float) -> None:
    noted = fault("hang", request.caller.tenant, request.context.id)
    log.warning("%s, for %s", overdue(request.job, max_run_seconds), request.caller.label, extra=noted)


def _is_guilty(request: Request, batch: Batch, others: list[Request], death: WorkerExit, elapsed: float) -> bool:
    if request.deaths >= _MOST_DEATHS:
        return True
    if death.reason is ExitReason.HUNG:
        return len(batch.entries) == 1
    if death.during_load:
        return False
    if death.reason is ExitReason.KILLED:
        usual = request.costs.predict(request.part.size, request.principal)
        return request.deaths > 1 and elapsed >= max(_SHORTEST_FATAL_SECONDS, _UNUSUAL_FACTOR * usual)
    if others:
        return request.crashes >= _CRASHES_IN_COMPANY and all(other.crashes < request.crashes for other in others)
    return request.deaths > 1 or (death.reason is ExitReason.OUT_OF_MEMORY and not batch.shared_seconds)


def _error(request: Request, death: WorkerExit, max_run_seconds: float) -> OdlaError:
    label = request.job.target.label
    if death.reason is ExitReason.HUNG:
        return overdue(request.job, max_run_seconds)
    if death.reason is ExitReason.OUT_OF_MEMORY:
        return Cause.TOO_LARGE.error(f"{label} was stopped: {death.description}")
    return Cause.WORKER_LOST.error(
        f"the worker died {request.deaths} times while running this request on {label} ({death.description})"
    )


class _Subject(NamedTuple):
    """A model or an op, whatever its version, and whether it is called directly or as a step."""

    label: str
    uploaded: bool = False  # by the caller's tenant, since no other can call it


def _subjects(target: Target) -> frozenset[_Subject]:
    """A segment of a computation stands for its ops, whose keys are their labels."""
    return frozenset(map(_Subject, target.needs) if target.needs else [_Subject(target.label, target.uploaded)])


@dataclass
class _Record:
    """One principal's offences with one subject."""

    caller: Caller
    together: frozenset[_Subject]  # those that were in every one of these runs, any of which may be the cause
    offences: int = 0
    proven: int = 0
    until: float = 0.0  # when it is forgotten

    @property
    def is_enough(self) -> bool:
        return self.proven >= _PROVEN_OFFENCES or self.offences >= _OFFENCES

    @property
    def label(self) -> str:
        return " with ".join(sorted(subject.label for subject in self.together))


class Quarantine:
    """Bars a principal from a model or op with which it keeps crashing or hanging the worker.

    A model's record outlasts its eviction, its versions and a new upload. Where ops ran as one job, only jobs that hold
    all those that were there each time are barred. So a new computation is no way out, and an innocent one is spared.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._records: dict[tuple[Hashable, _Subject], _Record] = {}

    def __bool__(self) -> bool:
        return bool(self._records)

    def record(self, culprit: Request, seconds: float, proven: bool) -> None:
        now, caller, target = self._clock(), culprit.caller, culprit.job.target
        self._records = {key: record for key, record in self._records.items() if record.until > now}
        for subject in (subjects := _subjects(target)):
            record = self._records.setdefault((caller.principal, subject), _Record(caller, subjects))
            record.together &= subjects
            record.offences += 1
            record.proven += proven
            record.until = now + seconds
        is_barred = self.refusal(caller, target) is not None
        outcome = f"it is quarantined for {seconds:g} s" if is_barred else "it is noted"
        noted = fault("quarantine" if is_barred else "offence", caller.tenant, culprit.context.id)
        log.warning("%s crashed or hung the worker with %s; %s", caller.label, target.label, outcome, extra=noted)

    def refusal(self, caller: Caller, target: Target) -> OdlaError | None:
        for subject in (subjects := _subjects(target)):
            record = self._records.get((caller.principal, subject))
            if record is not None and record.together <= subjects and self._in_force(record):
                return Cause.OUT_OF_SERVICE.error(
                    f"{record.label} is quarantined for {caller.label}, whose requests keep crashing or hanging; "
                    f"that ends in {math.ceil(record.until - self._clock())} s (quarantine_seconds)"
                )
        return None

    def barred(self, tenant: Tenant) -> list[str]:
        own = [record for record in self._records.values() if record.caller.tenant is tenant and self._in_force(record)]
        return sorted({record.together: record.label for record in own}.values())

    def lift(self, label: str, uploader: Tenant | None = None) -> None:
        """For everyone from the operator's model of this label, or else for the `uploader` from its own."""
        subject = _Subject(label, uploader is not None)
        self._records = {
            key: record
            for key, record in self._records.items()
            if key[1] != subject or uploader not in (None, record.caller.tenant)
        }

    def _in_force(self, record: _Record) -> bool:
        return record.is_enough and self._clock() < record.until
