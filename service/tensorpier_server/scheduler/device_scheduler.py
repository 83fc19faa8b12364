"""Feeds one worker's two lanes from the fair queue, bills their batches, and carries requests over its deaths."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.executor.lane import BatchCall, BatchResult
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.ipc.messages import LANES, MAIN, SHORT, State
from tensorpier_server.ipc.strings import finish
from tensorpier_server.scheduler import batching, faults, results, steps, waits
from tensorpier_server.scheduler.context import SchedulerContext
from tensorpier_server.scheduler.device_turns import DeviceTurns
from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.job_records import record_batch
from tensorpier_server.scheduler.policy import LONG_SECONDS, BatchPolicy
from tensorpier_server.scheduler.requests import Batch, Entry, Request
from tensorpier_server.scheduler.run_times import RunTimes
from tensorpier_server.scheduler.watchdog import Watchdog, leave_out_freeze
from tensorpier_server.spec.jobs import Target

# An accelerator gets its next batch this long before the running one should end, and this part of that one's time
# more. That covers a timer's millisecond, the trip to the worker and the copy to the device. Any sooner, and fewer
# requests would have arrived to fill it.
_LEAD_SECONDS = 0.0015
_LEAD_PART = 0.1


class DeviceScheduler:
    """Decides when one device's worker gets its next batch, and accounts for each that ends.

    A CPU gets one batch at a time in each lane, or a few tiny ones. An accelerator's main lane also gets a second one
    shortly before the first ends, so that the device is not idle during the round trip.
    """

    def __init__(
        self,
        device_index: int,
        one_of_several: bool,
        queue: FairQueue[Request],
        context: SchedulerContext,
        dispatch: Callable[[], None],
    ) -> None:
        """`dispatch` offers the queue to every device that shares it."""
        self.device_index = device_index
        self.device_seconds = 0.0
        self.is_accelerator = False
        self.waits = waits.Waits(queue, dispatch, context.clock)
        self.turns = DeviceTurns(queue, device_index, self.waits, context.clock, dispatch, self._turn_ended)
        self._policy = BatchPolicy(queue, device_index, one_of_several, context.clock, self._all_in_flight)
        self._queue = queue
        self._context = context
        self._clock = context.clock
        self._dispatch = dispatch
        self._loop = asyncio.get_running_loop()
        self._worker: WorkerProcess | None = None
        self._in_flight: list[deque[Batch]] = [deque() for _ in LANES]
        self.watchdog = Watchdog(self._in_flight, self._policy, context, dispatch)
        self._times = RunTimes()
        self._culprits: list[Entry] = []  # to be charged once it is known how long the restart took
        self._lost_at = 0.0

    def fail_waiting(self, cause: Cause, message: str, all_of_them: bool) -> None:
        """Fail queued requests: all if `all_of_them`, else those pinned to this device."""
        for entry in itertools.chain(self._queue.in_order(), self._queue.parked):
            if all_of_them or entry.device_index == self.device_index:
                entry.item.fail(cause.error(message))

    def has_in_flight(self, target: Target) -> bool:
        return any(batch.entries[0].item.job.target is target for batch in self._all_in_flight())

    def unbilled(self) -> Iterator[tuple[Request, float]]:
        """Each request in flight, with about the device time that it has had in this batch."""
        now, oldest = self._clock(), [in_flight[0] for in_flight in self._in_flight if in_flight]
        overlap = now - max(batch.started for batch in oldest) if len(oldest) > 1 else 0.0
        for batch in self._all_in_flight():
            seconds = max(0.0, now - batch.started - batch.shared_seconds - overlap / 2) if batch in oldest else 0.0
            sizes = [entry.item.part.size or 1 for entry in batch.entries]
            each_byte = seconds / sum(sizes)
            yield from ((entry.item, each_byte * size) for entry, size in zip(batch.entries, sizes, strict=True))

    # What the supervisor calls

    def worker_ready(self, worker: WorkerProcess) -> None:
        self._worker, self.is_accelerator = worker, worker.device.is_accelerator
        self._times.shapes_seen.clear()
        self._policy.absent, self._policy.is_accelerator = worker.restoring, self.is_accelerator
        self._policy.workers += 1
        self.watchdog.worker = worker
        for lane in LANES:
            worker.lanes[lane].on_result = partial(self._finish, lane)
        while self._culprits:
            entry = self._culprits.pop()
            self._settle(entry, entry.item.lost_seconds + self._clock() - self._lost_at)
        self._dispatch()

    def runner_restored(self) -> None:
        self._dispatch()

    def wanted_runners(self) -> set[str]:
        """The keys of the runners that the requests which wait for this device need."""
        entries = itertools.chain(self._queue.placed(None), self._queue.placed(self.device_index))
        targets = {entry.item.job.target for entry in entries}
        return {key for target in targets for key in (target.key, *target.needs)}

    def holds_back(self, key: str, crashes: int) -> bool:
        waiting = [entry for entry in self._policy.suspects if entry.waiting]
        running = [entry for batch in self.watchdog.running() for entry in batch.entries]
        targets = [entry.item.job.target for entry in waiting + running if entry.item.crashes >= crashes]
        return bool(targets) and not any(key == target.key or key in target.needs for target in targets)

    def worker_lost(self, death: WorkerExit) -> bool:
        """Requeue what was in flight, all but a culprit. Returns whether there was one."""
        self._worker, self._lost_at = None, self._clock()
        running, batches = self.watchdog.worker_lost(self._lost_at), list(self._all_in_flight())
        for in_flight in self._in_flight:
            in_flight.clear()
        culprits = faults.attribute(running, death, self._lost_at, self._context.limits.max_run_seconds)
        lone_crash = len(running) == 1 and death.reason is ExitReason.CRASHED and not death.during_load
        for was_running, entry in [(batch in running, entry) for batch in batches for entry in batch.entries]:
            request = entry.item
            if request in culprits:
                self._culprits.append(entry)
                continue
            if was_running and faults.fail_unless_it_may_rerun(request, death) and lone_crash:
                self._context.count_offence(request, proven=False)
            if request.deaths:
                # If it is the cause, it should not bring a second device down too.
                entry.group, entry.device_index = None, self.device_index
                if request.decoding is None:  # its whole context is recomputed, which is too long to go out of turn
                    self._policy.suspect(entry)
            # Do not bill the lost run, but keep it in the virtual time, so that co-running tenants are not pushed back.
            self._queue.settle(entry, min(entry.charged, request.lost_seconds), request.must_run)
        for culprit in culprits:
            culprit.clear_suspicion()
            self._context.count_offence(culprit, proven=True)
        if culprits:
            self._clear_other_suspects()
        self._dispatch()
        return bool(culprits)

    # Starting batches

    def send_if_idle(self, request: Request) -> tuple[int, Hashable] | None:
        """With no choice to make, the worker can start before the queue has entered the request. See `was_sent`."""
        job, worker = request.job, self._worker
        main, short = self._in_flight
        if main or short or self.turns.current or self._queue or worker is None or self._policy.absent:
            return None
        if request.bindings is not None or (job.by_rows and job.rows > 1) or not self.waits.none_for(request.caller):
            return None
        call, size, shape = batching.call_for([job])
        worker.lanes[MAIN].submit([call])
        return size, shape

    def was_sent(self, entry: Entry, size: int, shape: Hashable) -> None:
        self._queue.take(entry, entry.item.predict())
        self._note_start(MAIN, [entry], size, shape)

    def arrived(self, entry: Entry, now: float) -> bool:
        """Note a newly queued request. False if it is certain that nothing can start here because of it."""
        if self.waits.arrived(entry, now):
            return False
        main = self._in_flight[MAIN]
        return not main or main[0].long or (self.is_accelerator and len(main) == 1)

    def fill_main_lane(self, only_if_free: bool = False) -> None:
        main, short = self._in_flight
        while self._worker is not None and self._queue and self.turns.current is None and not (only_if_free and main):
            if not self._wants_a_batch(now := self._clock()):
                return
            busy = bool(main or (short and not short[0].overran))
            if not (batches := self._policy.for_main_lane(now, busy)):
                return
            if batches[0][0].item.is_turn:
                self.turns.grant(batches[0][0])
            else:
                self._start(self._worker, MAIN, batches)

    def fill_short_lane(self, arrival: Entry | None = None) -> None:
        """With an `arrival`, nothing else has changed since the last call."""
        main, short = self._in_flight
        beside = main[0] if main else self.turns.current
        while self._worker is not None and self._queue and beside is not None and beside.long and not short:
            if not self._context.limits.short_lane:
                return
            now = self._clock()
            if arrival is not None and not self._policy.may_overtake(arrival, beside, now):
                return
            if not (batches := self._policy.for_short_lane(beside, now)):
                return
            self._start(self._worker, SHORT, batches)

    def _wants_a_batch(self, now: float) -> bool:
        main, short = self._in_flight
        if main:
            return self.is_accelerator and len(main) == 1 and self._may_follow(main[0], now)
        # On a CPU, a short batch is about to end and should not be slowed now. Then the next choice is a free one.
        if short and not short[0].overran and not self.is_accelerator:
            return False
        return (next_up := self._policy.next_in_turn()) is not None and not self.waits.holds(next_up, now)

    def _may_follow(self, running: Batch, now: float) -> bool:
        """Whether to send a second batch now. Never behind one whose end cannot be foreseen and might hold it up."""
        due = running.started + (1 - _LEAD_PART) * running.predicted - _LEAD_SECONDS
        if now < due - waits.SHORTEST_SECONDS:
            self.waits.wake_at(due, now)
            return False
        first = running.entries[0].item
        on_course = now - running.started < 2 * running.predicted + _LEAD_SECONDS <= 4 * batching.BATCH_SECONDS
        is_warm = running.shape in self._times.shapes_seen
        if not on_course or not is_warm or first.exclusive_seconds or first.runs_once:
            return False
        if first.decoding is not None:  # its sequences are about to return, and the next turn may be theirs
            return False
        # It must be at least half as large as the running one, or batches would shrink to a request or two.
        if 2 * len(self._queue) < len(running.entries) or (next_up := self._policy.next_in_turn()) is None:
            return False
        return not any(self._queue.is_owed_a_turn(entry, next_up) for entry in running.entries)

    def _start(self, worker: WorkerProcess, lane: int, batches: list[list[Entry]]) -> None:
        try:
            calls = list(map(_call_for, batches))
            worker.lanes[lane].submit([call for call, _, _ in calls])
        except Exception as failure:
            for entry in itertools.chain(*batches):
                entry.item.fail(to_client_error(failure))
                entry.item.clear_suspicion()
                self._settle(entry, 0.0)
            return
        for entries, (_, size, shape) in zip(batches, calls, strict=True):
            self._note_start(lane, entries, size, shape)

    def _note_start(self, lane: int, entries: list[Entry], size: int, shape: Hashable) -> None:
        now, first = self._clock(), entries[0]
        is_lone_job = len(entries) == 1 and first.item.decoding is None
        predicted = first.charged if is_lone_job else first.item.costs.predict(size)
        for entry in entries:
            entry.item.started_at = now
        self._in_flight[lane].append(Batch(entries, size, predicted, now, shape, predicted >= LONG_SECONDS))
        self.watchdog.batch_started(now)

    # Ending them

    def _finish(self, lane: int, result: BatchResult) -> None:
        if not (in_flight := self._in_flight[lane]):  # given up at shutdown
            return
        if result.state is State.PARTIAL:
            assert not isinstance(result.outputs, OdlaError)
            for unread in result.unread:
                finish(unread)
            results.deliver_partial(in_flight[0], result.outputs)
            self.watchdog.interrupt_if_unwanted()
            return
        self.watchdog.skip_own_freeze(now := self._clock())
        batch = in_flight.popleft()
        if batch.frozen_seconds:
            leave_out_freeze(batch, result, now)
        if lane == SHORT:
            self._policy.overrun = None
        if in_flight:
            in_flight[0].started = now
            self.watchdog.interrupt_if_unwanted()
        if result.state is State.UNSTARTED:
            for entry in batch.entries:
                self._settle(entry, 0.0)
        else:
            if other := self._in_flight[MAIN + SHORT - lane]:
                other[0].shared_seconds += min(result.device_seconds, (now - other[0].started) / 2)
            for turn in self.turns.granted.values() if self.turns.granted else ():
                turn.shared_seconds += min(result.device_seconds, now - turn.started) / 2
            self._conclude(batch, result, now)
        if self._queue:
            self._dispatch()

    def _conclude(self, batch: Batch, result: BatchResult, now: float) -> None:
        """Answer a batch's members, and then account for it."""
        entries, outputs, seconds, limits = batch.entries, result.outputs, result.device_seconds, self._context.limits
        first, alone = entries[0].item, len(entries) == 1
        self.device_seconds += seconds
        if result.bindings is not None and first.bindings is not None:
            first.bindings.ran(self.device_index, result.bindings)
        is_step = first.decoding is not None
        if first.deaths and not (batch.overran or is_step):  # a suspect runs alone, and the worker has survived it
            first.clear_suspicion()
        is_warm = batch.shape in self._times.shapes_seen
        warm_up = 0.0 if is_warm else self._times.warm_up_in(batch, seconds, now)
        if alone:
            rows, shares = first.part.rows, [1.0]
            first.device_seconds += seconds - warm_up
        else:
            parts = [entry.item.part for entry in entries]
            rows, size = sum([part.rows for part in parts]), sum([part.size for part in parts])
            shares = steps.shares(batch, seconds - warm_up) if is_step else [part.size / size for part in parts]
            for entry, share in zip(entries, shares, strict=True):
                entry.item.device_seconds += (seconds - warm_up) * share
        if self._context.recorded_jobs:
            record_batch([entry.item for entry in entries], batch.started, now)
        succeeded = False
        if isinstance(outputs, OdlaError):
            was_awaited = not first.reply.done()
            results.deliver_error(batch, outputs, result, limits.max_run_seconds)
            if alone and first.was_in_failed_batch and was_awaited and first.reply.done():
                self._context.spoiled_a_batch(first)
            # Not for callers without a key, where the innocent may share a name with the one that hangs.
            if alone and batch.overdue_at is not None and first.caller.tenant.keyed:
                self._context.count_offence(first, proven=False)
        elif is_step:
            succeeded, rows = True, len(entries)
            steps.deliver(self._queue, batch, outputs, result.timing)
        else:
            succeeded = results.deliver(batch, rows, outputs, result.timing, limits)
            if succeeded and result.unread:
                for entry in entries:
                    entry.item.unread += tuple(result.unread)

        def account() -> None:
            if succeeded and not batch.frozen_seconds:
                self._times.learn(batch, seconds, warm_up)
            self._context.meter.ran(first.caller, first.job.target, rows)
            for entry, share in zip(entries, shares, strict=True):
                self._settle(entry, seconds * share, seconds, warm_up * share)
            self.waits.answered(entries, seconds, now, on_host=not self.is_accelerator)

        is_routine = alone and is_warm and not (self._queue or first.must_run)
        if is_routine and not self._queue.contended(entries[0]):
            self._loop.call_soon(account)  # no turn depends on it, so the response need not wait for it
        else:
            account()

    def _turn_ended(self, entry: Entry, seconds: float) -> None:
        self.device_seconds += seconds
        self._queue.settle(entry, seconds, False, seconds)
        self.waits.answered([entry], seconds, self._clock(), on_host=not self.is_accelerator)

    def _settle(self, entry: Entry, seconds: float, batch_seconds: float = 0.0, unbilled: float = 0.0) -> None:
        """What is unbilled still counts in the virtual time, as the device was not free for anyone else."""
        request = entry.item
        request.caller.tenant.device_seconds += seconds - unbilled
        self._context.meter.charged(request.caller, request.job.target, seconds - unbilled, request.started_at)
        self._queue.settle(entry, seconds, request.must_run, batch_seconds)

    def _all_in_flight(self) -> Iterator[Batch]:
        return itertools.chain(*self._in_flight)

    def _clear_other_suspects(self) -> None:
        """A culprit explains the earlier deaths too, so those no longer count against requests that ran with it."""
        for entry in self._policy.suspects:
            request = entry.item
            request.crashes = min(request.crashes, 1)
            if entry.waiting and self._context.quarantine.refusal(request.caller, request.job.target):
                request.clear_suspicion()
                if not request.must_run:
                    self._queue.remove(entry)


def _call_for(entries: list[Entry]) -> tuple[BatchCall, int, Hashable]:
    if entries[0].item.decoding is not None:
        return steps.call_for(entries)
    call, size, shape = batching.call_for([entry.item.part for entry in entries])
    if (bindings := entries[0].item.bindings) is not None:
        bindings.attach(call)
    return call, size, shape
