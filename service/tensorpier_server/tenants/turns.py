"""Fair queuing of the event loop's time, which asyncio would hand out in order of arrival.

A request's handler is a coroutine, and a step is its run from one suspension to the next. Steps run at once until they
have used a quantum. After that they wait here, and each iteration of the loop runs one quantum of them: the tenant that
has been charged least for its weight goes first, and within it the client that has been charged least. So the loop
reads its sockets every few milliseconds, however much work is waiting.
"""

import asyncio
import heapq
import itertools
import math
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

_Result = TypeVar("_Result")
_Member = TypeVar("_Member")

QUANTUM_SECONDS = 0.002
# A step that overruns is followed by an iteration without steps for each quantum of excess, up to this many. They take
# microseconds, and let through other requests that need several iterations to reach their handlers.
_MOST_SKIPPED_ITERATIONS = 8
# Steps give way to `accepted` requests while those come at most this far apart, but only for so long at a time.
_ACCEPT_GAP_SECONDS, _LONGEST_ACCEPTING_SECONDS = 0.0002, 4 * QUANTUM_SECONDS
_IDLE_FLOWS_KEPT = 1024
# The lines of a client's waiting steps. It is `_LONG` work once it has gone on for more than `_SHORT_PIECES` pieces.
_UNDER_WAY, _NEW, _LONG, _LATE = range(4)
_SHORT_PIECES = 4
# Which line has the first call on each of a client's turns, so that none starves. Otherwise they go in the order above.
_ROUND = (_UNDER_WAY, _UNDER_WAY, _NEW, _UNDER_WAY, _LONG, _UNDER_WAY, _NEW, _LATE)
# A missed deadline lets this many requests be put behind newer ones. Shedding thus grows quickly in a real overload,
# where those miss theirs too, and a stray hang-up affects few.
_DEFERRALS_PER_MISS, _MOST_DEFERRALS = 16, 1024
_LATE_FRACTION = 0.4  # of its timeout, after which a request that has not started counts as late


class _Turn:
    """A waiting step. To its task it is a future, but one that resumes the task inside `grant`.

    A real future would resume it an iteration later, too late for its cost to decide who goes next.
    """

    __slots__ = ("_asyncio_future_blocking", "_cancellation", "_loop", "_wake", "since", "timeout")

    def __init__(self, loop: asyncio.AbstractEventLoop, since: float, timeout: float | None) -> None:
        self.since = since
        self.timeout = timeout  # None if it is not known yet, and infinite if the step must keep its place
        self._asyncio_future_blocking = True
        self._loop = loop
        self._wake: tuple[Callable[[_Turn], None], Context] | None = None
        self._cancellation: tuple[object, ...] | None = None

    @property
    def is_wanted(self) -> bool:
        return self._wake is not None

    def grant(self) -> None:
        if self._wake is not None:
            (resume, context), self._wake = self._wake, None
            context.run(resume, self)

    # What a task calls

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def add_done_callback(self, resume: Callable[["_Turn"], None], *, context: Context) -> None:
        self._wake = resume, context

    def cancel(self, msg: object = None) -> bool:
        if self._wake is None:
            return False
        (resume, context), self._wake = self._wake, None
        self._cancellation = () if msg is None else (msg,)
        self._loop.call_soon(resume, self, context=context)
        return True

    def result(self) -> None:
        if self._cancellation is not None:
            raise asyncio.CancelledError(*self._cancellation)


class _ClientQueue:
    """One client's waiting steps. They go oldest first, until the client misses deadlines.

    An overloaded queue that stayed in order would start every request too late. So those that have used much of their
    timeout are then deferred, and get only a small part of the client's turns, most often to be refused.
    """

    __slots__ = ("_deferrals", "_missed_timeout", "_taken", "lines")

    def __init__(self) -> None:
        self.lines: tuple[deque[_Turn], ...] = deque(), deque(), deque(), deque()
        self._taken = self._deferrals = 0
        self._missed_timeout = math.inf  # stands in for a timeout that is in a body, or that only a hang-up shows

    def __bool__(self) -> bool:
        return any(self.lines)

    def missed(self, timeout: float) -> None:
        self._deferrals = min(self._deferrals + _DEFERRALS_PER_MISS, _MOST_DEFERRALS)
        self._missed_timeout = timeout

    def take(self, now: float) -> _Turn:
        under_way, new, long, late = self.lines
        while self._deferrals and new:
            oldest = new[0]
            if now - oldest.since <= _LATE_FRACTION * (oldest.timeout or self._missed_timeout):
                break
            late.append(new.popleft())
            self._deferrals -= 1
        line = self.lines[_ROUND[self._taken]] or under_way or new or long or late
        if (turn := line.popleft()).is_wanted:
            self._taken = (self._taken + 1) % len(_ROUND)
        return turn


