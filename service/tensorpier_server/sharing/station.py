"""Feeds one worker's two lanes from the fair queue, and carries requests over its deaths."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.diagnostics import explain
from tensorpier_server.runtime.deaths import Death, Manner
from tensorpier_server.runtime.lane import LANES, MAIN, SHORT, Outcome, Run
from tensorpier_server.runtime.worker_process import WorkerProcess
from tensorpier_server.sharing import answering, blame, choosing, merging, pauses, watching
from tensorpier_server.sharing.fair_queue import FairQueue, Ticket
from tensorpier_server.sharing.overload import Overload
from tensorpier_server.sharing.quarantine import HANG_WEIGHT, UNPROVEN_WEIGHT, Quarantine
from tensorpier_server.sharing.requests import Batch, Limits, Members, Meter, Request

_WATCH_SECONDS = 0.01


class Office(Protocol):
    """What every station answers to."""

    limits: Limits
    quarantine: Quarantine
    meter: Meter
    clock: Callable[[], float]

    def count_offence(self, culprit: Request, weight: float = 1.0) -> None: ...


class Station:
    def __init__(
        self, place: int, queue: FairQueue[Request], overload: Overload, office: Office, dispatch: Callable[[], None]
    ) -> None:
        """`dispatch` offers the queue to every station that shares it."""
        self.place = place
        self.device_seconds = 0.0
        self.chooser = choosing.Chooser(queue, overload, place)
        self._queue = queue
        self._office = office
        self._clock = office.clock
        self._dispatch = dispatch
        self._loop = asyncio.get_running_loop()
        self._worker: WorkerProcess | None = None
        self._batches: dict[int, Batch] = {}  # by lane
        self._on_outcome = [partial(self._finish, lane) for lane in LANES]
        self._pause: pauses.Pause | None = None
        self._pause_timer: asyncio.TimerHandle | None = None
        self._watching = False
        self._culprits: Members = []  # to be charged once it is known how long the restart took
        self._lost_at = 0.0

    def notice(self, arrival: Ticket[Request]) -> None:
        if self._pause is not None:
            self._pause.notice(arrival)

    def fail_waiting(self, cause: Cause, message: str, all_of_them: bool) -> None:
        """Otherwise only those that no other station can run."""
        for ticket in self._queue.in_order() if all_of_them else self._queue.placed(self.place):
            ticket.item.fail(cause.error(message))

    # What the supervisor calls

    def worker_ready(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self.chooser.absent = worker.restoring
        while self._culprits:
            ticket = self._culprits.pop()
            self._settle(ticket, ticket.item.lost_seconds + self._clock() - self._lost_at)
        self._dispatch()

    def runner_restored(self) -> None:
        self._dispatch()

    def holds_back(self, key: str, crashes: int) -> bool:
        waiting = [ticket for ticket in self.chooser.suspects if ticket.waiting]
        running = [ticket for batch in self._batches.values() for ticket in batch.runs[0]]
        targets = [ticket.item.job.target for ticket in waiting + running if ticket.item.crashes >= crashes]
        return bool(targets) and not any(key == target.key or key in target.needs for target in targets)

    def worker_lost(self, death: Death) -> bool:
        """Requeue what was in flight, all but a culprit. Returns whether there was one."""
        self._worker, self._lost_at = None, self._clock()
        batches, self._batches = list(self._batches.values()), {}
        culprits = blame.judge(batches, death, self._lost_at, self._office.limits.max_run_seconds)
        lone_crash = len(batches) == 1 and death.manner is Manner.CRASHED and not death.during_load
        for ticket in itertools.chain.from_iterable(members for batch in batches for members in batch.runs):
            if ticket.item in culprits:
                self._culprits.append(ticket)
                continue
            if blame.excuse_unless_it_may_rerun(ticket.item, death) and lone_crash:
                self._office.count_offence(ticket.item, UNPROVEN_WEIGHT)
            if ticket.item.deaths:
                # If it is the cause, it should not bring a second device down too.
                ticket.group, ticket.place = None, self.place
                self.chooser.suspect(ticket)
            # Its account is spared the lost time. Its turn is not, or those who ran beside it would have to sit out.
            self._queue.settle(ticket, min(ticket.charged, ticket.item.lost_seconds), ticket.item.must_run)
        for culprit in culprits:
            culprit.close_case()
            self._office.count_offence(culprit)
        if culprits:
            self._acquit()
        self._dispatch()
        return bool(culprits)

    # Starting runs

    def send_if_idle(self, request: Request) -> bool:
        """With no choice to make, the worker can start while the queue does its sums. Then call `was_sent`."""
        job, worker = request.job, self._worker
        if worker is None or self._batches or self._queue or self._pause or self.chooser.absent:
            return False
        if request.ties is not None or (job.by_rows and job.rows > 1):
            return False
        worker.lanes[MAIN].run([merging.merge([job])], self._on_outcome[MAIN])
        return True

    def was_sent(self, ticket: Ticket[Request]) -> None:
        self._queue.take(ticket, ticket.item.predict())
        self._note_start(MAIN, [[ticket]])

    def fill_main_lane(self) -> None:
        while self._worker is not None and self._queue and MAIN not in self._batches:
            # A short run is about to end, and should not be slowed now. Then the next choice is a free one.
            if ((short := self._batches.get(SHORT)) is not None and not short.overran) or self._pausing():
                return
            if not (runs := self.chooser.for_main_lane(self._clock())):
                return
            self._start(self._worker, MAIN, runs)

    def fill_short_lane(self) -> None:
        while self._worker is not None and self._queue and SHORT not in self._batches:
            main = self._batches.get(MAIN)
            if main is None or not main.long or not self._office.limits.short_lane:
                return
            if not (runs := self.chooser.for_short_lane(main, self._clock())):
                return
            self._start(self._worker, SHORT, runs)

    def _pausing(self) -> bool:
        if self._pause is None or (next_up := self.chooser.next_in_turn()) is None:
            return False
        if self._pause_timer is not None:
            self._pause_timer.cancel()
        wait = self._pause.ends(next_up) - self._clock()
        if wait > pauses.SHORTEST_RUN_SECONDS / 2:
            self._pause_timer = self._loop.call_later(wait, self._dispatch)
            return True
        self._pause = None
        return False

    def _start(self, worker: WorkerProcess, lane: int, runs: list[Members]) -> None:
        try:
            worker.lanes[lane].run(list(map(_run_of, runs)), self._on_outcome[lane])
        except Exception as failure:
            for ticket in itertools.chain.from_iterable(runs):
                ticket.item.fail(explain(failure))
                ticket.item.close_case()
                self._settle(ticket, 0.0)
            return
        self._note_start(lane, runs)

    def _note_start(self, lane: int, runs: list[Members]) -> None:
        predicted, now = 0.0, self._clock()
        for ticket in itertools.chain.from_iterable(runs):
            predicted += ticket.charged
            ticket.item.started_at = now
        self._batches[lane] = Batch(deque(runs), predicted, now, predicted >= choosing.LONG_SECONDS)
        if not self._watching:
            self._watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)

    # Ending them

    def _finish(self, lane: int, outcome: Outcome) -> None:
        batch = self._batches.get(lane)
        if batch is None:  # given up at shutdown
            return
        members, seconds = batch.runs.popleft(), outcome.device_seconds
        if (other := self._batches.get(MAIN + SHORT - lane)) is not None:
            other.shared_seconds += min(seconds, (self._clock() - other.started) / 2)
        self.device_seconds += seconds
        first = members[0].item
        if outcome.held is not None and first.ties is not None:
            first.ties.ran(self.place, outcome.held)
        requests, charges, rows, size = [], [], 0, 0
        for ticket in members:
            requests.append(request := ticket.item)
            rows += request.piece.rows
            size += request.piece.size
        for request in requests:
            charges.append(seconds * request.piece.size / size if size else seconds)
            request.device_seconds += charges[-1]
        answering.answer(requests, rows, size, outcome, batch, self._office.limits)
        # Not for callers without a key, where the innocent may share a name with the one that hangs.
        hung = batch.overdue_at is not None and len(members) == 1 and isinstance(outcome.answer, OdlaError)
        if hung and first.caller.tenant.keyed:
            self._office.count_offence(first, HANG_WEIGHT)
        if seconds < pauses.SHORTEST_RUN_SECONDS and len(members) == 1 and not (self._queue or first.must_run):
            # No turn depends on this charge, so the reply need not wait for it.
            self._loop.call_soon(self._charge, members, charges, rows, seconds)
        else:
            self._charge(members, charges, rows, seconds)
        if not outcome.last:
            batch.started = self._clock()
            self.interrupt_if_unwanted()
            return
        del self._batches[lane]
        for unstarted in batch.runs:
            for ticket in unstarted:
                self._settle(ticket, 0.0)
        if seconds >= pauses.SHORTEST_RUN_SECONDS:
            self._pause = pauses.Pause(self._queue, members, seconds, self._clock(), self._pause)
        if self._queue:
            self._dispatch()

    def _charge(self, members: Members, charges: list[float], rows: int, seconds: float) -> None:
        first = members[0].item
        self._office.meter.ran(first.caller, first.job.target, rows)
        for ticket, charge in zip(members, charges, strict=True):
            if not ticket.item.reply.done():
                ticket.group = None  # if a merged run failed, its members try alone
            self._settle(ticket, charge, seconds)

    def _settle(self, ticket: Ticket[Request], seconds: float, run_seconds: float = 0.0) -> None:
        request = ticket.item
        request.caller.tenant.device_seconds += seconds
        self._office.meter.charged(request.caller, request.job.target, seconds)
        self._queue.settle(ticket, seconds, request.must_run, run_seconds)

    def interrupt_if_unwanted(self) -> None:
        for lane, batch in self._batches.items():
            if self._worker is not None and not any(ticket.item.must_run for ticket in batch.runs[0]):
                self._worker.lanes[lane].interrupt()

    def _acquit(self) -> None:
        """A culprit explains the earlier deaths too, so they do not add up against one that was there each time."""
        for ticket in self.chooser.suspects:
            request = ticket.item
            request.crashes = min(request.crashes, 1)
            if ticket.waiting and self._office.quarantine.refusal(request.caller, request.job.target):
                request.close_case()
                if not request.must_run:
                    self._queue.remove(ticket)

    def _watch(self) -> None:
        """Stop runs that take too long, and offer the short lane as a run turns out to be long."""
        worker, now = self._worker, self._clock()
        if worker is None or not self._batches:
            self._watching = False
            return
        self._loop.call_later(_WATCH_SECONDS, self._watch)
        for lane, batch in self._batches.items():
            watching.check(worker, lane, batch, now, self._office.limits.max_run_seconds)
        self._dispatch()


def _run_of(members: Members) -> Run:
    run, ties = merging.merge([ticket.item.piece for ticket in members]), members[0].item.ties
    return run if ties is None else ties.dress(run)
