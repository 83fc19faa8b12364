"""Runs the jobs of one request, under one deadline and one limit on device time."""

import operator
from collections.abc import Callable
from typing import TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.sequences import Sequences
from tensorpier_server.engine.submitter import JobSubmitter, closing_on_failure
from tensorpier_server.executor.pinned_inputs import PinnedInputs, Value
from tensorpier_server.executor.resident import Resident
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.scheduler.requests import overdue
from tensorpier_server.spec.jobs import Job, JobResult, Timing
from tensorpier_server.tenants.request_context import RequestContext

Made: TypeAlias = dict[str, Array | Resident]

_LOSSES = (Cause.WORKER_LOST, Cause.EVICTED)


class JobSequence:
    """Runs the jobs of one request for a computation, and adds up their times."""

    def __init__(self, submitter: JobSubmitter, sequences: Sequences, context: RequestContext, whole: Job) -> None:
        """`whole` is the checked request."""
        self.sequences = sequences
        self.context = context
        self.whole = whole
        self.spent = JobResult({}, 0.0, 0.0, Timing(0.0, 0.0, 0.0))
        self.cautious = False  # results go to the server, where they outlast a worker
        self.wrote = False  # to a resident tensor, a sequence or its reader, so that the request cannot start again
        self.advanced: set[str] = set()  # the models whose sequences it has moved on
        self.ended: set[str] = set()  # those of them that it has run for the last time
        self._submitter = submitter
        self._at_risk = False

    def lost_its_values(self, error: OdlaError) -> bool:
        """Whether the failure may be down to a worker that died with results of earlier steps."""
        return self._at_risk and error.cause in _LOSSES

    def pin(self, given: dict[str, Value]) -> PinnedInputs:
        self._at_risk = any(
            isinstance(value, Resident) and not value.listed and value.array is None for value in given.values()
        )
        return PinnedInputs(self._submitter.residents, self.context.caller.tenant, given.items())

    async def run(self, job: Job, pinned: PinnedInputs, keep: Keep, returned: frozenset[str]) -> tuple[Made, float]:
        """Its results, and its device time."""
        bindings = pinned.bindings_for(job, Keep.NONE if self.cautious else keep, returned)
        with closing_on_failure(bindings):
            result = await self.submit(job, pinned.resident_bytes, bindings)
        made: Made = dict(result.outputs)
        if bindings is not None and bindings.origin is not None:
            for name, meta_tensor in bindings.kept.items():
                made[name] = self._submitter.residents.unlisted(self.context.caller, name, meta_tensor, bindings.origin)
        return made, result.device_seconds

    async def submit(self, job: Job, resident_bytes: int = 0, bindings: TensorBindings | None = None) -> JobResult:
        limit = self._submitter.scheduler.limits.max_run_seconds
        if self.spent.device_seconds > limit:
            raise overdue(self.whole, limit)
        result = await self._submitter.run(job, self.context, resident_bytes, bindings)
        self.context.under_way, self.spent = True, combined(self.spent, result, operator.add)
        return result


def combined(first: JobResult, second: JobResult, how: Callable[[float, float], float]) -> JobResult:
    """Their times, without outputs."""
    return JobResult(
        {},
        how(first.queue_seconds, second.queue_seconds),
        how(first.device_seconds, second.device_seconds),
        Timing(*map(how, first.timing, second.timing)),
    )
