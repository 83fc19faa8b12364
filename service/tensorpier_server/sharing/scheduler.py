"""Feeds the worker's two lanes from the fair queue, and carries requests over its deaths."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.diagnostics import explain
from tensorpier_server.runtime.deaths import Death
from tensorpier_server.runtime.lane import MAIN, SHORT, Outcome
from tensorpier_server.runtime.worker_process import WorkerProcess
from tensorpier_server.sharing import answering, blame, choosing, merging, pauses, watching
from tensorpier_server.sharing.fair_queue import FairQueue, Ticket
from tensorpier_server.sharing.quarantine import HANG_WEIGHT, Quarantine
from tensorpier_server.sharing.requests import Batch, Members, Request, timed_out
from tensorpier_server.sharing.slicing import Slices
from tensorpier_server.targets import Job, Result, Urgency
from tensorpier_server.tenants.tenant import Caller, Tenant

_WATCH_SECONDS = 0.01
_JOINED_ON_LOOP_BYTES = 4 * 1024 * 1024


class Limits(NamedTuple):
    max_run_seconds: float
    max_result_bytes: int
    quarantine_seconds: float
    short_lane: bool


class Scheduler:
    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self.limits = limits
        self.quarantine = Quarantine(clock)
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._queue: FairQueue[Request] = FairQueue(clock)
        self._chooser = choosing.Chooser(self._queue)
        self._unanswered: set[Request] = set()
        self._worker: WorkerProcess | None = None
        self._batches: dict[int, Batch] = {}  # by lane
        self._pause: pauses.Pause | None = None
        self._pause_timer: asyncio.TimerHandle | None = None
        self._watching = False
        self._culprits: Members = []  # to be charged once it is known how long the restart took
        self._lost_at = 0.0

    def queued(self, tenant: Tenant | None = None) -> int:
        return len(self._queue) if tenant is None else self._queue.waiting_for(tenant)

    async def run(self, job: Job, caller: Caller, urgency: Urgency, resident_bytes: int = 0) -> Result:
        """Queue the job and wait for its answer. Cancelling the wait drops the job."""
        if self.quarantine and (refusal := self.quarantine.refusal(caller, job.target)):
            raise refusal
        arrived = self._clock() - urgency.waited
        request = Request(job, job, caller, caller.party, self._loop.create_future())
        carried = max(0, job.size - resident_bytes)
        ticket = self._queue.push(caller, request, carried, urgency.priority, merging.group_of(job))
        timer = None
        if (timeout := urgency.timeout) is not None:
            timer = self._loop.call_later(timeout - urgency.waited, lambda: request.fail(timed_out(timeout)))
        if self._pause is not None:
            self._pause.notice(ticket)
        self._dispatch()
        self._unanswered.add(request)
        try:
            outputs = await request.reply
        except BaseException:
            self._abandon(ticket)
            raise
        finally:
            self._unanswered.remove(request)
            if timer is not None:
                timer.cancel()
        waited = max(0.0, self._clock() - arrived - sum(request.timing))
        caller.tenant.queue_seconds += waited
        if isinstance(outputs, Slices):
            outputs = outputs.join() if outputs.size < _JOINED_ON_LOOP_BYTES else await asyncio.to_thread(outputs.join)
        return Result(outputs, waited, request.device_seconds, request.timing)

    def fail_all(self, cause: Cause, message: str) -> None:
        for request in self._unanswered:
            request.fail(cause.error(message))

    # What the supervisor calls

    def worker_ready(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._chooser.absent = worker.restoring
        while self._culprits:
            ticket = self._culprits.pop()
            self._settle(ticket, ticket.item.lost_seconds + self._clock() - self._lost_at)
        self.runner_restored()

    def runner_restored(self) -> None:
        while self._chooser.parked:
            self._settle(self._chooser.parked.pop(), 0.0)
        self._dispatch()

    def worker_lost(self, death: Death) -> bool:
        """Requeue what was in flight, all but a culprit. Returns whether there was one."""
        self._worker, self._lost_at = None, self._clock()
        batches, self._batches = list(self._batches.values()), {}
        culprits = blame.judge(batches, death, self._lost_at, self.limits.max_run_seconds)
        for ticket in itertools.chain.from_iterable(members for batch in batches for members in batch.runs):
            if ticket.item in culprits:
                self._culprits.append(ticket)
                continue
            if ticket.item.deaths:
                ticket.group = None
                self._chooser.suspect(ticket)
            # Its account is spared the lost time. Its turn is not, or those who ran beside it would have to sit out.
            self._queue.settle(ticket, min(ticket.charged, ticket.item.lost_seconds), ticket.item.must_run)
        for culprit in culprits:
            culprit.close_case()
            self._count_offence(culprit)
        if culprits:
            self._acquit()
        return bool(culprits)

    # Starting runs

    def _dispatch(self) -> None:
        while self._worker is not None and self._queue:
            main, short = self._batches.get(MAIN), self._batches.get(SHORT)
            if main is None:
                # A short run is about to end, and should not be slowed now. Then the next choice is a free one.
                if (short is not None and not short.overran) or self._pausing():
                    return
                lane, runs = MAIN, self._chooser.for_main_lane()
            elif main.long and short is None and self.limits.short_lane:
                lane, runs = SHORT, self._chooser.for_short_lane(main, self._clock())
            else:
                return
            if not runs:
                return
            self._start(self._worker, lane, runs)

    def _pausing(self) -> bool:
        if self._pause is None:
            return False
        if self._pause_timer is not None:
            self._pause_timer.cancel()
        wait = self._pause.ends() - self._clock()
        if wait > pauses.SHORTEST_RUN_SECONDS / 2:
            self._pause_timer = self._loop.call_later(wait, self._dispatch)
            return True
        self._pause = None
        return False

    def _start(self, worker: WorkerProcess, lane: int, runs: list[Members]) -> None:
        try:
            merged = [merging.merge([ticket.item.piece for ticket in members]) for members in runs]
            worker.lanes[lane].run(merged, partial(self._finish, lane))
        except Exception as failure:
            for ticket in itertools.chain.from_iterable(runs):
                ticket.item.fail(explain(failure))
                ticket.item.close_case()
                self._settle(ticket, 0.0)
            return
        predicted = sum([ticket.charged for members in runs for ticket in members])
        self._batches[lane] = Batch(deque(runs), predicted, self._clock(), predicted >= choosing.LONG_SECONDS)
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
        requests = [ticket.item for ticket in members]
        size = sum([request.piece.size for request in requests])
        charges = [seconds * request.piece.size / size if size else seconds for request in requests]
        for request, charge in zip(requests, charges, strict=True):
            request.device_seconds += charge
        answering.answer(requests, outcome, batch, self.limits.max_run_seconds, self.limits.max_result_bytes)
        # Not for callers without a key, where the innocent may share a name with the one that hangs.
        hung = batch.overdue_at is not None and len(members) == 1 and isinstance(outcome.answer, OdlaError)
        if hung and requests[0].caller.tenant.keyed:
            self._count_offence(requests[0], HANG_WEIGHT)
        for ticket, charge in zip(members, charges, strict=True):
            if not ticket.item.reply.done():
                ticket.group = None  # if a merged run failed, its members try alone
            self._settle(ticket, charge, seconds)
        if not outcome.last:
            batch.started = self._clock()
            self._interrupt_if_unwanted()
            return
        del self._batches[lane]
        for ticket in itertools.chain.from_iterable(batch.runs):  # the worker never started these
            self._settle(ticket, 0.0)
        if seconds >= pauses.SHORTEST_RUN_SECONDS:
            self._pause = pauses.Pause(self._queue, members, seconds, self._clock(), self._pause)
        self._dispatch()

    def _settle(self, ticket: Ticket[Request], seconds: float, run_seconds: float = 0.0) -> None:
        request = ticket.item
        request.caller.tenant.device_seconds += seconds
        self._queue.settle(ticket, seconds, request.must_run, run_seconds)

    def _abandon(self, ticket: Ticket[Request]) -> None:
        if not ticket.waiting:
            self._interrupt_if_unwanted()
        elif not ticket.item.must_run:
            self._queue.remove(ticket)

    def _interrupt_if_unwanted(self) -> None:
        for lane, batch in self._batches.items():
            if self._worker is not None and not any(ticket.item.must_run for ticket in batch.runs[0]):
                self._worker.lanes[lane].interrupt()

    def _count_offence(self, culprit: Request, weight: float = 1.0) -> None:
        self.quarantine.record(culprit.caller, culprit.job.target, self.limits.quarantine_seconds, weight)
        for request in self._unanswered:
            if refusal := self.quarantine.refusal(request.caller, request.job.target):
                request.fail(refusal)

    def _acquit(self) -> None:
        """A culprit explains the earlier deaths too, so they do not add up against one that was there each time."""
        for ticket in self._chooser.suspects:
            request = ticket.item
            request.crashes = min(request.crashes, 1)
            if ticket.waiting and self.quarantine.refusal(request.caller, request.job.target):
                request.close_case()
                self._abandon(ticket)

    def _watch(self) -> None:
        """Stop runs that take too long, and offer the short lane as a run turns out to be long."""
        worker, now = self._worker, self._clock()
        if worker is None or not self._batches:
            self._watching = False
            return
        self._loop.call_later(_WATCH_SECONDS, self._watch)
        for lane, batch in self._batches.items():
            watching.check(worker, lane, batch, now, self.limits.max_run_seconds)
        self._dispatch()
