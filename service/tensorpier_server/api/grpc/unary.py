"""Serves unary calls: reads the one message, and runs the method in its sender's turns."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping

from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.headers import REQUEST_ID
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS
from tensorpier_server.api.grpc.buffered import WINDOW_BYTES
from tensorpier_server.api.grpc.calls import SUCCESS, Call, Handler, Method
from tensorpier_server.api.grpc.message_fields import SMALL_MESSAGE_BYTES, parse, parse_request
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.running_time import running_time
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.offloading import LOOP_BYTES
from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.tenants.turns import TURNS

_SENT_BYTES_PER_SECOND = 1e9
_READ_SECONDS = 300
_FEWEST_READS, _READS_AFTER_A_REFUSAL = 8, 2
# If no read of a small message has ended for this long, a principal's slots are taken by large or slow ones.
_SMALL_READ_SECONDS = 0.01
_READS_OF_A_LIGHT_CONNECTION = 4
_SLOW_READ_SECONDS = 1.0


class _Slots:
    """The reads of one principal: those in progress, and the calls that wait to begin one."""

    __slots__ = ("free", "moved_at", "size", "small_at", "waiting")

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self.waiting: deque[asyncio.Future[None]] | None = None
        self.moved_at = time.monotonic()  # when a slot was last released
        self.small_at = 0.0  # when a read of a small message last ended

    def release(self, was_refused: bool) -> None:
        self.moved_at = time.monotonic()
        if was_refused and self.size > _READS_AFTER_A_REFUSAL:  # fewer at once, until this burst is over
            self.size -= 1
            return
        while self.waiting:
            if not (slot := self.waiting.popleft()).done():
                slot.set_result(None)
                return
        self.free += 1


class UnaryCalls:
    """Makes the handlers of unary methods, and reads their messages a few at a time for each principal.

    The library buffers a whole message before it tells its size, but only a flow-control window of one that nobody is
    reading. So a burst of large calls waits in its client, and is served rather than refused.

    While the library `has_room`, large or slow messages do not hold up their principal's other calls for long.
    """

    def __init__(self, engine: Engine, has_room: Callable[[], bool]) -> None:
        self._has_room = has_room
        self._most_reads = max(_FEWEST_READS, engine.in_flight.limit // engine.max_request)
        self._slots: dict[Hashable, _Slots] = {}

    def handlers(self, service: ServiceDescriptor, methods: Mapping[str, Method]) -> dict[str, Handler]:
        """By full method name."""
        handlers = {}
        for name, method in methods.items():
            request_class = message_factory.GetMessageClass(service.methods_by_name[name].input_type)
            serve = _UnaryMethod(self, name, method, request_class).serve
            handlers[f"/{service.full_name}/{name}"] = Handler(serve, is_unary=True)
        return handlers

    def has_backlog(self, caller: Caller) -> bool:
        """Whether enough of a caller's calls wait to be read to keep its slots busy."""
        slots = self._slots.get(caller.principal)
        return slots is not None and len(slots.waiting or ()) >= 2 * slots.size

    async def widen_slow_reads(self) -> None:
        """Give more slots to each principal whose calls wait while none of its reads ends, as on a slow link."""
        long_ago = time.monotonic() - _SLOW_READ_SECONDS
        for slots in self._slots.values():
            if slots.waiting and slots.moved_at < long_ago and self._has_room():
                slots.size += self._most_reads
                for _ in range(self._most_reads):
                    slots.release(was_refused=False)

    def _may_overtake(self, call: Call, slots: _Slots) -> bool:
        """Whether a call is read without a slot, because the large messages that have them are on other connections."""
        connection = call.connection
        if connection.usual_bytes > WINDOW_BYTES or time.monotonic() < slots.small_at + _SMALL_READ_SECONDS:
            return False
        most = _READS_OF_A_LIGHT_CONNECTION if connection.usual_bytes <= LOOP_BYTES else 1
        return connection.unary_reads < most and self._has_room()

    async def read(self, call: Call) -> bytes:
        is_open = call.route.is_open
        owner = call.connection if is_open else call.caller.principal
        call.read_deadline = running_time() + (HANDSHAKE_SECONDS if is_open else _READ_SECONDS)
        if (slots := self._slots.get(owner)) is None:
            slots = self._slots[owner] = _Slots(self._most_reads)
        slot = wire = None
        overtakes = not slots.free and self._may_overtake(call, slots)
        call.connection.unary_reads += 1
        try:
            if slots.free:
                slots.free -= 1
            elif not overtakes:
                slot = call.slot = asyncio.get_running_loop().create_future()
                slots.waiting = slots.waiting or deque()
                slots.waiting.append(slot)
                await slot
            # The library copies a message twice as it hands it over, so a large one waits for its sender's turn.
            reading = call.read()
            wire = await (TURNS.run(call.caller, reading) if call.connection.usual_bytes > LOOP_BYTES else reading)
        finally:
            call.awaits_message = False
            call.connection.unary_reads -= 1
            if wire is None and call.queued_at is not None:  # its caller hung up while it waited
                TURNS.missed(call.caller, time.perf_counter() - call.queued_at)
            if not overtakes and (slot is None or not (slot.cancelled() or slot.exception())):
                slots.release(call.refusal is not None and call.refusal.cause is Cause.QUEUE_FULL)
                if wire is not None and len(wire) <= LOOP_BYTES:
                    slots.small_at = slots.moved_at
                if slots.free == slots.size:
                    del self._slots[owner]
        if wire is None:
            raise Cause.BAD_REQUEST.error("the call ended without a whole message")
        return wire


