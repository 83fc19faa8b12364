"""One map: reads ahead of its caller within a window, and gives the results back in order.

On threads, each counter here has one writer, and the window has one end for each side.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorpier._calls import Dialect, NoReplyError, timed_out
from tensorpier._map.lanes import CallLane, Item, Outcome, StackLane, StreamLane
from tensorpier._map.runtimes import END, Reader, Runtime
from tensorpier._plans import Pause, Plan
from tensorpier._resident import Handle
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier._routes import LARGE_BYTES, Routes
from tensorpier._stacks import Reply, Stacker
from tensorpier._stops import Stop
from tensorpier._work import Work
from tensorpier.protocol.errors import Cause, OdlaError

_WINDOW_BYTES = 64 * 1024 * 1024
# The window opens from here, as nothing is known yet of the results' size.
_FIRST_WINDOW = 16
# The server times the items on a stream. This is for a server that has gone silent.
_SILENCE_SECONDS = 0.5
# A server that has answered once is worth a longer wait than an address that may be wrong.
_RESTART_SECONDS = 60.0


class Source(NamedTuple):
    """A map's iterable, and how each of its items becomes a call."""

    reader: Reader
    prepare: Callable[[Any], Work | Plan[Work]]
    may_reuse: bool  # it could write to an array again, once it is asked for the next item


class Terms(NamedTuple):
    """A map's options."""

    adopt: Callable[[Outputs[Any]], Outputs[Any]] | None  # gives kept outputs their handles
    window: int
    timeout: float | None
    retries: int | None
    return_exceptions: bool


