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
BACKLOG_BYTES = 1024 * 1024
# Backlogs lie one behind the other: in a model's process, in the engine's and in a front end's.
_MOST_BACKLOGS = 4


def weight_of(response: Response) -> int:
    return size_of(response.outputs) + _OVERHEAD_BYTES


class Backlog:
    """The bytes of one request's responses that have been sent and not read. Past a limit, their senders wait."""

    __slots__ = ("_senders", "size")

    def __init__(self) -> None:
        self.size = 0
        self._senders: list[asyncio.Future[None]] = []

    def add(self, size: int) -> asyncio.Future[None] | None:
        """Returns what the sender must await before its next response, if the reader is behind."""
        self.size += size
        if self.size <= BACKLOG_BYTES:
            return None
        self._senders.append(room := asyncio.get_running_loop().create_future())
        return room

    def remove(self, size: int) -> None:
        self.size -= size
        if self._senders and self.size <= BACKLOG_BYTES // 2:
            self.wake_senders()

    def wake_senders(self) -> None:
        senders, self._senders = self._senders, []
        for room in senders:
            if not room.done():
                room.set_result(None)


class ResponseStream:
    """An async iterator over one request's responses, which ends with the final one or raises the request's failure.

    Use it in a `with` block: leaving that early cancels the request. Unread responses count as in flight, and their
    sender is made to wait for a slow reader. If it goes on regardless, the request fails at about `max_unread` bytes.
    """

    __slots__ = (
        "_backlog",
        "_ended",
        "_max_unread",
        "_reservation",
        "_taken",
        "_task",
        "_unread",
        "_waiter",
        "on_arrival",
    )

    def __init__(
        self, run: Callable[[OnEarlier], Awaitable[Response]], reservation: ByteReservation, max_unread: int
    ) -> None:
        self.on_arrival: Callable[[], None] | None = None  # of each response, or of the failure
        self._reservation = reservation
        self._max_unread = max_unread
        self._unread: deque[tuple[Response | Exception, int]] = deque()  # with the bytes reserved for each
        self._backlog = Backlog()
        self._taken = 0
        self._ended = False  # nothing more will be added
        self._waiter: asyncio.Future[None] | None = None
        self._task = asyncio.get_running_loop().create_task(self._run(run))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = True
        self._task.cancel()
        self._backlog.wake_senders()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self._taken:  # the reader is done with the response before
            self._reservation.shrink(self._taken)
            self._backlog.remove(self._taken)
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

    def _add_earlier(self, response: Response) -> Awaitable[None] | None:
        if self._ended:
            return None
        size = weight_of(response)
        try:
            if self._backlog.size > self._max_unread + _MOST_BACKLOGS * BACKLOG_BYTES:
                raise Cause.TOO_LARGE.error(
                    f"the request's unread responses are over the limit of {self._max_unread} bytes (max_response)"
                )
            self._reservation.grow(size, has_run=True)
        except OdlaError as failure:
            self._add(failure)
            self._task.cancel()
            return None
        self._add(response, size)
        return self._backlog.add(size)

    def _add(self, response: Response | Exception, size: int = 0) -> None:
        """Only an earlier response has a `size`. Anything else ends the stream."""
        if not self._ended:
            self._ended = not size
            self._unread.append((response, size))
            if self.on_arrival is not None:
                self.on_arrival()
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
