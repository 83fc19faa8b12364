"""uvicorn's HTTP/1.1 protocol, with the limits that it lacks and a shorter path for the tensor routes.

uvicorn parses heads into ASGI scopes, and frames, streams and paces replies. It has no bound on a head's size, on a
client's pace or on pipelined requests, and does not cancel a request at a hang-up. So it is fed one head at a time, and
a body goes to its `Request`. The tensor routes skip ASGI unless their reply is streamed; `python -m benchmarks asgi`
measures what that gains. This relies on uvicorn's internals, which is why its version is bounded.
"""

import asyncio
import contextlib
import time
from types import SimpleNamespace
from typing import Any

import httptools
from starlette.types import Message
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api.connection_limits import IDLE_SECONDS, MAX_HEAD_BYTES
from tensorpier_server.api.http.exchange import Head, Reply, Request, error_reply
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.turns import TURNS, next_turn

# Pays for a connection until its first request, so that it does not wait behind those that have shown no key.
NEWCOMER = Caller(NOBODY.tenant, "new connection")

_MAX_HEADERS = 256
_SLOWEST_BYTES_A_SECOND = 1024
_PARSED_BYTES = 8 * 1024  # at a time; the parser cannot be paused, and calls back for every few bytes at worst
_USUAL_HEAD_BYTES = 2048  # such a head is parsed at once even on a busy loop, to learn whose turn to wait for
_READ_AHEAD_BYTES = 32 * 1024  # up to this we read on behind a request, to see a hang-up
_SYSTEM_CALL_BYTES = 1024 * 1024  # so that a fast client cannot keep the loop in one read or write
_TLS_WRITE_BYTES = 256 * 1024  # TLS encrypts all that it is given at once, into a buffer of its own
# All connections read into this, but for staged bodies. Each read is copied before the next begins.
_READ_BUFFER = memoryview(bytearray(256 * 1024))
_HEAD_BUFFER = _READ_BUFFER[: 16 * 1024]
_BLANK_LINE = b"\r\n\r\n"  # ends a head, and a chunked body
_CALLBACKS = "connection_made connection_lost eof_received pause_writing resume_writing get_buffer buffer_updated"


