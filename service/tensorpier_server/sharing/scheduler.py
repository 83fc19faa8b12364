"""Queues jobs for the stations that can run them, and waits for their answers."""

import asyncio
from collections import Counter
from collections.abc import Callable

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.runtime.ties import Ties
from tensorpier_server.sharing import merging
from tensorpier_server.sharing.fair_queue import FairQueue, Ticket
from tensorpier_server.sharing.gathering import Gathering
from tensorpier_server.sharing.mercy import Mercy
from tensorpier_server.sharing.overload import Overload
from tensorpier_server.sharing.quarantine import Quarantine
from tensorpier_server.sharing.requests import Limits, Meter, Request, timed_out
from tensorpier_server.sharing.slicing import Slices
from tensorpier_server.sharing.station import Office, Station
from tensorpier_server.targets import Job, Result, Urgency
from tensorpier_server.tenants.tenant import Caller, Tenant

_JOINED_ON_LOOP_BYTES = 4 * 1024 * 1024


class Pool:
    """Stations that share one fair queue. Each takes work when it is free, so the least loaded gets it."""

    def __init__(self, size: int, office: Office) -> None:
        self.queue: FairQueue[Request] = FairQueue(office.clock)
        self.overload = Overload(office.clock)
        self.stations = [Station(place, self.queue, self.overload, office, self.dispatch) for place in range(size)]
        for station in self.stations if size > 1 else ():
            station.chooser.mercy = Mercy()
        self._gathering = Gathering(self.dispatch, office.clock)

    def enter(self, request: Request, carried: int, urgency: Urgency, now: float, others_wait: bool) -> Ticket[Request]:
        """`carried` is the bytes that it holds while it waits."""
        place, first = request.ties.place if request.ties else None, self.stations[0]
        group = merging.group_of(request.job)
        gathered = group is not None and self._gathering.takes(request, now, others_wait)
        at_once = not gathered and len(self.stations) == 1 and first.send_if_idle(request)
        ticket = self.queue.push(request.caller, request, carried, urgency.priority, group, place, urgency.under_way)
        if at_once:
            first.was_sent(ticket)
            return ticket
        for station in self.stations:
            station.notice(ticket)
        if not gathered:
            self.dispatch()
        return ticket

    def dispatch(self) -> None:
        stations = self.stations
        if len(stations) > 1:
            stations = sorted(stations, key=lambda station: station.device_seconds)
        for station in stations:
            station.fill_main_lane()
        for station in stations:
            station.fill_short_lane()

    def abandon(self, ticket: Ticket[Request]) -> None:
        if not ticket.waiting:
            for station in self.stations:
                station.interrupt_if_unwanted()
        elif not ticket.item.must_run:
            self.queue.remove(ticket)


class Scheduler:
    def __init__(self, limits: Limits, clock: Callable[[], float], devices: int = 1, own_host: bool = False) -> None:
        """With `own_host`, targets that run on the host have a station and a queue apart from the devices'."""
        self.limits = limits
        self.quarantine = Quarantine(clock)
        self.meter = Meter()
        self.clock = clock
        self.devices = Pool(devices, self)
        self.host = Pool(1, self) if own_host else self.devices
        self._loop = asyncio.get_running_loop()
        self._unanswered: set[Request] = set()

    def queued(self, tenant: Tenant | None = None) -> int:
        queues = [pool.queue for pool in {self.devices, self.host}]
        return sum(len(queue) if tenant is None else queue.waiting_for(tenant) for queue in queues)

    def queued_by_client(self, tenant: Tenant) -> Counter[str]:
        return sum((Counter(pool.queue.waiting_by_client(tenant)) for pool in {self.devices, self.host}), Counter())

    async def run(
        self, job: Job, caller: Caller, urgency: Urgency, resident_bytes: int = 0, ties: Ties | None = None
    ) -> Result:
        """Queue the job and wait for its answer. Cancelling the wait drops the job."""
        if self.quarantine and (refusal := self.quarantine.refusal(caller, job.target)):
            raise refusal
        now = self.clock()
        began = now - urgency.waited
        arrived = now if urgency.under_way else began
        request = Request(job, job, caller, caller.party, self._loop.create_future(), began, urgency.timeout, ties)
        pool = self.host if job.target.on_host else self.devices
        ticket = pool.enter(request, max(0, job.size - resident_bytes), urgency, now, bool(self._unanswered))
        timer = queue_timer = None
        if (timeout := urgency.timeout) is not None:
            timer = self._loop.call_later(timeout - urgency.waited, lambda: request.fail(timed_out(timeout)))
        if (limit := job.target.queue_limit) is not None and not (limit.overridable and timeout):
            queue_timer = self._loop.call_later(limit.seconds, _fail_if_still_queued, ticket, limit.seconds)
        self._unanswered.add(request)
        try:
            outputs = await request.reply
        except BaseException as failure:
            if not isinstance(failure, OdlaError) or failure.cause is Cause.TIMEOUT:
                pool.overload.gave_up(ticket)
            # Those that give up in the queue count too, or the worst overload would show the least delay.
            until = self.clock() if ticket.waiting else min(request.started_at, self.clock())
            self.meter.waited(caller, job.target, max(0.0, until - arrived - sum(request.timing)))
            pool.abandon(ticket)
            raise
        finally:
            self._unanswered.remove(request)
            if timer is not None:
                timer.cancel()
            if queue_timer is not None:
                queue_timer.cancel()
        waited = max(0.0, self.clock() - arrived - sum(request.timing))
        caller.tenant.queue_seconds += waited
        self.meter.waited(caller, job.target, waited)
        if isinstance(outputs, Slices):
            outputs = outputs.join() if outputs.size < _JOINED_ON_LOOP_BYTES else await asyncio.to_thread(outputs.join)
        return Result(outputs, waited, request.device_seconds, request.timing)

    def fail_all(self, cause: Cause, message: str) -> None:
        for request in self._unanswered:
            request.fail(cause.error(message))

    def count_offence(self, culprit: Request, weight: float = 1.0) -> None:
        self.quarantine.record(
            culprit.caller, culprit.job.target, self.limits.quarantine_seconds, weight, culprit.trace
        )
        for request in self._unanswered:
            if refusal := self.quarantine.refusal(request.caller, request.job.target):
                request.fail(refusal)


def _fail_if_still_queued(ticket: Ticket[Request], seconds: float) -> None:
    request = ticket.item
    if ticket.waiting and request.slices is None:
        request.fail(
            Cause.TIMEOUT.error(
                f"the queue timeout of {request.job.target.label}, {round(seconds * 1e6)} microseconds, ran out "
                "(default_timeout_microseconds)"
            )
        )
