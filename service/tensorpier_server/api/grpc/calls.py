"""A gRPC call: its sender, its messages as bytes, and its status in the trailing metadata."""

import asyncio
import contextlib
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

import grpc

from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.api import inflating
from tensorpier_server.api.grpc.connections import UNKNOWN_BYTES, Connection
from tensorpier_server.api.rules import retry_after_ms, retry_headers
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tensorpier_server.tenants.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY
from tensorpier_server.tenants.turns import TURNS

Rpc: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Metadata: TypeAlias = Iterable[tuple[str, Any]]


class Reply(Protocol):
    """A protobuf message, or something that serializes as one."""

    def SerializeToString(self) -> bytes: ...


Method: TypeAlias = Callable[[Any, "Call", RequestContext], Awaitable[Reply]]

SUCCESS = ((headers.ODLA_STATUS, OdlaStatus.SUCCESS.wire_name),)
# Clients drop metadata over 8 KiB, and escaping can triple the text.
_LONGEST_DETAIL = 2000
_LONGEST_SPAN_NAME = 128
# A message is taken to be huge if its connection's recent ones were, or if it is the first and took this long to come.
_HUGE_BYTES, _HUGE_SECONDS = 8 * 1024 * 1024, 0.01
_OPEN_METHODS = (
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/grpc.health.v1.Health/",
    "/grpc.reflection.",
)
_PROBE_METHODS = (*_OPEN_METHODS, "/tensorpier.v1.Accelerator/Status", "/tensorpier.v1.Accelerator/Overview")
# The library would inflate on the event loop, with nothing counted. Told not to, it does not say which messages are
# compressed, but no request of ours begins with these bytes.
_ENCODINGS = {b"\x1f": "gzip", b"\x78": "deflate"}


class Handler(NamedTuple):
    """What serves one method. A unary one returns its reply, which is then sent together with the status."""

    serve: Callable[["Call"], Awaitable[bytes | None]]
    is_unary: bool


class Route(NamedTuple):
    """What a method's path says about its calls."""

    path: str
    is_open: bool  # it needs no key, as health checks and the description of the API do not
    is_probe: bool
    is_unary: bool

    @classmethod
    def of(cls, path: str, is_unary: bool) -> "Route":
        return cls(path, path.startswith(_OPEN_METHODS), path.startswith(_PROBE_METHODS), is_unary)


