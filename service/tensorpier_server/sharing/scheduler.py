"""Feeds the worker from the fair queue, one batch at a time, and answers each request."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.diagnostics import explain
from tensorpier_server.runtime.worker_process import Outcome, WorkerProcess
from tensorpier_server.sharing import costs, merging
from tensorpier_server.sharing.fair_queue import FairQueue, Ticket
from tensorpier_server.targets import Caller, Job, Result, Urgency

# Tiny runs travel together, up to this much predicted time, to save round trips to the worker.
_BATCH_SECONDS = 0.001
_INTERRUPT_GRACE_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Request:
    job: Job
    reply: asyncio.Future[Result]
    arrived: float
    suspect: bool = False  # it was running when a worker died


_Members: TypeAlias = list[Ticket[_Request]]


@dataclass(slots=True)
class _Batch:
    runs: deque[_Members]  # those not yet answered; the first is running
    started: float = field(default_factory=time.perf_counter)
    overdue: bool = False


def _predict(request: _Request) -> float:
    return costs.predict(request.job)


def _fail(request: _Request, error: OdlaError) -> None:
    if not request.reply.done():
        request.reply.set_exception(error)


def timed_out(timeout: float) -> OdlaError:
    return Cause.TIMEOUT.error(f"the timeout of {round(timeout * 1e6)} microseconds ({timeout:g} s) ran out")


def _expire(request: _Request, timeout: float) -> None:
    _fail(request, timed_out(timeout))


class Scheduler:
    def __init__(self, max_queue: int, max_queue_bytes: int, max_run_seconds: float) -> None:
        self._queue: FairQueue[_Request] = FairQueue(max_queue, max_queue_bytes)
        self._max_run_seconds = max_run_seconds
        self._loop = asyncio.get_running_loop()
        self._worker: WorkerProcess | None = None
        self._batch: _Batch | None = None
        self._gathering: merging.Gathering | None = None
        self._gathering_timer: asyncio.TimerHandle | None = None
        self._unanswered: set[_Request] = set()
        self._watch()

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def run(self, job: Job, caller: Caller, urgency: Urgency) -> Result:
        """Queue the job and wait for its answer. Cancelling the wait drops the job."""
        request = _Request(job, self._loop.create_future(), time.perf_counter())
        ticket = self._queue.push(caller.client, request, job.size, urgency.priority, merging.group_of(job))
        timeout = urgency.timeout
        timer = None if timeout is None else self._loop.call_later(timeout, _expire, request, timeout)
        if self._batch is None:
            self._dispatch_unless_gathering()
        self._unanswered.add(request)
        try:
            return await request.reply
        except BaseException:
            self._abandon(ticket)
            raise
        finally:
            self._unanswered.remove(request)
            if timer is not None:
                timer.cancel()

    def fail_all(self, cause: Cause, message: str) -> None:
        for request in self._unanswered:
            _fail(request, cause.error(message))

    def worker_ready(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._dispatch()

    def worker_lost(self) -> None:
        """Rerun what was running, a request at a time. The culprit is the one that kills a worker again."""
        self._worker = None
        batch, self._batch = self._batch, None
        if batch is None:
            return
        tickets = batch.runs.popleft()
        self._take_back(batch)
        share = (time.perf_counter() - batch.started) / len(tickets)
        for ticket in tickets:
            request = ticket.item
            if batch.overdue and len(tickets) == 1:
                _fail(request, self._overdue_error(request.job))
            elif request.suspect:
                label = request.job.target.label
                _fail(request, Cause.WORKER_LOST.error(f"the worker died twice while running this request on {label}"))
            request.suspect = True
            ticket.group = None
            self._settle(ticket, share)

    def _abandon(self, ticket: Ticket[_Request]) -> None:
        if ticket.waiting:
            self._queue.remove(ticket)
        else:
            self._interrupt_if_unwanted()

    def _interrupt_if_unwanted(self) -> None:
        batch, worker = self._batch, self._worker
        if batch is not None and worker is not None and all(ticket.item.reply.done() for ticket in batch.runs[0]):
            worker.interrupt()

    def _dispatch_unless_gathering(self) -> None:
        gathering, waiting = self._gathering, len(self._queue)
        if gathering is not None and gathering.jobs > waiting == self._queue.count(gathering.group):
            wait = gathering.until - time.perf_counter()
            if wait > 0:
                self._gathering_timer = self._gathering_timer or self._loop.call_later(wait, self._dispatch)
                return
        self._dispatch()

    def _dispatch(self) -> None:
        self._gathering = None
        if self._gathering_timer is not None:
            self._gathering_timer.cancel()
            self._gathering_timer = None
        while self._worker is not None and self._batch is None and self._queue:
            runs = self._choose_runs()
            try:
                merged = [merging.merge([ticket.item.job for ticket in members]) for members in runs]
                self._worker.run(merged, self._finish)
            except (MemoryError, OSError) as failure:
                for members in runs:
                    for ticket in members:
                        _fail(ticket.item, explain(failure))
                        self._settle(ticket, 0.0)
            else:
                self._batch = _Batch(deque(runs))

    def _choose_runs(self) -> list[_Members]:
        runs: list[_Members] = []
        predicted = 0.0
        while predicted < _BATCH_SECONDS and (first := self._queue.pop(_predict)) is not None:
            members = [first, *self._companions(first)]
            runs.append(members)
            predicted += sum([ticket.charged for ticket in members])
        return runs

    def _companions(self, first: Ticket[_Request]) -> _Members:
        if first.group is None or not self._queue:
            return []
        room = merging.Room(first.item.job, self._queue.contended)
        return self._queue.pop_companions(first.group, room.seconds, lambda request: room.take(request.job))

    def _finish(self, outcome: Outcome) -> None:
        batch = self._batch
        if batch is None:  # given up at shutdown
            return
        members = batch.runs.popleft()
        jobs = [ticket.item.job for ticket in members]
        self._answer(members, jobs, outcome, batch)
        if not outcome.last:
            self._interrupt_if_unwanted()
            return
        self._batch = None
        self._take_back(batch)
        self._gathering = merging.gathering_after(jobs, outcome.timing.compute, len(self._queue), time.perf_counter())
        if self._queue:
            self._dispatch_unless_gathering()

    def _take_back(self, batch: _Batch) -> None:
        """Requeue the runs that the worker never started."""
        for members in batch.runs:
            for ticket in members:
                self._settle(ticket, 0.0)

    def _answer(self, members: _Members, jobs: list[Job], outcome: Outcome, batch: _Batch) -> None:
        answer, timing, _ = outcome
        target = jobs[0].target
        rows = sum([job.rows for job in jobs])
        seconds = sum(timing)
        if isinstance(answer, OdlaError):
            if len(members) == 1:
                _fail(members[0].item, self._overdue_error(jobs[0]) if batch.overdue else answer)
        elif (answers := merging.split(jobs, answer)) is None:
            log.warning("%s does not return one row for each row in, so its requests now run alone", target.label)
            target.merged_rows = 0
        else:
            costs.learn(target, sum([job.size for job in jobs]), len(jobs), seconds)
            if target.observer is not None:
                target.observer.ran(rows, timing)
            for ticket, outputs in zip(members, answers, strict=True):
                request = ticket.item
                if not request.reply.done():
                    request.reply.set_result(Result(outputs, batch.started - request.arrived, timing))
        for ticket in members:
            ticket.group = None  # if a merged run failed, its members try alone
            self._settle(ticket, seconds * ticket.item.job.rows / rows if rows else seconds)

    def _settle(self, ticket: Ticket[_Request], seconds: float) -> None:
        self._queue.settle(ticket, seconds, requeue=not ticket.item.reply.done())

    def _watch(self) -> None:
        """Interrupt a batch that runs too long, and kill the worker if that fails. One timer serves every batch."""
        batch, wait = self._batch, self._max_run_seconds
        if batch is not None and self._worker is not None:
            wait += batch.started - time.perf_counter()
            if batch.overdue:
                self._worker.kill()
            elif wait <= 0:
                batch.overdue = True
                self._worker.interrupt()
        self._loop.call_later(wait if wait > 0 else _INTERRUPT_GRACE_SECONDS, self._watch)

    def _overdue_error(self, job: Job) -> OdlaError:
        return Cause.TIMEOUT.error(
            f"{job.target.label} was stopped at the limit of {self._max_run_seconds:g} seconds (max_run_seconds)"
        )
