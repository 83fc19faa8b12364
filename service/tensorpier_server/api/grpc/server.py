"""Opens and closes the gRPC port."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import grpc

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS, MAX_HEAD_BYTES
from tensorpier_server.api.grpc import accelerator_service, inference_service
from tensorpier_server.api.grpc.buffered import WINDOW_BYTES, BufferedBytes
from tensorpier_server.api.grpc.calls import Call, Handler, Metadata, Route, Rpc
from tensorpier_server.api.grpc.connections import Connection, Connections
from tensorpier_server.api.grpc.intake import arrival_of, fair_server
from tensorpier_server.api.grpc.pipelines import pipeline_method
from tensorpier_server.api.grpc.standard_services import standard_handlers
from tensorpier_server.api.grpc.streams import Streams
from tensorpier_server.api.grpc.transfers import transfer_handlers
from tensorpier_server.api.grpc.unary import UnaryCalls
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.scope import CLIENT_NAME_LENGTH
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.api.tls import Tls
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.settings import SettingsError
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.turns import TURNS

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_LONGEST_PAUSE = 0.2
_PAUSE_PER_POLL = 8  # times its own length, so that polling a crowd takes little of the loop
# gRPC refuses a message over its own limit without our status, so that limit sits a little above ours.
_HEADROOM = 64 * 1024 * 1024
_LARGEST_MESSAGE = 2**31 - 1
_IDLE_JITTER = 0.9  # the library may close an idle connection after this part of its limit
_OPTIONS = {
    "grpc.max_send_message_length": _LARGEST_MESSAGE,
    "grpc.enable_channelz": 0,  # nothing reads its counts of every call
    # A burst must reach the fair queue, which refuses with a reason; gRPC would just cancel it.
    "grpc.server.max_pending_requests": 1 << 20,
    "grpc.server.max_pending_requests_hard_limit": 1 << 20,
    "grpc.max_concurrent_streams": 4096,  # of one connection; clients hold back the rest
    # A fixed window is the most that a call can send before it is read. By default it grows with the link's speed.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": WINDOW_BYTES,
    "grpc.http2.max_frame_size": WINDOW_BYTES,
    "grpc.per_message_decompression": 0,  # see calls.py
    # By default, metadata between 8 and 16 KiB is refused at random.
    "grpc.max_metadata_size": MAX_HEAD_BYTES,
    "grpc.absolute_max_metadata_size": MAX_HEAD_BYTES,
    "grpc.server_handshake_timeout_ms": HANDSHAKE_SECONDS * 1000,
    # By default, the calls of a client that has vanished keep their room for two hours.
    "grpc.keepalive_time_ms": 120_000,
    # By default, a client that pings more than once in five minutes is cut off, even in the middle of a run.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
}


# The library builds a call's metadata anew each time that it is asked, so the router passes on the copy that it got.
_metadata: ContextVar[Metadata] = ContextVar("metadata")
_UNKNOWN = Route.of("", False)  # the library does not say which method a call is for until it starts it


class _Router(grpc.GenericRpcHandler):
    """Finds each call's handler, checks its key, and counts it on its connection.

    To the library every request is a stream, so that no message is read before we ask for it.
    """

    def __init__(self, handlers: dict[str, Handler], engine: Engine, connections: Connections) -> None:
        self._engine, self._connections = engine, connections
        self._methods = {path: self._method(path, handler) for path, handler in handlers.items()}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        TURNS.accepted()
        _metadata.set(handler_call_details.invocation_metadata or ())
        path = handler_call_details.method
        return self._methods.get(path) or self._method(path, Handler(_not_offered, False))

    def sender_of(self, rpc: Rpc) -> tuple[Caller, Connection]:
        """Whose a new call is. Those without a valid key go by their host, and by whether they tried one."""
        self._connections.active.add(connection := self._connections.named(rpc.peer()))
        call = Call(self._engine, rpc, _UNKNOWN, rpc.invocation_metadata() or (), connection)
        try:
            return Caller(self._engine.identify(call.authorization), call.client[:CLIENT_NAME_LENGTH]), connection
        except OdlaError:
            return Caller(NOBODY.tenant, f"{connection.peer[0]} {bool(call.authorization)}"), connection

    def _method(self, path: str, handler: Handler) -> Any:
        route, engine, connections = Route.of(path, handler.is_unary), self._engine, self._connections

        async def serve(_: object, rpc: Rpc) -> bytes | None:
            call = Call(engine, rpc, route, _metadata.get(), connections.named(rpc.peer()))
            call.queued_at = arrival_of(rpc)
            try:
                try:
                    if not route.is_open:
                        call.caller = Caller(engine.identify(call.authorization), call.client[:CLIENT_NAME_LENGTH])
                finally:
                    rpc.add_done_callback(partial(connections.leave, call))  # type: ignore[arg-type]
                    connections.enter(call)
                return await handler.serve(call)
            except OdlaError as refusal:
                with call.open_scope() as scope:
                    await call.refuse(scope, refusal)
                return b""
            finally:
                try:
                    if call.refusal is not None:
                        await call.aborted()
                finally:
                    call.is_served = call.awaits_message = False

        if handler.is_unary:
            return grpc.stream_unary_rpc_method_handler(serve)
        return grpc.stream_stream_rpc_method_handler(serve)


async def _not_offered(call: Call) -> None:
    raise Cause.NOT_OFFERED.error(f"the method {quoted(call.route.path)} is not offered")


async def _poll(check: Callable[[], Awaitable[None]]) -> None:
    while True:
        began = time.thread_time()
        try:
            await check()
        except OSError as failure:  # out of descriptors
            log.debug("cannot examine the gRPC connections: %s", failure)
        await asyncio.sleep(max(_POLL_SECONDS, min(_PAUSE_PER_POLL * (time.thread_time() - began), _LONGEST_PAUSE)))


def _is_news(record: logging.LogRecord) -> bool:
    """The library logs an error, with a traceback, when a client leaves while its reply is being sent."""
    return not record.getMessage().startswith("ExecuteBatchError")


class GrpcServer:
    """The gRPC front end."""

    def __init__(
        self,
        calls: TensorCalls,
        admin: Admin,
        regions: Regions,
        passes: LocalPasses,
        address: str,
        shared: bool,
        tls: Tls | None,
    ) -> None:
        """A `shared` port is also served by other front ends, among which the kernel divides its connections."""
        engine = calls.engine
        largest = min(engine.max_request + _HEADROOM, _LARGEST_MESSAGE)
        inference, accelerator = inference_service.SERVICE, accelerator_service.SERVICE
        open_protocol = inference_service.InferenceService(engine, admin, regions)
        self._streams = Streams()
        connections = Connections(int(address.rpartition(":")[2]))
        buffered = BufferedBytes(engine, connections)
        unary = UnaryCalls(engine, buffered.has_room)
        handlers = {
            **unary.handlers(inference, open_protocol.methods()),
            **self._streams.handlers(inference, open_protocol.stream_methods()),
            **unary.handlers(accelerator, accelerator_service.AcceleratorService(calls, admin, passes).methods()),
            **self._streams.handlers(accelerator, {"Pipeline": pipeline_method(calls)}),
            **transfer_handlers(calls),
            **standard_handlers(unary, admin, [inference, accelerator]),
        }
        self._checks = connections.keep_to_limit, buffered.check, unary.widen_slow_reads
        self._polls: list[asyncio.Task[None]] = []
        options = _OPTIONS | {
            "grpc.so_reuseport": int(shared),
            "grpc.max_receive_message_length": largest,
            "grpc.max_connection_idle_ms": math.ceil(engine.settings.idle_timeout_seconds * 1000 / _IDLE_JITTER),
            # The library closes new connections past this. It is reached only by a crowd that comes between two polls.
            "grpc.max_allowed_incoming_connections": connections.limit * 4 // 3,
        }
        router = _Router(handlers, engine, connections)
        self._server = fair_server(
            router.sender_of, unary.has_backlog, handlers=[router], options=list(options.items())
        )
        try:
            if tls is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, tls.grpc_credentials())
        except RuntimeError:
            raise SettingsError(f"cannot listen for gRPC on {address} (grpc_port); is it in use?") from None

    async def open(self) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        await self._server.start()
        self._polls = [asyncio.create_task(_poll(check)) for check in self._checks]

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._streams.end_all()
        await self._server.stop(seconds)
        for poll in self._polls:
            poll.cancel()
