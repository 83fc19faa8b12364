"""Streams that carry many requests: each is admitted alone, they run together, and last responses keep their order."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api.grpc.calls import (
    SUCCESS,
    Reply,
    Rpc,
    apply_deadline,
    parse,
    report,
    request_id_in,
    sender_of,
)
from tensorpier_server.api.grpc.stream_window import Window
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext

# Writes a response at once, ahead of the request's last.
Write: TypeAlias = Callable[[Reply], Awaitable[None]]


class StreamMethod(NamedTuple):
    """How a streaming method treats each of its requests."""

    respond: Callable[[Any, RequestContext, Write], Awaitable[Reply]]  # returns the request's last response
    # The response to a request that failed. The request is empty if it could not be parsed.
    refusal: Callable[[Any, OdlaError, RequestContext], Message]
    kind: "type[Stream] | None" = None  # where a message is not one request
    request_class: type[Message] | None = None  # likewise


class _Pending(NamedTuple):
    reply: asyncio.Task[bytes | OdlaError]  # an error ends the stream
    scope: RequestScope
    expected_size: int


class Streams:
    """Makes the handlers of streams, and ends those that are open at a shutdown."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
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
        """Stop reading requests. Each stream closes once it has written the responses that it owes."""
        for stream in self._open:
            stream.end(Cause.UNAVAILABLE.error("the server is shutting down"))

    async def _serve(self, path: str, method: StreamMethod, request_class: type[Message], _: object, rpc: Rpc) -> None:
        stream = (method.kind or Stream)(self._engine, path, method, request_class, rpc)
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
    """One open stream. A task reads requests and starts a task for each, and the handler writes their responses."""

    def __init__(
        self,
        engine: Engine,
        path: str,
        method: StreamMethod,
        request_class: type[Message],
        rpc: Rpc,
    ) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._path = path
        self._method = method
        self._request_class = request_class
        self._rpc = rpc
        self._sender = sender_of(rpc)
        self._given_id = request_id_in(rpc.invocation_metadata())
        option = dict(tuple(rpc.invocation_metadata() or ())).get("triton_grpc_error", "")
        self._failure_ends_it = option.lower() == "true"
        self._pending: deque[_Pending] = deque()
        self._window = Window(engine.in_flight)
        self._usual_size = 0  # of a recent request and its reply together; a large one is forgotten slowly
        self._ending: OdlaError | None = None
        self._writing = asyncio.Lock()
        self._arrival: asyncio.Future[None] | None = None  # what the writer waits for while nothing is pending
        self._reader = self._loop.create_task(self._read_requests())
        self._reader.add_done_callback(self._wake_writer)

    async def write_replies(self) -> None:
        while self._pending or not self._reader.done():
            if not self._pending:
                self._arrival = self._loop.create_future()
                await self._arrival
            elif failure := await self._write_oldest():
                self._ending = failure
                break
        if self._ending is None:
            self._rpc.set_trailing_metadata(SUCCESS)
        else:
            last = self._pending[0].scope if self._pending else self._open_scope()
            report(self._rpc, self._ending, last.context)

    def end(self, reason: OdlaError) -> None:
        if self._reader.cancel():
            self._ending = reason

    def drop_pending(self) -> None:
        self._reader.cancel()
        while self._pending:
            self._pending[0].reply.cancel()
            self._retire_oldest()

    async def _write_oldest(self) -> OdlaError | None:
        oldest = self._pending[0]
        reply = await oldest.reply
        if isinstance(reply, OdlaError):
            return reply
        await self._write(reply)
        self._retire_oldest()
        return None

    def _wake_writer(self, _: object = None) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _retire_oldest(self) -> None:
        oldest = self._pending.popleft()
        self._window.give_back(oldest.expected_size)
        oldest.scope.close()

    async def _receive(self) -> Any:
        return await self._rpc.read()

    async def _read_requests(self) -> None:
        try:
            while await self._read_one():
                pass
        except Exception as failure:
            self._ending = to_client_error(failure)

    async def _read_one(self) -> bool:
        # A message that has been read takes memory, and must be admitted at once. So wait first, on a guess.
        # Until a request has had its response there is none, and any reply may be huge, so they go one at a time.
        if self._pending:
            await self._window.wait_for_room(self._expected_size(0) if self._usual_size else sys.maxsize)
        wire = await self._receive()
        if wire is grpc.aio.EOF:
            return False
        scope, refusal = self._open_scope(), None
        try:
            try:
                scope.admit(*self._sender, len(wire))
            except OdlaError as failure:
                if failure.cause is Cause.UNAUTHENTICATED:  # a reload took its key away
                    raise scope.fail(failure) from None
                refusal = to_client_error(failure)
            await self._window.wait_for_room(size := self._expected_size(len(wire)))
        except BaseException:
            scope.end(self._ending or CANCELLED)
            scope.close()
            raise
        self._window.take(scope.context.caller, size)
        self._pending.append(_Pending(self._loop.create_task(self._respond(wire, scope, refusal)), scope, size))
        self._wake_writer()
        return True

    def _expected_size(self, known: int) -> int:
        """Guess the bytes of a request and its response from its neighbours, as its own size says little."""
        return max(known, self._usual_size, self._pending[-1].scope.context.reservation.size if self._pending else 0)

    async def _respond(self, wire: bytes, scope: RequestScope, refusal: OdlaError | None) -> bytes | OdlaError:
        request: Any = None
        context = scope.activate()
        try:
            request = parse(self._request_class, wire, context)  # even if it is refused, as the response names it
            del wire
            context.model = getattr(request, "model_name", "")
            if refusal is None:
                apply_deadline(self._rpc, context)
                reply = (await self._method.respond(request, context, self._write_early)).SerializeToString()
                self._usual_size = max(context.reservation.size, self._usual_size * 7 // 8)
                scope.end()
                return reply
        except Exception as failure:
            refusal = refusal or to_client_error(failure)
        scope.end(refusal)
        if self._failure_ends_it:
            return refusal
        return self._method.refusal(request or self._request_class(), refusal, context).SerializeToString()

    async def _write_early(self, reply: Reply) -> None:
        try:
            await self._write(reply.SerializeToString())
        except grpc.aio.InternalError:  # the client has left
            raise asyncio.CancelledError from None

    async def _write(self, message: bytes) -> None:
        async with self._writing:  # gRPC takes one write at a time
            await self._rpc.write(message)

    def _open_scope(self) -> RequestScope:
        return RequestScope(self._engine, "grpc", self._path, self._given_id)
