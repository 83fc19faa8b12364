"""What every gRPC call goes through: its key, the size limits, parsing, and the status in the trailing metadata."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.api.grpc.message_fields import cut_payloads
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.request_context import RequestContext

Rpc: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Metadata: TypeAlias = Iterable[tuple[str, Any]] | None


class Reply(Protocol):
    """A protobuf message, or something that serializes as one."""

    def SerializeToString(self) -> bytes: ...


Method: TypeAlias = Callable[[Any, Rpc, RequestContext], Awaitable[Reply]]

SUCCESS = ((headers.ODLA_STATUS, OdlaStatus.SUCCESS.wire_name),)
# Clients drop metadata over 8 KiB, and escaping can triple the text.
_LONGEST_DETAIL = 2000
_OPEN_METHODS = (
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/grpc.health.v1.Health/",
    "/grpc.reflection.",
)
_PROBE_METHODS = (*_OPEN_METHODS, "/tensorpier.v1.Accelerator/Status", "/tensorpier.v1.Accelerator/Overview")


def is_open(method: str) -> bool:
    """Health checks and the description of the API need no key."""
    return method.startswith(_OPEN_METHODS)


def credentials_in(metadata: Metadata) -> tuple[bytes, str]:
    """The authorization and the client's name, each empty if it is not there."""
    authorization, client = "", ""
    for key, value in metadata or ():
        if key == "authorization":
            authorization = value
        elif key == headers.CLIENT:
            client = value
    return authorization.encode(), client


def sender_of(rpc: Rpc, metadata: Metadata = None) -> tuple[bytes, str]:
    """The authorization, and the client's name or else its host. The library builds the metadata anew when asked."""
    authorization, client = credentials_in(metadata or rpc.invocation_metadata())
    return authorization, client or host_of(rpc.peer())


@lru_cache(1024)
def host_of(peer: str) -> str:
    """A peer reads ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    return unquote(peer.partition(":")[2].rpartition(":")[0]).strip("[]")


def request_id_in(metadata: Metadata) -> str:
    for key, value in metadata or ():
        if key == headers.REQUEST_ID:
            return str(value)
    return ""


def open_scope(engine: Engine, method: str, metadata: Metadata) -> RequestScope:
    return RequestScope(engine, "grpc", method, request_id_in(metadata), method.startswith(_PROBE_METHODS))


def apply_deadline(rpc: Rpc, context: RequestContext) -> None:
    """Give the request the deadline that the client set on its call, if any."""
    if (seconds := rpc.time_remaining()) is not None:
        context.set_timeout(seconds, time.perf_counter())


def parse(request_class: type[Message], wire: bytes, context: RequestContext | None = None) -> Message:
    """With a `context`, the tensors' bytes of a large message are not copied, but left in its `payloads`."""
    if context is not None and len(wire) > LOOP_BYTES:
        wire, context.payloads = cut_payloads(request_class, wire)
    try:
        return request_class.FromString(wire)
    except DecodeError as failure:
        raise Cause.BAD_REQUEST.error(f"the request is not a valid message: {failure}") from None


def text_of(error: OdlaError) -> str:
    return str(error).encode(errors="backslashreplace")[:_LONGEST_DETAIL].decode(errors="ignore")


def status_of(error: OdlaError) -> tuple[tuple[str, str], ...]:
    return (headers.ODLA_STATUS, error.status.wire_name), (headers.INFINI_STATUS, error.infini_status.wire_name)


def report(rpc: Rpc, error: OdlaError, context: RequestContext) -> None:
    """Fail the call. `rpc.abort` would do it with an exception, which keeps the request in memory."""
    rpc.set_code(grpc.StatusCode[error.cause.grpc_code])
    rpc.set_details(text_of(error))
    rpc.set_trailing_metadata((*status_of(error), (headers.REQUEST_ID, context.id)))


def unary_handlers(engine: Engine, service: ServiceDescriptor, methods: Mapping[str, Method]) -> dict[str, Any]:
    """gRPC handlers by full method name."""
    handlers: dict[str, Any] = {}
    for name, method in methods.items():
        path = f"/{service.full_name}/{name}"
        request_class = message_factory.GetMessageClass(service.methods_by_name[name].input_type)
        handlers[path] = grpc.unary_unary_rpc_method_handler(_wrap(engine, method, request_class, path))
    return handlers


def _wrap(
    engine: Engine, method: Method, request_class: type[Message], path: str
) -> Callable[[bytes, Any], Awaitable[bytes]]:
    open_to_all, name = is_open(path), path.rpartition("/")[2]
    names_model, names_op = name in ("ModelInfer", "Infer"), name == "RunOp"

    async def handle(wire: bytes, rpc: Rpc) -> bytes:
        metadata = rpc.invocation_metadata()
        scope, is_being_sent = open_scope(engine, path, metadata), False
        context = scope.activate()
        try:
            if not open_to_all or len(wire) >= LOOP_BYTES:
                scope.admit(*sender_of(rpc, metadata), len(wire))
            request: Any = parse(request_class, wire, context)
            if names_model:
                context.model = request.model_name
            elif names_op:
                context.op = request.op
            apply_deadline(rpc, context)
            rpc.set_trailing_metadata(SUCCESS)
            reply = (await method(request, rpc, context)).SerializeToString()
            scope.end()
            if is_being_sent := len(reply) > LOOP_BYTES:  # it is in flight until the client has taken it
                rpc.add_done_callback(lambda _: scope.close())  # type: ignore[arg-type]
            return reply
        except Exception as failure:
            report(rpc, scope.fail(failure), context)
            return b""
        finally:
            if not is_being_sent:
                scope.close()

    return handle
