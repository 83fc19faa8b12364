"""Threads and tasks behind one interface, so that a map is written once, as coroutines.

On threads every wait blocks, so those coroutines never suspend and need no event loop.
"""

import asyncio
import contextlib
import contextvars
import operator
import threading
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorpier._calls import Result, timed_out
from tensorpier._plans import Plan
from tensorpier._stops import Stop
from tensorpier.protocol.errors import Cause

Activity: TypeAlias = Coroutine[Any, Any, None]

END = object()  # what a pull gives after the last item
# Enough for a source to give up the item that it is making, so that its owner can go on using it.
_JOIN_SECONDS = 0.25


class Signal(Protocol):
    """Wakes one waiter, which must then check again what it was waiting for."""

    def set(self) -> None: ...

    async def wait(self, seconds: float | None = None) -> None: ...


class Runtime(Protocol):
    """What a map needs of threads or of asyncio: to start a coroutine, to run a plan, and to wait."""

    def signal(self) -> Signal: ...

    def spawn(self, activity: Activity) -> None: ...

    async def follow(self, plan: Plan[Result], stop: Stop | None = None) -> Result: ...


class Reader(NamedTuple):
    """How a source is read. One that may block an event loop has a runtime apart from its map's."""

    pull: Callable[[], Awaitable[Any]]
    runtime: Runtime
    hand_over: Callable[[Callable[[], None]], object] = operator.call  # to the map's runtime


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    returned: Result
    try:
        coroutine.send(None)
    except StopIteration as finished:
        returned = finished.value
    return returned


class _ThreadSignal:
    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        if not self._event.is_set():
            self._event.set()

    async def wait(self, seconds: float | None = None) -> None:
        self._event.wait(seconds)
        self._event.clear()


class Threads:
    """The `Runtime` of a blocking client. Its threads are daemons, as a source may block for ever."""

    def __init__(self, follow: Callable[[Plan[Any]], Any]) -> None:
        self._follow = follow
        self._first: threading.Thread | None = None

    def signal(self) -> Signal:
        return _ThreadSignal()

    def spawn(self, activity: Activity) -> None:
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(run_blocking, activity), name="tensorpier-map", daemon=True)
        self._first = self._first or thread
        thread.start()

    async def follow(self, plan: Plan[Result], stop: Stop | None = None) -> Result:
        """The plan's own steps heed the stop, which they find in their `Attempts`."""
        returned: Result = self._follow(plan)
        return returned

    def reader_of(self, source: Any) -> Reader:
        if isinstance(source, AsyncIterable) and not isinstance(source, Iterable):
            raise Cause.BAD_REQUEST.error("only an AsyncClient maps over an asynchronous iterable")
        return Reader(_puller(source), self)

    def wait_for_the_source(self) -> None:
        if self._first is not None and self._first is not threading.current_thread():
            self._first.join(_JOIN_SECONDS)


class _TaskSignal:
    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.set = self._event.set

    async def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


class _HandOver:
    """Runs one thread's calls on a loop, which it wakes once for all that gather meanwhile."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Callable[[], None]] = deque()

    def __call__(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        if len(self._calls) == 1:
            with contextlib.suppress(RuntimeError):  # the source has outlasted the loop
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        while self._calls:
            self._calls[0]()
            self._calls.popleft()  # only now, so that a call which finds it there knows that it will be run too


class Tasks:
    """The `Runtime` of an asyncio client."""

    def __init__(self, follow: Callable[[Plan[Any]], Awaitable[Any]]) -> None:
        self._follow = follow
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads: Threads | None = None

    def signal(self) -> Signal:
        return _TaskSignal()

    def spawn(self, activity: Activity) -> None:
        task = asyncio.create_task(activity, name="tensorpier-map")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def follow(self, plan: Plan[Result], stop: Stop | None = None) -> Result:
        returned: Result
        if stop is None:
            returned = await self._follow(plan)
            return returned
        try:
            async with asyncio.timeout(None) as limit:
                with stop.by(lambda: limit.reschedule(0)):
                    returned = await self._follow(plan)
        except TimeoutError:
            raise timed_out() from None
        return returned

    def reader_of(self, source: Iterable[Any] | AsyncIterable[Any]) -> Reader:
        if isinstance(source, AsyncIterable):
            arriving = aiter(source)
            return Reader(lambda: anext(arriving, END), self)
        if isinstance(source, list | tuple):
            return Reader(_puller(source), self)
        loop = asyncio.get_running_loop()
        self._threads = Threads(lambda plan: asyncio.run_coroutine_threadsafe(self.follow(plan), loop).result())
        return Reader(_puller(source), self._threads, _HandOver(loop))

    async def end(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._threads is not None:
            await asyncio.to_thread(self._threads.wait_for_the_source)


def _puller(source: Iterable[Any]) -> Callable[[], Awaitable[Any]]:
    items = iter(source)

    async def pull() -> Any:
        return next(items, END)

    return pull
