"""Runs the jobs of one request, under one deadline and one limit on device time."""

import operator
import time
from collections.abc import Callable, Container
from typing import TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.dispatching import Dispatcher
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.runtime.held_inputs import HeldInputs, Value
from tensorpier_server.runtime.holdings import Keep
from tensorpier_server.runtime.resident import Resident
from tensorpier_server.sharing.requests import overdue
from tensorpier_server.targets import Device, Job, Result, Timing, Urgency

Made: TypeAlias = dict[str, Array | Resident]

_LOSSES = (Cause.WORKER_LOST, Cause.EVICTED)


class Jobs:
    def __init__(self, dispatcher: Dispatcher, claim: Claim, urgency: Urgency, whole: Job) -> None:
        """`whole` is the checked request."""
        self.caller = claim.caller
        self.whole = whole
        self.spent = Result({}, 0.0, 0.0, Timing(0.0, 0.0, 0.0))
        self.cautious = False  # results go to the server, where they outlast a worker
        self.wrote = False  # to a resident tensor, so that the request cannot start again
        self._dispatcher = dispatcher
        self._claim = claim
        self._asked, self._began = urgency, time.monotonic() - urgency.waited
        self._under_way = self._at_risk = False

    def urgency(self) -> Urgency:
        return Urgency(self._asked.timeout, self._asked.priority, time.monotonic() - self._began, self._under_way)

    def lost_its_values(self, error: OdlaError) -> bool:
        """Whether the failure may be down to a worker that died with results of earlier steps."""
        return self._at_risk and error.cause in _LOSSES

    def hold(self, given: dict[str, Value]) -> HeldInputs:
        self._at_risk = any(
            isinstance(value, Resident) and not value.listed and value.array is None for value in given.values()
        )
        return HeldInputs(self._dispatcher.residents, self.caller.tenant, given.items())

    async def gather(self, held: HeldInputs, in_place: Callable[[Device], bool], changed: Container[int] = ()) -> None:
        if held.any_resident:
            await self._dispatcher.gather(held, in_place, changed, self._claim, self.urgency())

    async def run(self, job: Job, held: HeldInputs, keep: Keep, returned: frozenset[str]) -> tuple[Made, float]:
        """Its results, and its device time."""
        limit = self._dispatcher.workers.scheduler.limits.max_run_seconds
        if self.spent.device_seconds > limit:
            raise overdue(self.whole, limit)
        ties = held.ties_for(job, Keep.NONE if self.cautious else keep, returned)
        result = await self._dispatcher.run(job, held, ties, self.caller, self.urgency())
        self._under_way, self.spent = True, combined(self.spent, result, operator.add)
        made: Made = dict(result.outputs)
        if ties is not None and ties.origin is not None:
            for name, outline in ties.kept.items():
                made[name] = self._dispatcher.residents.unlisted(self.caller, name, outline, ties.origin)
        return made, result.device_seconds


def combined(first: Result, second: Result, how: Callable[[float, float], float]) -> Result:
    """Their times, without outputs."""
    return Result(
        {},
        how(first.queue_seconds, second.queue_seconds),
        how(first.device_seconds, second.device_seconds),
        Timing(*map(how, first.timing, second.timing)),
    )
