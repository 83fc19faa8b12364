"""One HTTP request and its reply, as the routes see them."""

import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import NamedTuple

import msgspec
from starlette.types import Send

from tensorpier.protocol import headers
from tensorpier.protocol.documents import ErrorBody
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.rules import retry_headers
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.offloading import LOOP_BYTES

# A body without a key is reserved only as it arrives. It gets its memory once this share of it has, so that headers
# alone cannot fill the address space.
_RESERVED_BEFORE_ALLOCATING = 1 / 64
# A body up to this size is made before it is sent, so that it has a Content-Length.
_GATHERED_BYTES = 4 * 1024 * 1024
_STREAMING_BYTES = 512 * 1024  # what streaming the rest holds: a piece or two, or a compressor's state


class Head(msgspec.Struct, gc=False):
    """What a request's line and headers say. A connection that repeats them uses the same `Head` again."""

    method: str = ""
    path: str = ""
    headers: dict[bytes, bytes] = {}  # by lower-case name
    size: int = 0  # of the body; 0 if it is chunked
    client: str = ""
    request_id: str = ""
    tensor_route: re.Match[str] | None = None
    is_openai: bool = False  # its route is one of OpenAI's, and so is the shape of its errors
    model: str = ""
    op: str = ""
    is_probe: bool = False
    is_http_1_0: bool = False  # or any other version that is not 1.1
    json_bytes: int | None = None  # where the binary part of the body begins, if that is to be staged
    stage: Callable[[int], memoryview] | None = None

    @property
    def skips_asgi(self) -> bool:
        return self.tensor_route is not None or self.is_openai


class Request:
    """A request, whose body is reserved and stored as it arrives. Once it has a `refusal`, its body is dropped.

    The binary part of a large body is `staged` in shared memory, and `body` is then only the JSON. A connection may
    read straight into `unfilled`. Nothing else sees that memory until all of it has been overwritten.
    """

    body = b""
    staged: memoryview | None = None
    unfilled: memoryview | None = None  # the rest of `staged`
    refusal: OdlaError | None = None
    has_reply = False  # whether one has begun
    _arrived = 0
    _pieces: io.BytesIO | None = None

    def __init__(self, head: Head, scope: RequestScope, limit: int) -> None:
        self.head, self.scope, self.context, self._limit = head, scope, scope.context, limit

    def feed(self, data: Buffer) -> None:
        """Store the next bytes of the body."""
        if self.unfilled is not None:
            self.unfilled[: len(data)] = data
        self.filled(len(data))
        if self.refusal is not None or self.staged is not None:
            return
        if self._arrived == len(data) == self.head.size and self.head.json_bytes is None:
            self.body = bytes(data)
            return
        try:
            self._store(data)
        except Exception as failure:  # no memory, or no address space
            self.refuse(failure)

    def filled(self, size: int) -> None:
        """Count the next bytes of the body, which have been written to `unfilled` if there is one."""
        self._arrived += size
        if self.unfilled is not None:
            self.unfilled = self.unfilled[size:] or None
        # The reservation falls short if the body is chunked, or its sender has no key.
        if self._arrived > (reservation := self.context.reservation).size and self.refusal is None:
            try:
                if self._arrived > self._limit:
                    raise rules.request_too_large(f"at least {self._arrived}", self._limit)
                reservation.grow(self._arrived - reservation.size)
            except OdlaError as refusal:
                self.refuse(refusal)

    def finish(self) -> None:
        """The whole body has arrived."""
        if self._pieces is not None:
            self.body, self._pieces = self._pieces.getvalue(), None  # which makes no copy

    def refuse(self, failure: Exception) -> OdlaError:
        self.refusal = self.refusal or to_client_error(failure)
        self.context.reservation.release()
        self.drop_body()
        return self.refusal

    def drop_body(self) -> None:
        self.body = b""
        self._pieces = self.staged = self.unfilled = None

    def release_long_body(self) -> None:
        """Once a body has been decoded into copies, it need not wait in the queue too."""
        if (size := len(self.body)) > LOOP_BYTES:
            self.drop_body()
            self.context.reservation.shrink(size)

    def _store(self, data: Buffer) -> None:
        head, reserved = self.head, self.context.reservation.size
        if self._pieces is None:
            self._pieces = io.BytesIO(bytes(reserved if head.json_bytes is None else 0))
        self._pieces.write(data)
        if head.json_bytes is None or head.stage is None or self._arrived < head.json_bytes:
            return
        if reserved >= head.size * _RESERVED_BEFORE_ALLOCATING:
            staged = head.stage(head.size - head.json_bytes)
            with self._pieces.getbuffer()[head.json_bytes :] as early:
                staged[: len(early)] = early
                self.staged, self.unfilled = staged, staged[len(early) :] or None
            self._pieces.truncate(head.json_bytes)


