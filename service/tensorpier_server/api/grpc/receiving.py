"""Reads gRPC messages, and bounds the memory of those that are still arriving.

The library buffers a whole message before it tells its size, and Python cannot give it a quota. So what it holds is
told from the memory of the process: whatever that has grown by, and the bytes in flight do not explain.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import Descriptor

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import inflating
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS
from tensorpier_server.api.grpc.calls import Rpc, is_open, open_scope, report, sender_of
from tensorpier_server.api.grpc.message_fields import UNCOUNTED_BYTES, require_few_fields
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.process_memory import private_bytes, return_free_pages
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tensorpier_server.tenants.tenant import Caller

# The library would inflate on the event loop, with nothing counted. Told not to, it does not say which messages are
# compressed, but no request of ours begins with these bytes.
_ENCODINGS = {b"\x1f": "gzip", b"\x78": "deflate"}
_POLL_SECONDS = 0.025
_FREEING_SECONDS = 0.075  # for the library to let go of the calls that were cut off
_SETTLING_SECONDS = 1
_UNARY_SECONDS = 300
_COPIES = 3  # of a request in flight: as it came, as parsed, and as tensors
_SLACK_BYTES = 128 * 1024 * 1024


class _Method(NamedTuple):
    is_unary: bool  # so its message has begun to come, whereas a stream may be idle
    is_open: bool  # it needs no key
    request: Descriptor | None


@dataclass(slots=True, eq=False)
class _Read:
    rpc: Rpc
    task: "asyncio.Task[Any] | None"
    began: float
    method: _Method
    refusal: OdlaError | None = None

    def cut_off(self, refusal: OdlaError) -> None:
        if self.refusal is None and self.task is not None:
            self.refusal = refusal
            self.task.cancel()


class _WatchedStream:
    """A stream's rpc, whose reads are watched."""

    def __init__(self, arrivals: "ReceiveLimiter", rpc: Rpc, method: _Method) -> None:
        self._limiter, self._rpc, self._method = arrivals, rpc, method
        self.write = rpc.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rpc, name)

    def read(self) -> Any:
        return self._limiter.read(self._rpc, self._method)


class ReceiveLimiter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reads: dict[_Read, None] = {}  # oldest first
        self._open_reads = 0
        # What the process holds when nothing is arriving, and when nothing that needs no key is.
        self._floor = self._open_floor = private_bytes(os.getpid())

    def watched(self, path: str, handler: Any, request: Descriptor | None) -> Any:
        """The same handler, with its reading done here. It must take its messages as bytes."""
        answer = handler.unary_unary
        method = _Method(answer is not None, is_open(path), request)

        async def unary(_: object, rpc: Rpc) -> Any:
            try:
                if (wire := await self.read(rpc, method)) is grpc.aio.EOF:
                    raise Cause.BAD_REQUEST.error("the call ended without a whole message")
            except Exception as failure:
                scope = open_scope(self._engine, path, rpc.invocation_metadata())
                report(rpc, scope.fail(failure), scope.context)
                return b""
            return await answer(wire, rpc)

        async def stream(requests: object, rpc: Rpc) -> None:
            await handler.stream_stream(requests, _WatchedStream(self, rpc, method))

        if answer is None:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(unary)

    async def read(self, rpc: Rpc, method: _Method) -> Any:
        read = _Read(rpc, asyncio.current_task(), time.monotonic(), method)
        self._reads[read] = None
        self._open_reads += method.is_open
        try:
            wire: Any = await rpc.read()
        except asyncio.CancelledError:
            if read.refusal is None or read.task is None or read.task.uncancel():
                raise
            raise read.refusal from None
        finally:
            del self._reads[read]
            self._open_reads -= method.is_open
        if wire is grpc.aio.EOF:
            return wire
        if method.is_open and len(wire) > LOOP_BYTES:
            raise Cause.TOO_LARGE.error(f"the message is {len(wire)} bytes; this method's limit is {LOOP_BYTES}")
        if (encoding := _ENCODINGS.get(wire[:1])) is not None:
            wire = await self._inflate(wire, encoding, rpc, method)
        if len(wire) > UNCOUNTED_BYTES and method.request is not None:
            require_few_fields(method.request, wire)
        return wire

    async def _inflate(self, wire: bytes, encoding: str, rpc: Rpc, method: _Method) -> bytes:
        if method.is_open:
            return await inflating.inflate(wire, encoding, LOOP_BYTES, UNCOUNTED)
        # Its handler admits and counts the request once it is inflated.
        scope = RequestScope(self._engine, "grpc", "", is_probe=True)
        scope.admit(*sender_of(rpc), len(wire))
        reservation = scope.context.reservation
        try:
            return await inflating.inflate(wire, encoding, self._engine.settings.max_request, reservation)
        finally:
            scope.close()

    async def watch(self) -> None:
        next_expiry = blamed_at = 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (now := time.monotonic()) > next_expiry:
                self._expire(now)
                next_expiry = now + 1
            if not any(self._excesses()):
                blamed_at = now
                continue
            return_free_pages()  # not on a thread: the library reads on while we wait for one
            of_all, of_open = self._excesses()
            slow = [read for read in self._reads if read.began < now - _POLL_SECONDS and read.refusal is None]
            if slow:
                blamed_at = now
            elif now - blamed_at > _SETTLING_SECONDS:  # so it is something else that has grown
                self._floor = private_bytes(os.getpid())
            victims = [read for read in slow if read.method.is_open] if of_all or of_open else []
            if of_all and slow and not victims:
                victims = self._of_the_greediest(slow)
            for read in victims:
                read.cut_off(Cause.QUEUE_FULL.error("too many large gRPC messages are arriving (max_bytes_in_flight)"))
            if victims:
                await asyncio.sleep(_FREEING_SECONDS)

    def _excesses(self) -> tuple[bool, bool]:
        """Whether all arrivals take too much, and whether those that need no key do: an honest one is tiny."""
        in_flight, held = self._engine.in_flight, private_bytes(os.getpid())
        self._floor = min(self._floor, held)
        self._open_floor = min(self._open_floor, held) if self._open_reads else held
        unexplained = held - _SLACK_BYTES - _COPIES * in_flight.total
        allowed = max(in_flight.limit // 2, self._engine.settings.max_request)
        return unexplained > self._floor + allowed, unexplained > self._open_floor

    def _of_the_greediest(self, reads: list[_Read]) -> list[_Read]:
        """All but the oldest of the principal that has most. Unary calls weigh more, since a stream may be idle."""
        by_principal = defaultdict(list)
        for read in reads:
            by_principal[self._principal_of(read)].append(read)
        most = max(by_principal.values(), key=lambda own: (max(1, sum(read.method.is_unary for read in own)), len(own)))
        return most[1:] or most

    def _principal_of(self, read: _Read) -> Hashable:
        authorization, client = sender_of(read.rpc)
        try:
            return Caller(self._engine.identify(authorization), client).principal
        except OdlaError:  # a reload took its key away
            return None

    def _expire(self, now: float) -> None:
        for read in self._reads:
            seconds = HANDSHAKE_SECONDS if read.method.is_open else _UNARY_SECONDS
            if read.method.is_unary and now - read.began > seconds:
                read.cut_off(Cause.TIMEOUT.error(f"the request stalled: its message did not arrive in {seconds} s"))
