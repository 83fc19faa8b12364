"""The order in which a front end serves waiting work: fair between tenants and clients, and timely under overload.

Pure logic. It does no I/O, and is told the time.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from tensorpier_server.tenants.tenant import Caller

# The lines in which one client's work waits: requests that have begun, those that have not, the pieces of long work,
# and requests that have been deferred.
UNDER_WAY, NEW, LONG, _LATE = range(4)
# Which line has the first call on each of a client's turns, so that none starves. Otherwise they go in the order above.
# Late requests get few: their refusals are no use to anyone, and each frees a connection for more of the overload.
# The turns come in runs, since like steps in a row are a tenth cheaper than mixed ones.
_ROUND = (*[UNDER_WAY] * 128, *[LONG] * 10, *[NEW] * 32, *[LONG] * 10, *[_LATE] * 4)
# A missed deadline lets this many requests be put behind newer ones. Shedding thus grows quickly in a real overload,
# where those miss theirs too, and a stray hang-up affects few.
_DEFERRALS_PER_MISS, _MOST_DEFERRALS = 32, 1024
# A request that has not started may be deferred after this part of its timeout. Waits of up to the seconds here are
# normal on a busy loop, so it gets those too, within the larger part.
_LATE_FRACTION, _USUAL_WAIT_SECONDS, _LARGEST_LATE_FRACTION = 0.05, 0.025, 0.2
# Deferring ends once the whole backlog could start in this part of a timeout, or it could keep up its own misses.
_CLEARED_FRACTION = 0.3
_IDLE_FLOWS_KEPT = 1024


class Waiting(Protocol):
    """What the queue needs to know of an item."""

    since: float
    timeout: float | None  # None if it is not known yet, and infinite if the item must keep its place

    def is_wanted(self, now: float) -> bool:
        """False if it will be dropped at no cost, so that it need not use up a turn."""


_Item = TypeVar("_Item", bound=Waiting)
_Member = TypeVar("_Member")


class _ClientQueue(Generic[_Item]):
    """One client's waiting items. They go oldest first, until the client misses deadlines.

    An overloaded queue that stayed in order would start every request too late. So those that have waited a while
    are then deferred, and get only a small part of the client's turns, most often to be refused.
    """

    __slots__ = ("_deferrals", "_missed_timeout", "_period_began", "_started", "_taken", "lines")

    def __init__(self) -> None:
        self.lines: tuple[deque[_Item], ...] = deque(), deque(), deque(), deque()
        self._taken = self._deferrals = 0
        self._period_began, self._started = -math.inf, 0  # for the rate at which its requests start
        self._missed_timeout = math.inf  # stands in for a timeout that is in a body, or that only a hang-up shows

    def missed(self, timeout: float) -> None:
        # The hang-up of a deferred request may be noticed long after it happened.
        self._missed_timeout = min(timeout, self._missed_timeout) if self._deferrals or self.lines[_LATE] else timeout
        self._deferrals = min(self._deferrals + _DEFERRALS_PER_MISS, _MOST_DEFERRALS)

    def take(self, now: float) -> _Item:
        under_way, new, long, late = self.lines
        if self._deferrals and (period := now - self._period_began) > self._missed_timeout:
            if (len(new) + len(late)) * period < _CLEARED_FRACTION * self._missed_timeout * self._started:
                self._deferrals = 0
            self._period_began, self._started = now, 0
        while self._deferrals and new:
            oldest = new[0]
            timeout = oldest.timeout or self._missed_timeout
            allowed = max(_LATE_FRACTION * timeout, min(_USUAL_WAIT_SECONDS, _LARGEST_LATE_FRACTION * timeout))
            if now - oldest.since <= allowed:
                break
            late.append(new.popleft())
            self._deferrals -= 1
        if not self._deferrals:  # the misses have stopped, so the oldest go first again
            new = late or new
        line = (under_way, new, long, late)[_ROUND[self._taken]] or under_way or new or long or late
        if (item := line.popleft()).is_wanted(now):
            self._taken = (self._taken + 1) % len(_ROUND)
            self._started += line is new or line is late
        return item


class _Flow(Generic[_Member]):
    """A tenant's or a client's account: the seconds that it has been charged, over its weight, and what it queues."""

    __slots__ = ("is_listed", "key", "queue", "virtual_time")

    def __init__(self, key: Hashable, queue: _Member) -> None:
        self.key, self.queue = key, queue
        self.virtual_time = 0.0
        self.is_listed = False


class _FlowGroup(Generic[_Member]):
    """Start-time fair queuing among the tenants, or among one tenant's clients. It is true while any has items."""

    __slots__ = ("_flows", "_heap", "_make_queue", "_most_flows", "_now", "_order")

    def __init__(self, make_queue: Callable[[], _Member]) -> None:
        self._make_queue = make_queue
        self._flows: dict[Hashable, _Flow[_Member]] = {}
        self._most_flows = _IDLE_FLOWS_KEPT
        self._heap: list[tuple[float, int, _Flow[_Member]]] = []
        self._order = itertools.count()
        self._now = 0.0  # the virtual time of the last flow to have a turn

    def __bool__(self) -> bool:
        return bool(self._heap)

    def flow(self, key: Hashable) -> _Flow[_Member]:
        if (flow := self._flows.get(key)) is None:
            if len(self._flows) >= self._most_flows:  # clients choose their names
                self._flows = {known: flow for known, flow in self._flows.items() if flow.is_listed}
                self._most_flows = 2 * len(self._flows) + _IDLE_FLOWS_KEPT
            flow = self._flows[key] = _Flow(key, self._make_queue())
        if flow.virtual_time < self._now:  # idling earns no credit
            flow.virtual_time = self._now
        return flow

    def enlist(self, flow: _Flow[_Member]) -> None:
        if not flow.is_listed:
            flow.is_listed = True
            heapq.heappush(self._heap, (flow.virtual_time, next(self._order), flow))

    def first(self, takes_turn: bool = True) -> _Flow[_Member]:
        """The flow whose turn it is. A charge does not reorder the heap, so stale entries are put right here."""
        heap = self._heap
        while (flow := heap[0][2]).virtual_time > heap[0][0]:
            heapq.heapreplace(heap, (flow.virtual_time, next(self._order), flow))
        if takes_turn:
            self._now = flow.virtual_time
        return flow

    def drop_first(self) -> None:
        heapq.heappop(self._heap)[2].is_listed = False


