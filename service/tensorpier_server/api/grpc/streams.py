"""Streams that carry many requests: each is admitted alone, and they run together.

Responses keep the order of their requests, except for those of decoupled models, which leave as they come.
Those of one sequence leave in the order in which they came.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api.grpc.calls import SUCCESS, Call, Handler, Reply
from tensorpier_server.api.grpc.message_fields import parse_request
from tensorpier_server.api.grpc.stream_window import Window
from tensorpier_server.api.ordering import Line
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.responses import ResponseStream
from tensorpier_server.engine.sequence_order import ReadingOrder
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext
from tensorpier_server.tenants.turns import TURNS


class StreamMethod(NamedTuple):
    """How a streaming method treats each of its requests."""

    # Returns the request's last response. Only a request that has left the order may have none.
    respond: Callable[[Any, RequestContext, "StreamedRequest"], Awaitable[Reply | None]]
    # The response to a request that failed. The request is empty if it could not be parsed.
    refusal: Callable[[Any, OdlaError, RequestContext], Message]
    kind: "type[Stream] | None" = None  # where a message is not one request
    request_class: type[Message] | None = None  # likewise


class StreamedRequest:
    """One request of a stream, from when it is read until its last response has been written."""

    __slots__ = (
        "_stream",
        "decoupled_models",
        "expected_size",
        "reply",
        "scope",
        "sequence",
        "task",
        "unreserved_size",
    )

    task: asyncio.Task[None]

    def __init__(self, stream: "Stream", scope: RequestScope, expected_size: int, unreserved_size: int) -> None:
        self._stream, self.scope = stream, scope
        self.expected_size, self.unreserved_size = expected_size, unreserved_size
        self.decoupled_models = stream.decoupled_models
        self.sequence: ReadingOrder | None = None
        # Its last response, or an error that ends the stream, or None once it has left the order.
        self.reply: asyncio.Future[bytes | OdlaError | None] = stream.loop.create_future()

    def wait_for_earlier(self) -> Awaitable[None]:
        """Wait until the stream's earlier requests have reached the engine, as one of a sequence must."""
        return self._stream.line.reach_front(self.scope.context)

    def let_later_pass(self) -> None:
        """Call this just before the engine, with no wait in between."""
        self._stream.line.leave(self.scope.context)

    def join_sequence(self, key: Hashable, responses: ResponseStream) -> None:
        """Once it has left the stream's order, its responses keep that of the requests with this key."""
        self.sequence = self._stream.sequences.setdefault(key, ReadingOrder())
        responses.on_arrival = self.sequence.note_for(self)

    def leave_order(self) -> None:
        """From now on its responses neither wait for those of other requests, nor hold them up."""
        if not self.reply.done():
            self.reply.set_result(None)
            self._stream.set_apart(self)

    async def write(self, reply: Reply) -> None:
        """Write a response that is not the last."""
        self.leave_order()
        if self.sequence is not None:
            await self.sequence.wait_for_turn(self)
        await self._stream.write(reply.SerializeToString())
        if self.sequence is not None:
            self.sequence.end_turn()


class Streams:
    """Makes the handlers of streams, and ends those that are open at a shutdown."""

    def __init__(self) -> None:
        self._open: set[Stream] = set()
        self._is_closing = False

    def handlers(self, service: ServiceDescriptor, methods: Mapping[str, StreamMethod]) -> dict[str, Handler]:
        """By full method name."""
        handlers = {}
        for name, method in methods.items():
            path = f"/{service.full_name}/{name}"
            message_type = service.methods_by_name[name].input_type
            request_class = method.request_class or message_factory.GetMessageClass(message_type)
            handlers[path] = Handler(partial(self._serve, method, request_class), False)
        return handlers

    def end_all(self) -> None:
        """Stop reading requests. Each stream closes once it has written the responses that it owes."""
        self._is_closing = True
        for stream in self._open:
            stream.end(Cause.UNAVAILABLE.error("the server is shutting down"))

    async def _serve(self, method: StreamMethod, request_class: type[Message], call: Call) -> None:
        stream = (method.kind or Stream)(method, request_class, call)
        self._open.add(stream)
        if self._is_closing:  # the library had already taken the call
            self.end_all()
        try:
            await TURNS.run(call.caller, stream.write_replies())
        finally:
            self._open.remove(stream)
            stream.drop_pending()


