"""Turns a connection's bytes into admitted requests, or their refusals."""

import io
from typing import NamedTuple, Protocol

import httptools

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import rules
from tensorpier_server.api.connection_limits import MAX_HEAD_BYTES
from tensorpier_server.api.http import tensor_codec
from tensorpier_server.api.http.exchange import Request
from tensorpier_server.api.http.handler import NOWHERE, HttpHandler, Route, route_of
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.ipc.arena import SHARED_BYTES
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

_MAX_HEADERS = 256
# A body without a key is reserved only as it arrives. It is staged once this share of it has, so that headers alone
# cannot fill the shared memory's address range.
_RESERVED_BEFORE_STAGING = 1 / 64


class Received(NamedTuple):
    """A whole request, or its refusal, that waits for its turn on the connection."""

    request: Request | OdlaError
    route: Route
    scope: RequestScope
    keep_alive: bool


class Listener(Protocol):
    """The connection, as its reader sees it."""

    def received(self, received: Received) -> None: ...

    def body_expected(self) -> None:
        """The client waits for `100 Continue` before it sends the body."""

    def body_skipped(self, keep_alive: bool) -> None:
        """The last byte of a request that was refused earlier has been read."""

    def stream_broken(self) -> None:
        """Nothing more can be read."""


class RequestReader:
    """Parses one connection's requests, and admits each as soon as its headers are in.

    The binary part of a large body bypasses the parser: the connection reads it straight into `unfilled`, which is
    shared memory. Nothing sees that memory until all of it has been overwritten.
    """

    def __init__(self, handler: HttpHandler, limit: int, peer: str, listener: Listener) -> None:
        self.caller: Caller | None = None  # of the latest request that was admitted
        self._handler, self._limit, self._peer, self._listener = handler, limit, peer, listener
        self._parser = httptools.HttpRequestParser(self)
        self._route = NOWHERE
        # Of the request that is arriving:
        self.is_refused = False  # it has had its one reply, and the rest of it is skipped
        self.body_bytes = self._stated = self._framing_bytes = 0
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = b""  # while it is one piece
        self._pieces: io.BytesIO | None = None
        self._json_bytes: int | None = None  # where the binary part begins, while it has yet to be staged
        self._bypasses_parser = False
        self._staged: memoryview | None = None
        self.unfilled: memoryview | None = None  # the rest of `_staged`
        self._admitted: RequestContext | None = None
        self._scope: RequestScope | None = None  # until it is handed on

    @property
    def is_mid_request(self) -> bool:
        return bool(self._url)

    @property
    def body_bytes_due(self) -> int:
        return max(0, self._stated - self.body_bytes)

    def feed(self, data: bytes | memoryview) -> None:
        if self._bypasses_parser:
            self._feed_staged(data)
            return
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
            elif self._json_bytes is not None:
                self._stage_if_due(self._json_bytes)

    def filled(self, size: int) -> None:
        """The next `size` bytes of the body have been written to the start of `unfilled`, or skipped if it is None."""
        if self.unfilled is not None:
            self.unfilled = self.unfilled[size:]
        self._count_body(size)
        if self.body_bytes == self._stated:
            self.on_message_complete()
            self._parser = httptools.HttpRequestParser(self)  # the old one still waits for the body

    def take_scope(self) -> RequestScope:
        """The scope of the request that is arriving, or a new one. The caller must close it."""
        scope, self._scope = self._scope or self._handler.open_scope(NOWHERE, {}), None
        return scope

    def close(self) -> None:
        del self._parser, self._listener  # they refer back to us
        if self._scope is not None:
            self._scope.close()
        self._drop_body()

    # What the parser calls

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        headers = self._headers
        if len(headers) > _MAX_HEADERS:
            raise _head_too_large()
        if self._parser.should_upgrade():
            return
        self._stated = int(headers.get(b"content-length", 0))
        if self._url != self._route.url:
            self._route = route_of(self._url)
        self._scope = scope = self._handler.open_scope(self._route, headers)
        try:
            self._handler.admit(scope, self._route, headers, self._peer, self._stated)
        except OdlaError as refusal:
            self._refuse(refusal, keep_alive=b"expect" not in headers and self._parser.get_method() != b"HEAD")
            return
        self._admitted, self.caller = scope.context, scope.context.caller
        if self._stated >= SHARED_BYTES and self._route.has_inputs and b"content-encoding" not in headers:
            length = tensor_codec.json_length(headers.get(tensor_codec.JSON_LENGTH, b""), self._stated)
            if length is not None and self._stated - length >= SHARED_BYTES:
                self._json_bytes = length
        if b"expect" in headers:
            self._listener.body_expected()

    def on_body(self, chunk: bytes) -> None:
        self._framing_bytes = 0
        if (context := self._count_body(len(chunk))) is None:
            return
        if not self._body:
            self._body = chunk
            return
        if self._pieces is None:
            # `getvalue` makes no copy, where joining a list would hold up the loop and take twice the memory.
            self._pieces = io.BytesIO(bytes(context.reservation.size if self._json_bytes is None else 0))
            self._pieces.write(self._body)
        self._pieces.write(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        if self._json_bytes is not None:  # the whole binary part came with the end of the JSON
            self._stage_if_due(self._json_bytes)
        keep_alive, headers, context = parser.should_keep_alive(), self._headers, self._admitted
        body = self._body if self._pieces is None else self._pieces.getvalue()
        staged, self._bypasses_parser = self._staged, False
        self._url = self._body = b""
        self._headers = {}
        self._admitted = self._pieces = self._json_bytes = self._staged = self.unfilled = None
        self.body_bytes = self._stated = self._framing_bytes = 0
        if context is None:
            self.is_refused = False
            self._listener.body_skipped(keep_alive)
        else:
            self._hand_on(Request(parser.get_method(), self._route.path, headers, body, context, staged), keep_alive)

    def _count_body(self, size: int) -> RequestContext | None:
        """Reserve bytes that have arrived. Returns None if the request is refused, and its body is being skipped."""
        self.body_bytes += size
        # The reservation falls short if the body is chunked, or its sender has no key.
        if self._admitted is not None and self.body_bytes > (reservation := self._admitted.reservation).size:
            try:
                if self.body_bytes > self._limit:
                    raise rules.request_too_large(f"at least {self.body_bytes}", self._limit)
                reservation.grow(self.body_bytes - reservation.size)
            except OdlaError as refusal:
                self._refuse(refusal, keep_alive=True)
        return self._admitted

    def _stage_if_due(self, json_bytes: int) -> None:
        """Once the JSON is in, move what has come of the binary part to shared memory, where the rest will follow."""
        assert self._admitted is not None
        if self.body_bytes < json_bytes or self._admitted.reservation.size < self._stated * _RESERVED_BEFORE_STAGING:
            return
        try:
            staged = self._handler.stage(self._route, self._stated - json_bytes)
        except Exception as failure:  # no memory, or no address space
            self._refuse(to_client_error(failure), keep_alive=True)
            return
        body = self._body if self._pieces is None else self._pieces.getvalue()
        early = memoryview(body)[json_bytes:]
        staged[: len(early)] = early
        self._body, self._pieces, self._json_bytes = body[:json_bytes], None, None
        self._staged, self.unfilled, self._bypasses_parser = staged, staged[len(early) :], True

    def _feed_staged(self, data: bytes | memoryview) -> None:
        """For bytes that were not read in place: they came with the head, or behind an earlier request."""
        size = min(len(data), self.body_bytes_due)
        if self.unfilled is not None:
            self.unfilled[:size] = data[:size]
        self.filled(size)
        if size < len(data):
            self.feed(data[size:])

    def _pass_over_upgrade(self, rest: bytes | memoryview) -> None:
        """Some clients offer HTTP/2 unasked. The parser stops there, so it gets the request again without the offer."""
        method, url, offered = self._parser.get_method(), self._url, self._headers
        if offered.pop(b"upgrade", None) is None:
            self._give_up(Cause.BAD_REQUEST.error("this connection cannot change its protocol"))
            return
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._framing_bytes = b"", {}, 0
        lines = b"".join(b"%b: %b\r\n" % header for header in offered.items())
        self.feed(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, url, lines, bytes(rest)))

    def _hand_on(self, request: Request | OdlaError, keep_alive: bool) -> None:
        self._listener.received(Received(request, self._route, self.take_scope(), keep_alive))

    def _drop_body(self) -> None:
        if self._admitted is not None:
            self._admitted.reservation.release()
        self._body = b""
        self._admitted = self._pieces = self._json_bytes = self._staged = self.unfilled = None

    def _refuse(self, refusal: OdlaError, keep_alive: bool) -> None:
        self._drop_body()
        self.is_refused = True
        self._hand_on(to_client_error(refusal), keep_alive)

    def _give_up(self, error: OdlaError) -> None:
        self._headers = {}
        self._listener.stream_broken()
        if self.is_refused:
            self._listener.body_skipped(keep_alive=False)
        else:
            self._refuse(error, keep_alive=False)


def _head_too_large() -> OdlaError:
    return Cause.TOO_LARGE.error(f"the request's headers are over {MAX_HEAD_BYTES} bytes or {_MAX_HEADERS} fields")


def _explain_parser(failure: httptools.HttpParserError) -> OdlaError:
    """The client's error for a parser's failure, which may wrap what one of our callbacks raised."""
    raised = failure.__context__ or failure
    if isinstance(raised, Exception) and not isinstance(raised, httptools.HttpParserError):
        return to_client_error(raised)
    return Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {str(raised)[:200]}")