class Flow:
    """The state of one map: its window of items, from when each is read until its result is taken."""

    def __init__(self, runtime: Runtime, routes: Routes, source: Source, terms: Terms, dialect: Dialect) -> None:
        self._routes = routes
        self._reader, self._prepare, self._may_reuse = source
        self._terms = terms
        self._window: deque[Item] = deque()
        self._taken = self._given = self._taken_bytes = self._given_bytes = self._result_bytes = 0
        self._resume_at = 0  # the count of results given at which a full window is worth filling again
        self._exhausted = self._closed = self._was_answered = False
        self._may_write: bool | None = None  # unknown until an item is not plainly safe
        self._source_failure: BaseException | None = None
        self._room, self._progress = source.reader.runtime.signal(), runtime.signal()
        self._calls = CallLane(runtime, self._called)
        self._stacker = stacker = Stacker(self._answered, self._unstacked)
        self._stream = StreamLane(runtime, terms.timeout, stacker, self._unanswered) if dialect.has_streams else None
        self._stacks = StackLane(runtime, dialect, stacker, self._attempts_for)
        source.reader.runtime.spawn(self._read_source())

    def is_ready(self) -> bool:
        return bool(self._window) and self._window[0].outcome is not None and not self._closed

    async def wait(self) -> bool:
        """Until the next result is ready. False if there is none left."""
        while True:
            exhausted = self._exhausted  # read first, as an item may be added before it is set
            if self._closed:
                raise _closed()
            if self._window:
                await self._wait_for(self._window[0])
                return True
            if exhausted and self._source_failure is not None:
                raise self._source_failure
            if exhausted:
                return False
            await self._progress.wait()

    def take(self) -> Any:
        """The result that is ready: outputs, or an error as a value."""
        item = self._window.popleft()
        outcome = item.outcome
        self._given += 1
        self._given_bytes += item.work.size
        if self._given >= self._resume_at:
            self._room.set()
        if not isinstance(outcome, Exception):
            return outcome
        if isinstance(outcome, OdlaError):
            failure, outcome = outcome, type(outcome)(outcome.cause, f"item {item.index}: {outcome}")
            outcome.index, outcome.request_id = item.index, failure.request_id
            outcome.retry_after = failure.retry_after
            if self._terms.return_exceptions:
                return outcome
        else:
            outcome.add_note(f"in item {item.index} of the map")
        raise outcome

    def close(self) -> None:
        """Drops whatever is in flight, on the server too."""
        self._closed = True
        self._room.set()
        if self._stream is not None:
            self._stream.close()
        for item in self._window.copy():
            if item.stop is not None:
                item.stop.request()
            item.outcome = _closed()  # which also lets go of kept outputs
        self._progress.set()

    async def _wait_for(self, item: Item) -> None:
        """An item's time starts here, so the wait for those before it does not count, just as in a loop of calls."""
        deadline = math.inf if self._terms.timeout is None else time.monotonic() + self._terms.timeout
        while item.outcome is None:
            left = deadline - time.monotonic() + (_SILENCE_SECONDS if self._stream and item.stop is None else 0.0)
            if left > 0:
                await self._progress.wait(None if left == math.inf else left)
                continue
            item.outcome = (item.attempts.paused_by if item.attempts else None) or timed_out()
            if item.stop is not None:
                item.stop.request()
            elif self._stream is not None:
                self._stream.break_off()

    # Reading ahead

    async def _read_source(self) -> None:
        follow = self._reader.runtime.follow
        try:
            while not self._closed:
                if not self._has_room():
                    # A quarter of it at a time, which saves wake-ups and makes for full messages.
                    self._resume_at = math.ceil((3 * self._given + self._taken) / 4)
                    await self._room.wait()
                elif (given := await self._reader.pull()) is END or self._closed:
                    return
                else:
                    item = Item(self._taken)
                    try:
                        work = self._prepare(given)
                        self._fill(item, work if isinstance(work, Work) else await follow(work), given)
                        if self._may_write is None and not self._routes.resending.is_safe(item.work):
                            self._may_write = await follow(self._ask_if_it_may_write(item.work))
                    except Exception as failure:
                        item.outcome = failure
                    self._start(item)
        except BaseException as failure:  # it is raised in its place, whatever it is
            self._source_failure = failure
        finally:
            self._exhausted = True
            self._reader.hand_over(self._progress.set)

    def _ask_if_it_may_write(self, work: Work) -> Plan[bool]:
        try:
            attempts = Attempts(self._terms.timeout, self._terms.retries)
            return (yield from self._routes.resending.may_write(work, attempts))
        except OdlaError:  # a gateway may deny the question, and the item's own call says what else is wrong
            return True

    def _has_room(self) -> bool:
        count = self._taken - self._given
        if self._may_write:  # each write must follow the one before it
            return not count
        size = self._taken_bytes - self._given_bytes + count * self._result_bytes
        return count < min(self._terms.window, _FIRST_WINDOW + self._given) and (size < _WINDOW_BYTES or count < 2)

    def _fill(self, item: Item, work: Work, given: Any) -> None:
        for _, each in work.inputs:
            if isinstance(each, str):
                values = given.values() if work.kind == "infer" else given
                item.handles = [value._anchor() for value in values if isinstance(value, Handle)]
        item.work = work.with_own_inputs() if self._may_reuse else work

    def _start(self, item: Item) -> None:
        self._taken += 1
        self._taken_bytes += item.work.size
        self._window.append(item)
        self._reader.hand_over(partial(self._send, item))

    def _send(self, item: Item) -> None:
        if item.outcome is None and not self._closed:
            stream = self._stream
            # Under a rate limit, a new item must not take the budget that earlier ones wait for.
            may_join = self._routes.expected_size(item.work) < LARGE_BYTES and not self._calls.is_throttled
            if may_join and stream is not None and stream.works:
                stream.add(item)
            elif may_join and self._stacker.may_stack(item.work):
                self._stacks.add(item)
            else:
                self._unanswered(item, None)
        if self._given == item.index:
            self._progress.set()

    # What the lanes call

    def _called(self, item: Item, outcome: Outcome) -> None:
        if not isinstance(outcome, Exception):
            self._stacker.learn(item, outcome)
        self._finish(item, outcome)

    def _answered(self, item: Item, reply: Reply) -> None:
        self._was_answered = True
        if reply is None or (isinstance(reply, OdlaError) and reply.retryable):
            self._unanswered(item, reply)
        else:
            self._finish(item, reply)

    def _unstacked(self, items: list[Item], results: list[Outputs[Any]]) -> None:
        self._result_bytes = self._routes.note(items[0].work, results[0])
        for item, outputs in zip(items, results, strict=True):
            if item.outcome is None:
                item.outcome = outputs
        self._progress.set()

    def _unanswered(self, item: Item, failure: OdlaError | None) -> None:
        if item.outcome is not None:
            return
        attempts = self._attempts_for(item)
        try:
            if failure is not None:
                attempts.pause_after(failure)
        except OdlaError as last:
            self._finish(item, last)
            return
        if isinstance(failure, NoReplyError):
            self._calls.add(item, self._routes.carry_again(item.work, failure, attempts))
        elif failure is not None and failure.retry_after is not None:
            self._calls.throttle()
            self._calls.add(
                item, _not_before(time.monotonic() + failure.retry_after, self._routes.carry(item.work, attempts))
            )
        else:
            self._calls.add(item, self._routes.carry(item.work, attempts))

    def _attempts_for(self, item: Item) -> Attempts:
        attempts = item.attempts = Attempts(None, self._terms.retries, stop := Stop())
        if self._closed or item.outcome is not None:
            stop.request()
        attempts.patience = lambda: _RESTART_SECONDS if self._was_answered else 0.0
        return attempts

    def _finish(self, item: Item, outcome: Outcome) -> None:
        if not isinstance(outcome, Exception):
            self._was_answered = True
            self._result_bytes = self._routes.note(item.work, outcome)
            if self._terms.adopt is not None:  # even if nobody wants them now, so that they are freed
                outcome = self._terms.adopt(outcome)
        if item.outcome is None:
            item.outcome = outcome
        self._progress.set()


def _not_before(moment: float, plan: Plan[Outputs[Any]]) -> Plan[Outputs[Any]]:
    yield Pause(max(moment - time.monotonic(), 0.0))
    return (yield from plan)


def _closed() -> OdlaError:
    return Cause.BAD_REQUEST.error("the client was closed during a map")
