"""Pools of HTTP connections, blocking and for asyncio.

They sit directly on httptools, because a general HTTP client costs several times the rest of a call.
A timeout or a cancellation closes the connection, which tells the server to drop the work.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections import deque
from functools import partial

from tensorpier._calls import Endpoint, hung_up, timed_out, tls_failed, unreachable
from tensorpier._http.messages import Reply, ReplyReader, Request, RequestWriter
from tensorpier._stops import Stop, hang_up, stopped_by
from tensorpier.protocol.errors import OdlaError

_READ_BYTES = 120 * 1024  # below the size at which malloc maps fresh pages for each read
_ASYNC_CONNECTIONS = 256


def _time_left(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _translate(failure: OSError, endpoint: Endpoint) -> OdlaError:
    if isinstance(failure, TimeoutError):
        return timed_out()
    if isinstance(failure, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return hung_up(endpoint, str(failure) or "the connection was closed")
    if isinstance(failure, ssl.SSLError):
        return tls_failed(endpoint.address, failure)
    return unreachable(endpoint.address, failure)


def _was_closed(idle: socket.socket) -> bool:
    """An idle connection has something to read only when the other side has closed it."""
    idle.setblocking(False)
    try:
        idle.recv(1)
    except OSError as failure:
        return not isinstance(failure, BlockingIOError | ssl.SSLWantReadError)
    return True


class HttpTransport:
    """A pool of blocking connections, which threads share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._writer = RequestWriter(endpoint)
        self._tls = None if endpoint.tls is None else endpoint.tls.context()
        self._idle: deque[socket.socket] = deque()
        self._owner = os.getpid()

    def send(self, request: Request, timeout: float | None, stop: Stop | None) -> Reply:
        deadline = None if timeout is None else time.monotonic() + timeout
        reader = ReplyReader()
        connection = None
        try:
            connection = self._connection(timeout)
            with stopped_by(stop, partial(hang_up, connection)):
                for piece in self._writer.write(request, _time_left(deadline)):
                    connection.settimeout(_time_left(deadline))
                    connection.sendall(piece)
                while not reader.done:
                    connection.settimeout(_time_left(deadline))
                    reader.feed(connection.recv(_READ_BYTES))
        except OSError as failure:
            raise _translate(failure, self._endpoint) from None
        finally:
            if connection is not None and reader.keep_alive:
                self._idle.append(connection)
            elif connection is not None:
                connection.close()
        return reader.reply(self._endpoint)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connection(self, timeout: float | None) -> socket.socket:
        if self._owner != os.getpid():  # after a fork, a shared socket would mix up the replies of two processes
            self._idle, self._owner = deque(), os.getpid()
        with contextlib.suppress(IndexError):  # other threads take from the pool too
            while _was_closed(idle := self._idle.pop()):
                idle.close()
            return idle
        connection = socket.create_connection((self._endpoint.host, self._endpoint.port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(connection, server_hostname=self._endpoint.host) if self._tls else connection


class AsyncHttpTransport:
    """A pool of asyncio connections. Past its size, calls wait for one."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._writer = RequestWriter(endpoint)
        self._tls = None if endpoint.tls is None else endpoint.tls.context()
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._slots = asyncio.Semaphore(_ASYNC_CONNECTIONS)

    async def send(self, request: Request, timeout: float | None) -> Reply:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout), contextlib.nullcontext() if request.urgent else self._slots:
                return await self._exchange(request, deadline)
        except OSError as failure:
            raise _translate(failure, self._endpoint) from None

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _exchange(self, request: Request, deadline: float | None) -> Reply:
        incoming, outgoing = await self._connection()
        reader = ReplyReader()
        try:
            for piece in self._writer.write(request, _time_left(deadline)):
                outgoing.write(piece)
            while not reader.done:
                reader.feed(await incoming.read(_READ_BYTES))
        finally:
            if reader.keep_alive:
                self._idle.append((incoming, outgoing))
            else:
                outgoing.transport.abort()
        return reader.reply(self._endpoint)

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            incoming, outgoing = self._idle.pop()
            if not incoming.at_eof() and not outgoing.is_closing():
                return incoming, outgoing
            outgoing.transport.abort()
        return await asyncio.open_connection(self._endpoint.host, self._endpoint.port, ssl=self._tls)
