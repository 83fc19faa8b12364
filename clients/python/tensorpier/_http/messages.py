"""An HTTP request and its reply, as bytes, apart from any socket."""

import math
import ssl
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import httptools

from tensorpier._calls import (
    ConnectionLostError,
    Endpoint,
    NoReplyError,
    UnreachableError,
    reported_error,
    timed_out,
    tls_failed,
    with_tls_hint,
)
from tensorpier._http.bodies import Body, JsonBody, Piece
from tensorpier._http.proxies import proxy_for
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Buffer

# A larger body is sent from where it lies, without a copy.
_JOINED_BYTES = 64 * 1024
# What a gateway or a proxy means when it responds by itself.
_GATEWAY_CAUSES = {
    401: Cause.UNAUTHENTICATED,
    403: Cause.NOT_PERMITTED,
    407: Cause.UNAUTHENTICATED,
    413: Cause.TOO_LARGE,
    429: Cause.QUEUE_FULL,
    503: Cause.UNAVAILABLE,
    504: Cause.TIMEOUT,
}


class Request(NamedTuple):
    """An HTTP request, whose body is its `parts` in order. `receiver` makes what takes the body of its reply."""

    method: str
    path: str
    parts: Sequence[Buffer] = ()
    json_length: int | None = None
    receiver: Callable[[], Body] = JsonBody
    urgent: bool = False  # it must not wait for a connection behind other calls


class Link:
    """The way to one server, direct or by a proxy: where to connect, what to send, and what a failure means.

    Under TLS the proxy opens a tunnel, and sees only the server's address. Otherwise it forwards each request.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.proxy = proxy = proxy_for(endpoint)
        self.first_hop = (proxy or endpoint).host, (proxy or endpoint).port
        self.tls = None if endpoint.tls is None else endpoint.tls.context()
        self.forwarder = None if self.tls else proxy  # the proxy, if it is handed each request
        self.tunnel_request: bytes | None = None
        self._prefix, host = endpoint.path, {"host": endpoint.address}
        self._headers = _lines(host | endpoint.headers)
        if proxy and self.tls:
            self.tunnel_request = f"CONNECT {endpoint.address} HTTP/1.1\r\n{_lines(host | proxy.headers)}\r\n".encode()
        elif proxy:
            self._prefix = f"http://{endpoint.address}{endpoint.path}"
            self._headers += _lines(proxy.headers)

    def write(self, request: Request, fields: Mapping[str, str], timeout: float | None) -> Sequence[Buffer]:
        """The buffers to send. A call with tensors tells the server its `timeout`, the seconds that it has left."""
        size = sum(map(len, request.parts))
        head = f"{request.method} {self._prefix}{request.path} HTTP/1.1\r\n{self._headers}content-length: {size}\r\n"
        head += _lines(fields)
        if request.json_length is not None:
            head += f"{headers.JSON_LENGTH}: {request.json_length}\r\n"
            # Not the parameter `timeout`, which would also override a model's queue timeout.
            if timeout is not None:
                head += f"{headers.TIMEOUT}: {math.ceil(timeout * 1e6)}\r\n"
        buffers = [f"{head}\r\n".encode(), *request.parts]
        return buffers if size > _JOINED_BYTES else [b"".join(buffers)]

    def error_for(self, failure: OSError, connected: bool) -> OdlaError:
        if isinstance(failure, TimeoutError):
            return timed_out()
        if isinstance(failure, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError | ssl.SSLZeroReturnError):
            return self.unreachable(with_tls_hint(self.endpoint, str(failure) or "the connection closed"), connected)
        if isinstance(failure, ssl.SSLError):
            return tls_failed(self.endpoint.address, failure)
        return self.unreachable(failure, connected)

    def unreachable(self, reason: object, connected: bool) -> OdlaError:
        way = f" through {self.proxy}" if self.proxy else ""
        return (ConnectionLostError if connected else UnreachableError).at(f"{self.endpoint.address}{way}", reason)


def _lines(fields: Mapping[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in fields.items()])


class ReplyReader:
    """Parses one reply as its bytes come, whether it has a length, is chunked, or ends with its connection."""

    def __init__(self, link: Link) -> None:
        self.done = False
        self.keep_alive = False
        self._link = link
        self._code = 0
        self._succeeded = False
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> Piece | None:
        """The part of a successful reply's body that `data` holds. A failure is raised once it has been read."""
        if not data:
            framed = "content-length" in self._headers or "transfer-encoding" in self._headers
            if self._code < 200 or (framed and headers.ODLA_STATUS in self._headers):
                raise ConnectionResetError("the connection closed before the reply was complete")
            self.done = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keep_alive = False
            raise Cause.BAD_REQUEST.error("the reply is not HTTP/1.1; is this the gRPC port?") from None
        if self.done:
            del self._parser  # it refers back to this reader
            if not self._succeeded:
                raise self._error()
        if not self._succeeded or not self._body:
            return None
        body, self._body = self._body, []
        return Piece(self._headers, b"".join(body))

    def _error(self) -> OdlaError:
        body = b"".join(self._body)
        if headers.ODLA_STATUS in self._headers:
            (document := JsonBody()).add(Piece(self._headers, body))
            error, request_id = document.document(), self._headers.get(headers.REQUEST_ID, "")
            statuses = error["odla_status"], error["infini_status"], self._code
            return reported_error(*statuses, error["error"], request_id, self._headers.get(headers.RETRY_AFTER_MS, 0))
        link = self._link
        said = f"HTTP {self._code}: {quoted(link.endpoint.without_key(body.decode(errors='replace')))}"
        proxy = link.forwarder
        if proxy and self._code in (500, 502, 503):  # proxies differ in which of these says that the server is down
            return link.unreachable(said, connected=True)
        message = f"something other than tensorpier answered{f', through {proxy},' if proxy else ','} with {said}"
        if self._code == 502:
            return NoReplyError(Cause.UNAVAILABLE, message)
        return _GATEWAY_CAUSES.get(self._code, Cause.NOT_FOUND).error(message)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode().lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._code = self._parser.get_status_code()
        self._succeeded = self._code == 200 and headers.ODLA_STATUS in self._headers

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)

    def on_message_complete(self) -> None:
        self.done = self._code >= 200
        self.keep_alive = self.done and self._parser.should_keep_alive()
        if self._link.forwarder:  # some close after each reply without saying so, which would fail the next call
            said = self._headers.get("proxy-connection") or self._headers.get("connection", "")
            self.keep_alive &= said.lower() == "keep-alive"


class TunnelReader(ReplyReader):
    """Parses a proxy's reply to CONNECT, which is over at the end of its headers."""

    def on_headers_complete(self) -> None:
        self._code = self._parser.get_status_code()
        self.done, self._succeeded = self._code >= 200, 200 <= self._code < 300

    def _error(self) -> OdlaError:
        link = self._link
        if self._code >= 500:
            return link.unreachable(f"HTTP {self._code}", connected=False)
        return _GATEWAY_CAUSES.get(self._code, Cause.NOT_PERMITTED).error(
            f"{link.proxy} refused a tunnel to {link.endpoint.address}, with HTTP {self._code}"
        )
