"""Runs the jobs of one request, under one deadline and one limit on device time."""

import operator
import time
from collections.abc import Callable, Container
from typing import TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.dispatching import Dispatcher, Urgency
from tensorpier_server.executor.pinned_inputs import PinnedInputs, Value
from tensorpier_server.executor.resident import Resident
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.scheduler.requests import overdue
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job, JobResult, Timing
from tensorpier_server.tenants.in_flight import ByteReservation

Made: TypeAlias = dict[str, Array | Resident]

_LOSSES = (Cause.WORKER_LOST, Cause.EVICTED)


class Jobs:
    def __init__(self, dispatcher: Dispatcher, reservation: ByteReservation, urgency: Urgency, whole: Job) -> None:
        """`whole` is the checked request."""
        self.caller = reservation.caller
        self.whole = whole
        self.spent = JobResult({}, 0.0, 0.0, Timing(0.0, 0.0, 0.0))
        self.cautious = False  # results go to the server, where they outlast a worker
        self.wrote = False  # to a resident tensor, so that the request cannot start again
        self._dispatcher = dispatcher
        self._claim = reservation
        self._asked, self._began = urgency, time.monotonic() - urgency.waited
        self._under_way = self._at_risk = False

    def urgency(self) -> Urgency:
        return Urgency(self._asked.timeout, self._asked.priority, time.monotonic() - self._began, self._under_way)

    def lost_its_values(self, error: OdlaError) -> bool:
        """Whether the failure may be down to a worker that died with results of earlier steps."""
        return self._at_risk and error.cause in _LOSSES

    def pin(self, given: dict[str, Value]) -> PinnedInputs:
        self._at_risk = any(
            isinstance(value, Resident) and not value.listed and value.array is None for value in given.values()
        )
        return PinnedInputs(self._dispatcher.residents, self.caller.tenant, given.items())

    async def gather(
        self, held: PinnedInputs, in_place: Callable[[Device], bool], changed: Container[int] = ()
    ) -> None:
        if held.any_resident:
            await self._dispatcher.gather(held, in_place, changed, self._claim, self.urgency())

    async def run(self, job: Job, held: PinnedInputs, keep: Keep, returned: frozenset[str]) -> tuple[Made, float]:
        """Its results, and its device time."""
        limit = self._dispatcher.scheduler.limits.max_run_seconds
        if self.spent.device_seconds > limit:
            raise overdue(self.whole, limit)
        bindings = held.bindings_for(job, Keep.NONE if self.cautious else keep, returned)
        result = await self._dispatcher.run(job, held, bindings, self.caller, self.urgency())
        self._under_way, self.spent = True, combined(self.spent, result, operator.add)
        made: Made = dict(result.outputs)
        if bindings is not None and bindings.origin is not None:
            for name, meta_tensor in bindings.kept.items():
                made[name] = self._dispatcher.residents.unlisted(self.caller, name, meta_tensor, bindings.origin)
        return made, result.device_seconds


def combined(first: JobResult, second: JobResult, how: Callable[[float, float], float]) -> JobResult:
    """Their times, without outputs."""
    return JobResult(
        {},
        how(first.queue_seconds, second.queue_seconds),
        how(first.device_seconds, second.device_seconds),
        Timing(*map(how, first.timing, second.timing)),
    )
