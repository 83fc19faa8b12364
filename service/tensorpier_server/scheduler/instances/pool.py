"""The fair queue of one Python model, and the choice of its instances' batches."""

import math
from collections.abc import Hashable, Sequence
from typing import Protocol

from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.instance_group import InstanceGroup
from tensorpier_server.executor.instance_process import InstanceProcess
from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.context import SchedulerContext
from tensorpier_server.scheduler.device_scheduler import DeviceScheduler
from tensorpier_server.scheduler.fair_queue import LIGHT_QUEUE, FairQueue
from tensorpier_server.scheduler.instances.calls import Call, CallContext, Models
from tensorpier_server.scheduler.instances.scheduler import InstanceScheduler
from tensorpier_server.scheduler.overload import check_wait
from tensorpier_server.scheduler.requests import Entry, Request, has_rivals
from tensorpier_server.spec.jobs import Target

# A batch is held to so many runs of the lightest recent request, since no other can overtake it: among rivals, and not.
_RUNS_AMONG_RIVALS, _RUNS_ALONE = 2.5, 10.0
_LEAST_SECONDS_AMONG_RIVALS, _LEAST_SECONDS_ALONE = 0.001, 0.01
_LIGHTEST_KEPT_SECONDS = 2.0
# An only instance is sent more while those in flight take less than this, so that it does not idle on round trips.
_AHEAD_SECONDS_AMONG_RIVALS, _AHEAD_SECONDS_ALONE = 0.0015, 0.008
_MOST_IN_FLIGHT = 8
# A cycle must be seen for this long, as a reply may be on its way.
_CYCLE_SECONDS = 0.1


class PoolContext(SchedulerContext, Protocol):
    """Scheduler-wide state shared by the pools of Python models."""

    models: Models


