"""Fair queuing of the event loop's time, which asyncio would hand out in order of arrival.

A request's handler is a coroutine, and a step is its run from one suspension to the next. Steps run at once until they
have used a quantum. After that they wait here, and each iteration of the loop runs one quantum of them, in the order
of a `TurnQueue`. So the loop reads its sockets every few milliseconds, however much work is waiting.
"""

import asyncio
import math
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable
from contextvars import Context
from typing import Any, TypeVar

from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.turn_queue import LONG, NEW, UNDER_WAY, TurnQueue

_Result = TypeVar("_Result")

QUANTUM_SECONDS = 0.002
# A request takes up to twenty iterations from socket to socket. So they are kept short, at some cost in throughput, for
# a while after a tenant without a backlog has had to wait behind another's.
_SHORT_QUANTUM_SECONDS, _HURRIED_SECONDS = 0.001, 0.05
# A step that overruns is followed by an iteration without steps for each quantum of excess, up to this many. They take
# microseconds, and let through other requests that need several iterations to reach their handlers.
_MOST_SKIPPED_ITERATIONS = 8
# Steps give way to `accepted` requests while those come at most this far apart, but only for so long at a time.
_ACCEPT_GAP_SECONDS, _LONGEST_ACCEPTING_SECONDS = 0.0002, QUANTUM_SECONDS
# Some steps cannot be cut short: gRPC's library copies a whole message in one. Another caller's request spends most of
# its life outside this queue, and would meet such a step at each stage. So after one, its sender pauses for long enough
# that a small request can finish, if anyone else has been calling lately.
_LONG_STEP_SECONDS, PAUSE_SECONDS, _LATELY_SECONDS = 0.008, 0.01, 2.0
_SPARE_FRACTION = 0.4  # of its timeout; a request that ends on a busy loop with less left counts as a miss
_SHORT_PIECES = 4  # work that goes on for more pieces than this is `LONG`


class _Turn:
    """A waiting step. To its task it is a future, but one that resumes the task inside `grant`.

    A real future would resume it an iteration later, too late for its cost to decide who goes next.
    """

    __slots__ = ("_asyncio_future_blocking", "_cancellation", "_loop", "_wake", "since", "timeout")

    def __init__(self, loop: asyncio.AbstractEventLoop, since: float, timeout: float | None) -> None:
        self.since = since
        self.timeout = timeout
        self._asyncio_future_blocking = True
        self._loop = loop
        self._wake: tuple[Callable[[_Turn], None], Context] | None = None
        self._cancellation: tuple[object, ...] | None = None

    def is_wanted(self, now: float) -> bool:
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


