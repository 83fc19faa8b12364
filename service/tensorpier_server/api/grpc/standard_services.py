"""gRPC's standard health and reflection services, with an ODLA status on their replies like any other.

Health does not use grpcio-health-checking's asyncio servicer: once one watcher leaves, it updates none of the others.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.api.connection_limits import HANDSHAKE_SECONDS
from tensorpier_server.api.grpc.calls import SUCCESS, Call, Handler
from tensorpier_server.api.grpc.message_fields import parse
from tensorpier_server.api.grpc.unary import UnaryCalls
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.running_time import running_time
from tensorpier_server.engine.admin import Admin, Readiness
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.turns import TURNS

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
_Health = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 0.05
_MOST_STREAMS = 1024


class _OpenStreams:
    """Health watches and reflection streams, which need no key. Past a limit, each new one ends the oldest."""

    def __init__(self) -> None:
        self._timeouts: dict[asyncio.Timeout, None] = {}

    def handler(self, serve: Callable[[Call], Awaitable[None]]) -> Handler:
        async def handle(call: Call) -> None:
            call.rpc.set_trailing_metadata(SUCCESS)
            try:
                await TURNS.run(Caller(NOBODY.tenant, call.route.path), self._until_crowded_out(serve, call))
            except OdlaError as failure:
                call.report(to_client_error(failure), RequestContext(NOBODY, 0.0))

        return Handler(handle, False)

    async def _until_crowded_out(self, serve: Callable[[Call], Awaitable[None]], call: Call) -> None:
        if len(self._timeouts) >= _MOST_STREAMS:
            del self._timeouts[oldest := next(iter(self._timeouts))]
            oldest.reschedule(0)
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeouts[timeout] = None
                await serve(call)
        except TimeoutError:
            raise Cause.UNAVAILABLE.error(f"over {_MOST_STREAMS} health and reflection streams are open") from None
        finally:
            self._timeouts.pop(timeout, None)


class _ReadinessPoll:
    """Lets health watchers wait for the server's readiness to change. One poll serves them all."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._polls: dict[Readiness, asyncio.Task[Readiness]] = {}

    async def after(self, before: Readiness) -> Readiness:
        """Returns at the first poll that finds another state."""
        if (poll := self._polls.get(before)) is None:
            poll = self._polls[before] = asyncio.create_task(self._poll(before))
        return await asyncio.shield(poll)

    async def _poll(self, before: Readiness) -> Readiness:
        try:
            while (now := await self._admin.readiness()) == before:  # noqa: ASYNC110
                await asyncio.sleep(_WATCH_SECONDS)
            return now
        finally:
            del self._polls[before]


def standard_handlers(unary: UnaryCalls, admin: Admin, ours: Sequence[ServiceDescriptor]) -> dict[str, Handler]:
    services, streams = [*ours, _HEALTH, _REFLECTION], _OpenStreams()
    known = {"", *(service.full_name for service in services)}
    return _health_handlers(unary, admin, known, streams) | _reflection_handlers(services, streams)


def _health_handlers(unary: UnaryCalls, admin: Admin, known: set[str], streams: _OpenStreams) -> dict[str, Handler]:
    poll = _ReadinessPoll(admin)

    def health(service: str, state: Readiness) -> Any:
        if service not in known:
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.SERVING if state.ready else _Health.NOT_SERVING)

    async def check(request: Any, call: Call, context: object) -> Any:
        if request.service not in known:
            raise Cause.NOT_FOUND.error(f"unknown service {quoted(request.service)}")
        return health(request.service, await admin.readiness())

    async def watch(call: Call) -> None:
        request: Any = await anext(_requests(call, health_pb2.HealthCheckRequest), None)
        last, state = None, await admin.readiness()
        while request is not None:
            if (now := health(request.service, state)) != last:
                await call.write((last := now).SerializeToString())
            elif state.draining:
                return
            else:
                state = await poll.after(state)

    return {**unary.handlers(_HEALTH, {"Check": check}), f"/{_HEALTH.full_name}/Watch": streams.handler(watch)}


async def _requests(call: Call, kind: Any) -> AsyncIterator[Any]:
    while True:
        call.read_deadline = running_time() + HANDSHAKE_SECONDS
        wire = await call.receive()
        call.read_deadline = math.inf
        if wire is None:
            return
        yield parse(kind, wire)


def _reflection_handlers(services: Sequence[ServiceDescriptor], streams: _OpenStreams) -> dict[str, Handler]:
    pool = descriptor_pool.DescriptorPool()
    for service in services:
        pool.AddSerializedFile(service.file.serialized_pb)
    servicer = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)

    async def reflect(call: Call) -> None:
        requests = _requests(call, reflection_pb2.ServerReflectionRequest)
        async for response in servicer.ServerReflectionInfo(requests, call.rpc):
            await call.write(response.SerializeToString())

    handler = streams.handler(reflect)
    # The two versions differ only in name.
    return {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": handler for version in ("v1", "v1alpha")
    }
