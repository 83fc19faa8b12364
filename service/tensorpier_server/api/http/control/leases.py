"""Renewing and freeing resident tensors and computations."""

from fastapi import FastAPI, Request, Response

from tensorpier.protocol.documents import Renewal
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import json_response
from tensorpier_server.api.http.control.requests import Done, body_of, tenant_of
from tensorpier_server.common.json_text import encode
from tensorpier_server.engine.engine import Engine


def add_lease_routes(app: FastAPI, engine: Engine) -> None:
    @app.post("/v1/tensors/renew", tags=["resident tensors"], response_model=Renewal)
    async def renew_tensors(request: Request) -> Response:
        body = await body_of(request, bodies.RenewRequest)
        return json_response(encode(await engine.renew(tenant_of(request), body.ids)))

    @app.delete("/v1/tensors/{tensor}", tags=["resident tensors"])
    async def free_tensor(tensor: str, request: Request) -> Done:
        await engine.free_tensor(tenant_of(request), tensor)
        return {}

    @app.delete("/v1/computations/{computation}", tags=["computations"])
    async def free_computation(computation: str, request: Request) -> Done:
        await engine.free_computation(tenant_of(request), computation)
        return {}
