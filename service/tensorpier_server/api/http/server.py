"""Opens and closes the HTTP port, and bounds its connections."""

import asyncio
import itertools
import socket
import time
from functools import partial
from typing import Any, cast

import uvicorn
from uvicorn.server import ServerState

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.connection_limits import (
    HANDSHAKE_SECONDS,
    connections_to_drop,
    largest_crowd,
    most_connections,
)
from tensorpier_server.api.http.connection import Connection
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.api.http.request_reader import NEWCOMER
from tensorpier_server.api.stalls import stall_timeout
from tensorpier_server.api.tls import Tls
from tensorpier_server.tenants.tenant import NOBODY
from tensorpier_server.tenants.turns import TURNS, next_turn

_SWEEP_SECONDS = 2
_SWEPT_AT_ONCE = 64
_ACCEPTS_AT_ONCE = 16
_ACCEPT_PAUSE_SECONDS = 0.1
_HEAD_START_SECONDS = 0.002  # that front ends with fewer connections have on a new one
_TLS_HANDSHAKE_SECONDS = 0.001  # of CPU time, roughly
_TLS_HANDSHAKE, _TLS_HEADER_BYTES = b"\x16", 5  # a record's header ends in two bytes of length
_CLOSE_POLL_SECONDS = 0.01


class HttpServer:
    """A front end's HTTP server: uvicorn's protocol on a listening socket, which other front ends may share.

    It does its own accepting, because the loop's server shows no connection until its TLS handshake is over.
    """

    def __init__(self, handler: HttpHandler, listener: socket.socket, tls: Tls | None) -> None:
        self._handler, self._socket = handler, listener
        self._loop = asyncio.get_running_loop()
        self._tls: dict[str, Any] = {}
        if tls is not None:
            self._tls = {"ssl": tls.http_context(), "ssl_handshake_timeout": HANDSHAKE_SECONDS}
        self._config = uvicorn.Config(
            handler.app,
            http="httptools",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            workers=1,  # or it reads WEB_CONCURRENCY, and fails on another server's `auto`
        )
        self._state = ServerState()
        self._connections = cast(set[Connection], self._state.connections)
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}  # in order of arrival
        self._most = most_connections()
        self._listeners, self._tally = handler.engine.tally("http listeners"), handler.engine.tally("http connections")
        self._tallied = 0

    async def open(self) -> None:
        self._listeners.add(NOBODY.tenant, 1)
        self._listen()
        self._sweeping = asyncio.create_task(self._sweep())

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._sweeping.cancel()
        give_up_at = time.monotonic() + seconds
        while True:  # a connection that was accepted just now joins a few turns of the loop later
            for connection in list(self._connections):
                connection.shutdown()
            if not self._connections or time.monotonic() >= give_up_at:
                return
            await asyncio.sleep(_CLOSE_POLL_SECONDS)

    def _listen(self, has_waited: bool = False) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)
            self._accept(has_waited)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(seconds, self._listen, True)

    def _accept(self, has_waited: bool = False) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            excess = self._excess()
            if excess > 0 and not has_waited:
                return self._pause(_HEAD_START_SECONDS)
            try:
                peer, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError:  # out of descriptors
                return self._pause(_ACCEPT_PAUSE_SECONDS)
            if excess >= 0 and self._tally.total >= self._most:
                self._make_room()
            self._handshakes[peer] = task = asyncio.create_task(self._shake_hands(peer))
            task.add_done_callback(partial(self._end_handshake, peer))
        return None

    def _excess(self) -> float:
        """How many more connections this front end has than the mean of all."""
        count = len(self._connections) + len(self._handshakes)
        self._tally.add(NOBODY.tenant, count - self._tallied)
        self._tallied = count
        return count - self._tally.total / self._listeners.total

    async def _shake_hands(self, peer: socket.socket) -> None:
        if self._tls:
            peer.setblocking(False)
            await self._wait_for_hello(peer)
        await self._loop.connect_accepted_socket(self._protocol, peer, **self._tls)
        self._handshakes.pop(peer, None)

    def _end_handshake(self, peer: socket.socket, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception() is not None:
            self._handshakes.pop(peer, None)
            peer.close()

    def _protocol(self) -> Any:
        return Connection(self._config, self._state, self._handler).buffered()

    async def _wait_for_hello(self, peer: socket.socket) -> None:
        """The loop signs a handshake as soon as it can read it, so it gets the socket only in a newcomer's turn."""

        async def pay() -> None:
            TURNS.charge(NEWCOMER, _TLS_HANDSHAKE_SECONDS)

        async with stall_timeout(HANDSHAKE_SECONDS):
            await self._wait_for_bytes(peer, _TLS_HEADER_BYTES)
            if (record := peer.recv(_TLS_HEADER_BYTES, socket.MSG_PEEK)).startswith(_TLS_HANDSHAKE):
                await self._wait_for_bytes(peer, _TLS_HEADER_BYTES + int.from_bytes(record[3:]))
        await TURNS.run(NEWCOMER, pay())

    async def _wait_for_bytes(self, peer: socket.socket, count: int) -> None:
        """Until so many can be read, or the peer has closed."""
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)
        self._loop.add_reader(peer.fileno(), (readable := asyncio.Event()).set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(peer.fileno())
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def _make_room(self) -> None:
        """Drop some connections of the tenant that has most. Those that have shown no key count as one tenant."""
        crowd = largest_crowd(self._connections)
        # A plain socket is about to be a connection. If it were cancelled, uvloop would close it and not tell us.
        if self._tls and len(self._handshakes) > len(crowd):
            for peer in list(itertools.islice(self._handshakes, _ACCEPTS_AT_ONCE)):
                self._handshakes.pop(peer).cancel()
            return
        reason = Cause.UNAVAILABLE.error(f"the server is at its limit of {self._most} HTTP connections")
        for connection in connections_to_drop(crowd, self._tallied):
            connection.drop(reason)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._excess()
            for count, connection in enumerate(list(self._connections), 1):
                if connection in self._connections:
                    connection.check_pace(_SWEEP_SECONDS)
                if count % _SWEPT_AT_ONCE == 0:
                    await next_turn()
