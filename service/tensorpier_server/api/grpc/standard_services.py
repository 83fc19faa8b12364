"""gRPC's own health and reflection services, with an ODLA status on their replies like any other."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.grpc.calls import SUCCESS, Context, unary_handlers
from tensorpier_server.core import Core

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
_Health = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 0.05


def standard_handlers(core: Core, ours: Sequence[ServiceDescriptor]) -> dict[str, Any]:
    services = [*ours, _HEALTH, _REFLECTION]
    return _health_handlers(core, {"", *(service.full_name for service in services)}) | _reflection_handlers(services)


def _health_handlers(core: Core, known: set[str]) -> dict[str, Any]:
    def health(service: str) -> Any:
        if service not in known:
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.NOT_SERVING if core.why_not_ready() else _Health.SERVING)

    async def check(request: Any, context: Context, claim: object) -> Any:
        if request.service not in known:
            raise Cause.NOT_FOUND.error(f"unknown service {quoted(request.service)}")
        return health(request.service)

    async def watch(request: Any, context: Context) -> AsyncIterator[Any]:
        context.set_trailing_metadata(SUCCESS)
        last = None
        while True:
            ending = core.acceptance.draining
            if (now := health(request.service)) != last:
                yield now
                last = now
            if ending:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    return {
        **unary_handlers(core, _HEALTH, {"Check": check}),
        f"/{_HEALTH.full_name}/Watch": grpc.unary_stream_rpc_method_handler(
            watch, health_pb2.HealthCheckRequest.FromString, _Health.SerializeToString
        ),
    }


def _reflection_handlers(services: Sequence[ServiceDescriptor]) -> dict[str, Any]:
    pool = descriptor_pool.DescriptorPool()
    for service in services:
        pool.AddSerializedFile(service.file.serialized_pb)
    servicer = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)

    async def reflect(requests: AsyncIterator[Any], context: Context) -> AsyncIterator[Any]:
        context.set_trailing_metadata(SUCCESS)
        async for response in servicer.ServerReflectionInfo(requests, context):
            yield response

    handler = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    # The two versions differ only in name.
    return {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": handler for version in ("v1", "v1alpha")
    }
