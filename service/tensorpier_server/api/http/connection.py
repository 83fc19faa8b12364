"""uvicorn's HTTP/1.1 protocol, with a shorter path for the tensor routes, and with cancellation at a hang-up.

uvicorn parses heads into ASGI scopes, and frames, streams and paces replies. The tensor routes skip ASGI unless their
reply is streamed; `python -m benchmarks asgi` measures what that gains. This and `RequestReader` rely on uvicorn's
internals, which is why its version is bounded.
"""

import asyncio
import contextlib
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

from starlette.types import Message
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.api.http.exchange import Reply, Request, header_pairs
from tensorpier_server.api.http.handler import HttpHandler, error_reply
from tensorpier_server.api.http.pace import Pace
from tensorpier_server.api.http.request_reader import SYSTEM_CALL_BYTES, RequestReader
from tensorpier_server.tenants.turns import TURNS, next_turn

_TLS_WRITE_BYTES = 256 * 1024  # TLS encrypts all that it is given at once, into a buffer of its own
_CALLBACKS = "connection_made", "connection_lost", "eof_received", "pause_writing", "resume_writing"
_CLOSE, _KEEP_ALIVE = b"connection: close\r\n", b"connection: keep-alive\r\n"


class Connection(HttpToolsProtocol):
    """One client's connection. One task serves its requests, in order, and a hang-up cancels that task."""

    def __init__(self, config: Config, state: ServerState, handler: HttpHandler) -> None:
        super().__init__(config, state, {})
        self._handler, self._reader = handler, RequestReader(self, handler)
        self._pace = Pace(handler.engine.settings.idle_timeout_seconds)
        self._replies = self._sent_bytes = 0

    def buffered(self) -> Any:
        """The object for the transport. uvloop never reads into a buffer of a subclass of `asyncio.Protocol`."""
        reader, callbacks = self._reader, {name: getattr(self, name) for name in _CALLBACKS}
        return SimpleNamespace(get_buffer=reader.get_buffer, buffer_updated=reader.buffer_updated, **callbacks)

    @property
    def tenant(self) -> str:
        return self._reader.caller.tenant.name

    @property
    def busy(self) -> bool:
        return self._reader.arrival is None

    @property
    def active_at(self) -> float:
        return self._pace.active_at

    def shutdown(self) -> None:
        self._reader.keep_alive = False
        if not self.busy and not self._reader.is_mid_request:
            self.transport.close()

    def check_pace(self, elapsed: float) -> None:
        """Drop a client that keeps us waiting."""
        reader, unsent = self._reader, self.transport.get_write_buffer_size()
        moved, is_sending = reader.body_bytes + self._sent_bytes - unsent, unsent > 0 or self.flow.write_paused
        if stall := self._pace.check(elapsed, self._replies, moved, reader.is_mid_request, self.busy, is_sending):
            self.drop(stall)

    def drop(self, reason: OdlaError) -> None:
        """Abort the connection. The reason is sent only if it cannot be taken for another request's reply."""
        reader = self._reader
        is_owed = not reader.request.has_reply if reader.request else reader.is_mid_request or not self._replies
        if is_owed and not self.busy and not self.transport.is_closing():
            self._write(request := reader.give_up(reason), error_reply(request.head, request.refusal or reason))
        self.connections.discard(self)
        self.transport.abort()

    # What the event loop and uvicorn call

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._write_bytes = _TLS_WRITE_BYTES if self.scheme == "https" else SYSTEM_CALL_BYTES
        self._task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._task.cancel()
        self._reader.close()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: object) -> None:
        """`_serve` runs the request, once it is admitted and whole. Until it uses the cycle, that counts as done."""
        cycle.response_complete, cycle.waiting_for_100_continue = True, False
        self._reader.keep_alive &= self.parser.should_keep_alive()  # uvicorn's own rule closes all of HTTP/1.0

    def on_response_complete(self) -> None:
        """`check_pace` closes idle connections, which costs less than a timer for each request."""

    # Serving

    async def _serve(self) -> None:
        reader = self._reader
        # A cancelled task would keep its traceback, and with it the request's tensors.
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(self.transport):
            while reader.keep_alive and not self.transport.is_closing():
                while reader.request is None or (reader.is_mid_body and reader.request.refusal is None):
                    await reader.read()
                await self._answer(reader.request)
                while reader.is_mid_body:  # to close on an unread body would reset the reply
                    await reader.read()
                reader.request = None

    async def _answer(self, request: Request) -> None:
        request.finish()
        request.scope.activate()
        if request.refusal is None:
            try:
                await request.scope.run(self._respond(request))
            except Exception as failure:
                await request.scope.hold_if_late(request.refuse(failure))
        if request.refusal is not None:
            if request.has_reply:  # a stream has failed, and must not look whole
                request.scope.end(request.refusal)
                self.transport.abort()
                return
            started = time.perf_counter()
            self._write(request, error_reply(request.head, request.refusal))
            TURNS.charge(request.context.caller, time.perf_counter() - started)
        request.drop_body()
        if self.flow.write_paused:
            await self.flow.drain()
        self._replies += 1
        request.scope.close()

    async def _respond(self, request: Request) -> None:
        if not request.head.skips_asgi:
            # From this version of ASGI on, Starlette streams in the request's own task, and so in its turns.
            scope = {**self.scope, "request": request, "asgi": {"version": "3.0", "spec_version": "2.4"}}
            await self.app(scope, self._use_cycle().receive, partial(self._send, request))
        elif (reply := await self._handler.respond(request)).rest is None and (reply.size or 0) <= self._write_bytes:
            self._write(request, reply)
            return
        else:
            self._use_cycle()
            reply = reply._replace(headers=reply.headers + self._handler.common_headers(request))
            if not reply.is_running:
                request.scope.end()
            await reply.stream(partial(self._send, request))
        request.scope.end(request.refusal)

    def _write(self, request: Request, reply: Reply) -> None:
        """Write a whole reply at once."""
        request.has_reply, size, common = True, reply.size or 0, self._handler.common_headers(request)
        request.scope.end(request.refusal)
        fate = _CLOSE if not self._reader.keep_alive else _KEEP_ALIVE if request.head.is_http_1_0 else b""
        head = b"%b%b%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[reply.code], reply.headers, common, fate, size)
        if not self.transport.is_closing():
            self._sent_bytes += size
            self.transport.writelines([head] if request.head.method == "HEAD" else [head, *reply.parts])

    def _use_cycle(self) -> RequestResponseCycle:
        """A cycle sends only one reply, so the next head must be parsed even if it is the same."""
        self._reader.repeated, self.cycle.response_complete = None, False
        return self.cycle

    async def _send(self, request: Request, message: Message) -> None:
        """ASGI's `send`."""
        cycle, reader, size = self.cycle, self._reader, len(body := message.get("body", b""))
        if size > (step := self._write_bytes):
            for start in range(0, size, step):
                piece = memoryview(body)[start : start + step]
                await self._send(request, {**message, "body": piece, "more_body": True})
            await self._send(request, {**message, "body": b""})
            return
        if self.transport.is_closing():
            raise asyncio.CancelledError
        if request.head.is_http_1_0:  # it cannot read chunks, so a body without a length ends with the connection
            cycle.chunked_encoding, cycle.expected_content_length = False, size
            if not request.has_reply:
                reader.keep_alive &= any(name == b"content-length" for name, _ in message["headers"])
                message["headers"] += header_pairs(_KEEP_ALIVE if reader.keep_alive else b"")
        if not request.has_reply:
            request.has_reply, cycle.keep_alive = True, reader.keep_alive
        await cycle.send(message)  # type: ignore[arg-type]
        self._sent_bytes += size
        if message.get("more_body"):  # or a stream that never waits would keep the loop
            await next_turn()
