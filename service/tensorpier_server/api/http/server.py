"""Opens and closes the HTTP port, and bounds its connections."""

import asyncio
import contextlib
import socket
import time
from collections import defaultdict
from typing import Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS, most_connections
from tensorpier_server.api.http.connection import Connection
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.api.tls import Tls
from tensorpier_server.settings import Settings

_SWEEP_SECONDS = 2
_ACCEPTS_AT_ONCE = 16
_ACCEPT_PAUSE_SECONDS = 0.1
_CLOSE_POLL_SECONDS = 0.01
_PARTS = 16  # a full front end drops one such part of its connections


class HttpServer:
    """The HTTP front end.

    It does its own accepting, because the loop's server shows no connection until its TLS handshake is over.
    """

    def __init__(self, handler: HttpHandler, settings: Settings, listener: socket.socket, tls: Tls | None) -> None:
        self._socket = listener
        self._loop = asyncio.get_running_loop()
        self._tls: dict[str, Any] = {}
        if tls is not None:
            self._tls = {"ssl": tls.http_context(), "ssl_handshake_timeout": HANDSHAKE_SECONDS}
        self._handler = handler
        self._limit = settings.max_request
        self._most = most_connections()
        self._connections: set[Connection] = set()
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}  # in order of arrival

    async def open(self) -> None:
        self._listen()
        self._sweep()

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for connection in list(self._connections):
            connection.close_when_done()
        give_up_at = time.monotonic() + seconds
        while self._connections and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_CLOSE_POLL_SECONDS)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                peer, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of descriptors
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._listen)
                return
            if len(self._connections) + len(self._handshakes) >= self._most:
                self._make_room()
            self._handshakes[peer] = asyncio.create_task(self._shake_hands(peer))

    async def _shake_hands(self, peer: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._handler, self._limit, self._connections), peer, **self._tls
            )
        except OSError:
            peer.close()
        finally:
            self._handshakes.pop(peer, None)

    def _make_room(self) -> None:
        """Drop some connections of the tenant that has most. Those that have shown no key count as one tenant."""
        by_tenant = defaultdict(list)
        for connection in self._connections:
            by_tenant[connection.caller.tenant.name if connection.caller else ""].append(connection)
        crowd, count = max(by_tenant.values(), key=len, default=[]), 1 + self._most // _PARTS
        if len(self._handshakes) > len(crowd):
            for peer in list(self._handshakes)[:count]:
                with contextlib.suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
            return
        reason = Cause.UNAVAILABLE.error(f"the server is at its limit of {self._most} HTTP connections")
        for connection in sorted(crowd, key=lambda one: (one.busy, one.active_at))[:count]:
            connection.drop(reason)

    def _sweep(self) -> None:
        for connection in list(self._connections):
            connection.check_pace(_SWEEP_SECONDS)
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
