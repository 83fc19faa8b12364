"""Counts the work that the server has accepted, so that a shutdown can wait for it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.tenants.request_context import RequestContext

_DRAIN_POLL_SECONDS = 0.01


class DrainTracker:
    """Counts accepted work, with a `with` block around each piece, and refuses new work once the server drains."""

    def __init__(self) -> None:
        self.draining = False
        self._accepted = 0
        self._waits: dict[asyncio.Timeout, OdlaError | None] = {}

    def __enter__(self) -> None:
        if self.draining:
            raise Cause.UNAVAILABLE.error("the server is shutting down")
        self._accepted += 1

    def __exit__(self, *_: object) -> None:
        self._accepted -= 1

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Wrap a wait outside the scheduler, such as for a load, so that `fail_waits` can end it."""
        limit = asyncio.timeout(None)
        self._waits[limit] = None
        try:
            async with limit:
                yield
        except TimeoutError as expiry:
            raise self._waits[limit] or expiry from None
        finally:
            del self._waits[limit]

    @contextlib.asynccontextmanager
    async def waiting_until_deadline(self, context: RequestContext, now: float) -> AsyncIterator[None]:
        """`waiting`, which also fails at the request's deadline."""
        try:
            async with asyncio.timeout(None if context.timeout is None else context.deadline - now), self.waiting():
                yield
        except TimeoutError:
            raise context.timed_out() from None

    @contextlib.asynccontextmanager
    async def accepted_wait(self) -> AsyncIterator[None]:
        """Count a piece of work that consists of such a wait."""
        with self:
            async with self.waiting():
                yield

    def fail_waits(self, cause: Cause, message: str) -> None:
        for limit, error in self._waits.items():
            if error is None:
                self._waits[limit] = cause.error(message)
                limit.reschedule(0)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, and give what was accepted this long to finish."""
        self.draining = True
        give_up_at = time.monotonic() + seconds
        while self._accepted and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
