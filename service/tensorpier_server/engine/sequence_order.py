"""Keeps the responses of a sequence's overlapping requests in the order in which the model sent them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self, TypeVar

_Response = TypeVar("_Response")


class SendingOrder:
    """An earlier response is passed on by a call, and a last one by a task's return, which takes turns of the loop.

    So the responses that follow a last one are held until that has been passed on.
    """

    def __init__(self) -> None:
        self._newest: asyncio.Future[None] | None = None  # ends once every response so far has been passed on

    def send(
        self, on_earlier: Callable[[_Response], Awaitable[None] | None], sent: _Response
    ) -> Awaitable[None] | None:
        if self._newest is None or self._newest.done():
            return on_earlier(sent)

        def send_now(_: object) -> None:
            own.set_result(None)
            on_earlier(sent)

        before, own = self.join()
        assert before is not None
        before.add_done_callback(send_now)
        return asyncio.shield(own)

    def join(self) -> tuple[asyncio.Future[None] | None, asyncio.Future[None]]:
        """What a new response must wait for, and what its successor will."""
        before, self._newest = self._newest, asyncio.get_running_loop().create_future()
        return None if before is None or before.done() else before, self._newest


class LastResponse:
    """An `async with` block around the wait for a request's last response, which ends in that response's turn."""

    def __init__(self, order: SendingOrder) -> None:
        self._order = order
        self._place: tuple[asyncio.Future[None] | None, asyncio.Future[None]] | None = None

    def has_come(self) -> None:
        self._place = self._place or self._order.join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        before, own = self._place = self._place or self._order.join()
        try:
            if before is not None:
                await asyncio.shield(before)
        finally:
            if before is None or before.done():
                own.set_result(None)
            else:
                before.add_done_callback(lambda _: own.set_result(None))


class ReadingOrder:
    """Lets the readers of several requests' responses take turns, in the order in which the responses came."""

    def __init__(self) -> None:
        self._unread: deque[object] = deque()  # the reader of each response
        self._waiters: dict[object, asyncio.Future[None]] = {}

    def note_for(self, reader: object) -> Callable[[], None]:
        """What to call as each of its responses comes."""
        return partial(self._unread.append, reader)

    async def wait_for_turn(self, reader: object) -> None:
        """A response that was not noted, such as a front end's timeout, has no turn to wait for."""
        if self._unread and self._unread[0] is not reader and reader in self._unread:
            self._waiters[reader] = waiter = asyncio.get_running_loop().create_future()
            await waiter

    def end_turn(self) -> None:
        self._unread.popleft()
        self._wake_next()

    def leave(self, reader: object) -> None:
        """Each reader must, whatever becomes of it."""
        self._waiters.pop(reader, None)
        for _ in range(self._unread.count(reader)):
            self._unread.remove(reader)
        self._wake_next()

    def _wake_next(self) -> None:
        if self._unread and (waiter := self._waiters.pop(self._unread[0], None)) is not None and not waiter.done():
            waiter.set_result(None)
