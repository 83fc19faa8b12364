"""Opens and closes the HTTP port."""

import asyncio
import socket
import time

from tensorpier.protocol.addresses import join_address
from tensorpier_server.api.http.connection import Connection
from tensorpier_server.api.http.gate import Gate
from tensorpier_server.api.tls import Tls
from tensorpier_server.core import Core
from tensorpier_server.settings import SettingsError

# Longer than proxies and client pools keep an idle connection, so that they close it and we do not.
_IDLE_SECONDS = 120
_SWEEP_SECONDS = 10
_BACKLOG = 4096
_CLOSE_POLL_SECONDS = 0.01


class HttpDoor:
    def __init__(self, core: Core, tls: Tls | None) -> None:
        host, port = core.settings.host, core.settings.http_port
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as failure:
            raise SettingsError(
                f"cannot listen for HTTP on {host} port {port} (http_port): {failure.strerror}"
            ) from None
        self.host, port, *_ = self._socket.getsockname()
        self.address = join_address(self.host, port)
        self._tls = tls
        self._gate = Gate(core)
        self._limit = core.settings.max_request
        self._connections: set[Connection] = set()

    async def open(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._gate, self._limit, self._connections),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=self._tls.http_context() if self._tls else None,
        )
        self._sweep()

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._server.close()
        for connection in list(self._connections):
            connection.close_when_done()
        give_up_at = time.monotonic() + seconds
        while self._connections and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_CLOSE_POLL_SECONDS)

    def _sweep(self) -> None:
        for connection in list(self._connections):
            connection.abort_if_idle(_IDLE_SECONDS)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
