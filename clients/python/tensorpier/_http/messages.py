"""An HTTP request and its reply, as bytes, apart from any socket."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import httptools

from tensorpier._calls import Endpoint, reported_error
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Buffer

# A larger body is sent from where it lies, without a copy.
_JOINED_BYTES = 64 * 1024
# What a gateway in front of the server means when it answers by itself.
_GATEWAY_CAUSES = {
    401: Cause.UNAUTHENTICATED,
    403: Cause.NOT_PERMITTED,
    413: Cause.TOO_LARGE,
    429: Cause.QUEUE_FULL,
    502: Cause.UNAVAILABLE,
    503: Cause.UNAVAILABLE,
    504: Cause.TIMEOUT,
}


class Request(NamedTuple):
    """An HTTP request, whose body is its `parts` in order."""

    method: str
    path: str
    parts: Sequence[Buffer] = ()
    json_length: int | None = None
    urgent: bool = False  # it must not wait for a connection behind other calls


class Reply(NamedTuple):
    """A successful reply's body, and how much of it is JSON."""

    body: bytes
    json_length: int


class RequestWriter:
    """Serializes requests for one endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._prefix = endpoint.path
        sent = {"host": endpoint.address, **endpoint.headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in sent.items())

    def write(self, request: Request, timeout: float | None) -> Sequence[Buffer]:
        """The pieces to send. A call with tensors tells the server its `timeout`, the seconds that it has left."""
        method, path, parts, json_length, _ = request
        size = sum(map(len, parts))
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}content-length: {size}\r\n"
        if json_length is not None:
            head += f"{headers.JSON_LENGTH}: {json_length}\r\n"
            # Not the parameter `timeout`, which would also override a model's queue timeout.
            if timeout is not None:
                head += f"{headers.TIMEOUT}: {math.ceil(timeout * 1e6)}\r\n"
        pieces = [f"{head}\r\n".encode(), *parts]
        return pieces if size > _JOINED_BYTES else [b"".join(pieces)]


class ReplyReader:
    """Parses one reply as its bytes come."""

    def __init__(self) -> None:
        self.done = False
        self.keep_alive = False
        self._code = 0
        self._headers: dict[str, str] = {}
        self._chunks: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        if not data:
            if not self._code or headers.ODLA_STATUS in self._headers:
                raise ConnectionResetError("the connection closed before the reply was complete")
            self.done = True  # some gateways end their error pages by closing
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise Cause.BAD_REQUEST.error("the reply is not HTTP/1.1; is this the gRPC port?") from None

    def reply(self, endpoint: Endpoint) -> Reply:
        """Raises the error that the reply reports, if any."""
        del self._parser  # it refers back to us, and would keep the chunks alive
        body = b"".join(self._chunks)
        if headers.ODLA_STATUS not in self._headers:
            text = quoted(endpoint.without_key(body.decode(errors="replace")))
            raise _GATEWAY_CAUSES.get(self._code, Cause.NOT_FOUND).error(
                f"something other than tensorpier answered, with HTTP {self._code}: {text}"
            )
        if self._code != 200:
            error = json.loads(body)
            request_id = self._headers.get(headers.REQUEST_ID, "")
            raise reported_error(error["odla_status"], error["infini_status"], self._code, error["error"], request_id)
        return Reply(body, int(self._headers.get(headers.JSON_LENGTH, len(body))))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode().lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._code = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.done = self._code >= 200
        self.keep_alive = self._parser.should_keep_alive()