class _Flow(Generic[_Member]):
    """A tenant's or a client's account: the seconds that it has been charged, over its weight, and what it queues."""

    __slots__ = ("is_listed", "queue", "virtual_time")

    def __init__(self, queue: _Member) -> None:
        self.queue = queue
        self.virtual_time = 0.0
        self.is_listed = False


class _FlowGroup(Generic[_Member]):
    """Start-time fair queuing among the tenants, or among one tenant's clients. It is true while any has steps."""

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
            flow = self._flows[key] = _Flow(self._make_queue())
        if flow.virtual_time < self._now:  # idling earns no credit
            flow.virtual_time = self._now
        return flow

    def enlist(self, flow: _Flow[_Member]) -> None:
        if not flow.is_listed:
            flow.is_listed = True
            heapq.heappush(self._heap, (flow.virtual_time, next(self._order), flow))

    def first(self) -> _Flow[_Member]:
        """The flow whose turn it is. A charge does not reorder the heap, so stale entries are put right here."""
        heap = self._heap
        while (flow := heap[0][2]).virtual_time > heap[0][0]:
            heapq.heapreplace(heap, (flow.virtual_time, next(self._order), flow))
        self._now = flow.virtual_time
        return flow

    def drop_first(self) -> None:
        heapq.heappop(self._heap)[2].is_listed = False


