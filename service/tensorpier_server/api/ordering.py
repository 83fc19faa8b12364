"""Brings a sequence's requests to the engine in their order, though an earlier one may take longer to prepare."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

from tensorpier_server.tenants.request_context import RequestContext


class Line:
    """Requests on their way to the engine, in order of arrival. Each must `leave`, whatever becomes of it."""

    def __init__(self) -> None:
        self._waiters: dict[RequestContext, asyncio.Future[None] | None] = {}

    def join(self, context: RequestContext) -> None:
        self._waiters[context] = None

    async def reach_front(self, context: RequestContext) -> None:
        if next(iter(self._waiters)) is not context:
            self._waiters[context] = waiter = asyncio.get_running_loop().create_future()
            await waiter

    def leave(self, context: RequestContext) -> None:
        """The next request goes on only when this one's task has given up the loop."""
        self._waiters.pop(context, None)
        if self._waiters and (waiter := next(iter(self._waiters.values()))) is not None and not waiter.done():
            waiter.set_result(None)


class SequenceLines:
    """A line for each sequence that has requests on their way."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, Line] = WeakValueDictionary()

    def join(self, context: RequestContext | None) -> Line | None:
        """The line that the request has joined, if it is part of a sequence."""
        if context is None or context.extras is None or not context.extras.sequence_id:
            return None
        line = self._lines.setdefault((context.caller.tenant, context.extras.sequence_id), Line())
        line.join(context)
        return line
