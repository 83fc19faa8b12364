"""Feeds one worker's two lanes from the fair queue, and carries requests over its deaths."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.executor.lane import BatchResult, Run
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.ipc.messages import LANES, MAIN, SHORT
from tensorpier_server.scheduler import answering, batching, faults, pauses, policy, watchdog
from tensorpier_server.scheduler.fair_queue import FairQueue, QueueEntry
from tensorpier_server.scheduler.overload import Overload
from tensorpier_server.scheduler.quarantine import HANG_WEIGHT, UNPROVEN_WEIGHT, Quarantine
from tensorpier_server.scheduler.requests import Batch, Limits, Meter, Request, Submission

_WATCH_SECONDS = 0.01


class SchedulerContext(Protocol):
    """What every station answers to."""

    limits: Limits
    quarantine: Quarantine
    meter: Meter
    clock: Callable[[], float]

    def count_offence(self, culprit: Request, weight: float = 1.0) -> None: ...


class DeviceScheduler:
    def __init__(
        self,
        device_index: int,
        queue: FairQueue[Request],
        overload: Overload,
        context: SchedulerContext,
        dispatch: Callable[[], None],
    ) -> None:
        """`dispatch` offers the queue to every station that shares it."""
        self.device_index = device_index
        self.device_seconds = 0.0
        self.policy = policy.BatchPolicy(queue, overload, device_index)
        self._queue = queue
        self._context = context
        self._clock = context.clock
        self._dispatch = dispatch
        self._loop = asyncio.get_running_loop()
        self._worker: WorkerProcess | None = None
        self._submissions: dict[int, Submission] = {}  # by lane
        self._on_outcome = [partial(self._finish, lane) for lane in LANES]
        self._pause: pauses.Pause | None = None
        self._pause_timer: asyncio.TimerHandle | None = None
        self._watching = False
        self._culprits: Batch = []  # to be charged once it is known how long the restart took
        self._lost_at = 0.0

    def notice(self, arrival: QueueEntry[Request]) -> None:
        if self._pause is not None:
            self._pause.notice(arrival)

    def fail_waiting(self, cause: Cause, message: str, all_of_them: bool) -> None:
        """Otherwise only those that no other station can run."""
        for entry in self._queue.in_order() if all_of_them else self._queue.placed(self.device_index):
            entry.item.fail(cause.error(message))

    # What the supervisor calls

    def worker_ready(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self.policy.absent = worker.restoring
        while self._culprits:
            entry = self._culprits.pop()
            self._settle(entry, entry.item.lost_seconds + self._clock() - self._lost_at)
        self._dispatch()

    def runner_restored(self) -> None:
        self._dispatch()

    def holds_back(self, key: str, crashes: int) -> bool:
        waiting = [entry for entry in self.policy.suspects if entry.waiting]
        running = [entry for submission in self._submissions.values() for entry in submission.runs[0]]
        targets = [entry.item.job.target for entry in waiting + running if entry.item.crashes >= crashes]
        return bool(targets) and not any(key == target.key or key in target.needs for target in targets)

    def worker_lost(self, death: WorkerExit) -> bool:
        """Requeue what was in flight, all but a culprit. Returns whether there was one."""
        self._worker, self._lost_at = None, self._clock()
        submissions, self._submissions = list(self._submissions.values()), {}
        culprits = faults.judge(submissions, death, self._lost_at, self._context.limits.max_run_seconds)
        lone_crash = len(submissions) == 1 and death.reason is ExitReason.CRASHED and not death.during_load
        for entry in itertools.chain.from_iterable(
            members for submission in submissions for members in submission.runs
        ):
            if entry.item in culprits:
                self._culprits.append(entry)
                continue
            if faults.excuse_unless_it_may_rerun(entry.item, death) and lone_crash:
                self._context.count_offence(entry.item, UNPROVEN_WEIGHT)
            if entry.item.deaths:
                # If it is the cause, it should not bring a second device down too.
                entry.group, entry.device_index = None, self.device_index
                self.policy.suspect(entry)
            # Its account is spared the lost time. Its turn is not, or those who ran beside it would have to sit out.
            self._queue.settle(entry, min(entry.charged, entry.item.lost_seconds), entry.item.must_run)
        for culprit in culprits:
            culprit.clear_suspicion()
            self._context.count_offence(culprit)
        if culprits:
            self._acquit()
        self._dispatch()
        return bool(culprits)

    # Starting runs

    def send_if_idle(self, request: Request) -> bool:
        """With no choice to make, the worker can start while the queue does its sums. Then call `was_sent`."""
        job, worker = request.job, self._worker
        if worker is None or self._submissions or self._queue or self._pause or self.policy.absent:
            return False
        if request.bindings is not None or (job.by_rows and job.rows > 1):
            return False
        worker.lanes[MAIN].run([batching.merge([job])], self._on_outcome[MAIN])
        return True

    def was_sent(self, entry: QueueEntry[Request]) -> None:
        self._queue.take(entry, entry.item.predict())
        self._note_start(MAIN, [[entry]])

    def fill_main_lane(self) -> None:
        while self._worker is not None and self._queue and MAIN not in self._submissions:
            # A short run is about to end, and should not be slowed now. Then the next choice is a free one.
            if ((short := self._submissions.get(SHORT)) is not None and not short.overran) or self._pausing():
                return
            if not (runs := self.policy.for_main_lane(self._clock())):
                return
            self._start(self._worker, MAIN, runs)

    def fill_short_lane(self) -> None:
        while self._worker is not None and self._queue and SHORT not in self._submissions:
            main = self._submissions.get(MAIN)
            if main is None or not main.long or not self._context.limits.short_lane:
                return
            if not (runs := self.policy.for_short_lane(main, self._clock())):
                return
            self._start(self._worker, SHORT, runs)

    def _pausing(self) -> bool:
        if self._pause is None or (next_up := self.policy.next_in_turn()) is None:
            return False
        if self._pause_timer is not None:
            self._pause_timer.cancel()
        wait = self._pause.ends(next_up) - self._clock()
        if wait > pauses.SHORTEST_RUN_SECONDS / 2:
            self._pause_timer = self._loop.call_later(wait, self._dispatch)
            return True
        self._pause = None
        return False

    def _start(self, worker: WorkerProcess, lane: int, runs: list[Batch]) -> None:
        try:
            worker.lanes[lane].run(list(map(_run_of, runs)), self._on_outcome[lane])
        except Exception as failure:
            for entry in itertools.chain.from_iterable(runs):
                entry.item.fail(to_client_error(failure))
                entry.item.clear_suspicion()
                self._settle(entry, 0.0)
            return
        self._note_start(lane, runs)

    def _note_start(self, lane: int, runs: list[Batch]) -> None:
        predicted, now = 0.0, self._clock()
        for entry in itertools.chain.from_iterable(runs):
            predicted += entry.charged
            entry.item.started_at = now
        self._submissions[lane] = Submission(deque(runs), predicted, now, predicted >= policy.LONG_SECONDS)
        if not self._watching:
            self._watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)

    # Ending them

    def _finish(self, lane: int, outcome: BatchResult) -> None:
        submission = self._submissions.get(lane)
        if submission is None:  # given up at shutdown
            return
        members, seconds = submission.runs.popleft(), outcome.device_seconds
        if (other := self._submissions.get(MAIN + SHORT - lane)) is not None:
            other.shared_seconds += min(seconds, (self._clock() - other.started) / 2)
        self.device_seconds += seconds
        first = members[0].item
        if outcome.held is not None and first.bindings is not None:
            first.bindings.ran(self.device_index, outcome.held)
        requests, charges, rows, size = [], [], 0, 0
        for entry in members:
            requests.append(request := entry.item)
            rows += request.piece.rows
            size += request.piece.size
        for request in requests:
            charges.append(seconds * request.piece.size / size if size else seconds)
            request.device_seconds += charges[-1]
        answering.answer(requests, rows, size, outcome, submission, self._context.limits)
        # Not for callers without a key, where the innocent may share a name with the one that hangs.
        hung = submission.overdue_at is not None and len(members) == 1 and isinstance(outcome.answer, OdlaError)
        if hung and first.caller.tenant.keyed:
            self._context.count_offence(first, HANG_WEIGHT)
        if seconds < pauses.SHORTEST_RUN_SECONDS and len(members) == 1 and not (self._queue or first.must_run):
            # No turn depends on this charge, so the reply need not wait for it.
            self._loop.call_soon(self._charge, members, charges, rows, seconds)
        else:
            self._charge(members, charges, rows, seconds)
        if not outcome.last:
            submission.started = self._clock()
            self.interrupt_if_unwanted()
            return
        del self._submissions[lane]
        for unstarted in submission.runs:
            for entry in unstarted:
                self._settle(entry, 0.0)
        if seconds >= pauses.SHORTEST_RUN_SECONDS:
            self._pause = pauses.Pause(self._queue, members, seconds, self._clock(), self._pause)
        if self._queue:
            self._dispatch()

    def _charge(self, members: Batch, charges: list[float], rows: int, seconds: float) -> None:
        first = members[0].item
        self._context.meter.ran(first.caller, first.job.target, rows)
        for entry, charge in zip(members, charges, strict=True):
            if not entry.item.reply.done():
                entry.group = None  # if a merged run failed, its members try alone
            self._settle(entry, charge, seconds)

    def _settle(self, entry: QueueEntry[Request], seconds: float, run_seconds: float = 0.0) -> None:
        request = entry.item
        request.caller.tenant.device_seconds += seconds
        self._context.meter.charged(request.caller, request.job.target, seconds)
        self._queue.settle(entry, seconds, request.must_run, run_seconds)

    def interrupt_if_unwanted(self) -> None:
        for lane, submission in self._submissions.items():
            if self._worker is not None and not any(entry.item.must_run for entry in submission.runs[0]):
                self._worker.lanes[lane].interrupt()

    def _acquit(self) -> None:
        """A culprit explains the earlier deaths too, so they do not add up against one that was there each time."""
        for entry in self.policy.suspects:
            request = entry.item
            request.crashes = min(request.crashes, 1)
            if entry.waiting and self._context.quarantine.refusal(request.caller, request.job.target):
                request.clear_suspicion()
                if not request.must_run:
                    self._queue.remove(entry)

    def _watch(self) -> None:
        """Stop runs that take too long, and offer the short lane as a run turns out to be long."""
        worker, now = self._worker, self._clock()
        if worker is None or not self._submissions:
            self._watching = False
            return
        self._loop.call_later(_WATCH_SECONDS, self._watch)
        for lane, submission in self._submissions.items():
            watchdog.check(worker, lane, submission, now, self._context.limits.max_run_seconds)
        self._dispatch()


def _run_of(members: Batch) -> Run:
    run, bindings = batching.merge([entry.item.piece for entry in members]), members[0].item.bindings
    return run if bindings is None else bindings.attach(run)
