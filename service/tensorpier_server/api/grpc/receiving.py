"""Reads gRPC messages: bounds how many arrive at once and for how long, inflates them, and counts their fields.

The library buffers a whole message before it tells its size. But it buffers only a flow-control window of one that
nobody is reading, so limiting the reads limits the memory.
"""

import asyncio
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import grpc
from google.protobuf.descriptor import Descriptor

from tensorpier.protocol.errors import Cause
from tensorpier_server.api import inflating
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS
from tensorpier_server.api.grpc.calls import Rpc, host_of, is_open, open_scope, report, sender_of
from tensorpier_server.api.grpc.message_fields import UNCOUNTED_BYTES, require_few_fields
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tensorpier_server.tenants.tenant import Caller

# The library would inflate on the event loop, with nothing counted. Told not to, it does not say which messages are
# compressed, but no request of ours begins with these bytes.
_ENCODINGS = {b"\x1f": "gzip", b"\x78": "deflate"}
_UNARY_SECONDS = 300
_FEWEST_READS = 8


class _Method(NamedTuple):
    path: str
    is_open: bool  # it needs no key
    may_idle: bool  # a stream whose next message may never come, so its reads have no slot and no timeout
    request: Descriptor | None


class _LimitedStream:
    """A stream's rpc, whose `read` goes through the limiter."""

    def __init__(self, limiter: "ReceiveLimiter", rpc: Rpc, method: _Method) -> None:
        self._limiter, self._rpc, self._method = limiter, rpc, method
        self.write = rpc.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rpc, name)

    def read(self) -> Any:
        return self._limiter.read(self._rpc, self._method)


class ReceiveLimiter:
    """Reads every method's messages. Each principal has a few slots for unary reads, and its other calls wait."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._most_reads = max(_FEWEST_READS, engine.in_flight.limit // engine.max_request)
        self._slots: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def wrap(self, path: str, handler: Any, request: Descriptor | None) -> Any:
        """The same handler, with its reading done here. It must take its messages as bytes."""
        respond = handler.unary_unary
        method = _Method(path, is_open(path), respond is None and not is_open(path), request)

        async def unary(_: object, rpc: Rpc) -> Any:
            try:
                if (wire := await self.read(rpc, method)) is grpc.aio.EOF:
                    raise Cause.BAD_REQUEST.error("the call ended without a whole message")
            except Exception as failure:
                scope = open_scope(self._engine, path, rpc.invocation_metadata())
                report(rpc, scope.fail(failure), scope.context)
                return b""
            return await respond(wire, rpc)

        async def stream(requests: object, rpc: Rpc) -> None:
            await handler.stream_stream(requests, _LimitedStream(self, rpc, method))

        if respond is None:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(unary)

    async def read(self, rpc: Rpc, method: _Method) -> Any:
        """The next message, inflated and safe to parse, or `EOF`."""
        wire: Any = await (rpc.read() if method.may_idle else self._read_in_a_slot(rpc, method))
        if wire is grpc.aio.EOF:
            return wire
        if method.is_open and len(wire) > LOOP_BYTES:
            raise Cause.TOO_LARGE.error(f"the message is {len(wire)} bytes; this method's limit is {LOOP_BYTES}")
        if (encoding := _ENCODINGS.get(wire[:1])) is not None:
            wire = await self._inflate(wire, encoding, rpc, method)
        if len(wire) > UNCOUNTED_BYTES and method.request is not None:
            require_few_fields(method.request, wire)
        return wire

    async def _read_in_a_slot(self, rpc: Rpc, method: _Method) -> Any:
        owner: Hashable
        if method.is_open:  # anyone may claim any name here
            owner, seconds = (method.path, host_of(rpc.peer())), HANDSHAKE_SECONDS
        else:
            authorization, client = sender_of(rpc)
            owner, seconds = Caller(self._engine.identify(authorization), client).principal, _UNARY_SECONDS
        if (slots := self._slots.get(owner)) is None:
            slots = self._slots[owner] = asyncio.Semaphore(self._most_reads)
        try:
            async with asyncio.timeout(seconds), slots:
                return await rpc.read()
        except TimeoutError:
            raise Cause.TIMEOUT.error(f"the request stalled: its message did not arrive in {seconds} s") from None

    async def _inflate(self, wire: bytes, encoding: str, rpc: Rpc, method: _Method) -> bytes:
        if method.is_open:
            return await inflating.inflate(wire, encoding, LOOP_BYTES, UNCOUNTED)
        # This scope only reserves the bytes. The handler admits and counts the request once it is inflated.
        scope = RequestScope(self._engine, "grpc", "", is_probe=True)
        scope.admit(*sender_of(rpc), len(wire))
        reservation = scope.context.reservation
        try:
            return await inflating.inflate(wire, encoding, self._engine.settings.max_request, reservation)
        finally:
            scope.close()