class InstancePool:
    """The requests of one version, which outlast its instances and its evictions.

    An entry's `device_index` is the instance that it must run on.
    """

    def __init__(self, group: InstanceGroup, context: PoolContext, devices: Sequence[DeviceScheduler]) -> None:
        self.group = group
        self.context = context
        self.queue: FairQueue[Request] = FairQueue(context.clock)
        self.members: list[InstanceScheduler] = []
        self.has_called = False  # another model, so each batch needs one caller
        self.serves_one_tenant_at_a_time = False  # in each instance, as its calls do not tell whom they are for
        self._devices = devices
        self.is_paused = False
        self._lightest, self._lightest_until = math.inf, -math.inf
        self._in_cycle_since: dict[Call, float] = {}

    # What the scheduler calls

    def enter(self, request: Request, carried: int, separate: bool, now: float) -> Entry:
        job, context, step = request.job, request.context, request.job.sequence
        instance = None if step is None else step.slot.instance
        group: Hashable | None = None
        if job.row_shapes is not None and job.rows < job.target.max_batch_size:
            is_private = job.private or self.has_called or step is not None
            group = job.row_shapes, instance, request.principal if separate else is_private and request.caller.tenant
        seconds = 0.0
        if self.queue:
            costs, most = request.costs, job.size * job.target.max_batch_size // job.rows
            seconds = (
                costs.least_in_batches(job.size, most) if group else costs.least_alone(job.size, request.principal)
            )
            if not context.under_way and len(self.queue) >= LIGHT_QUEUE:
                check_wait(self.queue, context, group, seconds, now)
        entry = self.queue.push(
            request.caller, request, carried, context.priority, group, instance, context.under_way, seconds
        )
        if isinstance(context, CallContext):
            context.entries.append((self, entry))
        self.dispatch()
        return entry

    def abandon(self, entry: Entry) -> None:
        if not entry.waiting:
            for member in self.members:
                member.abandon(entry)
        elif not entry.item.must_run:
            self.queue.remove(entry)

    def set_paused(self, target: Target, is_paused: bool) -> None:
        self.is_paused = is_paused
        self.dispatch()

    # What its group calls

    def listener_for(self, number: int, process: InstanceProcess) -> InstanceScheduler:
        device_index, self.queue.devices = self.group.specs[number].device_index, len(self.group.specs)
        member = InstanceScheduler(self, number, process, None if device_index is None else self._devices[device_index])
        self.members.append(member)
        return member

    def is_calling(self) -> bool:
        return any(member.calls.by_number for member in self.members)

    def dispatch(self) -> None:
        if self.is_paused or not self.queue:
            return
        is_down = len(self.members) < len(self.group.specs)
        for member in self.members:
            is_down |= not member.is_serving
        if is_down:
            for entry in self.queue.in_order():
                if (outage := self.group.outage(entry.device_index)) is not None:
                    entry.item.clear_suspicion()
                    entry.item.fail(outage)
        # One that answers from its own threads is free again at once, so the least loaded goes first.
        members = self.members if len(self.members) == 1 else sorted(self.members, key=lambda each: len(each.open))
        for member in members:
            while member.is_serving and (first := self._next_for(member)) is not None:
                member.start(first)

    # What its members call

    def remove(self, member: InstanceScheduler) -> None:
        self.members.remove(member)
        self.dispatch()

    def has_waiting_for(self, member: InstanceScheduler) -> bool:
        return bool(self.queue.placed(None) or self.queue.placed(member.number))

    def companions(self, first: Entry, member: InstanceScheduler) -> list[Entry]:
        request, job, now = first.item, first.item.job, self.context.clock()
        if first.charged <= self._lightest or now > self._lightest_until:
            self._lightest, self._lightest_until = first.charged, now + _LIGHTEST_KEPT_SECONDS
        if first.group is None or not self.queue:
            return []
        if has_rivals(first, now):
            seconds = max(_RUNS_AMONG_RIVALS * self._lightest, _LEAST_SECONDS_AMONG_RIVALS)
        else:
            seconds = max(_RUNS_ALONE * self._lightest, _LEAST_SECONDS_ALONE)
        seconds = min(seconds, batching.time_for_a_batch(request.costs, first.charged, contended=False))
        budget = batching.BatchBudget(job, request.costs, seconds, may_explore=True)
        most = job.target.max_batch_size - job.rows
        if job.sequence is None:  # instances that are free take their part
            most = min(most, len(self.queue) // (1 + sum(each.is_serving and not each.runs for each in self.members)))

        def estimate(other: Request) -> float | None:
            if self.has_called and other.caller.tenant is not request.caller.tenant:
                return None
            return budget.take(other.job) if member.has_room_for(other) else None

        return self.queue.take_companions(first, seconds, estimate, most)

    def break_cycle(self, member: InstanceScheduler) -> None:
        """Fail a call that waits for instances which all wait, in the end, for it."""
        now, calls = self.context.clock(), _awaited_calls(member)
        since = self._in_cycle_since.pop(calls[0], now) if calls else now
        if not _is_stuck(member, set()):
            return
        if now - since < _CYCLE_SECONDS:
            self._in_cycle_since = {call: at for call, at in self._in_cycle_since.items() if not call.has_ended}
            self._in_cycle_since[calls[0]] = since
            return
        why = "models call one another in a cycle, and every instance is waiting; raise the count of its instance_group"
        member.calls.fail(calls[0], Cause.LIBRARY_FAILED.error(f"{self.group.label} cannot be answered: {why}"))

    def _next_for(self, member: InstanceScheduler) -> Entry | None:
        queue = self.queue
        if not queue or (member.runs and (member.device or self.has_called or len(self.members) > 1)):
            return None
        head = queue.first()
        first: Entry | None = head
        is_usual = head.device_index in (None, member.number) and not self.serves_one_tenant_at_a_time
        if not (is_usual and member.has_room_for(head.item)):
            first = member.in_turn(queue.in_order()) if self.has_waiting_for(member) else None
        return first if first is None or not member.runs or self._may_follow(member, first) else None

    def _may_follow(self, member: InstanceScheduler, first: Entry) -> bool:
        runs, now = member.runs, self.context.clock()
        if len(runs) >= _MOST_IN_FLIGHT:
            return False
        # Requests that could share a batch go ahead only as a full one, or batches would shrink to a request or two.
        if first.group is not None and len(self.queue) * first.item.job.rows < first.item.job.target.max_batch_size:
            return False
        most = _AHEAD_SECONDS_AMONG_RIVALS if has_rivals(first, now) else _AHEAD_SECONDS_ALONE
        return sum([run.predicted for run in runs]) < most and now - runs[0].started < _AHEAD_SECONDS_ALONE


def _awaited_calls(member: InstanceScheduler) -> list[Call]:
    run = member.runs[0] if member.runs else None
    return [call for call in member.calls.by_number.values() if call.asked_at and run and call.run is run]


def _is_stuck(member: InstanceScheduler, seen: set[InstanceScheduler]) -> bool:
    """Whether all that its run waits for needs instances that are stuck too."""
    if member in seen:
        return True
    seen.add(member)
    calls = _awaited_calls(member)
    for call in calls:
        awaited = [(pool, entry) for pool, entry in call.context.entries if not entry.item.reply.done()]
        for pool, entry in awaited:
            able = [
                each
                for each in pool.members
                if (entry.device_index in (None, each.number) if entry.waiting else each.holds(entry))
            ]
            if not able or not all(_is_stuck(each, seen) for each in able):
                return False
        if not awaited:
            return False
    return bool(calls)