class Stream:
    """One open stream. A task reads requests and starts a task for each, and the handler writes their responses."""

    def __init__(self, method: StreamMethod, request_class: type[Message], call: Call) -> None:
        self.loop = asyncio.get_running_loop()
        self.line = Line()
        self.decoupled_models: dict[tuple[str, str], bool] = {}  # by name and version, as far as is known
        self.sequences: WeakValueDictionary[Hashable, ReadingOrder] = WeakValueDictionary()
        self._method = method
        self._request_class = request_class
        self._call = call
        option = dict(call.metadata).get("triton_grpc_error", "")
        self._failure_ends_it = option.lower() == "true"
        self._pending: deque[StreamedRequest] = deque()
        self._unordered: set[StreamedRequest] = set()
        self._window = Window(call.engine.in_flight)
        self._usual_size = 0  # of a recent request and its reply together; a large one is forgotten slowly
        self._ending: OdlaError | None = None
        self._writing = asyncio.Lock()
        self._arrival: asyncio.Future[None] | None = None  # what the writer waits for while nothing is pending
        self._takes_requests = True
        self._reader = self.loop.create_task(self._read_requests())

    async def write_replies(self) -> None:
        while self._pending or self._unordered or self._takes_requests:
            if not self._pending:
                self._arrival = self.loop.create_future()
                await self._arrival
            elif failure := await self._write_oldest():
                self._ending = failure
                if self._unordered:  # the status must not overtake a write
                    await self._writing.acquire()
                break
        if self._ending is None:
            self._call.rpc.set_trailing_metadata(SUCCESS)
        else:
            last = self._pending[0].scope if self._pending else self._open_scope()
            self._call.report(self._ending, last.context)

    def end(self, reason: OdlaError) -> None:
        if self._takes_requests:
            self._ending = reason
            self._stop_reading()

    def drop_pending(self) -> None:
        self._stop_reading()
        while self._pending:
            self._pending[0].reply.cancel()
            self._pending[0].task.cancel()
            self._retire_oldest()
        for request in self._unordered:
            request.task.cancel()

    def set_apart(self, request: StreamedRequest) -> None:
        self._pending.remove(request)
        self._unordered.add(request)
        request.task.add_done_callback(lambda _: self._retire_unordered(request))
        # Its responses wait for the reader, so they cannot pile up, and the stream may read on.
        self._usual_size = self._usual_size or 1
        self._window.wake()

    async def write(self, message: bytes) -> None:
        async with self._writing:  # gRPC takes one write at a time
            await self._call.write(message)

    def _stop_reading(self) -> None:
        self._takes_requests = False
        self._wake_writer()
        if not self._call.is_reading:  # a read must not be cancelled, and ends with the call
            self._reader.cancel()

    async def _write_oldest(self) -> OdlaError | None:
        oldest = self._pending[0]
        reply = await oldest.reply
        if not isinstance(reply, bytes):
            return reply
        await self.write(reply)
        self._retire_oldest()
        return None

    def _wake_writer(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _retire_oldest(self) -> None:
        self._retire(self._pending.popleft())

    def _retire_unordered(self, request: StreamedRequest) -> None:
        if request in self._unordered:
            self._unordered.remove(request)
            self._retire(request)
        self._wake_writer()

    def _retire(self, request: StreamedRequest) -> None:
        self._window.give_back(request.expected_size)
        self._call.retained_bytes -= request.unreserved_size
        request.scope.close()

    async def _receive(self) -> bytes | None:
        """The next request, or None if there are no more."""
        call = self._call
        if (wire := await call.read()) is None or not self._takes_requests:
            return None
        return await call.inflate(wire) if call.is_compressed(wire) else wire

    async def _read_requests(self) -> None:
        try:
            await TURNS.run(self._call.caller, self._read_all())
        except Exception as failure:
            self._ending = self._ending or to_client_error(failure)
        finally:
            self._takes_requests = False
            self._wake_writer()

    async def _read_all(self) -> None:
        while await self._read_one():
            pass

    async def _read_one(self) -> bool:
        # A message that has been read takes memory, and must be admitted at once. So wait first, on a guess.
        # Until a request has had its response there is none, and any reply may be huge, so they go one at a time.
        while self._pending and not self._usual_size:
            await self._window.wait_for_change()
        if self._pending or self._unordered:
            await self._window.wait_for_room(self._expected_size(0))
        if (wire := await self._receive()) is None:
            return False
        scope, refusal, unreserved = self._open_scope(), None, 0
        try:
            try:
                self._call.admit(scope, len(wire))
            except OdlaError as failure:
                if failure.cause is Cause.UNAUTHENTICATED:  # a reload took its key away
                    raise scope.fail(failure) from None
                refusal = to_client_error(failure)
                # Its bytes are not reserved, but it is still parsed in its turn, since the response names it.
                self._call.retained_bytes += (unreserved := len(wire))
            await self._window.wait_for_room(size := self._expected_size(len(wire)))
        except BaseException:
            scope.end(self._ending or CANCELLED)
            scope.close()
            raise
        self._window.take(scope.context.caller, size)
        self._pending.append(request := StreamedRequest(self, scope, size, unreserved))
        self.line.join(scope.context)
        request.task = self.loop.create_task(self._respond([wire], request, refusal))
        self._wake_writer()
        return True

    def _expected_size(self, known: int) -> int:
        """Guess the bytes of a request and its response from its neighbours, as its own size says little."""
        return max(known, self._usual_size, self._pending[-1].scope.context.reservation.size if self._pending else 0)

    async def _respond(self, message: list[bytes], streamed: StreamedRequest, refusal: OdlaError | None) -> None:
        """The message comes in a list, from which it is taken so that it can be freed once it is decoded."""
        try:
            await self._run(message, streamed, refusal)
        finally:
            if streamed.sequence is not None:
                streamed.sequence.leave(streamed)

    async def _run(self, message: list[bytes], streamed: StreamedRequest, refusal: OdlaError | None) -> None:
        scope = streamed.scope
        scope.context.on_stream = True
        self._call.apply_deadline(scope.activate())
        try:
            reply = await scope.run(self._respond_in_turn(message, streamed, refusal), in_order=True)
        except OdlaError as timeout:
            reply = self._refuse(None, scope, timeout)
        finally:
            streamed.let_later_pass()
        if not streamed.reply.done():
            streamed.reply.set_result(reply)
            return
        if streamed.reply.cancelled():  # the stream is ending
            return
        if streamed.sequence is not None:
            await streamed.sequence.wait_for_turn(streamed)
        if isinstance(reply, bytes):
            await self.write(reply)
        elif reply is not None:  # it goes back to the writer, which ends the stream
            self._unordered.remove(streamed)
            streamed.reply = self.loop.create_future()
            streamed.reply.set_result(reply)
            self._pending.append(streamed)

    async def _respond_in_turn(
        self, message: list[bytes], streamed: StreamedRequest, refusal: OdlaError | None
    ) -> bytes | OdlaError | None:
        scope = streamed.scope
        request, context = None, scope.context
        try:
            request = await parse_request(self._request_class, message.pop(), context)
            context.model = getattr(request, "model_name", "")
            if refusal is None:
                last = await self._method.respond(request, context, streamed)
                reply = None if last is None else last.SerializeToString()
                self._usual_size = max(context.reservation.size, self._usual_size * 7 // 8, 1)
                scope.end()
                return reply
        except Exception as failure:
            refusal = refusal or to_client_error(failure)
        return self._refuse(request, scope, refusal)

    def _refuse(self, request: Any, scope: RequestScope, refusal: OdlaError) -> bytes | OdlaError:
        scope.end(refusal)
        scope.context.payloads = None
        if self._failure_ends_it:
            return refusal
        return self._method.refusal(request or self._request_class(), refusal, scope.context).SerializeToString()

    def _open_scope(self) -> RequestScope:
        return self._call.open_scope()
