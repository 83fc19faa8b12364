"""Counts the work that the server has accepted, so that a shutdown can wait for it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tensorpier.protocol.errors import Cause

CUT_SHORT = "the server shut down before this request finished"
_DRAIN_POLL_SECONDS = 0.01


class Acceptance:
    """`with` it around each piece of work."""

    def __init__(self) -> None:
        self.draining = False
        self._accepted = 0
        self._waits: set[asyncio.Timeout] = set()

    def __enter__(self) -> None:
        if self.draining:
            raise Cause.UNAVAILABLE.error("the server is shutting down")
        self._accepted += 1

    def __exit__(self, *_: object) -> None:
        self._accepted -= 1

    @contextlib.asynccontextmanager
    async def until_drained(self) -> AsyncIterator[None]:
        """For a wait outside the scheduler, which must also end with an error when a drain runs out of time."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._waits.add(limit)
                yield
        except TimeoutError:
            raise Cause.UNAVAILABLE.error(CUT_SHORT) from None
        finally:
            self._waits.discard(limit)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, and give what was accepted this long to finish."""
        self.draining = True
        give_up_at = time.monotonic() + seconds
        while self._accepted and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for limit in self._waits:
            limit.reschedule(0)
