"""The ways that a map's items go: together on a stream, stacked in a call, or each in a call of its own."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from tensorpier._calls import Call, Dialect
from tensorpier._map.runtimes import Runtime
from tensorpier._plans import Plan, Send
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier._stacks import Stack, Stacker
from tensorpier._stops import Stop
from tensorpier._work import Work
from tensorpier.protocol.errors import Cause, OdlaError

if TYPE_CHECKING:
    from tensorpier._grpc.pipeline import Pipeline

_MOST_CALLS = 16
# Enough to keep the server busy. More would only make for smaller stacks.
_MOST_STACKS = 4
_NO_WORK = Work("infer")

Outcome: TypeAlias = Outputs[Any] | Exception
_Waiting = TypeVar("_Waiting")
_Taken = TypeVar("_Taken")


@dataclass(slots=True, eq=False)
class Item:
    """One input of a map, and its outcome once it has one."""

    index: int
    work: Work = _NO_WORK
    handles: object = None  # its resident inputs, which would be freed if nothing else referred to them
    outcome: Outcome | None = None
    attempts: Attempts | None = None  # once it has a call of its own

    @property
    def stop(self) -> Stop | None:
        return None if self.attempts is None else self.attempts.stop


class _Callers(ABC, Generic[_Waiting, _Taken]):
    """A queue, and up to `most_callers` tasks that work it off. They start as it fills, and end when it is empty."""

    def __init__(self, runtime: Runtime, most_callers: int) -> None:
        self._runtime = runtime
        self._most_callers = most_callers
        self._waiting: deque[_Waiting] = deque()
        self._callers = 0
        self._lock = threading.Lock()

    @abstractmethod
    def _take(self) -> _Taken:
        """Removes what one call carries from `_waiting`, which is locked and not empty."""

    @abstractmethod
    async def _call(self, taken: _Taken) -> None: ...

    def _enqueue(self, waiting: _Waiting) -> None:
        with self._lock:
            self._waiting.append(waiting)
        self._add_caller()

    def _add_caller(self) -> None:
        with self._lock:
            if self._callers >= self._most_callers or not self._waiting:
                return
            self._callers += 1
        self._runtime.spawn(self._call_each())

    async def _call_each(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._callers > self._most_callers:
                    self._callers -= 1
                    return
                taken = self._take()
            await self._call(taken)


_Planned: TypeAlias = tuple[Item, Plan[Outputs[Any]]]


class CallLane(_Callers[_Planned, _Planned]):
    """Sends each item in a call of its own, several at a time: over HTTP, for large tensors and for retries.

    Under a rate limit, calls would race for the budget and the oldest might starve. So their number is halved for
    each that met the limit, and grows by one for each that did not.
    """

    def __init__(self, runtime: Runtime, finish: Callable[[Item, Outcome], None]) -> None:
        super().__init__(runtime, _MOST_CALLS)
        self._finish = finish

    @property
    def is_throttled(self) -> bool:
        return self._most_callers < _MOST_CALLS

    def throttle(self) -> None:
        with self._lock:
            self._most_callers = 1

    def add(self, item: Item, plan: Plan[Outputs[Any]]) -> None:
        self._enqueue((item, plan))

    def _take(self) -> _Planned:
        return self._waiting.popleft()

    async def _call(self, taken: _Planned) -> None:
        item, plan = taken
        try:
            self._finish(item, await self._runtime.follow(plan, item.stop))
        except Exception as failure:
            self._finish(item, failure)
        self._adapt(item.attempts is not None and item.attempts.was_rate_limited)

    def _adapt(self, was_rate_limited: bool) -> None:
        with self._lock:
            most = self._most_callers // 2 if was_rate_limited else self._most_callers + 1
            self._most_callers = min(max(most, 1), _MOST_CALLS)
        self._add_caller()


class StackLane(_Callers[Item, Stack[Item]]):
    """Sends items in stacks, a call for each, with one try. It is for HTTP, which has no pipeline."""

    def __init__(
        self, runtime: Runtime, dialect: Dialect, stacker: Stacker[Item], attempts_for: Callable[[Item], Attempts]
    ) -> None:
        super().__init__(runtime, _MOST_STACKS)
        self._dialect = dialect
        self._stacker = stacker
        self._attempts_for = attempts_for

    def add(self, item: Item) -> None:
        self._enqueue(item)

    def _take(self) -> Stack[Item]:
        return self._stacker.take(self._waiting)

    async def _call(self, taken: Stack[Item]) -> None:
        stop = self._attempts_for(taken.items[0]).stop  # the first item's time is the first to run out
        try:
            self._stacker.deliver(taken, await self._runtime.follow(self._send(taken, stop), stop))
        except Exception as failure:
            self._stacker.deliver(taken, failure if isinstance(failure, OdlaError) else None)

    def _send(self, stack: Stack[Item], stop: Stop | None) -> Plan[Outputs[Any]]:
        outputs: Outputs[Any] = yield Send(self._dialect.carry(stack.work()), Attempts(None, 0, stop))
        return outputs


class StreamLane:
    """Sends items on a gRPC pipeline, with one try each. When the stream breaks, the next item opens another."""

    def __init__(
        self,
        runtime: Runtime,
        timeout: float | None,
        stacker: Stacker[Item],
        unanswered: Callable[[Item, OdlaError | None], None],
    ) -> None:
        # Imported here, so that a client of HTTP does not pay for protobuf.
        from tensorpier._grpc.pipeline import Pipeline

        self.works = True
        self._runtime = runtime
        self._unanswered = unanswered
        self._unsent: deque[Item] = deque()
        self._arrived = runtime.signal()
        self._begin: Callable[[], Pipeline[Item]] = partial(Pipeline, self._unsent, timeout, stacker)
        self._pipeline: Pipeline[Item] = self._begin()
        self._stop = Stop()
        self._started = self._closed = False

    def add(self, item: Item) -> None:
        self._unsent.append(item)
        self._pipeline.wake()
        self._arrived.set()
        if not self._started:
            self._started = True
            self._runtime.spawn(self._run())

    def break_off(self) -> None:
        self._stop.request()

    def close(self) -> None:
        self._closed = True
        self._arrived.set()
        self.break_off()

    async def _run(self) -> None:
        while not self._closed:
            if not self._unsent:
                await self._arrived.wait()
                continue
            pipeline = self._pipeline = self._begin()
            failure = await self._converse(pipeline) if self.works else None
            unanswered = pipeline.end() + [self._unsent.popleft() for _ in range(len(self._unsent))]
            if failure is not None and not failure.retryable:
                # Each item's own call says what is wrong, unless it is only the stream that is.
                self.works, failure = pipeline.was_answered or failure.cause is Cause.TIMEOUT, None
            for item in unanswered:
                self._unanswered(item, failure)

    async def _converse(self, pipeline: "Pipeline[Item]") -> OdlaError | None:
        def plan() -> Plan[None]:
            yield Send(Call(lambda: pipeline, lambda _: None, is_one_request=False), Attempts(None, 0, stop))

        stop = self._stop = Stop()
        if self._closed:
            return None
        try:
            await self._runtime.follow(plan(), stop)
        except OdlaError as failure:
            return failure
        except Exception as failure:  # a garbled reply, or a channel that was closed meanwhile
            return Cause.INTERNAL.error(f"the stream failed: {failure}")
        return Cause.UNAVAILABLE.error("the server ended the stream")
