"""Streams that carry many requests: each is admitted alone, they run together, and replies keep their order."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import rules
from tensorpier_server.api.grpc.calls import SUCCESS, Context, Method, parse, report, request_id_in, sender_of
from tensorpier_server.api.grpc.stream_window import Window
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.tracing import Trace
from tensorpier_server.engine.core import Core
from tensorpier_server.telemetry.monitor import CANCELLED
from tensorpier_server.tenants.in_flight import ByteReservation


class StreamMethod(NamedTuple):
    answer: Method  # is given one request, and gives its reply
    refusal: Callable[[Any, OdlaError], Message]  # the reply to a request that failed, which is empty if it was garbled
    kind: "type[Stream] | None" = None  # where a message is not one request
    request_class: type[Message] | None = None  # likewise


class _Pending(NamedTuple):
    reply: asyncio.Task[bytes | OdlaError]  # an error ends the stream
    reservation: ByteReservation
    expected_size: int
    trace: Trace


class Streams:
    """Makes the handlers of streams, and ends those that are open at a shutdown."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: set[Stream] = set()

    def handlers(self, service: ServiceDescriptor, methods: Mapping[str, StreamMethod]) -> dict[str, Any]:
        """gRPC handlers by full method name."""
        handlers: dict[str, Any] = {}
        for name, method in methods.items():
            path = f"/{service.full_name}/{name}"
            message_type = service.methods_by_name[name].input_type
            request_class = method.request_class or message_factory.GetMessageClass(message_type)
            handlers[path] = grpc.stream_stream_rpc_method_handler(partial(self._serve, path, method, request_class))
        return handlers

    def end_all(self) -> None:
        """Each writes the replies that it owes, and reads no more."""
        for stream in self._open:
            stream.end(Cause.UNAVAILABLE.error("the server is shutting down"))

    async def _serve(
        self, path: str, method: StreamMethod, request_class: type[Message], _: object, context: Context
    ) -> None:
        stream = (method.kind or Stream)(self._core, path, method, request_class, context)
        self._open.add(stream)
        try:
            await stream.write_replies()
        except grpc.aio.InternalError:
            # The client left during a write. After any other ending, gRPC would try to send a status, and log that.
            raise asyncio.CancelledError from None
        finally:
            self._open.remove(stream)
            stream.drop_pending()


class Stream:
    def __init__(
        self,
        core: Core,
        path: str,
        method: StreamMethod,
        request_class: type[Message],
        context: Context,
    ) -> None:
        self._core = core
        self._path = path
        self._method = method
        self._request_class = request_class
        self._context = context
        self._sender = sender_of(context)
        self._given_id = request_id_in(context.invocation_metadata())
        asked = dict(tuple(context.invocation_metadata() or ())).get("triton_grpc_error", "")
        self._failure_ends_it = asked.lower() == "true"
        self._pending: deque[_Pending] = deque()
        self._window = Window(core.in_flight)
        self._usual_size = 0  # of a recent request and its reply together; a large one is forgotten slowly
        self._ending: OdlaError | None = None
        self._arrived = asyncio.Event()
        self._reader = asyncio.create_task(self._read_requests())
        self._reader.add_done_callback(lambda _: self._arrived.set())

    async def write_replies(self) -> None:
        while self._pending or not self._reader.done():
            if not self._pending:
                self._arrived.clear()
                await self._arrived.wait()
            elif failure := await self._write_oldest():
                self._ending = failure
                break
        if self._ending is None:
            self._context.set_trailing_metadata(SUCCESS)
        else:
            last = self._pending[0].trace if self._pending else Trace("grpc", self._path, self._given_id)
            report(self._context, self._ending, last)

    def end(self, reason: OdlaError) -> None:
        if self._reader.cancel():
            self._ending = reason

    def drop_pending(self) -> None:
        self._reader.cancel()
        while self._pending:
            self._core.monitor.end(self._pending[0].trace, CANCELLED)
            self._pending[0].reply.cancel()
            self._retire_oldest()

    async def _write_oldest(self) -> OdlaError | None:
        oldest = self._pending[0]
        reply = await oldest.reply
        if isinstance(reply, OdlaError):
            return reply
        await self._context.write(reply)
        self._retire_oldest()
        return None

    def _retire_oldest(self) -> None:
        oldest = self._pending.popleft()
        self._window.give_back(oldest.expected_size)
        oldest.reservation.release()

    async def _receive(self) -> Any:
        return await self._context.read()

    async def _read_requests(self) -> None:
        try:
            while await self._read_one():
                pass
        except Exception as failure:
            self._ending = to_client_error(failure)

    async def _read_one(self) -> bool:
        # A message that has been read takes memory, and must be admitted at once. So wait first, on a guess.
        # Until a request has been answered there is none, and any reply may be huge, so they go one at a time.
        await self._window.wait_for_room(self._expected_size(0) if self._usual_size else sys.maxsize)
        wire = await self._receive()
        if wire is grpc.aio.EOF:
            return False
        reservation, refusal, trace = rules.admit_anyone(), None, Trace("grpc", self._path, self._given_id)
        try:
            reservation = rules.admit(self._core, *self._sender, len(wire))
        except OdlaError as failure:
            if failure.cause is Cause.UNAUTHENTICATED:  # a reload took its key away
                self._core.monitor.end(trace, failure)
                raise
            refusal = to_client_error(failure)
        try:
            await self._window.wait_for_room(size := self._expected_size(len(wire)))
        except asyncio.CancelledError:
            self._core.monitor.end(trace, self._ending or CANCELLED)
            reservation.release()
            raise
        self._window.take(reservation, size)
        self._pending.append(
            _Pending(asyncio.create_task(self._answer(wire, reservation, refusal, trace)), reservation, size, trace)
        )
        self._arrived.set()
        return True

    def _expected_size(self, known: int) -> int:
        """A small message can have a large reply, or name large inputs. Its neighbours are the best guide to that."""
        return max(known, self._usual_size, self._pending[-1].reservation.size if self._pending else 0)

    async def _answer(
        self, wire: bytes, reservation: ByteReservation, refusal: OdlaError | None, trace: Trace
    ) -> bytes | OdlaError:
        request: Any = None
        try:
            request = parse(self._request_class, wire)  # even if it is refused, as the reply names it
            del wire
            trace.model, trace.op = getattr(request, "model_name", ""), getattr(request, "op", "")
            if refusal is None:
                reply = (await self._method.answer(request, self._context, reservation)).SerializeToString()
                self._usual_size = max(reservation.size, self._usual_size * 7 // 8)
                self._core.monitor.end(trace)
                return reply
        except Exception as failure:
            refusal = refusal or to_client_error(failure)
        self._core.monitor.end(trace, refusal)
        if self._failure_ends_it:
            return refusal
        return self._method.refusal(request or self._request_class(), refusal).SerializeToString()
