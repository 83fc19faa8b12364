"""Stops a device's batches that overrun or that nobody wants, and kills a worker that hangs or stays frozen."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable

from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.ipc.messages import MAIN, SHORT
from tensorpier_server.scheduler import faults
from tensorpier_server.scheduler.context import SchedulerContext
from tensorpier_server.scheduler.policy import LONG_SECONDS, BatchPolicy
from tensorpier_server.scheduler.requests import Batch
from tensorpier_server.spec.jobs import Timing

WATCH_SECONDS = 0.01
_INTERRUPT_GRACE_SECONDS = 1.0
# If the watchdog is this late, the server was frozen, and perhaps the worker with it.
_LONGEST_GAP_SECONDS = 0.1
# A worker that stays frozen for this long, with work to do, is replaced.
_FROZEN_SECONDS = 5.0
# Runs of one tenant that hold both lanes, and will not stop, cost the worker once another has waited this long.
_HELD_UP_SECONDS = 0.25
# How long a suspect whose caller has left is given to crash again.
_ABANDONED_RERUN_SECONDS = 2.0
# A batch may share the device, so it has overrun only when it is far past its prediction.
_OVERRUN_FACTOR = 8
_OVERRUN_SLACK_SECONDS = 0.1
_USUAL_OVERRUN_LIMIT_SECONDS = 1.0
_LEAST_OVERRUN_FACTOR = 3


class Watchdog:
    """Looks at one worker's batches every `WATCH_SECONDS`, for as long as any is in flight."""

    def __init__(
        self,
        in_flight: list[deque[Batch]],
        policy: BatchPolicy,
        context: SchedulerContext,
        dispatch: Callable[[], None],
    ) -> None:
        """`in_flight` has each lane's batches, which the device's scheduler adds and removes."""
        self.worker: WorkerProcess | None = None
        self._in_flight = in_flight
        self._policy = policy
        self._context = context
        self._clock = context.clock
        self._dispatch = dispatch
        self._loop = asyncio.get_running_loop()
        self._watched_at = math.inf  # while it runs: when it last looked
        self._frozen_for = 0.0  # the worker, until now
        self._lane_blocker: Batch | None = None  # for which the worker is being killed

    def batch_started(self, now: float) -> None:
        if self._watched_at == math.inf:
            self._watched_at = now
            self._loop.call_later(WATCH_SECONDS, self._watch)

    def worker_lost(self, now: float) -> list[Batch]:
        """Returns the batches that were `running`."""
        self.skip_own_freeze(now)
        running = self.running()
        if (blocker := self._lane_blocker) in running:
            self._charge_for_blocking(blocker, running, now)
        self.worker = self._lane_blocker = self._policy.overrun = None
        self._frozen_for = 0.0
        return running

    def worker_is_frozen(self) -> bool:
        return self.worker is not None and self._context.is_frozen(self.worker.pid)

    def running(self) -> list[Batch]:
        """The batches that may have begun: all those in flight on an accelerator, and each lane's oldest on a CPU."""
        most = None if self._policy.is_accelerator else 1
        return [batch for in_flight in self._in_flight for batch in itertools.islice(in_flight, most)]

    def interrupt_if_unwanted(self) -> None:
        for lane, in_flight in enumerate(self._in_flight):
            if in_flight and self.worker and not any(entry.item.must_run for entry in in_flight[0].entries):
                self._interrupt(self.worker, lane)

    def skip_own_freeze(self, now: float) -> None:
        """If the server itself has stood still since the last look, that time does not count against the batches."""
        if now - self._watched_at > _LONGEST_GAP_SECONDS:
            self._skip(self._watched_at + WATCH_SECONDS, now)
            self._watched_at = now - WATCH_SECONDS

    def _interrupt(self, worker: WorkerProcess, lane: int) -> None:
        batch = self._in_flight[lane][0]
        batch.unwanted_at = min(batch.unwanted_at, self._clock())
        worker.lanes[lane].interrupt()

    def _watch(self) -> None:
        """It also offers the short lane again, as a batch may have turned out to be long."""
        worker, now = self.worker, self._clock()
        if worker is None or not any(self._in_flight):
            self._watched_at, self._frozen_for = math.inf, 0.0
            return
        self._loop.call_later(WATCH_SECONDS, self._watch)
        self.skip_own_freeze(now)
        since, self._watched_at = self._watched_at, now
        if any(batch.started < since for batch in self.running()) and self.worker_is_frozen():
            self._skip(since, now)
            self._frozen_for += now - since
            if self._frozen_for > _FROZEN_SECONDS:
                worker.kill(ExitReason.KILLED, f"it was frozen for {_FROZEN_SECONDS:g} s")
            return
        self._frozen_for = 0.0
        for lane, in_flight in enumerate(self._in_flight):
            if not in_flight:
                continue
            batch = in_flight[0]
            batch.long = batch.long or now - batch.started >= LONG_SECONDS
            if batch.overdue_at is None:
                if self._must_stop(batch, now, is_in_the_way=lane == SHORT or len(in_flight) > 1):
                    self._interrupt(worker, lane)
            elif now - batch.overdue_at > _INTERRUPT_GRACE_SECONDS:
                worker.kill(ExitReason.HUNG, "a run would not stop")
        if short := self._in_flight[SHORT]:
            self._policy.overrun = short[0] if short[0].overran else None
            if self._blocks_others(short[0], now):
                self._lane_blocker = short[0]
                worker.kill(ExitReason.HUNG, "one tenant's runs held both lanes, and would not stop")
        self._dispatch()

    def _skip(self, since: float, now: float) -> None:
        for batch in itertools.chain(*self._in_flight):
            batch.skip(now - max(since, batch.started))

    def _blocks_others(self, short: Batch, now: float) -> bool:
        """Whether the short lane's run will not stop, and its tenant's other run is not about to end either."""
        if now - short.unwanted_at <= _INTERRUPT_GRACE_SECONDS or not self._in_flight[MAIN]:
            return False
        main = self._in_flight[MAIN][0]
        elapsed, (first, second) = now - main.started, (batch.entries[0].item for batch in (main, short))
        if elapsed <= _INTERRUPT_GRACE_SECONDS or abs(main.predicted - elapsed) < _INTERRUPT_GRACE_SECONDS / 2:
            return False
        holders, since = {first.principal, second.principal}, now - _HELD_UP_SECONDS
        return first.caller.tenant is second.caller.tenant and self._policy.is_held_up_by(holders, since)

    def _charge_for_blocking(self, blocker: Batch, running: list[Batch], now: float) -> None:
        """Both lanes' runs are done again if they are still wanted, but neither is taken for a short one any more."""
        for batch in running:
            elapsed = now - batch.started
            for request in (entry.item for entry in batch.entries):
                request.costs.distrust(request.part.size, max(2 * elapsed, batch.predicted), request.principal)
                request.lost_seconds += elapsed / len(running) / len(batch.entries)
        if len(blocker.entries) == 1 and blocker.overdue_at is None:
            self._context.count_offence(blocker.entries[0].item, proven=False)

    def _must_stop(self, batch: Batch, now: float, is_in_the_way: bool) -> bool:
        elapsed, first, limit = now - batch.started, batch.entries[0].item, self._context.limits.max_run_seconds
        if elapsed > limit:
            batch.overdue_at = now
            for request in {entry.item.caller: entry.item for entry in batch.entries}.values():
                faults.log_hang(request, limit)
            return True
        allowed = min(_OVERRUN_FACTOR * batch.predicted + _OVERRUN_SLACK_SECONDS, _USUAL_OVERRUN_LIMIT_SECONDS)
        if is_in_the_way and not batch.overran and elapsed > max(allowed, _LEAST_OVERRUN_FACTOR * batch.predicted):
            batch.overran, batch.unwanted_at = True, min(batch.unwanted_at, now)
            for request in (entry.item for entry in batch.entries):
                request.costs.distrust(request.part.size, elapsed, request.principal)
            return not first.runs_once
        if first.crashes and first.reply.done() and elapsed > _ABANDONED_RERUN_SECONDS:
            first.clear_suspicion()
            return True
        return False


def leave_out_freeze(batch: Batch, result: BatchResult, now: float) -> None:
    """A run that was far shorter than the freeze cannot have included it: it came before or after, or went on."""
    if result.device_seconds > max(batch.frozen_seconds / 2, elapsed := now - batch.started):
        part = elapsed / result.device_seconds
        result.device_seconds, result.timing = elapsed, Timing(*(seconds * part for seconds in result.timing))
