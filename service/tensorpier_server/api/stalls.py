"""Timers for clients that stall. They go by running time, since no byte can move while the server is frozen."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from tensorpier_server.common.running_time import running_time

_SHORTEST_WAIT_SECONDS = 0.001  # the loop's timers are no finer


class StallTimer:
    """Calls back once the process has run for so many seconds, unless it is cancelled."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._due = running_time() + seconds
        self._callback = callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        if (left := self._due - running_time()) > _SHORTEST_WAIT_SECONDS:
            self._handle = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._callback()


@contextlib.asynccontextmanager
async def stall_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`."""
    async with asyncio.timeout(None) as limit:
        timer = StallTimer(seconds, lambda: limit.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