class Turns:
    """The scheduler of one event loop's time. Accounts are kept only while steps wait, so an idle server keeps none."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter, pause_seconds: float = PAUSE_SECONDS) -> None:
        self._clock, self._pause_seconds = clock, pause_seconds
        self._loop: asyncio.AbstractEventLoop | None = None
        self._budget = QUANTUM_SECONDS
        self.is_contended = False  # steps must wait, and `_run_quantum` is scheduled
        self._waiting = TurnQueue[_Turn]()
        self.on_miss: Callable[[Caller, float], None] | None = None  # for a front end that has a queue of its own
        self._holder: Caller | None = None  # whose `wait` has just ended
        self._accepting_until = self._quantum_ended = self._hurried_until = 0.0
        self._latest = NOBODY  # the caller of the latest `run` or long step
        self._other_caller_at = self._other_tenant_at = -math.inf  # when that last changed, and when its tenant did
        self._pausing: dict[Hashable, float] = {}  # callers and whole tenants, with the time of their last long step
        self._must_pause, self._paused_until = False, 0.0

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
        clock, pieces, has_waited = self._clock, 0, False
        thrown: BaseException | None = None
        if caller != self._latest:
            self._change_caller(caller)
        has_turn, self._holder = self._holder == caller, None
        if self.is_contended and not has_turn:
            try:
                timeout = math.inf if context is None or in_order else context.timeout
                yield (turn := self._enqueue(caller, NEW, timeout))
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
                if self.is_contended and context is not None and context.timeout is not None:
                    self._note_near_miss(caller, context.deadline - started, context.timeout)
                return end.value  # type: ignore[no-any-return]
            finally:
                thrown = None
                self._budget -= (seconds := clock() - started)
                if self.is_contended or self._budget <= 0:
                    self._bill(caller, seconds)
                    if seconds >= _LONG_STEP_SECONDS:
                        self._pause(caller)
            try:
                if awaited is None:  # `next_turn`
                    # A client's long work is finished one request at a time, so that few are half done in memory.
                    pieces += 1
                    line = UNDER_WAY if pieces <= _SHORT_PIECES else LONG
                    yield self._enqueue(caller, line, at_front=pieces > _SHORT_PIECES + 1)
                    continue
                try:
                    yield awaited
                except Exception as failure:
                    thrown = failure
                awaited, pieces = None, 0
                # Most requests wait once, and then only reply. Their starts were in turn, which bounds those steps.
                if self.is_contended and (has_waited or self._budget < -QUANTUM_SECONDS):
                    yield self._enqueue(caller, UNDER_WAY)
                has_waited = True
            except GeneratorExit:
                coroutine.close()
                raise
            except BaseException as interruption:
                thrown = interruption

    @types.coroutine
    def wait(self, caller: Caller, is_new: bool) -> Generator[Any, None, None]:
        """Wait for the caller's turn, for work that is then charged with `charge`.

        If that work `is_new`, it is the start of a request: it may be deferred, and `run` need not wait again.
        """
        yield self._enqueue(caller, NEW, None) if is_new else self._enqueue(caller, UNDER_WAY)
        self._holder = caller

    @property
    def is_overrun(self) -> bool:
        """Whether work outside `run` has had its part of this iteration of the loop, so that more must wait."""
        return self._budget < -QUANTUM_SECONDS / 2

    def charge(self, caller: Caller, seconds: float, on_loop: bool = True) -> None:
        """Charge time that was spent for a caller outside `run`: in a protocol's callback, or on a thread."""
        self._budget -= seconds
        if self.is_contended or self._budget <= 0:
            self._bill(caller, seconds)
            if on_loop and seconds >= _LONG_STEP_SECONDS:
                self._pause(caller)

    def missed(self, caller: Caller, timeout: float) -> None:
        """Note that a request's deadline passed, or that its caller hung up, after `timeout` seconds."""
        if self.is_contended:
            self._waiting.missed(caller, timeout)
        if self.on_miss is not None:
            self.on_miss(caller, timeout)

    def accepted(self) -> None:
        """Note a request from a source that needs several iterations of the loop for each, as gRPC's library does.

        With a quantum of steps in each iteration, it would get almost none of the time. So while it has more, it gets
        up to a quantum of iterations in which no step runs.
        """
        self._accepting_until = self._clock() + _ACCEPT_GAP_SECONDS

    def _note_near_miss(self, caller: Caller, spare_seconds: float, timeout: float) -> None:
        """A client's clock starts before ours and stops after it, so its deadlines are missed before we see that."""
        if spare_seconds < _SPARE_FRACTION * timeout:
            self.missed(caller, timeout)

    def _bill(self, caller: Caller, seconds: float) -> None:
        if not self.is_contended:
            self._contend(asyncio.get_running_loop())
        self._waiting.charge(caller, seconds)

    def _change_caller(self, caller: Caller) -> None:
        self._other_caller_at = self._clock()
        if caller.tenant is not self._latest.tenant:
            self._other_tenant_at = self._other_caller_at
        self._latest = caller

    def _pause(self, caller: Caller) -> None:
        """Begin a pause with the next quantum, for all who have lately had a long step, or they would alternate."""
        if caller != self._latest:
            self._change_caller(caller)
        lately = (now := self._clock()) - _LATELY_SECONDS
        if self._other_caller_at > lately:
            self._pausing = {known: at for known, at in self._pausing.items() if at > lately}
            self._pausing[caller.tenant if self._other_tenant_at > lately else caller] = now
            self._must_pause = True

    def _is_next_paused(self) -> bool:
        tenant, client = self._waiting.next_up()
        return tenant in self._pausing or (tenant, client) in self._pausing

    def _enqueue(self, caller: Caller, line: int, timeout: float | None = math.inf, at_front: bool = False) -> _Turn:
        loop = asyncio.get_running_loop()
        if not self.is_contended or loop is not self._loop:
            self._contend(loop)
        turn = _Turn(loop, now := self._clock(), timeout)
        if self._waiting.push(caller, turn, line, at_front):
            self._hurried_until = now + _HURRIED_SECONDS
        return turn

    def _contend(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.is_contended, self._waiting = loop, True, TurnQueue()
        self._quantum_ended = self._clock()
        loop.call_soon(self._run_quantum, loop, context=Context())

    def _run_quantum(self, loop: asyncio.AbstractEventLoop) -> None:
        if (now := self._clock()) < self._accepting_until and now < self._quantum_ended + _LONGEST_ACCEPTING_SECONDS:
            loop.call_soon(self._run_quantum, loop)
            return
        quantum = _SHORT_QUANTUM_SECONDS if now < self._hurried_until else QUANTUM_SECONDS
        self._budget = quantum - min(max(0.0, -self._budget), _MOST_SKIPPED_ITERATIONS * quantum)
        if self._must_pause:
            self._must_pause, self._paused_until = False, now + self._pause_seconds
        waiting, is_paused = self._waiting, now < self._paused_until
        try:
            while self._budget > 0 and waiting and not (is_paused and self._is_next_paused()):
                waiting.pop(self._clock()).grant()
                self._holder = None
        finally:
            ended = self._clock()
            if self._accepting_until > self._quantum_ended + _ACCEPT_GAP_SECONDS:  # it may have more by now
                self._accepting_until = ended + _ACCEPT_GAP_SECONDS
            self._quantum_ended = ended
            self.is_contended = self._budget <= 0 or bool(waiting) or is_paused
            if self.is_contended:
                loop.call_soon(self._run_quantum, loop)


def next_turn() -> Awaitable[None]:
    """Await this between the pieces of long work on the loop, so that others go first if it is their turn.

    It is not a way to wait for another request, which may be queued behind this one.
    """
    return asyncio.sleep(0)


# Each of the server's processes has one event loop.
TURNS = Turns()
