"""Turns a connection's bytes into admitted requests, within the limits that uvicorn lacks.

uvicorn has no bound on a head's size or on pipelined requests, and copies a body several times. So its parser is fed
one head at a time, and a body goes straight to its `Request`.
"""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api.connection_limits import MAX_HEAD_BYTES
from tensorpier_server.api.http.exchange import Head, Request
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.api.http.openai.routes import is_openai_path
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.turns import TURNS

# Pays for a connection until its first request, so that it does not wait behind those that have shown no key.
NEWCOMER = Caller(NOBODY.tenant, "new connection")
SYSTEM_CALL_BYTES = 1024 * 1024  # so that a fast client cannot keep the loop in one read or write

_MAX_HEADERS = 256
_PARSED_BYTES = 8 * 1024  # at a time; the parser cannot be paused, and calls back for every few bytes at worst
_USUAL_HEAD_BYTES = 2048  # such a head is parsed at once even on a busy loop, to learn whose turn to wait for
_READ_AHEAD_BYTES = 32 * 1024  # up to this we read on behind a request, to see a hang-up
# All connections read into this, but for staged bodies. Each read is copied before the next begins.
_READ_BUFFER = memoryview(bytearray(256 * 1024))
_HEAD_BUFFER = _READ_BUFFER[: 16 * 1024]
_BLANK_LINE = b"\r\n\r\n"  # ends a head, and a chunked body