class _UnaryMethod:
    def __init__(self, reader: UnaryCalls, name: str, method: Method, request_class: type[Message]) -> None:
        self._read, self._method, self._request_class = reader.read, method, request_class
        self._names_model, self._names_op = name in ("ModelInfer", "Infer"), name == "RunOp"

    async def serve(self, call: Call) -> bytes:
        scope, is_being_sent = None, False
        try:
            wire = await self._read(call)
            if call.is_compressed(wire):
                call.retained_bytes = len(wire)
                wire = await TURNS.run(call.caller, call.inflate(wire))
                call.retained_bytes = 0
            scope = call.open_scope()
            context = scope.activate()
            if not call.route.is_open:
                scope.admit_caller(call.caller, len(wire))
            call.apply_deadline(context)
            responding = self._respond(call, scope, wire)
            del wire
            reply = await scope.run(responding)
            if is_being_sent := len(reply) > LOOP_BYTES:  # it is in flight until the client has taken it
                call.rpc.add_done_callback(lambda _: scope.close())  # type: ignore[arg-type]
            return reply
        except Exception as failure:
            scope, wire = scope or call.open_scope(), b""  # noqa: F841, as nothing has reserved the message
            await call.refuse(scope, failure)
            return b""
        finally:
            if scope is not None and not is_being_sent:
                scope.close()

    async def _respond(self, call: Call, scope: RequestScope, wire: bytes) -> bytes:
        context = scope.context
        try:
            if len(wire) <= SMALL_MESSAGE_BYTES:
                request = parse(self._request_class, wire)
            else:
                request = await parse_request(self._request_class, wire, context)
            del wire
            if self._names_model:
                context.model = request.model_name
            elif self._names_op:
                context.op = request.op
            # Metadata is costly, so the id is sent only where the log or a trace has it. The SDK reads the message's.
            call.rpc.set_trailing_metadata((*SUCCESS, (REQUEST_ID, context.id)) if context.timeline else SUCCESS)
            reply = (await self._method(request, call, context)).SerializeToString()
        except Exception as failure:
            call.report(error := scope.fail(failure), context)
            if context.has_own_timeout:  # at gRPC's own deadline, the client has left
                await scope.hold_if_late(error)
            return b""
        if len(reply) > LOOP_BYTES:  # the library copies and sends it once this has returned, outside anyone's turn
            TURNS.charge(context.caller, len(reply) / _SENT_BYTES_PER_SECOND)
        scope.end()
        return reply
