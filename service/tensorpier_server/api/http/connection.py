"""One HTTP/1.1 connection, parsed by httptools.

An ASGI server adds about a third to the cost of a small request, and tells of a hang-up only to a second task that
waits for it.
"""

import asyncio
import time
from collections import deque
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import httptools

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server import tracing
from tensorpier_server.api import rules
from tensorpier_server.api.http.exchange import Reply, Request, error_reply
from tensorpier_server.api.http.gate import Gate
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.diagnostics import explain
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.monitoring.monitor import CANCELLED

_MAX_HEAD_BYTES = 64 * 1024
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Connection(asyncio.Protocol):
    """Answers its requests one at a time, in order. A hang-up cancels the one in progress."""

    def __init__(self, gate: Gate, limit: int, others: set["Connection"]) -> None:
        self._gate = gate
        self._limit = limit
        self._open_connections = others
        self._parser = httptools.HttpRequestParser(self)
        # Each request or its refusal, its trace, and whether the connection outlives it.
        self._pending: deque[tuple[Request | OdlaError, tracing.Trace, bool]] = deque()
        self._serving: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._closing = self._receiving = False
        self._framing_bytes = 0
        self._unsent = 0
        self._claim: Claim | None = None  # of the request that is arriving
        self._trace: tracing.Trace | None = None  # likewise, until it is queued
        self._answering: Claim | None = None  # of the one that is being answered, until its reply has left
        self._active_at = time.monotonic()
        self.on_message_begin()

    def close_when_done(self) -> None:
        self._closing = True
        if self._serving is None and not self._receiving:
            self._transport.close()

    def abort_if_idle(self, seconds: float) -> None:
        """Drop a client that has neither sent nor read for this long, unless it is waiting for us."""
        unsent = self._transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._active_at = unsent, time.monotonic()
        if (self._serving is None or unsent) and time.monotonic() - self._active_at > seconds:
            self._transport.abort()

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = (transport.get_extra_info("peername") or ("",))[0]
        self._writable.set()
        self._open_connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        del self._parser  # it refers back to us, and would keep a half-read body alive
        if self._serving is not None:
            self._serving.cancel()
        for request, trace, _ in self._pending:
            self._gate.end(trace, request if isinstance(request, OdlaError) else CANCELLED)
        if self._trace is not None:
            self._gate.end(self._trace, CANCELLED)
        waiting = [request.claim for request, *_ in self._pending if isinstance(request, Request)]
        for claim in filter(None, [self._claim, self._answering, *waiting]):
            claim.release()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        if self._answering is not None:
            self._answering.release()

    def data_received(self, data: bytes) -> None:
        self._active_at = time.monotonic()
        # Counts what arrives without bringing a body or ending a request: headers, trailers and chunk extensions.
        if self._framing_bytes > _MAX_HEAD_BYTES:
            self._give_up(Cause.TOO_LARGE.error(f"the request's headers are over {_MAX_HEAD_BYTES} bytes"))
            return
        self._framing_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                data = self._without_upgrade(data[offer.args[0] :])
            except httptools.HttpParserError as failure:
                self._give_up(Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {failure}"))
                return

    # What the parser calls

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self._size = 0
        self._drop_claim()

    def on_url(self, url: bytes) -> None:
        self._receiving = True
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        self._stated = int(self._headers.get(b"content-length", 0))
        self._path = unquote(httptools.parse_url(self._url).path or b"").rstrip("/") or "/"
        waits = b"expect" in self._headers
        self._trace = self._gate.begin(self._path, self._headers)
        try:
            self._claim = self._gate.admit(self._path, self._headers, self._peer, self._stated)
        except OdlaError as refusal:
            self._refuse_body(refusal, keep_alive=not waits and self._parser.get_method() != b"HEAD")
            return
        if waits and self._serving is None:
            self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._framing_bytes = 0
        if self._claim is None:  # the request is refused, and its body is being skipped
            return
        self._chunks.append(chunk)
        self._size += len(chunk)
        if not self._stated:
            try:
                if self._size > self._limit:
                    raise rules.request_too_large(f"at least {self._size}", self._limit)
                self._claim.grow(len(chunk))
            except OdlaError as refusal:
                self._refuse_body(refusal, keep_alive=True)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if self._parser.should_upgrade():
            return
        self._receiving = False
        keep_alive = self._parser.should_keep_alive()
        if self._claim is not None:
            body = b"".join(self._chunks)
            self._queue(Request(self._parser.get_method(), self._path, self._headers, body, self._claim), keep_alive)
        elif self._closing or not keep_alive:
            self.close_when_done()
        self._chunks, self._claim = [], None

    # Answering

    def _without_upgrade(self, rest: bytes) -> bytes:
        """Some clients offer HTTP/2 unasked. The parser stops there, so it gets the request again without the offer."""
        method, url, offered, refused = self._parser.get_method(), self._url, self._headers, self._claim is None
        if refused or offered.pop(b"upgrade", None) is None:
            self._give_up(Cause.BAD_REQUEST.error("this connection cannot change its protocol"))
            return b""
        self._parser = httptools.HttpRequestParser(self)
        lines = b"".join(b"%b: %b\r\n" % header for header in offered.items())
        return b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, url, lines, rest)

    def _refuse_body(self, refusal: OdlaError, keep_alive: bool) -> None:
        self._chunks = []
        self._drop_claim()
        self._queue(explain(refusal), keep_alive)

    def _drop_claim(self) -> None:
        if self._claim is not None:
            self._claim.release()
            self._claim = None

    def _give_up(self, error: OdlaError) -> None:
        self._transport.pause_reading()
        self._queue(error, keep_alive=False)

    def _queue(self, request: Request | OdlaError, keep_alive: bool) -> None:
        trace, self._trace = self._trace or self._gate.begin("", {}), None
        self._pending.append((request, trace, keep_alive))
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        else:
            self._transport.pause_reading()  # a pipelining client must not pile up requests here

    async def _serve(self) -> None:
        while self._pending:
            if not self._writable.is_set():
                await self._writable.wait()
            request, trace, keep_alive = self._pending.popleft()
            tracing.current.set(trace)
            if isinstance(request, OdlaError):
                reply = error_reply(request)
            else:
                self._answering = request.claim
                try:
                    reply = await self._gate.answer(request)
                except asyncio.CancelledError:
                    self._gate.end(trace, CANCELLED)
                    raise
            if id_line := self._gate.end(trace, reply.error):
                reply = reply._replace(headers=reply.headers + id_line)
            keep_alive = keep_alive and not self._closing
            if self._transport.is_closing():
                break
            self._write(reply, keep_alive, with_body=isinstance(request, OdlaError) or request.method != b"HEAD")
            if self._answering is not None and self._writable.is_set():
                self._answering.release()
            if not keep_alive:
                self._transport.close()
                break
        else:
            self._transport.resume_reading()
        self._serving = None
        self._active_at = time.monotonic()

    def _write(self, reply: Reply, keep_alive: bool, with_body: bool) -> None:
        code, lines, parts, _ = reply
        size = sum(map(len, parts))
        connection = b"keep-alive" if keep_alive else b"close"
        head = b"%b%bcontent-length: %d\r\nconnection: %b\r\n\r\n" % (_STATUS_LINES[code], lines, size, connection)
        if not with_body:
            self._transport.write(head)
        elif size <= LOOP_BYTES:
            self._transport.write(b"".join([head, *parts]))
        else:
            self._transport.writelines([head, *parts])