class Reply(NamedTuple):
    """An HTTP response, less the headers that its connection adds. Its body is `parts`, and then any `rest`."""

    code: int
    headers: bytes  # whole lines, which hold no text of a caller's but its checked request id
    parts: Sequence[Buffer]
    size: int | None  # of the body, unless that is streamed without being measured
    rest: AsyncIterator[Buffer] | None = None  # made only as the client reads
    is_running: bool = False  # its request goes on while `rest` is made, and may yet fail

    async def pieces(self) -> AsyncIterator[Buffer]:
        for part in self.parts:
            yield part
        if self.rest is not None:
            async for part in self.rest:
                yield part

    async def stream(self, send: Send) -> None:
        """Send it by ASGI. `send` waits while the client is behind, so the last call returns when the body has left."""
        lines = self.headers if self.size is None else b"%bcontent-length: %d\r\n" % (self.headers, self.size)
        try:
            await send({"type": "http.response.start", "status": self.code, "headers": header_pairs(lines)})
            async for piece in self.pieces():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        finally:
            if isinstance(self.rest, AsyncGenerator):  # at a hang-up, this cancels what it is made from
                await self.rest.aclose()
        await send({"type": "http.response.body"})


async def gather(pieces: AsyncIterator[Buffer], reservation: ByteReservation) -> tuple[list[Buffer], bool]:
    """The first pieces of a body that is being made, as far as there is room for them, and whether that is all."""
    gathered, size = [], 0
    async for piece in pieces:
        gathered.append(piece)
        size, reserved = size + len(piece), reservation.size
        try:
            reservation.grow(len(piece))
        except OdlaError:
            reservation.shrink(reservation.size - reserved)
            break
        if size > _GATHERED_BYTES:
            break
    else:
        return gathered, True
    reservation.grow(_STREAMING_BYTES, has_run=True)
    return gathered, False


class WrongMethodError(OdlaError):
    """A 405, which must name the methods that are allowed."""

    def __init__(self, path: str, method: str, allowed: str) -> None:
        super().__init__(Cause.BAD_METHOD, f"{quoted(path)} takes {allowed}, not {method}")
        self.allowed = allowed


def header(name: str, value: str) -> bytes:
    return f"{name}: {value}\r\n".encode()


def header_pairs(lines: bytes) -> list[list[bytes]]:
    return [line.split(b": ", 1) for line in lines.splitlines()]


SUCCESS = header(headers.ODLA_STATUS, OdlaStatus.SUCCESS.wire_name)
# With a charset added, kserve drops the text of an error.
JSON = header("content-type", "application/json")


def json_reply(document: object, code: int = 200, status: bytes = SUCCESS) -> Reply:
    text = msgspec.json.encode(document)
    return Reply(code, JSON + status, [text], len(text))


def error_body(error: OdlaError) -> ErrorBody:
    return {
        "error": str(error).encode(errors="backslashreplace").decode(),
        "odla_status": error.status.wire_name,
        "odla_code": error.status.value,
        "infini_status": error.infini_status.wire_name,
    }


def error_headers(error: OdlaError) -> bytes:
    status = header(headers.ODLA_STATUS, error.status.wire_name)
    if error.cause is Cause.UNAUTHENTICATED:
        status += header("www-authenticate", "Bearer")
    if isinstance(error, WrongMethodError):
        status += header("allow", error.allowed)
    return status + b"".join(header(*each) for each in retry_headers(error))


def error_reply(error: OdlaError) -> Reply:
    return json_reply(error_body(error), error.cause.http_code, error_headers(error))
