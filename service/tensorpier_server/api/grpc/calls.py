"""What every gRPC call goes through: the size limit, parsing, and the status in the trailing metadata."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.api import rules
from tensorpier_server.diagnostics import explain
from tensorpier_server.targets import Caller

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Method: TypeAlias = Callable[[Any, Context], Awaitable[Message]]

SUCCESS = ((headers.ODLA_STATUS, OdlaStatus.SUCCESS.wire_name),)
# Clients drop metadata over 8 KiB, and escaping can triple the text.
_LONGEST_DETAIL = 2000


def caller_of(context: Context) -> Caller:
    for key, value in context.invocation_metadata() or ():
        if key == headers.CLIENT and value:
            return rules.caller(str(value), "")
    # A peer reads ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000.
    return rules.caller("", unquote(context.peer().partition(":")[2].rpartition(":")[0]).strip("[]"))


def status_of(error: OdlaError) -> tuple[tuple[str, str], ...]:
    return (headers.ODLA_STATUS, error.status.wire_name), (headers.INFINI_STATUS, error.infini_status.wire_name)


def report(context: Context, error: OdlaError) -> None:
    """Fail the call. `context.abort` would do it with an exception, which keeps the request in memory."""
    context.set_code(grpc.StatusCode[error.cause.grpc_code])
    context.set_details(str(error).encode(errors="backslashreplace")[:_LONGEST_DETAIL].decode(errors="ignore"))
    context.set_trailing_metadata(status_of(error))


def unary_handlers(service: ServiceDescriptor, methods: Mapping[str, Method], limit: int) -> dict[str, Any]:
    """gRPC handlers by full method name."""
    return {
        f"/{service.full_name}/{name}": grpc.unary_unary_rpc_method_handler(
            _wrap(method, message_factory.GetMessageClass(service.methods_by_name[name].input_type), limit)
        )
        for name, method in methods.items()
    }


def _wrap(method: Method, request_class: type[Message], limit: int) -> Callable[[bytes, Any], Awaitable[bytes]]:
    async def handle(wire: bytes, context: Context) -> bytes:
        try:
            if len(wire) > limit:
                raise rules.request_too_large(str(len(wire)), limit)
            try:
                request = request_class.FromString(wire)
            except DecodeError as failure:
                raise Cause.BAD_REQUEST.error(f"the request is not a valid message: {failure}") from None
            context.set_trailing_metadata(SUCCESS)
            reply = await method(request, context)
            return reply.SerializeToString()
        except Exception as failure:
            report(context, explain(failure))
            return b""

    return handle