class Connection(HttpToolsProtocol):
    """One client's connection. One task serves its requests, in order, and a hang-up cancels that task."""

    def __init__(self, config: Config, state: ServerState, handler: HttpHandler) -> None:
        super().__init__(config, state, {})
        self.caller = NEWCOMER  # of its latest request that was admitted
        self.active_at = time.monotonic()  # roughly
        self._handler = handler
        self._request: Request | None = None
        self._wake: asyncio.Future[None] | None = None  # set while the task waits for the client
        self._unread = self._parsed_end = b""
        self._framing_bytes = 0  # of the head, or of a chunk's extensions and trailers
        self._body_due = 0
        self._chunks: httptools.HttpRequestParser | None = None  # while a chunked body arrives
        self._repeated: tuple[bytes, Head] | None = None  # the last head, if `cycle` is fit to serve it again
        self._keep_alive = True
        self._has_replied = False  # to the current request, or to the last if there is none
        self._replies = self._moved_bytes = 0
        self._checked = (0, False), 0  # at the last check of its pace: the stage, and the bytes that had moved
        self._read_at = 0.0  # when the loop began its latest read of a body
        self._seconds_behind = 0.0  # by which the client lags the slowest rate that is allowed

    def buffered(self) -> Any:
        """The object for the transport. uvloop never reads into a buffer of a subclass of `asyncio.Protocol`."""
        return SimpleNamespace(**{name: getattr(self, name) for name in _CALLBACKS.split()})

    @property
    def tenant(self) -> str:
        return self.caller.tenant.name

    @property
    def busy(self) -> bool:
        return self._wake is None

    def shutdown(self) -> None:
        self._keep_alive = False
        if not self.busy and not self._is_mid_request():
            self.transport.close()

    def check_pace(self, elapsed: float) -> None:
        """Drop a client that keeps us waiting. It is sampled, so that no request has to read the clock."""
        unsent, (stage_before, moved_before) = self.transport.get_write_buffer_size(), self._checked
        self._checked = stage, moved = (self._replies, self._is_mid_request()), self._moved_bytes - unsent
        is_sending = unsent or self.flow.write_paused
        if stage != stage_before or (self.busy and not is_sending):
            self._seconds_behind, self.active_at = 0.0, time.monotonic()
            return
        earned = max(0, moved - moved_before) / _SLOWEST_BYTES_A_SECOND
        self._seconds_behind = max(0.0, self._seconds_behind + elapsed - earned)
        if self._seconds_behind > (STALL_SECONDS if stage[1] and not is_sending else IDLE_SECONDS):
            pace = f"{STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
            self.drop(Cause.TIMEOUT.error(f"the request stalled: it fell {pace}"))

    def drop(self, reason: OdlaError) -> None:
        """Abort the connection. The reason is sent only if it cannot be taken for another request's reply."""
        is_owed_a_reply = not self._has_replied or (self._request is None and self._is_mid_request())
        if is_owed_a_reply and not self.busy and not self.transport.is_closing():
            self._write(request := self._give_up(reason), error_reply(request.refusal or reason))
        self.connections.discard(self)
        self.transport.abort()

    # What the event loop calls

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._write_bytes = _TLS_WRITE_BYTES if self.scheme == "https" else _SYSTEM_CALL_BYTES
        self._task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._task.cancel()
        self._chunks, self._unread = None, b""
        if self._request is not None:
            self._request.scope.close()
            self._request.drop_body()

    def get_buffer(self, sizehint: int) -> memoryview:
        if not self._body_due or self._wake is None or self._request is None:
            return _HEAD_BUFFER
        self._read_at = time.perf_counter()
        return (self._request.unfilled or _READ_BUFFER)[: min(self._body_due, _SYSTEM_CALL_BYTES)]

    def buffer_updated(self, size: int) -> None:
        if not self._body_due or self._wake is None or (request := self._request) is None:
            self._unread += _READ_BUFFER[:size]
            if len(self._unread) > _READ_AHEAD_BYTES:
                self.flow.pause_reading()
        else:
            if request.unfilled:
                request.filled(size)
            else:
                request.feed(_READ_BUFFER[:size])
            self._body_due -= size
            self._moved_bytes += size
            TURNS.charge(self.caller, time.perf_counter() - self._read_at)
            if self._body_due and not TURNS.is_overrun and (request.refusal is None or self._has_replied):
                return
        if (wake := self._wake) is not None and not wake.done():
            self._wake = None
            wake.set_result(None)

    # What uvicorn calls

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: object) -> None:
        """`_serve` runs the request, once it is admitted and whole. Until it uses the cycle, that counts as done."""
        cycle.response_complete, cycle.waiting_for_100_continue = True, False

    def on_response_complete(self) -> None:
        """`check_pace` closes idle connections, which costs less than a timer for each request."""

    # Serving

    async def _serve(self) -> None:
        # A cancelled task would keep its traceback, and with it the request's tensors.
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(self.transport):
            while self._keep_alive and not self.transport.is_closing():
                while self._request is None or ((self._body_due or self._chunks) and self._request.refusal is None):
                    await self._read()
                await self._answer(self._request)
                while self._body_due or self._chunks:  # to close on an unread body would reset the reply
                    await self._read()
                self._request = None

    async def _answer(self, request: Request) -> None:
        request.finish()
        request.scope.activate()
        if request.refusal is None:
            try:
                await request.scope.run(self._respond(request))
            except Exception as failure:
                request.refuse(failure)
        if request.refusal is not None:
            if self._has_replied:  # a stream has failed, and must not look whole
                request.scope.end(request.refusal)
                self.transport.abort()
                return
            started = time.perf_counter()
            self._write(request, error_reply(request.refusal))
            TURNS.charge(request.context.caller, time.perf_counter() - started)
        request.drop_body()
        if self.flow.write_paused:
            await self.flow.drain()
        self._replies += 1
        request.scope.close()

    async def _respond(self, request: Request) -> None:
        if request.head.tensor_route is None:
            # From this version of ASGI on, Starlette streams in the request's own task, and so in its turns.
            scope = {**self.scope, "request": request, "asgi": {"version": "3.0", "spec_version": "2.4"}}
            await self.app(scope, self._use_cycle().receive, self._send)
        elif (reply := await self._handler.respond(request)).rest is None and (reply.size or 0) <= self._write_bytes:
            self._write(request, reply)
            return
        else:
            self._use_cycle()
            reply = reply._replace(headers=reply.headers + self._handler.id_line(request))
            request.scope.end()
            await reply.stream(self._send)
        request.scope.end(request.refusal)

    def _write(self, request: Request, reply: Reply) -> None:
        """Write a whole reply at once."""
        self._has_replied = True
        id_line, closing = self._handler.id_line(request), b"" if self._keep_alive else b"connection: close\r\n"
        request.scope.end(request.refusal)
        head = b"%b%b%b%bcontent-length: %d\r\n\r\n" % (
            STATUS_LINE[reply.code],
            reply.headers,
            id_line,
            closing,
            reply.size or 0,
        )
        if not self.transport.is_closing():
            self._moved_bytes += reply.size or 0
            self.transport.writelines([head] if request.head.method == "HEAD" else [head, *reply.parts])

    def _use_cycle(self) -> RequestResponseCycle:
        self._repeated, self.cycle.response_complete = None, False
        return self.cycle

    async def _send(self, message: Message) -> None:
        cycle, size = self.cycle, len(body := message.get("body", b""))
        if size > (step := self._write_bytes):
            for start in range(0, size, step):
                await self._send({**message, "body": memoryview(body)[start : start + step], "more_body": True})
            await self._send({**message, "body": b""})
            return
        if self.transport.is_closing():
            raise asyncio.CancelledError
        if not self._has_replied:
            self._has_replied, cycle.keep_alive = True, self._keep_alive
        if self.scope["http_version"] != "1.1":  # uvicorn would send it chunks, which it cannot read
            cycle.chunked_encoding, cycle.expected_content_length = False, size
        await cycle.send(message)  # type: ignore[arg-type]
        self._moved_bytes += size
        if message.get("more_body"):  # or a stream that never waits would keep the loop
            await next_turn()

    # Reading

    def _is_mid_request(self) -> bool:
        return bool(self._body_due or self._chunks) or self.scope is not (self.cycle and self.cycle.scope)

    async def _read(self) -> None:
        """Wait for more of the request, and take a piece of it: at once, or on a busy loop in the caller's turn."""
        if was_idle := not self._unread:
            self.flow.resume_reading()
            self._wake = wake = self.loop.create_future()
            await wake
        started = time.perf_counter()
        if self._must_wait(was_idle):
            await TURNS.wait(self.caller, is_new=self._request is None)
        waited = time.perf_counter() - started
        try:
            if self._request is None or self._chunks:
                self._parse(waited)
            else:
                self._take_body(self._request)
        except httptools.HttpParserError as failure:
            self._give_up(Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {str(failure)[:200]}"))
        TURNS.charge(self.caller, time.perf_counter() - started - waited)

    def _must_wait(self, was_idle: bool) -> bool:
        """Whether to take the next piece in the caller's turn. On a proxy's connection, that changes by request."""
        if not was_idle:  # a client that sends ahead, or in many pieces
            return TURNS.is_contended
        if self._request is not None:
            return TURNS.is_overrun
        if self._repeated is not None and self._unread.startswith(self._repeated[0]):
            return TURNS.is_contended  # the same sender again; if its request is deferred, it has cost almost nothing
        return TURNS.is_overrun and (self.caller is NOBODY or _BLANK_LINE not in self._unread[:_USUAL_HEAD_BYTES])

    def _take_body(self, request: Request) -> None:
        if piece := self._unread[: self._body_due]:
            self._unread = self._unread[len(piece) :]
            self._body_due -= len(piece)
            self._moved_bytes += len(piece)
            request.feed(piece)

    def _parse(self, waited: float) -> None:
        if self._repeated is not None and self._unread.startswith(self._repeated[0]):
            self._unread = self._unread[len(self._repeated[0]) :]
            self._begin(self._repeated[1], waited)
            return
        # A piece never goes past a blank line, so the parser never gets ahead of the request that is being served.
        end = (self._parsed_end + self._unread[:_PARSED_BYTES]).find(_BLANK_LINE)
        end = _PARSED_BYTES if end < 0 else end + len(_BLANK_LINE) - len(self._parsed_end)
        piece, self._unread, cycle = self._unread[:end], self._unread[end:], self.cycle
        self._repeated, self._parsed_end = None, (self._parsed_end + piece[-3:])[-3:]
        self._framing_bytes += len(piece)
        with contextlib.suppress(httptools.HttpParserUpgrade):  # some clients offer HTTP/2 unasked
            (self._chunks or self.parser).feed_data(piece)
        if self._framing_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_HEADERS:
            limits = f"{MAX_HEAD_BYTES} bytes or {_MAX_HEADERS} fields"
            self._give_up(Cause.TOO_LARGE.error(f"the request's headers are over {limits}"))
        elif self.cycle is not cycle:
            head = self._handler.read_head(self.scope)  # type: ignore[arg-type]
            if head.tensor_route and head.size and self._framing_bytes == len(piece):
                self._repeated = piece, head
            self.parser = httptools.HttpRequestParser(self)  # the old one waits for the body
            self._framing_bytes, self._parsed_end = 0, b""
            self._keep_alive &= self.cycle.keep_alive
            self._begin(head, waited)

    def _begin(self, head: Head, waited: float) -> None:
        self._request = request = self._handler.open(head)
        self._has_replied, self._body_due, context = False, head.size, request.context
        context.opened_at -= waited
        context.waited = waited
        self._handler.admit(request)
        if context.caller is not NOBODY or self.caller is NEWCOMER:
            self.caller = context.caller
        if self.expect_100_continue:
            if request.refusal is not None:
                self._give_up(request.refusal)
                return
            if self.scope["http_version"] == "1.1" and not self.transport.is_closing():
                self.transport.write(STATUS_LINE[100] + b"\r\n")
        if head.size:
            self._take_body(request)
        elif coding := head.headers.get(b"transfer-encoding"):
            callbacks = SimpleNamespace(on_body=self._on_chunk, on_message_complete=self._on_last_chunk)
            self._chunks = httptools.HttpRequestParser(callbacks)
            self._chunks.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: %b\r\n\r\n" % coding)

    def _on_chunk(self, chunk: bytes) -> None:
        assert self._request is not None
        self._framing_bytes = 0
        self._moved_bytes += len(chunk)
        self._request.feed(chunk)

    def _on_last_chunk(self) -> None:
        self._chunks, self._framing_bytes, self._parsed_end = None, 0, b""

    def _give_up(self, error: OdlaError) -> Request:
        """Refuse the request that is arriving, and read no more."""
        if self._request is None:
            self._request, self._has_replied = self._handler.open(Head()), False
        self._request.refuse(error)
        self._body_due, self._chunks, self._keep_alive, self.headers = 0, None, False, []
        return self._request
