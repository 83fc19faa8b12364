"""What each lane of a device runs next."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set

from tensorpier_server.scheduler import batching, overload, steps
from tensorpier_server.scheduler.batching import BATCH_SECONDS
from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.requests import TINY_SECONDS, Batch, Entry, Request, has_rivals

# How far ahead of its turn a rival may go to share a batch, at the least.
_LEAD_SECONDS = 0.005
# A target's very first job, if it is this large, starts with one row, to learn what the rest will take.
_PROBED_BYTES = 4096
# A batch is long, and worth overtaking, from this length on.
LONG_SECONDS = 0.004
# A short batch takes at most half of the long one and this long, or else an eighth of it and the longest.
_SHORT_SECONDS = 0.05
_LONGEST_SHORT_SECONDS = 0.25
# A sender has used far less time than a running one if it is behind by this many of that one's requests.
_LIGHTER_BY_RUNS = 2.5
# Beside a batch that has lasted this long, and may be endless, the short lane takes requests of up to this long.
_STUCK_SECONDS = 1.0
# A run that goes on for this long after it was told to stop cannot be interrupted.
_STOP_SECONDS = 0.1
# The search for a short job is bounded, and no one tenant can use it up.
_HEADS_SEARCHED = 64
_CLIENTS_SEARCHED = 16
_DEPTH_SEARCHED = 8
# So is the search through one client's requests for those of a length that is worth padding.
_LENGTHS_SEARCHED = 256
# A client that has waited this long for one device runs out of turn, in at most this part of that device's time.
_STARVED_SECONDS = 0.5
_STARVED_SHARE = 0.1


class BatchPolicy:
    """Takes one device's batches from the fair queue. It passes over requests for other devices or `absent` runners."""

    def __init__(
        self,
        queue: FairQueue[Request],
        device_index: int,
        one_of_several: bool,
        clock: Callable[[], float],
        in_flight: Callable[[], Iterable[Batch]],
    ) -> None:
        self.is_accelerator = False
        self.workers = 0  # that the device has had
        self._in_flight = in_flight
        self.absent: Set[str] = frozenset()
        self.suspects: list[Entry] = []
        self.overrun: Batch | None = None  # in the short lane, where it may stay
        self._queue = queue
        self._clock = clock
        self._device_index = device_index
        self._starvation_guard = _StarvationGuard() if one_of_several else None

    def suspect(self, entry: Entry) -> None:
        """Requests that saw a worker die go before anyone's turn, the quickest first."""
        if entry not in self.suspects:
            self.suspects.append(entry)
        self.suspects.sort(key=lambda suspect: suspect.item.lost_seconds)

    def next_in_turn(self) -> Entry | None:
        queue = self._queue
        if self._may_run(first := queue.first()):
            return first
        if not queue.placed(None) and not queue.placed(self._device_index):
            return None
        return next(filter(self._may_run, queue.in_order()), None)

    def for_main_lane(self, now: float, busy: bool) -> list[list[Entry]]:
        """One batch, or several tiny ones, which travel together to save round trips.

        While the device is `busy` with another batch, a request that needs it to itself waits, and so do the rest.
        """
        queue, predicted = self._queue, 0.0
        batches: list[list[Entry]] = []
        while queue and predicted < TINY_SECONDS:
            out_of_turn = None if batches else self._out_of_turn(now)
            if (first := out_of_turn or self.next_in_turn()) is None:
                break
            if out_of_turn is None and now < first.client.overloaded_until:
                first = overload.likely_in_time(first, now, self._may_run)
            if batches and queue.is_owed_a_turn(batches[-1][0], first):
                break
            request = first.item
            seconds = request.predict()
            # A suspect runs alone, and a tiny batch is not held back for a long one to be packed.
            is_exclusive = request.exclusive_seconds or request.is_turn
            if ((batches or busy) and is_exclusive) or (batches and seconds > LONG_SECONDS):
                break
            batches.append(self._take_batch(first, seconds, now, in_turn=out_of_turn is None))
            if self._starvation_guard is not None:
                self._starvation_guard.served(first)
                queue.taken_at(first, self._device_index)
            if is_exclusive or request.runs_once or request.decoding:  # nothing may wait behind one that won't make way
                break
            predicted += sum([entry.charged for entry in batches[-1]])
        return batches

    def for_short_lane(self, beside: Batch, now: float) -> list[list[Entry]]:
        """A batch that is far shorter than the one in progress, if its sender is no further ahead than that one's."""
        leader, elapsed = beside.entries[0], now - beside.started
        length = max(beside.predicted, elapsed)
        if elapsed < leader.item.exclusive_seconds:
            return []
        for entry in beside.entries:
            self._queue.raise_charge(entry, (elapsed - beside.shared_seconds) / len(beside.entries))
        limit = max(min(length / 2, _SHORT_SECONDS), min(length / 8, _LONGEST_SHORT_SECONDS))
        stuck = elapsed > _STUCK_SECONDS
        if stuck:
            limit = max(limit, min(elapsed / 2, _STUCK_SECONDS))
        heads = self._queue.heads(_CLIENTS_SEARCHED, _DEPTH_SEARCHED if elapsed > BATCH_SECONDS else 1)
        for line in itertools.islice(heads, _HEADS_SEARCHED):
            own, rival = line[0].rivals_with(leader)
            if not own.within(max(rival.virtual_time, own.rivals.now)):
                continue
            runs = [_shortest_run(entry, stuck) for entry in line if self.may_overtake(entry, beside, now)]
            if runs and min(runs)[0] <= limit:
                seconds, _, rows, entry = min(runs)
                self._queue.take(entry, seconds, in_turn=False)
                if entry.item.decoding is not None:
                    return [steps.take(self._queue, entry, self.workers, self.is_accelerator, limit)]
                _cut(entry, rows)
                return [[entry, *self._companions(entry, min(limit, BATCH_SECONDS), now, may_explore=False)]]
        return []

    def may_overtake(self, entry: Entry, running: Batch, now: float) -> bool:
        """Whether it may take the short lane beside the running batch.

        A request of that batch's group waits to join the next one instead, unless its sender has used far less time.
        """
        leader = running.entries[0]
        if entry.group is not None and entry.group == leader.group and now - running.started <= _STUCK_SECONDS:
            own, rival = entry.rivals_with(leader)
            if not own.within(rival.virtual_time, -max(_LIGHTER_BY_RUNS * leader.charged, running.predicted / 2)):
                return False
        if entry.item.main_lane_only or entry.item.is_turn:
            return False
        return self._may_run(entry) and self._is_safe_beside(entry, running, now)

    def is_held_up_by(self, holders: Collection[Hashable], since: float) -> bool:
        """Whether a request of some other principal than these, which could run here, has waited since then."""
        heads = itertools.islice(self._queue.heads(_CLIENTS_SEARCHED, 1), _HEADS_SEARCHED)
        return any(
            entry.item.principal not in holders and entry.item.context.arrived <= since and self._may_run(entry)
            for (entry,) in heads
        )

    def _is_safe_beside(self, entry: Entry, running: Batch, now: float) -> bool:
        """Whether it may have the other lane. If neither run can be interrupted, nobody is served until one ends."""
        request, leader = entry.item, running.entries[0].item
        job, is_same_target = request.job, request.job.target is leader.job.target
        # The cost of a smaller input says little about a larger one's.
        is_known = request.costs.has_run_at_least(job.size // job.rows if request.may_chunk else job.size)
        is_as_large = is_same_target and not request.may_chunk and 2 * job.size > running.size
        if request.principal != leader.principal:
            return is_known or not (is_as_large and job.size >= _PROBED_BYTES)
        is_contended = has_rivals(entry, now)
        if now - running.unwanted_at > _STOP_SECONDS and (is_contended or is_as_large):
            return False
        return is_known or not (is_contended or job.size >= _PROBED_BYTES)

    def _may_run(self, entry: Entry) -> bool:
        if entry.device_index not in (None, self._device_index):
            return False
        if self.overrun is not None and not self._is_safe_beside(entry, self.overrun, self._clock()):
            return False
        if (own := entry.item.decoding) is not None:  # a page that one step has given up may be another's in the next
            for batch in self._in_flight():
                if (other := batch.entries[0].item.decoding) is not None and other.admission is own.admission:
                    return False
        target, absent = entry.item.job.target, self.absent
        return not absent or (target.key not in absent and absent.isdisjoint(target.needs))

    def _out_of_turn(self, now: float) -> Entry | None:
        if self.suspects:
            self.suspects = [entry for entry in self.suspects if entry.waiting and entry.item.deaths]
            if suspect := next(filter(self._may_run, self.suspects), None):
                return suspect
        if self._starvation_guard is None:
            return None
        starved = self._starvation_guard.starved(self._queue, self._device_index, now)
        return starved if starved and self._may_run(starved) else None

    def _take_batch(self, first: Entry, seconds: float, now: float, in_turn: bool) -> list[Entry]:
        request, job, queue = first.item, first.item.job, self._queue
        if request.decoding is not None:
            queue.take(first, seconds, in_turn)
            return steps.take(queue, first, self.workers, self.is_accelerator, math.inf)
        rows = left = request.rows_left
        if left > 1 and request.may_chunk:
            if seconds > batching.SHORTEST_CHUNKED_SECONDS:
                rows = batching.rows_of_a_chunk(job, request.costs, left, seconds, queue.contended(first))
            elif not request.costs.known and job.size >= _PROBED_BYTES and queue.contended(first):
                rows = 1
        queue.take(first, seconds * rows / left, in_turn)
        _cut(first, rows)
        if first.group is None or not queue:
            return [first]
        limit = batching.time_for_a_batch(request.costs, seconds, queue.contended(first))
        return [first, *self._companions(first, limit, now, may_explore=True)]

    def _companions(self, first: Entry, seconds: float, now: float, may_explore: bool) -> list[Entry]:
        if first.group is None:
            return []
        if now < first.client.overloaded_until:
            seconds, may_explore = min(seconds, overload.longest_batch(first)), False
        job = first.item.job
        budget, most = batching.BatchBudget(job, first.item.costs, seconds, may_explore), job.target.max_batch_size

        def eligible(waiting: Collection[Entry]) -> Iterator[Entry]:
            line = list(waiting)
            entries = iter(line)
            if now < line[0].client.overloaded_until:
                entries = overload.in_time(line, first, now)
            if job.length:
                searched = itertools.islice(entries, most + _LENGTHS_SEARCHED)
                entries = (entry for entry in searched if budget.is_worth_padding(entry.item.job))
            return entries

        # The half of a failed batch has had its turns already.
        lead = math.inf if first.item.was_in_failed_batch else max(first.charged, _LEAD_SECONDS)
        return self._queue.take_companions(first, lead, lambda each: budget.take(each.job), most - job.rows, eligible)


class _StarvationGuard:
    """Keeps a request that only one of several devices can run from waiting for ever.

    Virtual time counts every device. So a tenant that has the other devices to itself is always ahead of one that keeps
    this device busy, and by its turn alone would never be served here.
    """

    def __init__(self) -> None:
        self._unserved_clients: set[Hashable] = set()
        self._due_at = -math.inf

    def served(self, entry: Entry) -> None:
        self._unserved_clients.discard(entry.client)

    def starved(self, queue: FairQueue[Request], device_index: int, now: float) -> Entry | None:
        """An entry whose client has waited for this device, and had nothing of it, since the last look."""
        if now < self._due_at:
            return None
        placed = queue.placed(device_index)
        entry = next((each for each in placed if each.client in self._unserved_clients), None)
        self._unserved_clients = {each.client for each in placed}
        self._due_at = now + max(_STARVED_SECONDS, entry.item.predict() / _STARVED_SHARE if entry else 0.0)
        return entry


def _shortest_run(entry: Entry, may_chunk: bool) -> tuple[float, tuple[int, int], int, Entry]:
    """Its predicted time and its rows, in a form that sorts by the first."""
    request, job = entry.item, entry.item.job
    seconds = request.predict()
    rows = left = request.rows_left
    if may_chunk and request.may_chunk:
        rows = batching.rows_of_a_chunk(job, request.costs, left, seconds, contended=True)
    return seconds * rows / left, entry.order, rows, entry


def _cut(entry: Entry, rows: int) -> None:
    request = entry.item
    if request.chunks is None and rows < request.job.rows:
        request.chunks, entry.group = batching.Chunks(), None
    if request.chunks is not None:
        request.part = batching.cut(request.job, request.chunks.rows, rows)
