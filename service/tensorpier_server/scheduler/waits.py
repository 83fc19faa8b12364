"""When a free device waits a moment, though requests are queued, for clients that it has just answered.

Such clients usually send again at once. The coalescing window lets them share the next batch, where they would
otherwise split for good into two that take turns. The anticipatory wait keeps the turn of one that is behind its share.
"""

import asyncio
import math
from collections.abc import Callable, Hashable

from tensorpier_server.common.lull import CROWDED_SECONDS, LONGEST_SECONDS, Lull
from tensorpier_server.scheduler.batching import BATCH_SECONDS
from tensorpier_server.scheduler.fair_queue import FairQueue, Sender
from tensorpier_server.scheduler.requests import TINY_SECONDS, Entry, Request
from tensorpier_server.tenants.tenant import Caller

# The event loop's timers are no finer than a millisecond, so nobody waits for the sender of a batch shorter than this.
SHORTEST_SECONDS = 0.0005
# The window lasts this part of the last batch's time from its end, and again from each arrival, up to the second part.
# Clients that are still coming back are using the same cores, so a batch would run slowly beside them.
_PART_OF_A_BATCH, _MOST_OF_A_BATCH = 0.2, 0.6
# A request with less time than this has none to spare.
_URGENT_SECONDS = 4 * LONGEST_SECONDS


class Waits:
    """One device's reasons to wait. It calls `dispatch` when the latest has passed."""

    def __init__(self, queue: FairQueue[Request], dispatch: Callable[[], None], clock: Callable[[], float]) -> None:
        self._queue = queue
        self._dispatch = dispatch
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        # By client. Not their entries, which would keep their tensors alive.
        self._expected: dict[Hashable, Sender] = {}
        self._only_caller: Caller | None = None  # if nobody else is expected
        # The coalescing window:
        self._group: Hashable = None
        self._wanted = 0  # requests of that group
        self._members: dict[Hashable, Sender] = {}
        self._tiny = False
        self._closes_at = self._closes_by = self._crowded_until = -math.inf
        self._extension = 0.0
        self._lull = Lull(clock, self._went_quiet)  # its end, after a tiny batch

    def answered(self, entries: list[Entry], seconds: float, now: float, on_host: bool) -> None:
        """A batch has ended. Only the host's time is spent on a timed window: an accelerator would just be idle."""
        first = entries[0]
        self._group, self._tiny, self._wanted = first.group, seconds < TINY_SECONDS, 0
        if (company := len(entries) + len(self._queue)) > 1:
            self._crowded_until = now + CROWDED_SECONDS
        if first.group is not None and first.item.decoding is None and now < self._crowded_until:
            most = first.item.job.target.max_batch_size // first.item.job.rows
            if self._tiny:
                self._wanted = most
            elif on_host:
                self._wanted = min(company, most, int(BATCH_SECONDS * len(entries) / seconds))
                seconds_counted = min(seconds, BATCH_SECONDS)
                self._extension = _PART_OF_A_BATCH * seconds_counted
                self._closes_at, self._closes_by = now + self._extension, now + _MOST_OF_A_BATCH * seconds_counted
        if seconds >= SHORTEST_SECONDS:
            self._members = {entry.client: Sender(entry.tenant, entry.client) for entry in entries}
            earlier = {flow: each for flow, each in self._expected.items() if each.client.expected_until() > now}
            self._expected = earlier | self._members
            self._only_caller = first.item.caller if len(self._expected) == 1 else None

    def arrived(self, entry: Entry, now: float) -> bool:
        """Returns True if the request only joins those that a window is holding, which then goes on.

        An unrelated client ends a timed window, unless the last batch already mixed several clients of its tenant.
        """
        if self._tiny:
            if self._lull.is_awaited:
                self._lull.extend(entry.item.context.frontend)
                return self._wants_company(entry)
        elif self._wanted and now < self._closes_at:
            members = self._members
            if entry.client in members or (len(members) > 1 and entry.tenant is next(iter(members.values())).tenant):
                self._closes_at = min(now + self._extension, self._closes_by)
            else:
                self._wanted = 0
        return False

    def none_for(self, caller: Caller) -> bool:
        """Whether a request that finds the queue empty may start without asking `holds`."""
        return self._wanted < 2 and (not self._expected or self._only_caller == caller)

    def holds(self, next_up: Entry, now: float) -> bool:
        """Whether to wait rather than start a batch with this entry now."""
        until = -math.inf
        if self._expected:
            until = max([self._queue.held_until(each, next_up) for each in self._expected.values()])
        if self._wants_company(next_up):
            if self._tiny:
                if not self._lull.is_awaited:
                    self._lull.extend(next_up.item.context.frontend)
                return True
            until = max(until, self._closes_at)
        if until - now > SHORTEST_SECONDS:
            self.wake_at(until, now)
            return True
        self._wanted, self._expected = 0, {}
        self._lull.cancel()
        return False

    def wake_at(self, when: float, now: float) -> None:
        if when < self._wake_at:
            if self._timer is not None:
                self._timer.cancel()
            self._wake_at, self._timer = when, self._loop.call_later(when - now, self._wake)

    def _wants_company(self, entry: Entry) -> bool:
        """Whether all who wait could share the window's batch, which has room for more, and this one has the time."""
        request, group = entry.item, entry.filed_in
        if group is None or not self._wanted > group.waiting == len(self._queue) or group.key != self._group:
            return False
        timeout, limit = request.context.timeout, request.job.target.queue_limit
        return (timeout is None or timeout >= _URGENT_SECONDS) and (limit is None or limit.seconds >= _URGENT_SECONDS)

    def _wake(self) -> None:
        self._wake_at, self._timer = math.inf, None
        self._dispatch()

    def _went_quiet(self) -> None:
        self._wanted = 0
        self._dispatch()
