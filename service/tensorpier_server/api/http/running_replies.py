"""Replies that are written while their request runs, such as server-sent events."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import TypeAlias

import msgspec

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api.http.exchange import SUCCESS, Reply, Request, error_body, header

# One event or frame, in parts that need not be joined.
Item: TypeAlias = Sequence[Buffer]

EVENT_STREAM = "text/event-stream; charset=utf-8"
EVENT = b"data: %b\n\n"

_JOINED_BYTES = 64 * 1024
# The second header keeps nginx from holding pieces back.
_UNBUFFERED = header("cache-control", "no-cache") + header("x-accel-buffering", "no")


async def running_reply(
    request: Request, content_type: str, items: AsyncGenerator[Item, None], failed: Callable[[OdlaError], Item]
) -> Reply:
    """A reply that sends each item as it comes, and asks for the next only when the client has room for it.

    A failure before the first item is raised, and so gets its own HTTP status. A later one becomes the last item.
    `items` is closed if the client hangs up.
    """

    async def pieces() -> AsyncGenerator[Buffer, None]:
        async with aclosing(items):
            item = await anext(items, None)
            yield b""
            while item is not None:
                for piece in _joined_if_short(item):
                    yield piece
                try:
                    item = await anext(items, None)
                except Exception as failure:  # `items` has then ended
                    item = failed(request.scope.fail(failure))
        request.scope.end()

    await anext(rest := pieces())
    return Reply(200, header("content-type", content_type) + _UNBUFFERED + SUCCESS, [], None, rest, is_running=True)


async def event_stream(request: Request, data: AsyncGenerator[Item, None]) -> Reply:
    """Server-sent events, whose `data` must hold no line break. A late failure is an event with the error's body."""

    async def events() -> AsyncGenerator[Item, None]:
        async with aclosing(data):
            async for item in data:
                yield _event(item)

    def failed(error: OdlaError) -> Item:
        return _event([msgspec.json.encode(error_body(error))])

    return await running_reply(request, EVENT_STREAM, events(), failed)


def _event(data: Item) -> Item:
    return [b"data: ", *data, b"\n\n"]


def _joined_if_short(item: Item) -> Item:
    return [b"".join(item)] if sum(map(len, item)) <= _JOINED_BYTES else item
