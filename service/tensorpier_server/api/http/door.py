"""Opens and closes the HTTP port."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn

from tensorpier_server.api import rules
from tensorpier_server.api.http.connection import Connection
from tensorpier_server.api.http.gate import Gate
from tensorpier_server.core import Core
from tensorpier_server.settings import SettingsError

# Longer than proxies and client pools keep an idle connection, so that they close it and we do not.
_KEEP_ALIVE_SECONDS = 120


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the application drains on signals itself


class HttpDoor:
    def __init__(self, core: Core) -> None:
        host, port = core.settings.host, core.settings.http_port
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as failure:
            raise SettingsError(
                f"cannot listen for HTTP on {host} port {port} (http_port): {failure.strerror}"
            ) from None
        self.address = rules.join_address(host, self._socket.getsockname()[1])
        config = uvicorn.Config(
            Gate(core),
            http=Connection,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = _Server(config)

    async def open(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=seconds)
