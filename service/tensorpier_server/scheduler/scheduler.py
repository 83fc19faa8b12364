"""Queues jobs for the stations that can run them, and waits for their answers."""

import asyncio
from collections import Counter
from collections.abc import Callable

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.chunks import Chunks
from tensorpier_server.scheduler.device_scheduler import DeviceScheduler, SchedulerContext
from tensorpier_server.scheduler.fair_queue import FairQueue, QueueEntry
from tensorpier_server.scheduler.gathering import Gathering
from tensorpier_server.scheduler.mercy import StarvationGuard
from tensorpier_server.scheduler.overload import Overload
from tensorpier_server.scheduler.quarantine import Quarantine
from tensorpier_server.scheduler.requests import Limits, Meter, Request
from tensorpier_server.spec.jobs import Job, JobResult
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Tenant

_JOINED_ON_LOOP_BYTES = 4 * 1024 * 1024


class Pool:
    """Stations that share one fair queue. Each takes work when it is free, so the least loaded gets it."""

    def __init__(self, size: int, context: SchedulerContext) -> None:
        self.queue: FairQueue[Request] = FairQueue(context.clock)
        self.overload = Overload(context.clock)
        self.device_schedulers = [
            DeviceScheduler(device_index, self.queue, self.overload, context, self.dispatch)
            for device_index in range(size)
        ]
        for device_scheduler in self.device_schedulers if size > 1 else ():
            device_scheduler.policy.starvation_guard = StarvationGuard()
        self._gathering = Gathering(self.dispatch, context.clock)

    def enter(self, request: Request, carried: int, now: float, others_wait: bool) -> QueueEntry[Request]:
        """`carried` is the bytes that it holds while it waits."""
        device_index, first = request.bindings.device_index if request.bindings else None, self.device_schedulers[0]
        group = batching.group_of(request.job)
        gathered = group is not None and self._gathering.takes(request, now, others_wait)
        at_once = not gathered and len(self.device_schedulers) == 1 and first.send_if_idle(request)
        entry = self.queue.push(
            request.caller, request, carried, request.context.priority, group, device_index, request.context.under_way
        )
        if at_once:
            first.was_sent(entry)
            return entry
        for device_scheduler in self.device_schedulers:
            device_scheduler.notice(entry)
        if not gathered:
            self.dispatch()
        return entry

    def dispatch(self) -> None:
        device_schedulers = self.device_schedulers
        if len(device_schedulers) > 1:
            device_schedulers = sorted(device_schedulers, key=lambda device_scheduler: device_scheduler.device_seconds)
        for device_scheduler in device_schedulers:
            device_scheduler.fill_main_lane()
        for device_scheduler in device_schedulers:
            device_scheduler.fill_short_lane()

    def abandon(self, entry: QueueEntry[Request]) -> None:
        if not entry.waiting:
            for device_scheduler in self.device_schedulers:
                device_scheduler.interrupt_if_unwanted()
        elif not entry.item.must_run:
            self.queue.remove(entry)


class Scheduler:
    def __init__(self, limits: Limits, clock: Callable[[], float], devices: int = 1, own_host: bool = False) -> None:
        """With `own_host`, targets that run on the host have a station and a queue apart from the devices'."""
        self.limits = limits
        self.quarantine = Quarantine(clock)
        self.meter = Meter()
        self.clock = clock
        self.devices = Pool(devices, self)
        self.host = Pool(1, self) if own_host else self.devices
        self.device_schedulers = self.devices.device_schedulers + self.host.device_schedulers * own_host
        self._loop = asyncio.get_running_loop()
        self._unanswered: set[Request] = set()

    def queued(self, tenant: Tenant | None = None) -> int:
        queues = [pool.queue for pool in {self.devices, self.host}]
        return sum(len(queue) if tenant is None else queue.waiting_for(tenant) for queue in queues)

    def queued_by_client(self, tenant: Tenant) -> Counter[str]:
        return sum((Counter(pool.queue.waiting_by_client(tenant)) for pool in {self.devices, self.host}), Counter())

    async def run(
        self,
        job: Job,
        context: RequestContext,
        resident_bytes: int = 0,
        bindings: TensorBindings | None = None,
    ) -> JobResult:
        """Queue the job and wait for its answer. Cancelling the wait drops the job."""
        caller = context.caller
        if self.quarantine and (refusal := self.quarantine.refusal(caller, job.target)):
            raise refusal
        now = self.clock()
        arrived = now if context.under_way else context.arrived
        request = Request(job, job, caller, caller.principal, self._loop.create_future(), context, bindings)
        pool = self.host if job.target.on_host else self.devices
        entry = pool.enter(request, max(0, job.size - resident_bytes), now, bool(self._unanswered))
        timer = queue_timer = None
        if context.timeout is not None:
            timer = self._loop.call_later(context.deadline - now, lambda: request.fail(context.timed_out()))
        if (limit := job.target.queue_limit) is not None and not (limit.overridable and context.has_own_timeout):
            queue_timer = self._loop.call_later(limit.seconds, _fail_if_still_queued, entry, limit.seconds)
        self._unanswered.add(request)
        try:
            outputs = await request.reply
        except BaseException as failure:
            if not isinstance(failure, OdlaError) or failure.cause is Cause.TIMEOUT:
                pool.overload.gave_up(entry)
            # Those that give up in the queue count too, or the worst overload would show the least delay.
            until = self.clock() if entry.waiting else min(request.started_at, self.clock())
            self.meter.waited(caller, job.target, max(0.0, until - arrived - sum(request.timing)))
            pool.abandon(entry)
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
        if isinstance(outputs, Chunks):
            outputs = outputs.join() if outputs.size < _JOINED_ON_LOOP_BYTES else await asyncio.to_thread(outputs.join)
        return JobResult(outputs, waited, request.device_seconds, request.timing)

    def fail_all(self, cause: Cause, message: str) -> None:
        for request in self._unanswered:
            request.fail(cause.error(message))

    def count_offence(self, culprit: Request, weight: float = 1.0) -> None:
        self.quarantine.record(
            culprit.caller, culprit.job.target, self.limits.quarantine_seconds, weight, culprit.context.id
        )
        for request in self._unanswered:
            if refusal := self.quarantine.refusal(request.caller, request.job.target):
                request.fail(refusal)


def _fail_if_still_queued(entry: QueueEntry[Request], seconds: float) -> None:
    request = entry.item
    if entry.waiting and request.chunks is None:
        request.fail(
            Cause.TIMEOUT.error(
                f"the queue timeout of {request.job.target.label}, {round(seconds * 1e6)} microseconds, ran out "
                "(default_timeout_microseconds)"
            )
        )