class Turns:
    """The scheduler of one event loop's time. Accounts are kept only while steps wait, so an idle server keeps none."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._loop: asyncio.AbstractEventLoop | None = None
        self._budget = QUANTUM_SECONDS
        self.is_contended = False  # steps must wait, and `_run_quantum` is scheduled
        self._tenants = _no_tenants()
        self._accepting_until = self._quantum_ended = 0.0

    @types.coroutine
    def run(
        self,
        caller: Caller,
        coroutine: Coroutine[Any, Any, _Result],
        context: RequestContext | None = None,
        in_order: bool = False,
    ) -> Generator[Any, None, _Result]:
        """Await `coroutine`, with each step in the caller's turn and at its cost. Calls are not to be nested.

        With its `context`, a request may be deferred unless it is `in_order`, and is refused without being started if
        its deadline passes while it waits. A cancellation is delivered at once.
        """
        clock, pieces = self._clock, 0
        thrown: BaseException | None = None
        if self.is_contended:
            try:
                timeout = math.inf if context is None or in_order else context.timeout
                yield (turn := self._enqueue(caller, _NEW, timeout))
                if context is not None:
                    context.waited += (now := clock()) - turn.since
                    if now >= context.deadline:
                        raise context.timed_out()
            except BaseException:
                coroutine.close()
                raise
        while True:
            started = clock()
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                thrown = None
                self._budget -= (seconds := clock() - started)
                if self.is_contended or self._budget <= 0:
                    self._bill(caller, seconds)
            try:
                if awaited is None:  # `next_turn`
                    # A client's long work is finished one request at a time, so that few are half done in memory.
                    pieces += 1
                    line = _UNDER_WAY if pieces <= _SHORT_PIECES else _LONG
                    yield self._enqueue(caller, line, at_front=pieces > _SHORT_PIECES + 1)
                    continue
                try:
                    yield awaited
                except Exception as failure:
                    thrown = failure
                awaited, pieces = None, 0
                if self.is_contended:
                    yield self._enqueue(caller, _UNDER_WAY)
            except GeneratorExit:
                coroutine.close()
                raise
            except BaseException as interruption:
                thrown = interruption

    def call(self, caller: Caller, callback: Callable[[], None]) -> None:
        """Call `callback` at the caller's cost: now, or in its turn if steps wait. For a protocol's callbacks."""
        if self.is_contended:
            turn = self._enqueue(caller, _NEW)
            turn.add_done_callback(lambda _: self._call_now(caller, callback), context=copy_context())
        else:
            self._call_now(caller, callback)

    @property
    def is_overrun(self) -> bool:
        """Whether work outside `run` has had its part of this iteration of the loop, so that more must wait."""
        return self._budget < -QUANTUM_SECONDS / 2

    def charge(self, caller: Caller, seconds: float) -> None:
        """Charge time that was spent for a caller outside `run`: in a protocol's callback, or on a thread."""
        self._budget -= seconds
        if self.is_contended or self._budget <= 0:
            self._bill(caller, seconds)

    def missed(self, caller: Caller, timeout: float) -> None:
        """Note that a request's deadline passed, or that its caller hung up, after `timeout` seconds."""
        if self.is_contended:
            self._tenants.flow(caller.tenant).queue.flow(caller.client).queue.missed(timeout)

    def accepted(self) -> None:
        """Note a request from a source that hands over only one in each iteration of the loop, as gRPC's library does.

        The queue inside such a source is not fair. So while it has more, it is emptied before waiting steps run.
        """
        self._accepting_until = self._clock() + _ACCEPT_GAP_SECONDS

    def _call_now(self, caller: Caller, callback: Callable[[], None]) -> None:
        started = self._clock()
        try:
            callback()
        finally:
            self.charge(caller, self._clock() - started)

    def _bill(self, caller: Caller, seconds: float) -> None:
        if not self.is_contended:
            self._contend(asyncio.get_running_loop())
        tenant = self._tenants.flow(caller.tenant)
        tenant.virtual_time += seconds / caller.tenant.policy.weight
        tenant.queue.flow(caller.client).virtual_time += seconds

    def _enqueue(self, caller: Caller, line: int, timeout: float | None = math.inf, at_front: bool = False) -> _Turn:
        loop = asyncio.get_running_loop()
        if not self.is_contended or loop is not self._loop:
            self._contend(loop)
        tenant = self._tenants.flow(caller.tenant)
        client = tenant.queue.flow(caller.client)
        waiting, turn = client.queue.lines[line], _Turn(loop, self._clock(), timeout)
        (waiting.appendleft if at_front else waiting.append)(turn)
        tenant.queue.enlist(client)
        self._tenants.enlist(tenant)
        return turn

    def _contend(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.is_contended, self._tenants = loop, True, _no_tenants()
        self._quantum_ended = self._clock()
        loop.call_soon(self._run_quantum, loop, context=Context())

    def _run_quantum(self, loop: asyncio.AbstractEventLoop) -> None:
        if (now := self._clock()) < self._accepting_until and now < self._quantum_ended + _LONGEST_ACCEPTING_SECONDS:
            loop.call_soon(self._run_quantum, loop)
            return
        overrun = min(max(0.0, -self._budget), _MOST_SKIPPED_ITERATIONS * QUANTUM_SECONDS)
        self._budget = QUANTUM_SECONDS - overrun
        tenants = self._tenants
        try:
            while self._budget > 0 and tenants:
                clients = tenants.first().queue
                queue = clients.first().queue
                turn = queue.take(self._clock())
                if not queue:
                    clients.drop_first()
                    if not clients:
                        tenants.drop_first()
                turn.grant()
        finally:
            ended = self._clock()
            if self._accepting_until > self._quantum_ended + _ACCEPT_GAP_SECONDS:  # it may have more by now
                self._accepting_until = ended + _ACCEPT_GAP_SECONDS
            self._quantum_ended = ended
            self.is_contended = self._budget <= 0 or bool(tenants)
            if self.is_contended:
                loop.call_soon(self._run_quantum, loop)


def _no_tenants() -> _FlowGroup[_FlowGroup[_ClientQueue]]:
    return _FlowGroup(lambda: _FlowGroup(_ClientQueue))


def next_turn() -> Awaitable[None]:
    """Await this between the pieces of long work on the loop, so that others go first if it is their turn.

    It is not a way to wait for another request, which may be queued behind this one.
    """
    return asyncio.sleep(0)


# Each of the server's processes has one event loop.
TURNS = Turns()
