"""Turns a connection's bytes into admitted requests, or their refusals."""

import io
from typing import NamedTuple, Protocol

import httptools

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import rules
from tensorpier_server.api.connection_limits import MAX_HEAD_BYTES
from tensorpier_server.api.http.exchange import Request
from tensorpier_server.api.http.handler import NOWHERE, HttpHandler, Route, route_of
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

_MAX_HEADERS = 256


class Received(NamedTuple):
    request: Request | OdlaError
    route: Route
    scope: RequestScope
    keep_alive: bool


class Listener(Protocol):
    def received(self, received: Received) -> None: ...

    def body_expected(self) -> None:
        """The client waits for leave to send it."""

    def body_skipped(self, keep_alive: bool) -> None:
        """A request that was refused earlier has ended."""

    def stream_broken(self) -> None:
        """Nothing more can be read."""


class RequestReader:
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
        self._admitted: RequestContext | None = None
        self._scope: RequestScope | None = None  # until it is handed on

    @property
    def is_mid_request(self) -> bool:
        return bool(self._url)

    @property
    def body_bytes_due(self) -> int:
        return max(0, self._stated - self.body_bytes)

    def feed(self, data: bytes | memoryview) -> None:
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

    def take_scope(self) -> RequestScope:
        """Whoever takes it must close it."""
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
        if b"expect" in headers:
            self._listener.body_expected()

    def on_body(self, chunk: bytes) -> None:
        self._framing_bytes = 0
        self.body_bytes += len(chunk)
        if self._admitted is None:  # the request is refused, and its body is being skipped
            return
        reservation = self._admitted.reservation
        if self.body_bytes > reservation.size:  # it is chunked, or its sender may reserve nothing
            try:
                if self.body_bytes > self._limit:
                    raise rules.request_too_large(f"at least {self.body_bytes}", self._limit)
                reservation.grow(self.body_bytes - reservation.size)
            except OdlaError as refusal:
                self._refuse(refusal, keep_alive=True)
                return
        if not self._body:
            self._body = chunk
            return
        if self._pieces is None:
            # It gives up its bytes without a copy, where joining a list would hold up the loop and take twice the room.
            self._pieces = io.BytesIO(bytes(reservation.size))
            self._pieces.write(self._body)
        self._pieces.write(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        keep_alive, headers, context = parser.should_keep_alive(), self._headers, self._admitted
        body = self._body if self._pieces is None else self._pieces.getvalue()
        self._url = self._body = b""
        self._headers = {}
        self._admitted = self._pieces = None
        self.body_bytes = self._stated = self._framing_bytes = 0
        if context is None:
            self.is_refused = False
            self._listener.body_skipped(keep_alive)
        else:
            self._hand_on(Request(parser.get_method(), self._route.path, headers, body, context), keep_alive)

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
        self._body, self._pieces, self._admitted = b"", None, None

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
    """httptools wraps what a callback raises."""
    raised = failure.__context__ or failure
    if isinstance(raised, Exception) and not isinstance(raised, httptools.HttpParserError):
        return to_client_error(raised)
    return Cause.BAD_REQUEST.error(f"the request is not valid HTTP/1.1: {str(raised)[:200]}")
