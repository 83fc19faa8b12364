"""Listing, loading and unloading models."""

from fastapi import FastAPI, Request, Response

from tensorpier.protocol.documents import ModelState
from tensorpier_server.api import load_parameters
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import SharedDocuments
from tensorpier_server.api.http.control.requests import Done, body_of, bytes_of, context_of, tenant_of
from tensorpier_server.common.json_text import encode_list
from tensorpier_server.engine.admin import Admin


def add_repository_routes(app: FastAPI, admin: Admin) -> None:
    indexes = SharedDocuments()

    @app.post("/v2/repository/index", tags=["repository"], response_model=list[ModelState])
    async def index(request: Request) -> Response:
        ready_only = (await body_of(request, bodies.IndexRequest)).ready

        async def build() -> bytes:
            return encode_list(await admin.index(tenant_of(request), ready_only))

        return await indexes.respond(request, build, ready_only)

    @app.post("/v2/repository/models/{name}/load", tags=["repository"])
    async def load(name: str, request: Request) -> Done:
        """Returns once the model is usable. A loaded model is reloaded, and keeps serving if that fails.

        The body's `parameters` may hold `config`, a string of JSON, and with it `file:PATH` entries in base64.
        """
        config, files = await load_parameters.from_http(bytes_of(request), context_of(request).reservation)
        await admin.load(tenant_of(request), name, config, files)
        return {}

    @app.post("/v2/repository/models/{name}/unload", tags=["repository"])
    async def unload(name: str, request: Request) -> Done:
        """Requests that were already accepted still finish. A tenant's own upload is deleted."""
        await admin.unload(tenant_of(request), name)
        return {}

    @app.post("/v1/models/{name}/versions/{version}/pin", tags=["repository"])
    async def pin(name: str, version: str, request: Request) -> Done:
        """Serve only this version, across loads, reloads and restarts. Nothing changes if it fails to load."""
        await admin.pin(tenant_of(request), name, version)
        return {}

    @app.post("/v1/models/{name}/unpin", tags=["repository"])
    async def unpin(name: str, request: Request) -> Done:
        """Go back to the model's version policy. The pin stays if what that selects fails to load."""
        await admin.unpin(tenant_of(request), name)
        return {}
