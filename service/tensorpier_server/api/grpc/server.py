"""Opens and closes the gRPC port."""

import logging
from typing import Any

import grpc

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS, IDLE_SECONDS, MAX_HEAD_BYTES, most_connections
from tensorpier_server.api.grpc import accelerator_service, inference_service
from tensorpier_server.api.grpc.calls import Rpc, credentials_in, is_open, open_scope, report, unary_handlers
from tensorpier_server.api.grpc.pipelines import pipeline_method
from tensorpier_server.api.grpc.receiving import ReceiveLimiter
from tensorpier_server.api.grpc.standard_services import standard_handlers
from tensorpier_server.api.grpc.streams import Streams
from tensorpier_server.api.grpc.transfers import transfer_handlers
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.api.tls import Tls
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.settings import SettingsError
from tensorpier_server.tenants.request_context import RequestContext

# gRPC refuses a message over its own limit without our status, so that limit sits a little above ours.
_HEADROOM = 64 * 1024 * 1024
_LARGEST_MESSAGE = 2**31 - 1
_WINDOW_BYTES = 2 * 1024 * 1024
_OPTIONS = {
    "grpc.max_send_message_length": _LARGEST_MESSAGE,
    "grpc.enable_channelz": 0,  # nothing reads its counts of every call
    # A burst must reach the fair queue, which refuses with a reason; gRPC would just cancel it.
    "grpc.server.max_pending_requests": 1 << 20,
    "grpc.server.max_pending_requests_hard_limit": 1 << 20,
    "grpc.max_concurrent_streams": 4096,  # of one connection; clients hold back the rest
    # A fixed window is the most that a call can send before it is read. By default it grows with the link's speed.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
    "grpc.http2.max_frame_size": _WINDOW_BYTES,
    "grpc.per_message_decompression": 0,  # see receiving.py
    # By default, metadata between 8 and 16 KiB is refused at random.
    "grpc.max_metadata_size": MAX_HEAD_BYTES,
    "grpc.absolute_max_metadata_size": MAX_HEAD_BYTES,
    "grpc.server_handshake_timeout_ms": HANDSHAKE_SECONDS * 1000,
    "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
    # By default, the calls of a client that has vanished keep their room for two hours.
    "grpc.keepalive_time_ms": IDLE_SECONDS * 1000,
    # By default, a client that pings more than once in five minutes is cut off, even in the middle of a run.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
}


class _Router(grpc.GenericRpcHandler):
    def __init__(self, handlers: dict[str, Any], engine: Engine) -> None:
        self._handlers = handlers
        self._engine = engine

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        try:
            # Here, and not only in the handler, so that an unauthenticated message is never read.
            if self._engine.has_keys and not is_open(method):
                self._engine.identify(credentials_in(handler_call_details.invocation_metadata)[0])
            if method not in self._handlers:
                raise Cause.NOT_OFFERED.error(f"the method {quoted(method)} is not offered")
        except OdlaError as refusal:
            scope = open_scope(self._engine, method, handler_call_details.invocation_metadata)
            return _refusing(scope.fail(refusal), scope.context)
        return self._handlers[method]


def _refusing(error: OdlaError, context: RequestContext) -> Any:
    async def refuse(requests: object, rpc: Rpc) -> None:
        report(rpc, error, context)

    return grpc.stream_stream_rpc_method_handler(refuse)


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
        limit = engine.settings.max_request
        inference, accelerator = inference_service.SERVICE, accelerator_service.SERVICE
        open_protocol = inference_service.InferenceService(engine, admin, regions)
        self._streams = Streams(engine)
        handlers = {
            **unary_handlers(engine, inference, open_protocol.methods()),
            **self._streams.handlers(inference, open_protocol.stream_methods()),
            **unary_handlers(
                engine, accelerator, accelerator_service.AcceleratorService(calls, admin, passes).methods()
            ),
            **self._streams.handlers(accelerator, {"Pipeline": pipeline_method(calls)}),
            **transfer_handlers(calls),
            **standard_handlers(engine, admin, [inference, accelerator]),
        }
        limiter = ReceiveLimiter(engine)
        requests = {
            f"/{service.full_name}/{method.name}": method.input_type
            for service in (inference, accelerator)
            for method in service.methods
        }
        limited = {path: limiter.wrap(path, handlers[path], requests.get(path)) for path in handlers}
        options = _OPTIONS | {
            "grpc.so_reuseport": int(shared),
            "grpc.max_receive_message_length": min(limit + _HEADROOM, _LARGEST_MESSAGE),
            "grpc.max_allowed_incoming_connections": most_connections(),
        }
        self._server = grpc.aio.server(handlers=[_Router(limited, engine)], options=list(options.items()))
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

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._streams.end_all()
        await self._server.stop(seconds)
