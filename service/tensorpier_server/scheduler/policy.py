"""What each lane runs next."""

import itertools
from collections.abc import Hashable, Set

from tensorpier_server.scheduler import batching, chunks
from tensorpier_server.scheduler.fair_queue import FairQueue, QueueEntry
from tensorpier_server.scheduler.mercy import StarvationGuard
from tensorpier_server.scheduler.overload import Overload
from tensorpier_server.scheduler.requests import Batch, Request, Submission

# Tiny runs travel together, up to this much predicted time, to save round trips to the worker.
BATCH_SECONDS = 0.001
# How far ahead of its turn a rival may go to share a run, at the least.
_LEAD_SECONDS = 0.005
# A target's very first job, if it is this large, starts with one row, to learn what the rest will take.
_PROBED_BYTES = 4096

# A run is long, and worth overtaking, from this length on.
LONG_SECONDS = 0.004
_SHORT_SECONDS = 0.05
_LONGEST_SHORT_SECONDS = 0.25
_LIGHTER_BY_RUNS = 2.5
# Beside a run that has lasted this long, and may be endless, the lane takes requests of up to this long.
_STUCK_SECONDS = 1.0
# The search for a short job is bounded, and no one tenant can use it up.
_HEADS_SEARCHED = 64
_CLIENTS_SEARCHED = 16
_DEPTH_SEARCHED = 8