class Call:
    """One call, unary or streaming, from its headers until its status has left."""

    # Most calls keep these defaults, so they are the class's.
    caller = NOBODY  # until its key is checked
    authorization = b""
    given_id = ""
    queued_at: float | None = None  # when it came, if it had to wait to be started
    is_reading = False  # the library may be buffering a whole message for it, and not just a flow-control window
    is_served = True  # its handler has not returned
    awaits_message = True  # false once a unary call has its one message
    retained_bytes = 0  # of a message that it has read, and that no request has reserved
    read_deadline = float("inf")  # in running time
    refusal: OdlaError | None = None  # why it was aborted
    slot: asyncio.Future[None] | None = None  # what it waits for before it may read
    _aborting: asyncio.Task[None] | None = None

    def __init__(self, engine: Engine, rpc: Rpc, route: Route, metadata: Metadata, connection: Connection) -> None:
        self.engine, self.rpc, self.route, self.metadata, self.connection = engine, rpc, route, metadata, connection
        self.client = connection.peer[0]
        for key, value in metadata:
            if key == "authorization":
                self.authorization = value.encode()
            elif key == headers.CLIENT:
                self.client = headers.decode_client(value.encode()) or connection.peer[0]
            elif key == headers.REQUEST_ID:
                self.given_id = self.given_id or value

    def open_scope(self) -> RequestScope:
        scope = RequestScope(self.engine, "grpc", self.route.path, self.given_id, self.route.is_probe)
        if self.engine.is_traced:
            scope.join_trace(self.route.path[1:_LONGEST_SPAN_NAME], dict(self.metadata))
        if self.queued_at is not None and self.route.is_unary:
            context = scope.context
            context.opened_at, context.waited = self.queued_at, context.opened_at - self.queued_at
        return scope

    def admit(self, scope: RequestScope, size: int) -> None:
        scope.admit(self.authorization, self.client, size)

    def apply_deadline(self, context: RequestContext) -> None:
        """Give the request the deadline that the client set on its call, if any."""
        if (seconds := self.rpc.time_remaining()) is not None:
            context.set_timeout(seconds, time.perf_counter())

    async def read(self) -> bytes | None:
        """The next message as it came, or None after the last.

        The library never frees a message that arrives after its read was cancelled. So a read is cancelled only when
        the client leaves; see `receive` and `abort`.
        """
        if not self.is_served:
            return None
        self.is_reading = True
        try:
            wire: Any = await _finish_read(self.rpc.read(), self)
        except grpc.aio.BaseError:  # it has been aborted, or has ended
            wire = None
        finally:
            self.is_reading = False
        if self.refusal is not None:
            raise self.refusal
        if not isinstance(wire, bytes):
            return None
        connection = self.connection
        connection.accounted_bytes += len(wire)
        connection.has_read = True
        connection.usual_bytes = max(len(wire), connection.usual_bytes * 7 // 8)
        if len(wire) > LOOP_BYTES and self.route.is_open:
            raise Cause.TOO_LARGE.error(f"the message is {len(wire)} bytes; this method's limit is {LOOP_BYTES}")
        return wire

    async def receive(self) -> bytes | None:
        """The next message, inflated. This costs a task, but may be cancelled at any time."""
        try:
            wire = await asyncio.shield(asyncio.create_task(self._read_and_retain()))
        finally:
            self.retained_bytes = 0
        return await self.inflate(wire) if wire and self.is_compressed(wire) else wire

    async def _read_and_retain(self) -> bytes | None:
        """The reader may have to wait for its turn before it takes the message."""
        wire = await self.read()
        self.retained_bytes = len(wire or b"")
        return wire

    @staticmethod
    def is_compressed(wire: bytes) -> bool:
        return wire[:1] in _ENCODINGS

    async def inflate(self, wire: bytes) -> bytes:
        """A compressed message's bytes are reserved as they inflate. The caller must admit the result at once."""
        encoding = _ENCODINGS[wire[:1]]
        if self.route.is_open:
            return await inflating.inflate(wire, encoding, LOOP_BYTES, UNCOUNTED)
        self.admit(scope := self.open_scope(), len(wire))
        try:
            return await inflating.inflate(wire, encoding, self.engine.max_request, scope.context.reservation)
        finally:
            scope.context.reservation.release()

    async def write(self, message: bytes) -> None:
        try:
            if not self.is_served:
                raise asyncio.CancelledError
            await self.rpc.write(message)
        except grpc.aio.BaseError:
            # The client has left, or the call was aborted. After any other exception the library would log an error.
            raise asyncio.CancelledError from None

    def report(self, error: OdlaError, context: RequestContext) -> None:
        """Set the status that is sent when the handler returns."""
        self.rpc.set_code(grpc.StatusCode[error.cause.grpc_code])
        self.rpc.set_details(text_of(error))
        self.rpc.set_trailing_metadata((*status_of(error), (headers.REQUEST_ID, context.id)))

    async def refuse(self, scope: RequestScope, failure: Exception) -> None:
        """Fail a request in its sender's turn, since refusals can be a flood too."""

        async def fail() -> None:
            self.report(scope.fail(failure), scope.context)

        await TURNS.run(self.caller, fail())

    def abort(self, error: OdlaError) -> None:
        """End the call from outside its handler, whose read then raises `error`. The library drops what it buffered."""
        if self.refusal is None and self.is_served:
            self.refusal, self._aborting = error, asyncio.create_task(self._abort(error))
            if self.slot is not None and not self.slot.done():
                self.slot.set_exception(error)

    async def aborted(self) -> None:
        """Wait until the status of an aborted call has left."""
        if self._aborting is not None:
            await asyncio.shield(self._aborting)

    async def _abort(self, error: OdlaError) -> None:
        # Once the handler has returned, the library sends a status itself and then frees the call.
        if self.is_served:
            self.given_id = self.open_scope().context.id
            metadata = (*status_of(error), (headers.REQUEST_ID, self.given_id))
            with contextlib.suppress(grpc.aio.BaseError):
                await self.rpc.abort(grpc.StatusCode[error.cause.grpc_code], text_of(error), metadata)


@types.coroutine
def _finish_read(read: Any, call: Call) -> Generator[Any, None, Any]:
    """Await the library's read, whose last step copies the message twice and then frees its own buffer.

    For a message that is probably huge, that step runs on a thread, where the second copy releases the GIL. It also
    runs if the read is cancelled after the message has come, or the buffer would leak.
    """
    connection, began, unfinished = call.connection, time.monotonic(), [read]

    def last_step() -> Any:
        try:
            unfinished.pop().send(None)  # only one thread gets it
        except StopIteration as end:
            return end.value
        except IndexError:
            return None
        raise RuntimeError("this release of grpcio waits twice for one message")

    try:
        arrival = read.send(None)
    except StopIteration as end:
        return end.value
    try:
        try:  # noqa: SIM105, for speed
            yield arrival
        except grpc.aio.BaseError:
            pass  # the read finds it in the future
        is_slow_first = connection.usual_bytes == UNKNOWN_BYTES and time.monotonic() > began + _HUGE_SECONDS
        if connection.usual_bytes >= _HUGE_BYTES or (is_slow_first and not call.route.is_open):
            return (yield from off_loop_if(True, call.caller, last_step).__await__())
        return last_step()
    except asyncio.CancelledError:
        if arrival.done() and not arrival.cancelled():
            with contextlib.suppress(grpc.aio.BaseError):
                last_step()
        raise


def text_of(error: OdlaError) -> str:
    return str(error).encode(errors="backslashreplace")[:_LONGEST_DETAIL].decode(errors="ignore")


def status_of(error: OdlaError) -> tuple[tuple[str, str], ...]:
    statuses = (headers.ODLA_STATUS, error.status.wire_name), (headers.INFINI_STATUS, error.infini_status.wire_name)
    if error.retry_after is None:
        return statuses
    # gRPC's own retry policies wait for the pushback.
    return *statuses, *retry_headers(error), ("grpc-retry-pushback-ms", str(retry_after_ms(error)))
