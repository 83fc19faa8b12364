"""One HTTP request and its reply, as the routes see them."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tensorpier.protocol import headers
from tensorpier.protocol.documents import ErrorBody
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.tenants.request_context import RequestContext


class Request(NamedTuple):
    """An admitted request with its whole body."""

    method: bytes
    path: str
    headers: dict[bytes, bytes]  # by lower-case name
    body: bytes
    context: RequestContext
    staged: memoryview | None = None  # the binary part, if it was read into shared memory; `body` is then the JSON


class Reply(NamedTuple):
    """An HTTP response, less the headers that its connection adds."""

    code: int
    headers: bytes  # whole lines, which hold no text of a caller's but its checked request id
    parts: Sequence[Buffer]
    error: OdlaError | None = None


class WrongMethodError(OdlaError):
    """A 405, which must name the methods that are allowed."""

    def __init__(self, path: str, method: str, allowed: str) -> None:
        super().__init__(Cause.BAD_METHOD, f"{quoted(path)} takes {allowed}, not {method}")
        self.allowed = allowed


def header(name: str, value: str) -> bytes:
    return f"{name}: {value}\r\n".encode()


SUCCESS = header(headers.ODLA_STATUS, OdlaStatus.SUCCESS.wire_name)
# With a charset added, kserve drops the text of an error.
JSON = header("content-type", "application/json")


def error_reply(error: OdlaError) -> Reply:
    body: ErrorBody = {
        "error": str(error).encode(errors="backslashreplace").decode(),
        "odla_status": error.status.wire_name,
        "odla_code": error.status.value,
        "infini_status": error.infini_status.wire_name,
    }
    status = header(headers.ODLA_STATUS, error.status.wire_name)
    if error.cause is Cause.UNAUTHENTICATED:
        status += header("www-authenticate", "Bearer")
    if isinstance(error, WrongMethodError):
        status += header("allow", error.allowed)
    return Reply(error.cause.http_code, JSON + status, [msgspec.json.encode(body)], error)