class BatchPolicy:
    """Takes tickets for one device. It passes over those that are placed elsewhere, or whose runner is `absent`."""

    def __init__(self, queue: FairQueue[Request], overload: Overload, device_index: int) -> None:
        self.absent: Set[str] = frozenset()
        self.starvation_guard: StarvationGuard | None = None  # where there are several devices
        self._device_index = device_index
        self.suspects: Batch = []
        self._queue = queue
        self._overload = overload

    def suspect(self, entry: QueueEntry[Request]) -> None:
        """Suspects go before anyone's turn, the quickest first, so that none waits behind an endless one."""
        if entry not in self.suspects:
            self.suspects.append(entry)
        self.suspects.sort(key=lambda suspect: suspect.item.lost_seconds)

    def for_main_lane(self, now: float) -> list[Batch]:
        queue = self._queue
        runs: list[Batch] = []
        predicted = 0.0
        while queue and predicted < BATCH_SECONDS:
            out_of_turn = None if runs else self._out_of_turn(now)
            if (first := out_of_turn or self.next_in_turn()) is None:
                break
            if self._overload and out_of_turn is None:
                first = self._overload.instead_of(first, self._may_run)
            request = first.item
            seconds = request.predict()
            # A suspect travels alone, and a tiny run is not held back for a long one to be packed.
            if runs and (request.private_seconds or seconds > LONG_SECONDS):
                break
            runs.append(self._take_run(first, seconds, in_turn=out_of_turn is None))
            if self.starvation_guard is not None:
                self.starvation_guard.served(first)
                queue.taken_at(first, self._device_index)
            if request.private_seconds or request.writes:  # nothing may be stuck behind one that cannot make way
                break
            predicted += sum([entry.charged for entry in runs[-1]])
        return runs

    def for_short_lane(self, beside: Submission, now: float) -> list[Batch]:
        """A job that is far shorter than the run in progress, if it is no further ahead than that run's sender."""
        running = beside.runs[0]
        leader, elapsed = running[0], now - beside.started
        length = max(beside.predicted, elapsed)
        if elapsed < leader.item.private_seconds:
            return []
        for entry in running:
            self._queue.raise_charge(entry, (elapsed - beside.shared_seconds) / len(running))
        limit = max(min(length / 2, _SHORT_SECONDS), min(length / 8, _LONGEST_SHORT_SECONDS))
        stuck = elapsed > _STUCK_SECONDS
        if stuck:
            limit = max(limit, min(elapsed / 2, _STUCK_SECONDS))
        heads = self._queue.heads(_CLIENTS_SEARCHED, _DEPTH_SEARCHED if elapsed > batching.MERGED_SECONDS else 1)
        for line in itertools.islice(heads, _HEADS_SEARCHED):
            own, rival = line[0].rivals_with(leader)
            if not own.within(max(rival.virtual_time, own.rivals.now)):
                continue
            # More of what is being merged waits for the next merged run, unless its sender is much the lighter one.
            lighter = own.within(rival.virtual_time, -_LIGHTER_BY_RUNS * leader.charged)
            passed_over = None if stuck or lighter else leader.group
            runs = [_shortest_run(entry, stuck) for entry in line if self._may_overtake(entry, passed_over)]
            if runs and min(runs)[0] <= limit:
                seconds, _, rows, entry = min(runs)
                self._queue.take(entry, seconds, in_turn=False)
                _cut(entry, rows)
                return [[entry, *self._companions(entry, min(limit, batching.MERGED_SECONDS))]]
        return []

    def _may_overtake(self, entry: QueueEntry[Request], passed_over: Hashable) -> bool:
        if entry.item.main_lane_only or not self._may_run(entry):
            return False
        return entry.group is None or entry.group != passed_over

    def _may_run(self, entry: QueueEntry[Request]) -> bool:
        if entry.device_index not in (None, self._device_index):
            return False
        target, absent = entry.item.job.target, self.absent
        return not absent or (target.key not in absent and absent.isdisjoint(target.needs))

    def _out_of_turn(self, now: float) -> QueueEntry[Request] | None:
        if self.suspects:
            self.suspects = [entry for entry in self.suspects if entry.waiting and entry.item.deaths]
            if suspect := next(filter(self._may_run, self.suspects), None):
                return suspect
        overdue = self.starvation_guard and self.starvation_guard.overdue(self._queue.placed(self._device_index), now)
        return overdue if overdue and self._may_run(overdue) else None

    def next_in_turn(self) -> QueueEntry[Request] | None:
        queue = self._queue
        if self._may_run(first := queue.first()):
            return first
        if not queue.placed(None) and not queue.placed(self._device_index):
            return None
        return next(filter(self._may_run, queue.in_order()), None)

    def _take_run(self, first: QueueEntry[Request], seconds: float, in_turn: bool) -> Batch:
        request, job = first.item, first.item.job
        rows = left = request.rows_left
        if left > 1 and job.by_rows and job.target.max_batch_size:
            if seconds > chunks.SHORTEST_SLICED_SECONDS:
                rows = chunks.rows_to_run(job, left, seconds, self._queue.contended(first))
            elif not job.target.rates and job.size >= _PROBED_BYTES and self._queue.contended(first):
                rows = 1
        self._queue.take(first, seconds * rows / left, in_turn)
        _cut(first, rows)
        if first.group is None or not self._queue:
            return [first]
        return [first, *self._companions(first, batching.longest_run(seconds, self._queue.contended(first)))]

    def _companions(self, first: QueueEntry[Request], seconds: float) -> Batch:
        if first.group is None:
            return []
        room = batching.Room(first.item.job, self._overload.longest_run(first, seconds))
        lead = max(first.charged, _LEAD_SECONDS)
        return self._queue.take_companions(first, lead, lambda request: room.take(request.job), self._overload.in_time)


def _shortest_run(
    entry: QueueEntry[Request], may_slice: bool
) -> tuple[float, tuple[int, int], int, QueueEntry[Request]]:
    """Its predicted time and its rows, in a form that sorts by the first."""
    request, job = entry.item, entry.item.job
    seconds = request.predict()
    rows = left = request.rows_left
    if may_slice and job.by_rows and job.target.max_batch_size:
        rows = chunks.rows_to_run(job, left, seconds, contended=True)
    return seconds * rows / left, entry.order, rows, entry


def _cut(entry: QueueEntry[Request], rows: int) -> None:
    request = entry.item
    if request.chunks is None and rows < request.job.rows:
        request.chunks, entry.group = chunks.Chunks(), None
    if request.chunks is not None:
        request.piece = chunks.cut(request.job, request.chunks.rows, rows)
