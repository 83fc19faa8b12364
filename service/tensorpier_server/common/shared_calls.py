"""Lets concurrent callers share one costly read, without any of them getting a stale result."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class _Call(Generic[_Result]):
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.results: list[_Result] = []  # stays empty if the call fails or is cancelled


class SharedCalls(Generic[_Result]):
    """Runs one call at a time for each key. Those who arrive during a call all get the result of the next one.

    So a result is never older than the request for it. A call runs in one of its callers' tasks, and is charged to
    that caller. If it fails or is cancelled, another caller takes over.
    """

    def __init__(self) -> None:
        self._running: dict[Hashable, _Call[_Result]] = {}

    async def call(self, key: Hashable, read: Callable[[], Awaitable[_Result]]) -> _Result:
        if (earlier := self._running.get(key)) is not None:
            await earlier.ended.wait()
        while (call := self._running.get(key)) is not None:
            await call.ended.wait()
            if call.results:
                return call.results[0]
        call = self._running[key] = _Call()
        try:
            call.results.append(await read())
            return call.results[0]
        finally:
            del self._running[key]
            call.ended.set()
