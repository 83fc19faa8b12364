"""The scheduler's entry point: it queues jobs for the devices that can run them, and waits for their results."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from weakref import WeakKeyDictionary, WeakSet

from tensorpier.protocol.errors import Cause
from tensorpier_server.common import freezes
from tensorpier_server.executor.instance_group import InstanceGroup
from tensorpier_server.executor.staging import in_shared_memory, read_strings
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.arena import SHARED_BYTES, Arena
from tensorpier_server.scheduler.batching import Chunks
from tensorpier_server.scheduler.costs import CostModel
from tensorpier_server.scheduler.deadlines import Deadlines
from tensorpier_server.scheduler.device_pool import DevicePool
from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.faults import Quarantine
from tensorpier_server.scheduler.instances.calls import Models
from tensorpier_server.scheduler.instances.pool import InstancePool
from tensorpier_server.scheduler.job_records import JobRecord
from tensorpier_server.scheduler.overload import note_failure
from tensorpier_server.scheduler.requests import AdmittedSequence, Entry, Limits, Meter, Request
from tensorpier_server.spec.jobs import Job, JobResult, Target
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Tenant

# After its bad input has failed a batch, a principal shares that target's batches with nobody else for this long.
_SEPARATED_SECONDS = 10.0
_PAUSE_POLL_SECONDS = 0.002


class Scheduler:
    """Shares the devices among tenants by weight, batches their jobs, and enforces deadlines and quarantines."""

    models: Models  # for the calls of Python models; the engine is made after the scheduler

    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        meter: Meter,
        arena: Arena,
        devices: int = 1,
        own_host: bool = False,
        is_frozen: Callable[[int], bool] = freezes.is_frozen,
    ) -> None:
        """With `own_host`, targets that run on the host have a worker and a queue apart from the devices'."""
        self.limits = limits
        self.quarantine = Quarantine(clock)
        self.meter = meter
        self.recorded_jobs = 0
        self.clock = clock
        self.is_frozen = is_frozen
        self.devices = DevicePool(devices, self)
        self.host = DevicePool(1, self) if own_host else self.devices
        self.device_schedulers = self.devices.members + self.host.members * own_host
        self._instance_pools: WeakSet[InstancePool] = WeakSet()
        self._op_pools: list[DevicePool] = []
        self._arena = arena
        self._loop = asyncio.get_running_loop()
        self._unanswered: set[Request] = set()
        self._costs: WeakKeyDictionary[Target, CostModel] = WeakKeyDictionary()
        self._separated_until: dict[tuple[Hashable, str], float] = {}  # by principal and target
        self._deadlines: Deadlines[Request] = Deadlines(clock, lambda late: late.fail(late.context.timed_out()))
        self._queue_limits: Deadlines[Entry] = Deadlines(clock, _fail_if_still_queued)

    def queued(self, tenant: Tenant | None = None) -> int:
        queues = self._queues()
        return sum(len(queue) + len(queue.parked) if tenant is None else queue.waiting_for(tenant) for queue in queues)

    def queued_by_client(self, tenant: Tenant) -> Counter[str]:
        return sum((Counter(queue.waiting_by_client(tenant)) for queue in self._queues()), Counter())

    def running(self) -> Iterator[tuple[Request, float]]:
        """Each request that a worker or an instance has, with the device time that it is yet to be charged."""
        for pool in self._pools():
            for member in pool.members:
                yield from member.unbilled()

    def pool_for(self, group: InstanceGroup) -> InstancePool:
        """A queue for a Python model, to be its target's `pool`."""
        pool = group.listener = InstancePool(group, self, self.devices.members)
        self._instance_pools.add(pool)
        return pool

    def pool_for_op(self) -> DevicePool:
        """A queue for a user op's worker, to be its targets' `pool`."""
        self._op_pools.append(pool := DevicePool(1, self))
        return pool

    async def stop_instances(self) -> None:
        await asyncio.gather(*(pool.group.close() for pool in list(self._instance_pools)))

    async def run(
        self,
        job: Job,
        context: RequestContext,
        resident_bytes: int = 0,
        bindings: TensorBindings | None = None,
        decoding: AdmittedSequence | None = None,
    ) -> JobResult:
        """Queue the job and wait for its result. Cancelling the wait drops the job.

        A decoder's sequence stays in the queue until its `on_token` says otherwise, or it is set aside.
        """
        if job.size >= SHARED_BYTES:
            sent = job.inputs if bindings is None else bindings.sent(job.inputs)
            job.inputs = job.inputs | dict(await in_shared_memory(list(sent.items()), self._arena))
        caller, target = context.caller, job.target
        if self.quarantine and (refusal := self.quarantine.refusal(caller, target)):
            raise refusal
        now, principal = self.clock(), caller.principal
        arrived = now if context.under_way or (decoding and decoding.generation.has_begun) else context.arrived
        if (costs := self._costs.get(target)) is None:
            costs = self._costs[target] = CostModel()
        request = Request(job, job, caller, principal, self._loop.create_future(), context, costs, bindings, decoding)
        pool: DevicePool | InstancePool = target.pool or (self.host if target.on_host else self.devices)
        separate = bool(self._separated_until) and now < self._separated_until.get((principal, target.key), now)
        entry = pool.enter(request, job.size - resident_bytes if job.size > resident_bytes else 0, separate, now)
        if has_deadline := context.timeout is not None:
            self._deadlines.add(request, context.deadline)
        if (limit := target.queue_limit) is not None and limit.overridable and context.has_own_timeout:
            limit = None
        if limit is not None:
            self._queue_limits.add(entry, now + limit.seconds)
        if context.timeline is not None:
            request.record = JobRecord(context.timeline, request, arrived)
            self.recorded_jobs += 1
        self._unanswered.add(request)
        try:
            outputs = await request.reply
        except BaseException:
            # Those that give up in the queue count too, or the worst overload would show the least delay.
            until = self.clock() if entry.waiting or entry.parked else min(request.started_at, self.clock())
            caller.tenant.queue_seconds += (waited := max(0.0, until - arrived - request.run_seconds))
            self.meter.waited(caller, job.target, waited)
            if request.record is not None:
                request.record.end(self.clock())
            note_failure(entry, self.clock())
            pool.abandon(entry)
            raise
        finally:
            self._unanswered.remove(request)
            if context.timeline is not None:
                self.recorded_jobs -= 1
            if has_deadline:
                self._deadlines.remove(request)
            if limit is not None:
                self._queue_limits.remove(entry)
        if (waited := self.clock() - arrived - request.run_seconds) < 0:
            waited = 0.0
        caller.tenant.queue_seconds += waited
        self.meter.waited(caller, job.target, waited)
        if request.record is not None:
            request.record.end(self.clock(), waited)
        if request.unread:
            await read_strings(request.unread)
        if isinstance(outputs, Chunks):
            outputs = await outputs.join()
        return JobResult(outputs, waited, request.device_seconds, request.timing)

    async def pause(self, target: Target) -> None:
        """Start no batch of the target until `resume`, and return once none is in flight.

        Its requests stay queued, and their deadlines run. `resume` must follow, even if this is cancelled.
        """
        for pool in (pools := self._pools_of(target)):
            pool.set_paused(target, True)
        while any(member.has_in_flight(target) for pool in pools for member in pool.members):  # noqa: ASYNC110
            await asyncio.sleep(_PAUSE_POLL_SECONDS)  # an event would cost every batch a check

    def resume(self, target: Target) -> None:
        for pool in self._pools_of(target):
            pool.set_paused(target, False)

    def has_frozen_worker(self) -> bool:
        return any(device.watchdog.worker_is_frozen() for device in self.device_schedulers)

    def fail_all(self, cause: Cause, message: str) -> None:
        for request in self._unanswered:
            request.fail(cause.error(message))

    def spoiled_a_batch(self, culprit: Request) -> None:
        now = self.clock()
        self._separated_until = {key: until for key, until in self._separated_until.items() if now < until}
        self._separated_until[culprit.principal, culprit.job.target.key] = now + _SEPARATED_SECONDS

    def count_offence(self, culprit: Request, proven: bool) -> None:
        self.quarantine.record(culprit, self.limits.quarantine_seconds, proven)
        for request in self._unanswered:
            if refusal := self.quarantine.refusal(request.caller, request.job.target):
                request.fail(refusal)

    def _pools_of(self, target: Target) -> set[DevicePool | InstancePool]:
        return {target.pool} if target.pool else {self.devices, self.host}

    def _pools(self) -> set[DevicePool | InstancePool]:
        return {self.devices, self.host, *self._op_pools, *self._instance_pools}

    def _queues(self) -> list[FairQueue[Request]]:
        return [pool.queue for pool in self._pools()]


def _fail_if_still_queued(entry: Entry) -> None:
    request = entry.item
    if (entry.waiting or entry.parked) and not request.is_half_done and (limit := request.job.target.queue_limit):
        request.fail(
            Cause.TIMEOUT.error(
                f"the queue timeout of {request.job.target.label}, {round(limit.seconds * 1e6)} microseconds, ran out "
                "(default_timeout_microseconds)"
            )
        )
