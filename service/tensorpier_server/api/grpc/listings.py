"""The gRPC methods that list and describe things. The engine gives JSON, which they turn into serialized messages."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec
from google.protobuf.message import Message

from tensorpier.protocol import accelerator_pb, inference_pb
from tensorpier_server.api.devices import list_devices
from tensorpier_server.api.grpc.calls import Call, Method
from tensorpier_server.api.grpc.replies import SerializedReply
from tensorpier_server.api.listings import OpListing
from tensorpier_server.common.json_text import encode
from tensorpier_server.common.shared_calls import SharedCalls
from tensorpier_server.engine.admin import Admin
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.request_context import RequestContext

_CONVERSIONS_KEPT = 64


class Listings:
    """The listing methods of both services. A tenant's concurrent calls for one long list share its build."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._ops = OpListing(admin, _ops_message)
        self._builds = SharedCalls[SerializedReply]()

    def accelerator_methods(self) -> dict[str, Method]:
        return {
            "ListDevices": self._list_devices,
            "ListOps": self._list_ops,
            "Usage": self._usage,
            "Overview": self._overview,
        }

    def inference_methods(self) -> dict[str, Method]:
        return {
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
        }

    async def _list_devices(self, request: object, call: Call, context: RequestContext) -> SerializedReply:
        devices = await list_devices(self._admin, context.caller.tenant)
        return _converted(accelerator_pb.ListDevicesResponse, encode(devices))

    async def _list_ops(self, request: object, call: Call, context: RequestContext) -> SerializedReply:
        return await self._ops.get()

    async def _usage(
        self, request: accelerator_pb.UsageRequest, call: Call, context: RequestContext
    ) -> SerializedReply:
        asked = context.caller.tenant, request.since, request.until
        return await self._list(accelerator_pb.UsageResponse, "tenants", partial(self._admin.usage, *asked), *asked)

    async def _overview(self, request: object, call: Call, context: RequestContext) -> SerializedReply:
        kind, tenant = accelerator_pb.OverviewResponse, context.caller.tenant

        async def build() -> SerializedReply:
            return SerializedReply(
                kind(overview_json=(await self._admin.overview(tenant)).decode()).SerializeToString()
            )

        return await self._builds.call((kind, tenant), build)

    async def _model_metadata(
        self, request: inference_pb.ModelMetadataRequest, call: Call, context: RequestContext
    ) -> SerializedReply:
        metadata = await self._admin.model_metadata(context.caller.tenant, request.name, request.version)
        return _converted(inference_pb.ModelMetadataResponse, metadata)

    async def _model_config(
        self, request: inference_pb.ModelConfigRequest, call: Call, context: RequestContext
    ) -> SerializedReply:
        config = await self._admin.model_config(context.caller.tenant, request.name, request.version)
        return _converted(inference_pb.ModelConfigResponse, b'{"config":%b}' % config)

    async def _statistics(
        self, request: inference_pb.ModelStatisticsRequest, call: Call, context: RequestContext
    ) -> SerializedReply:
        kind, tenant = inference_pb.ModelStatisticsResponse, context.caller.tenant
        read = partial(self._admin.statistics, tenant, request.name, request.version)
        if request.name:
            return await _list_message(kind, "model_stats", read)
        return await self._list(kind, "model_stats", read, tenant)

    async def _index(
        self, request: inference_pb.RepositoryIndexRequest, call: Call, context: RequestContext
    ) -> SerializedReply:
        read = partial(self._admin.index, tenant := context.caller.tenant, request.ready)
        return await self._list(inference_pb.RepositoryIndexResponse, "models", read, tenant, request.ready)

    async def _list(
        self, kind: type[Message], field: str, read: Callable[[], Awaitable[list[bytes]]], *key: Hashable
    ) -> SerializedReply:
        return await self._builds.call((kind, *key), partial(_list_message, kind, field, read))


async def _list_message(kind: type[Message], field: str, read: Callable[[], Awaitable[list[bytes]]]) -> SerializedReply:
    """A message with one repeated field. Protobuf reads joined messages as one, so it is made an item at a time."""
    parts = (kind(**{field: [msgspec.json.decode(item)]}).SerializeToString() for item in await read())
    return SerializedReply(b"".join(await collect(parts)))


@lru_cache(_CONVERSIONS_KEPT)
def _converted(kind: Any, document: bytes) -> SerializedReply:
    """A JSON object as a message. The cache's key is the whole document, so an entry cannot be stale."""
    return SerializedReply(kind(**msgspec.json.decode(document)).SerializeToString())


def _ops_message(schemas: Sequence[bytes]) -> SerializedReply:
    ops = [{"name": msgspec.json.decode(schema)["name"], "schema_json": schema.decode()} for schema in schemas]
    return SerializedReply(accelerator_pb.ListOpsResponse(ops=ops).SerializeToString())
