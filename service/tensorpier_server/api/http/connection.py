"""One HTTP/1.1 connection, parsed by httptools.

An ASGI server adds about a third to the cost of a small request, and tells of a hang-up only to a second task that
waits for it.
"""

import asyncio
import io
import time
from collections import deque
from http import HTTPStatus
from typing import cast

import httptools

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Buffer
from tensorpier_server import tracing
from tensorpier_server.api import rules
from tensorpier_server.api.connection_limits import IDLE_SECONDS, MAX_HEAD_BYTES
from tensorpier_server.api.http.exchange import Reply, Request, error_reply
from tensorpier_server.api.http.gate import NOWHERE, Gate, Place, place_of
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.diagnostics import explain
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.monitoring.monitor import CANCELLED
from tensorpier_server.tenants.tenant import Caller

_MAX_HEADERS = 256
_SLOWEST_BYTES_A_SECOND = 1024
# The parser cannot be paused, and one read can hold 10,000 requests or 50,000 headers. So it is fed in slices.
_SLICE_BYTES = 4096
_TLS_SLICE_BYTES = 256 * 1024
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Connection(asyncio.Protocol):
    """Answers its requests one at a time, in order. A hang-up cancels the one in progress."""

    def __init__(self, gate: Gate, limit: int, others: set["Connection"]) -> None:
        self.caller: Caller | None = None  # of the latest request that was admitted
        self.busy = False  # a request waits for its reply
        self.active_at = time.monotonic()  # roughly
        self._seconds_behind = 0.0  # for how long we have waited for the client, less what its bytes have earned
        self._gate = gate
        self._limit = limit
        self._open_connections = others
        self._parser = httptools.HttpRequestParser(self)
        # Each request or its refusal, where it goes, its trace, and whether the connection outlives it.
        self._pending: deque[tuple[Request | OdlaError, Place, tracing.Trace, bool]] = deque()
        self._serving: asyncio.Task[None] | None = None
        self._wake: asyncio.Future[None] | None = None  # what that task waits for between requests
        self._writable = asyncio.Event()
        self._closing = self._paused = self._broken = False
        self._unread = memoryview(b"")  # what came behind requests that still wait
        self._answering: Claim | None = None  # of the request that is being answered, until its reply has left
        self._answered = self._sliced_bytes = 0
        self._checked = (0, False), 0, 0  # at the last check: the stage, the body's size, and how much had left
        self._place = NOWHERE
        # Of the request that is arriving:
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = b""  # while it is one piece
        self._pieces: io.BytesIO | None = None
        self._size = self._stated = self._framing_bytes = 0
        self._claim: Claim | None = None
        self._trace: tracing.Trace | None = None  # until it is queued

    def close_when_done(self) -> None:
        self._closing = True
        if not self.busy and not self._url:
            self._transport.close()

    def check_pace(self, elapsed: float) -> None:
        """Drop a client that keeps us waiting. It is sampled, so that no request has to read the clock."""
        unsent, receiving = self._transport.get_write_buffer_size(), bool(self._url)
        stage, (stage_before, size_before, sent_before) = (self._answered, receiving), self._checked
        self._checked = stage, self._size, (sent := self._sliced_bytes - unsent)
        if stage != stage_before or (self.busy and not unsent):
            self._seconds_behind, self.active_at = 0.0, time.monotonic()
            return
        moved = max(0, self._size - size_before) + max(0, sent - sent_before)
        self._seconds_behind = max(0.0, self._seconds_behind + elapsed - moved / _SLOWEST_BYTES_A_SECOND)
        if self._seconds_behind > (STALL_SECONDS if receiving and not unsent else IDLE_SECONDS):
            pace = f"{STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
            self.drop(Cause.TIMEOUT.error(f"the request stalled: it fell {pace}"))

    def drop(self, reason: OdlaError) -> None:
        """At once. The reason is sent only where it cannot be taken for the reply to another request."""
        is_refused = self._trace is None and bool(self._size or self._stated)
        is_owed_a_reply = not is_refused if self._url else not self._answered
        if is_owed_a_reply and not self.busy and not self._transport.is_closing():
            reply = error_reply(reason)
            self._gate.end(trace := self._take_trace(), reason)
            id_line = self._gate.id_line(trace, reason)
            self._transport.writelines([_head(reply, id_line, sum(map(len, reply.parts)), False), *reply.parts])
        self._open_connections.discard(self)
        self._transport.abort()

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = (transport.get_extra_info("peername") or ("",))[0]
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._writable.set()
        self._open_connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._broken = True
        del self._parser  # it refers back to us
        if self._serving is not None:
            self._serving.cancel()
        while self._pending:
            request, _, trace, _ = self._pending.popleft()
            self._gate.end(trace, request if isinstance(request, OdlaError) else CANCELLED)
            if isinstance(request, Request):
                request.claim.release()
        if self._trace is not None:
            self._gate.end(self._trace, CANCELLED)
        if self._answering is not None:
            self._answering.release()
        self._drop_body()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        if self._answering is not None and not self.busy:
            self._answering.release()

    def data_received(self, data: bytes) -> None:
        if self._paused:  # TLS hands over what it has already decrypted
            self._unread = memoryview(bytes(self._unread) + data)
        elif len(data) <= _SLICE_BYTES:
            self._feed(data)
        else:
            self._feed_slices(memoryview(data))

    # What the parser calls

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        headers = self._headers
        if len(headers) > _MAX_HEADERS:
            raise _head_too_large()
        self._stated = int(headers.get(b"content-length", 0))
        if self._url != self._place.url:
            self._place = place_of(self._url)
        self._trace = self._gate.begin(self._place, headers)
        try:
            self._claim = self._gate.admit(self._place, headers, self._peer, self._stated)
        except OdlaError as refusal:
            self._refuse(refusal, keep_alive=b"expect" not in headers and self._parser.get_method() != b"HEAD")
            return
        self.caller = self._claim.caller
        if b"expect" in headers and not self.busy:
            self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._framing_bytes = 0
        self._size += len(chunk)
        if (claim := self._claim) is None:  # the request is refused, and its body is being skipped
            return
        if self._size > claim.size:  # it is chunked, or its sender may reserve nothing
            try:
                if self._size > self._limit:
                    raise rules.request_too_large(f"at least {self._size}", self._limit)
                claim.grow(self._size - claim.size)
            except OdlaError as refusal:
                self._refuse(refusal, keep_alive=True)
                return
        if not self._body:
            self._body = chunk
            return
        if self._pieces is None:
            # It gives up its bytes without a copy, where joining a list would hold up the loop and take twice the room.
            self._pieces = io.BytesIO(bytes(claim.size))
            self._pieces.write(self._body)
        self._pieces.write(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        keep_alive, headers, claim = parser.should_keep_alive(), self._headers, self._claim
        body = self._body if self._pieces is None else self._pieces.getvalue()
        self._url = self._body = b""
        self._headers = {}
        self._claim = self._pieces = None
        self._size = self._stated = self._framing_bytes = 0
        if claim is not None:
            self._queue(Request(parser.get_method(), self._place.path, headers, body, claim), keep_alive)
        elif self._closing or not keep_alive:
            self.close_when_done()

    # Reading

    def _feed_slices(self, data: memoryview) -> None:
        while data and not self._paused:
            size = _SLICE_BYTES + self._stated - min(self._size, self._stated)
            self._feed(data[:size])
            data = data[size:]
        self._unread = data or memoryview(b"")

    def _feed(self, data: bytes | memoryview) -> None:
        # Counts what arrives without bringing a body or ending a request: headers, trailers and chunk extensions.
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self._pass_over_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError as failure:
            self._give_up(_explain_parser(failure))
        else:
            if self._url and (self._framing_bytes > MAX_HEAD_BYTES or len(self._headers) > _MAX_HEADERS):
                self._give_up(_head_too_large())

    def _pass_over_upgrade(self, rest: bytes | memoryview) -> None:
        """Some clients offer HTTP/2 unasked. The parser stops there, so it gets the request again without the offer."""
        method, url, offered = self._parser.get_method(), self._url, self._headers
        if self._claim is None or offered.pop(b"upgrade", None) is None:
            self._give_up(Cause.BAD_REQUEST.error("this connection cannot change its protocol"))
            return
        self._drop_body()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._framing_bytes = b"", {}, 0
        lines = b"".join(b"%b: %b\r\n" % header for header in offered.items())
        self._feed(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, url, lines, bytes(rest)))

    def _drop_body(self) -> None:
        if self._claim is not None:
            self._claim.release()
        self._body, self._pieces, self._claim = b"", None, None

    def _refuse(self, refusal: OdlaError, keep_alive: bool) -> None:
        self._drop_body()
        self._queue(explain(refusal), keep_alive)

    def _give_up(self, error: OdlaError) -> None:
        self._broken, self._headers = True, {}
        self._pause()
        self._refuse(error, keep_alive=False)

    def _pause(self) -> None:
        if not self._paused:
            self._paused = True
            self._transport.pause_reading()

    def _resume(self) -> None:
        self._paused = False
        self._feed_slices(self._unread)
        if not self._paused:
            self._transport.resume_reading()

    # Answering

    def _take_trace(self) -> tracing.Trace:
        trace, self._trace = self._trace or self._gate.begin(NOWHERE, {}), None
        return trace

    def _queue(self, request: Request | OdlaError, keep_alive: bool) -> None:
        self._pending.append((request, self._place, self._take_trace(), keep_alive))
        if self.busy:
            self._pause()  # a pipelining client must not pile up requests here
            return
        self.busy = True
        if self._wake is None:
            self._serving = asyncio.create_task(self._serve())
        else:
            self._wake.set_result(None)

    async def _serve(self) -> None:
        """Lasts as long as the connection, since a task for each request costs more."""
        loop = asyncio.get_running_loop()
        while await self._answer_oldest():
            if self._paused and not self._pending and not self._broken:
                self._resume()
            if self._pending:
                await asyncio.sleep(0)  # a reply that waits for nothing would never let other connections in
            else:
                self.busy, self._wake = False, loop.create_future()
                await self._wake
        self._transport.close()

    async def _answer_oldest(self) -> bool:
        """Whether the connection goes on."""
        if not self._writable.is_set():
            await self._writable.wait()
        if self._answering is not None:
            self._answering.release()
        request, place, trace, keep_alive = self._pending.popleft()
        tracing.current.set(trace)
        if isinstance(request, OdlaError):
            reply, with_body = error_reply(request), True
        else:
            self._answering, with_body = request.claim, request.method != b"HEAD"
            try:
                reply = await self._gate.answer(request, place)
            except asyncio.CancelledError:
                self._gate.end(trace, CANCELLED)
                raise
        keep_alive, size = keep_alive and not self._closing, sum(map(len, reply.parts))
        if id_line := self._gate.id_line(trace, reply.error):
            self._gate.end(trace, reply.error)  # whoever has the id must find it in the log
        head = _head(reply, id_line, size, keep_alive)
        is_open, is_large = not self._transport.is_closing(), with_body and size > LOOP_BYTES
        if is_open and not is_large:
            self._transport.write(b"".join([head, *reply.parts]) if with_body else head)
        self._gate.end(trace, reply.error)  # otherwise, a small reply need not wait for the counting
        if not is_open:
            return False
        if is_large and self._is_tls:
            await self._write_slices([head, *reply.parts])
        elif is_large:
            self._transport.writelines([head, *reply.parts])
        self._answered += 1
        if self._answering is not None and self._writable.is_set():
            self._answering.release()
            self._answering = None
        return keep_alive

    async def _write_slices(self, parts: list[Buffer]) -> None:
        """TLS encrypts all that it is given at once, and passes it to a buffer whose size it does not report."""
        for part in parts:
            for start in range(0, len(part), _TLS_SLICE_BYTES):
                await asyncio.sleep(0)
                await self._writable.wait()
                if self._transport.is_closing():
                    return
                self._transport.write(piece := memoryview(part)[start : start + _TLS_SLICE_BYTES])
                self._sliced_bytes += len(piece)


def _head(reply: Reply, id_line: bytes, size: int, keep_alive: bool) -> bytes:
    status, connection = _STATUS_LINES[reply.code], b"keep-alive" if keep_alive else b"close"
    return b"%b%b%bcontent-length: %d\r\nconnection: %b\r\n\r\n" % (status, reply.headers, id_line, size, connection)


def _head_too_large() -> OdlaError:
    return Cause.TOO_LARGE.error(f"the request's headers are over {MAX_HEAD_BYTES} bytes or {_MAX_HEADERS} fields")


def _explain_parser(failure: httptools.HttpParserError) -> OdlaError:
    """httptools wraps what a callback raises."""
    raised = failure.__context__ or failure
    if isinstance(raised, Exception) and not isinstance(raised, httptools.HttpParserError):
        return explain(raised)
    return Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {str(raised)[:200]}")