class TurnQueue(Generic[_Item]):
    """Items by tenant and client. The tenant that has been charged least for its weight goes first, and within it the
    client that has been charged least. It is true while any item waits.
    """

    __slots__ = ("_tenants",)

    def __init__(self) -> None:
        self._tenants: _FlowGroup[_FlowGroup[_ClientQueue[_Item]]] = _FlowGroup(lambda: _FlowGroup(_ClientQueue))

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def push(self, caller: Caller, item: _Item, line: int = NEW, at_front: bool = False) -> bool:
        """Returns whether this is its tenant's only item, and other tenants have some."""
        tenant = self._tenants.flow(caller.tenant)
        client = tenant.queue.flow(caller.client)
        if at_front:
            client.queue.lines[line].appendleft(item)
        else:
            client.queue.lines[line].append(item)
        if client.is_listed:
            return False
        joins_others = not tenant.is_listed and bool(self._tenants)
        tenant.queue.enlist(client)
        self._tenants.enlist(tenant)
        return joins_others

    def next_up(self) -> tuple[Hashable, Hashable]:
        """The tenant and the client whose turn it is. The queue must not be empty."""
        tenant = self._tenants.first(takes_turn=False)
        return tenant.key, tenant.queue.first(takes_turn=False).key

    def pop(self, now: float) -> _Item:
        """The item whose turn it is. The queue must not be empty."""
        clients = self._tenants.first().queue
        queue = clients.first().queue
        item = queue.take(now)
        if not any(queue.lines):
            clients.drop_first()
            if not clients:
                self._tenants.drop_first()
        return item

    def replace_oldest(self, caller: Caller, item: _Item) -> None:
        """Drop the caller's oldest request that has not begun in favour of this one, or this one if it has no other."""
        lines = self._client(caller).lines
        lines[NEW].append(item)
        (lines[_LATE] or lines[NEW]).popleft()

    def charge(self, caller: Caller, cost: float) -> None:
        tenant = self._tenants.flow(caller.tenant)
        tenant.virtual_time += cost / caller.tenant.policy.weight
        tenant.queue.flow(caller.client).virtual_time += cost

    def missed(self, caller: Caller, timeout: float) -> None:
        """Note that a request's deadline passed, or that its caller hung up, after `timeout` seconds."""
        self._client(caller).missed(timeout)

    def _client(self, caller: Caller) -> _ClientQueue[_Item]:
        return self._tenants.flow(caller.tenant).queue.flow(caller.client).queue
