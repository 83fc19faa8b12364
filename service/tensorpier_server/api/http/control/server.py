"""The server itself: health, metadata, devices and usage."""

from fastapi import FastAPI, Request, Response
from typing_extensions import TypedDict

from tensorpier.protocol.documents import (
    LocalOffer,
    ServerDevices,
    ServerStatus,
    UsageReport,
)
from tensorpier_server.api.devices import list_devices
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import SharedDocuments, json_response
from tensorpier_server.api.http.control.requests import body_of, caller_of, tenant_of
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.common.json_text import encode, encode_list
from tensorpier_server.engine.admin import Admin, ServerMetadata


class Live(TypedDict):
    """Says that the server process responds."""

    live: bool


class Ready(TypedDict):
    """Says that the server takes requests."""

    ready: bool


def add_server_routes(app: FastAPI, admin: Admin, passes: LocalPasses) -> None:
    usages = SharedDocuments()

    @app.get("/v2/health/live", tags=["server"])
    async def live() -> Live:
        """Succeeds whenever the engine responds."""
        return {"live": await admin.is_live()}

    @app.get("/v2/health/ready", tags=["server"])
    async def ready() -> Ready:
        """Fails with 503 while the server starts, restarts its worker or drains."""
        await admin.require_ready()
        return {"ready": True}

    @app.get("/v2", tags=["server"], response_model=ServerMetadata)
    async def server_metadata() -> Response:
        return json_response(encode(await admin.server_metadata()))

    @app.get("/v1/status", tags=["server"])
    async def status() -> ServerStatus:
        return await admin.status()

    @app.get("/v1/devices", tags=["server"], response_model=ServerDevices)
    async def devices(request: Request) -> Response:
        """What the machine has, why each other type is absent, and what is in use. The first call can take seconds."""
        return json_response(encode(await list_devices(admin, tenant_of(request))))

    @app.post("/v1/local", tags=["server"])
    async def offer_local(request: Request) -> LocalOffer:
        """For the SDK: a ticket for one connection to the server's Unix socket, if the caller is on its host."""
        authorization, body = dict(request.scope["headers"]).get(b"authorization", b""), bodies.LocalRequest
        return passes.offer(caller_of(request), authorization, (await body_of(request, body)).host)

    @app.get("/v1/usage", tags=["server"], response_model=list[UsageReport])
    async def usage(request: Request, since: str = "", until: str = "") -> Response:
        """The caller's own tenant or, for an admin, every tenant.

        `since` and `until` limit it to a period. Each is in ISO 8601, and in UTC unless it has an offset, or is
        Unix seconds, or an age such as `24h`.
        """

        async def build() -> bytes:
            return encode_list(await admin.usage(tenant_of(request), since, until))

        return await usages.respond(request, build, since, until)
