"""Turns a running request into the stream of its responses."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.engine.messages import Response
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.in_flight import ByteReservation

# Takes a response that is not final. If the reader is behind, the sender awaits what this returns.
OnEarlier: TypeAlias = Callable[[Response], Awaitable[None] | None]

# What an unread response counts for beside its tensors, so that empty ones are bounded too.
_OVERHEAD_BYTES = 1024


class ResponseStream:
    """An async iterator over one request's responses, which ends with the final one or raises the request's failure.

    Use it in a `with` block: leaving that early cancels the request. A worker does not wait for a slow reader, so
    unread responses count as in flight, and the request fails once they are over `max_unread` bytes.
    """

    __slots__ = ("_ended", "_max_unread", "_reservation", "_taken", "_task", "_unread", "_unread_bytes", "_waiter")

    def __init__(
        self, run: Callable[[OnEarlier], Awaitable[Response]], reservation: ByteReservation, max_unread: int
    ) -> None:
        self._reservation = reservation
        self._max_unread = max_unread
        self._unread: deque[tuple[Response | Exception, int]] = deque()  # with the bytes reserved for each
        self._unread_bytes = self._taken = 0
        self._ended = False  # nothing more will be added
        self._waiter: asyncio.Future[None] | None = None
        self._task = asyncio.get_running_loop().create_task(self._run(run))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = True
        self._task.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self._taken:  # the reader is done with the response before
            self._reservation.shrink(self._taken)
            self._unread_bytes -= self._taken
            self._taken = 0
        if not self._unread:
            if self._ended:
                raise StopAsyncIteration
            self._waiter = self._task.get_loop().create_future()
            await self._waiter
        response, self._taken = self._unread.popleft()
        if isinstance(response, Exception):
            raise response
        return response

    async def _run(self, run: Callable[[OnEarlier], Awaitable[Response]]) -> None:
        try:
            self._add(await run(self._add_earlier))
        except Exception as failure:
            self._add(failure)

    def _add_earlier(self, response: Response) -> None:
        if self._ended:
            return
        size = size_of(response.outputs) + _OVERHEAD_BYTES
        try:
            if self._unread_bytes and self._unread_bytes + size > self._max_unread:
                raise Cause.TOO_LARGE.error(
                    f"the request's unread responses are over the limit of {self._max_unread} bytes (max_response)"
                )
            self._reservation.grow(size, has_run=True)
        except OdlaError as failure:
            self._add(failure)
            self._task.cancel()
        else:
            self._unread_bytes += size
            self._add(response, size)

    def _add(self, response: Response | Exception, size: int = 0) -> None:
        """Only an earlier response has a `size`. Anything else ends the stream."""
        if not self._ended:
            self._ended = not size
            self._unread.append((response, size))
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