class RequestReader:
    """Reads one connection's requests, each only when the one before it has been served."""

    def __init__(self, protocol: HttpToolsProtocol, handler: HttpHandler) -> None:
        self.request: Request | None = None  # from the end of its head until it has been served
        self.caller = NEWCOMER  # of the latest request that was admitted
        self.keep_alive = True  # whether another request may follow
        self.body_bytes = 0  # of all requests so far
        self.arrival: asyncio.Future[None] | None = None  # set while `read` waits for the client
        self.repeated: tuple[bytes, Head] | None = None  # the last head, if the same bytes need not be parsed again
        self._protocol, self._handler = protocol, handler
        self._unread = self._parsed_end = b""
        self._framing_bytes = 0  # of the head, or of a chunk's extensions and trailers
        self._body_due = 0
        self._chunks: httptools.HttpRequestParser | None = None  # while a chunked body arrives
        self._read_at = 0.0  # when the loop began its latest read of a body

    @property
    def is_mid_body(self) -> bool:
        return self._body_due > 0 or self._chunks is not None

    @property
    def is_mid_request(self) -> bool:
        return self.is_mid_body or (self._protocol.scope is not None and self._protocol.cycle is None)

    async def read(self) -> None:
        """Wait for more of the request, and take a piece of it: at once, or on a busy loop in the caller's turn."""
        if was_idle := not self._unread:
            self._protocol.flow.resume_reading()
            self.arrival = arrival = self._protocol.loop.create_future()
            await arrival
        started = time.perf_counter()
        if self._must_wait(was_idle):
            await TURNS.wait(self.caller, is_new=self.request is None)
        waited = time.perf_counter() - started
        try:
            if self.request is None or self._chunks:
                self._parse(waited)
            else:
                self._take_body(self.request)
        except httptools.HttpParserCallbackError:  # uvicorn's, which splits the URL
            self.give_up(Cause.BAD_REQUEST.error("the request is not valid HTTP/1.1: its target has no valid path"))
        except httptools.HttpParserError as failure:
            self.give_up(Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {str(failure)[:200]}"))
        TURNS.charge(self.caller, time.perf_counter() - started - waited)

    def give_up(self, error: OdlaError) -> Request:
        """Refuse the request that is arriving, and read no more."""
        if self.request is None:
            target = getattr(self._protocol, "url", b"")  # as far as it has been parsed
            self.request = self._handler.open(Head(is_openai=is_openai_path(target.partition(b"?")[0])))
        self.request.refuse(error)
        self._body_due, self._chunks, self.keep_alive = 0, None, False
        return self.request

    def close(self) -> None:
        self._chunks, self._unread = None, b""
        if self.request is not None:
            self.request.scope.close()
            self.request.drop_body()

    # What the event loop calls

    def get_buffer(self, sizehint: int) -> memoryview:
        if not self._body_due or self.arrival is None or self.request is None:
            return _HEAD_BUFFER
        self._read_at = time.perf_counter()
        return (self.request.unfilled or _READ_BUFFER)[: min(self._body_due, SYSTEM_CALL_BYTES)]

    def buffer_updated(self, size: int) -> None:
        if not self._body_due or self.arrival is None or (request := self.request) is None:
            self._unread += _READ_BUFFER[:size]
            if len(self._unread) > _READ_AHEAD_BYTES:
                self._protocol.flow.pause_reading()
        else:
            if request.unfilled:
                request.filled(size)
            else:
                request.feed(_READ_BUFFER[:size])
            self._body_due -= size
            self.body_bytes += size
            TURNS.charge(self.caller, time.perf_counter() - self._read_at)
            if self._body_due and not TURNS.is_overrun and (request.refusal is None or request.has_reply):
                return
        if (arrival := self.arrival) is not None and not arrival.done():
            self.arrival = None
            arrival.set_result(None)

    # Taking a piece

    def _must_wait(self, was_idle: bool) -> bool:
        """Whether to take the next piece in the caller's turn. On a proxy's connection, that changes by request."""
        if not was_idle:  # a client that sends ahead, or in many pieces
            return TURNS.is_contended
        if self.request is not None:
            return TURNS.is_overrun
        if self.repeated is not None and self._unread.startswith(self.repeated[0]):
            return TURNS.is_contended  # the same sender again; if its request is deferred, it has cost almost nothing
        return TURNS.is_overrun and (self.caller is NOBODY or _BLANK_LINE not in self._unread[:_USUAL_HEAD_BYTES])

    def _take_body(self, request: Request) -> None:
        if piece := self._unread[: self._body_due]:
            self._unread = self._unread[len(piece) :]
            self._body_due -= len(piece)
            self.body_bytes += len(piece)
            request.feed(piece)

    def _parse(self, waited: float) -> None:
        if self.repeated is not None and self._unread.startswith(self.repeated[0]):
            self._unread = self._unread[len(self.repeated[0]) :]
            self._begin(self.repeated[1], waited)
            return
        # A piece never goes past a blank line, so the parser never gets ahead of the request that is being served.
        end = (self._parsed_end + self._unread[:_PARSED_BYTES]).find(_BLANK_LINE)
        end = _PARSED_BYTES if end < 0 else end + len(_BLANK_LINE) - len(self._parsed_end)
        piece, self._unread, protocol = self._unread[:end], self._unread[end:], self._protocol
        self.repeated, self._parsed_end = None, (self._parsed_end + piece[-3:])[-3:]
        if self.request is None and not self._framing_bytes:
            # uvicorn forgets the last request, or it would queue this one behind any that it did not see through.
            protocol.scope = protocol.cycle = None  # type: ignore[assignment]
        self._framing_bytes += len(piece)
        with contextlib.suppress(httptools.HttpParserUpgrade):  # some clients offer HTTP/2 unasked
            (self._chunks or protocol.parser).feed_data(piece)
        if self._framing_bytes > MAX_HEAD_BYTES or len(protocol.headers or ()) > _MAX_HEADERS:
            limits = f"{MAX_HEAD_BYTES} bytes or {_MAX_HEADERS} fields"
            self.give_up(Cause.TOO_LARGE.error(f"the request's headers are over {limits}"))
        elif self.request is None and protocol.cycle is not None:
            head = self._handler.read_head(protocol.scope)  # type: ignore[arg-type]
            if head.skips_asgi and head.size and self._framing_bytes == len(piece):
                self.repeated = piece, head
            protocol.parser = httptools.HttpRequestParser(protocol)  # the old one waits for the body
            self._framing_bytes, self._parsed_end = 0, b""
            self._begin(head, waited)

    def _begin(self, head: Head, waited: float) -> None:
        self.request = request = self._handler.open(head)
        self._body_due, context, protocol = head.size, request.context, self._protocol
        context.opened_at -= waited
        context.waited = waited
        self._handler.admit(request)
        if context.caller is not NOBODY or self.caller is NEWCOMER:
            self.caller = context.caller
        if protocol.expect_100_continue:
            if request.refusal is not None:
                self.give_up(request.refusal)
                return
            if not head.is_http_1_0 and not protocol.transport.is_closing():
                protocol.transport.write(STATUS_LINE[100] + b"\r\n")
        if head.size:
            self._take_body(request)
        elif coding := head.headers.get(b"transfer-encoding"):
            self.keep_alive &= not head.is_http_1_0  # a proxy of that version may have framed it otherwise
            callbacks = SimpleNamespace(on_body=self._on_chunk, on_message_complete=self._on_last_chunk)
            self._chunks = httptools.HttpRequestParser(callbacks)
            self._chunks.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: %b\r\n\r\n" % coding)

    def _on_chunk(self, chunk: bytes) -> None:
        assert self.request is not None
        self._framing_bytes = 0
        self.body_bytes += len(chunk)
        self.request.feed(chunk)

    def _on_last_chunk(self) -> None:
        self._chunks, self._framing_bytes, self._parsed_end = None, 0, b""
