"""The fair queue of a set of devices: jobs enter it here, and are offered to each device."""

from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.context import SchedulerContext
from tensorpier_server.scheduler.device_scheduler import DeviceScheduler
from tensorpier_server.scheduler.fair_queue import LIGHT_QUEUE, FairQueue
from tensorpier_server.scheduler.overload import check_wait
from tensorpier_server.scheduler.requests import AdmittedSequence, Entry, Request
from tensorpier_server.spec.jobs import Target


class DevicePool:
    """Devices that share one fair queue. Each takes work when it is free, so the least loaded gets it."""

    def __init__(self, size: int, context: SchedulerContext) -> None:
        self.queue: FairQueue[Request] = FairQueue(context.clock, size)
        self.members = [DeviceScheduler(index, size > 1, self.queue, context, self.dispatch) for index in range(size)]
        self._paused: frozenset[Target] = frozenset()

    def set_paused(self, target: Target, is_paused: bool) -> None:
        if is_paused != (target in self._paused):
            self._paused = paused = self._paused ^ {target}
            self.queue.park((lambda request: request.job.target in paused) if paused else None)
            self.dispatch()

    def enter(self, request: Request, carried: int, separate: bool, now: float) -> Entry:
        """`carried` is the bytes that it holds while it waits. If `separate`, only its principal shares its batch."""
        first, context, bindings = self.members[0], request.context, request.bindings
        if request.decoding is not None:
            return self._enter_sequence(request, request.decoding, now)
        sent = first.send_if_idle(request) if len(self.members) == 1 and not self._paused else None
        # An accelerator's fixed cost for a batch is large, and padding is cheap there.
        group = batching.group_of(request.job, first.is_accelerator)
        if (separate or request.job.private) and group is not None:
            group = group, request.principal if separate else request.caller.tenant
        device_index = None if bindings is None else bindings.device_index
        seconds = 0.0
        if sent is None:
            seconds = request.least_seconds()
            if not context.under_way and len(self.queue) >= LIGHT_QUEUE:
                check_wait(self.queue, context, group, seconds, now)
        entry = self.queue.push(
            request.caller, request, carried, context.priority, group, device_index, context.under_way, seconds
        )
        if sent is not None:
            first.was_sent(entry, *sent)
            return entry
        return self._offer(entry, now)

    def _enter_sequence(self, request: Request, sequence: AdmittedSequence, now: float) -> Entry:
        def withdraw() -> None:
            request.succeed({})
            self.abandon(entry)

        generation, admission = sequence
        group, priority = sequence.group(request.job), request.context.priority
        entry = self.queue.push(request.caller, request, 0, priority, group, admission.device_index, is_admitted=True)
        admission.running[generation] = withdraw
        return self._offer(entry, now)

    def _offer(self, entry: Entry, now: float) -> Entry:
        if entry.parked:
            return entry
        may_start = False
        for member in self.members:
            may_start |= member.arrived(entry, now)
        if may_start:
            self.dispatch(entry)
        return entry

    def dispatch(self, arrival: Entry | None = None) -> None:
        members = self.members
        if len(members) > 1:
            members = sorted(members, key=lambda member: member.device_seconds)
            for member in members:  # before any accelerator takes a second batch
                member.fill_main_lane(only_if_free=True)
        for member in members:
            member.fill_main_lane()
        for member in members:
            member.fill_short_lane(arrival if arrival is not None and arrival.waiting else None)

    def abandon(self, entry: Entry) -> None:
        if not entry.waiting and not entry.parked:
            for member in self.members:
                member.watchdog.interrupt_if_unwanted()
        elif not entry.item.must_run:
            self.queue.remove(entry)
