"""uvicorn's connection, with two changes: a hang-up cancels the request, and broken HTTP gets our kind of error."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http.exchange import error_reply

STATE_KEY = "connection"


class Connection(HttpToolsProtocol):
    """ASGI reports a hang-up only to a second task that waits for it, which is too costly for small requests."""

    serving: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {STATE_KEY: self}

    def cancel_on_hang_up(self) -> None:
        """Tie the current task to this connection, until `serving` is cleared."""
        if self.transport.is_closing():
            raise asyncio.CancelledError
        self.serving = asyncio.current_task()
        self.flow.resume_reading()  # a paused socket never notices the hang-up

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}
        if self.serving is not None:
            self.serving.cancel()

    def send_400_response(self, msg: str) -> None:
        _, headers, parts = error_reply(Cause.BAD_REQUEST.error("the request is not valid HTTP/1.1"))
        body = b"".join(parts)
        headers += [(b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        lines = b"".join(b"%b: %b\r\n" % header for header in headers)
        self.transport.write(b"HTTP/1.1 400 Bad Request\r\n%b\r\n%b" % (lines, body))
        self.transport.close()
