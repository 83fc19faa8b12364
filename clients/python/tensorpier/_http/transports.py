"""Pools of HTTP connections, blocking and for asyncio.

They sit directly on httptools, because a general HTTP library makes small calls far slower (`benchmarks/sdk_http.py`).
A timeout, a cancellation or a stream that is closed early closes the connection, so the server drops the work.
"""

import asyncio
import contextlib
import os
import select
import socket
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeAlias

from tensorpier._calls import Headers, Result
from tensorpier._http.bodies import Body, Piece
from tensorpier._http.messages import Link, ReplyReader, Request, TunnelReader
from tensorpier._stops import Stop, hang_up, stopped_by
from tensorpier.protocol.tensors import Buffer

_READ_BYTES = 120 * 1024  # below the size at which malloc maps fresh pages for each read
_ASYNC_CONNECTIONS = 256

_Streams: TypeAlias = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _time_left(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


async def _within(deadline: float | None, wait: Callable[[], Awaitable[Result]]) -> Result:
    async with asyncio.timeout(_time_left(deadline)):
        return await wait()


def _was_closed(idle: Any) -> bool:
    """An idle socket has something to read only when the other side has closed it."""
    if not hasattr(select, "poll"):  # Windows. Elsewhere `select` takes no descriptor above 1023
        return bool(select.select([idle], [], [], 0)[0])
    poller = select.poll()
    poller.register(idle, select.POLLIN)
    return bool(poller.poll(0))


class HttpTransport:
    """A pool of blocking connections, which threads share."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: deque[socket.socket] = deque()
        self._owner = os.getpid()

    def send(self, request: Request, headers: Headers, timeout: float | None, stop: Stop | None) -> Body:
        body = request.receiver()
        with contextlib.closing(self.stream(request, headers, timeout, stop)) as pieces:
            for piece in pieces:
                body.add(piece)
        return body

    def stream(
        self, request: Request, headers: Headers, timeout: float | None, stop: Stop | None
    ) -> Generator[Piece, None, None]:
        """The reply's body as it comes, read no faster than it is taken. `timeout` is for the whole of it."""
        deadline = None if timeout is None else time.monotonic() + timeout
        reader, connection = ReplyReader(self._link), None
        try:
            connection = self._take_idle() or self._connect(deadline, stop)
            buffers = self._link.write(request, headers, _time_left(deadline))
            yield from _exchange(connection, buffers, reader, deadline, stop)
        except OSError as failure:
            stopped = stop is not None and stop.requested
            raise self._link.error_for(TimeoutError() if stopped else failure, connection is not None) from None
        finally:
            if connection is not None and reader.keep_alive:
                self._idle.append(connection)
            elif connection is not None:
                connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> socket.socket | None:
        if self._owner != os.getpid():  # after a fork, a shared socket would mix up the replies of two processes
            self._idle, self._owner = deque(), os.getpid()
        try:
            while _was_closed(idle := self._idle.pop()):
                idle.close()
        except IndexError:
            return None
        return idle

    def _connect(self, deadline: float | None, stop: Stop | None) -> socket.socket:
        link = self._link
        connection = socket.create_connection(link.first_hop, _time_left(deadline))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if link.tls is None:
            return connection
        with connection:  # the TLS socket takes its descriptor over
            if link.tunnel_request:
                list(_exchange(connection, [link.tunnel_request], TunnelReader(link), deadline, stop))
            return link.tls.wrap_socket(connection, server_hostname=link.endpoint.host)


def _exchange(
    connection: socket.socket, buffers: Iterable[Buffer], reader: ReplyReader, deadline: float | None, stop: Stop | None
) -> Generator[Piece, None, None]:
    with stopped_by(stop, partial(hang_up, connection)):
        with contextlib.suppress(ConnectionError):  # the peer may have sent a refusal, and closed without reading on
            for buffer in buffers:
                connection.settimeout(_time_left(deadline))
                connection.sendall(buffer)
        while not reader.done:
            connection.settimeout(_time_left(deadline))
            if piece := reader.feed(connection.recv(_READ_BYTES)):
                yield piece


class AsyncHttpTransport:
    """A pool of asyncio connections. Past its size, calls wait for one."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: list[_Streams] = []
        self._slots = asyncio.Semaphore(_ASYNC_CONNECTIONS)

    async def send(self, request: Request, headers: Headers, timeout: float | None) -> Body:
        body = request.receiver()
        async with contextlib.aclosing(self.stream(request, headers, timeout)) as pieces:
            async for piece in pieces:
                body.add(piece)
        return body

    async def stream(self, request: Request, headers: Headers, timeout: float | None) -> AsyncGenerator[Piece, None]:
        """As `HttpTransport.stream`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        reader, connected = ReplyReader(self._link), False
        try:
            incoming, outgoing = await self._acquire(request.urgent, deadline)
            connected, timer = True, None
            try:
                if (left := _time_left(deadline)) is not None:
                    # `asyncio.timeout` would cancel whatever the caller awaits between two pieces.
                    timer = asyncio.get_running_loop().call_later(left, incoming.set_exception, TimeoutError())
                for buffer in self._link.write(request, headers, left):
                    outgoing.write(buffer)
                while not reader.done:
                    if piece := reader.feed(await incoming.read(_READ_BYTES)):
                        yield piece
            finally:
                if timer is not None:
                    timer.cancel()
                if reader.keep_alive:
                    self._idle.append((incoming, outgoing))
                else:
                    outgoing.transport.abort()
                if not request.urgent:
                    self._slots.release()
        except OSError as failure:
            raise self._link.error_for(failure, connected) from None

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _acquire(self, urgent: bool, deadline: float | None) -> _Streams:
        """A connection, and one of the slots unless the request is urgent. A timer is set only if it must wait."""
        if not urgent:
            acquiring = self._slots.acquire
            await (_within(deadline, acquiring) if self._slots.locked() else acquiring())
        try:
            return self._take_idle() or await _within(deadline, self._connect)
        except BaseException:
            if not urgent:
                self._slots.release()
            raise

    def _take_idle(self) -> _Streams | None:
        while self._idle:
            incoming, outgoing = self._idle.pop()
            # The socket itself is asked, since the event loop may not have run since it was closed.
            if not (outgoing.is_closing() or incoming.exception() or _was_closed(outgoing.get_extra_info("socket"))):
                return incoming, outgoing
            outgoing.transport.abort()
        return None

    async def _connect(self) -> _Streams:
        link = self._link
        if not link.tunnel_request or not link.tls:
            return await asyncio.open_connection(*link.first_hop, ssl=link.tls)
        incoming, outgoing = await asyncio.open_connection(*link.first_hop)
        try:
            outgoing.write(link.tunnel_request)
            reader = TunnelReader(link)
            while not reader.done:
                reader.feed(await incoming.read(_READ_BYTES))
            await outgoing.start_tls(link.tls, server_hostname=link.endpoint.host)
        except BaseException:
            outgoing.transport.abort()
            raise
        return incoming, outgoing
