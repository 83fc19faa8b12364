"""Renewing and freeing resident tensors and computations."""

from fastapi import FastAPI, Request

from tensorpier.protocol.documents import (
    Renewal,
)
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.requests import Done, body_of, tenant_of
from tensorpier_server.engine.engine import Engine


def add_lease_routes(app: FastAPI, engine: Engine) -> None:
    @app.post("/v1/tensors/renew", tags=["resident tensors"])
    async def renew_tensors(request: Request) -> Renewal:
        return await engine.renew(tenant_of(request), (await body_of(request, bodies.RenewRequest)).ids)

    @app.delete("/v1/tensors/{tensor}", tags=["resident tensors"])
    async def free_tensor(tensor: str, request: Request) -> Done:
        await engine.free_tensor(tenant_of(request), tensor)
        return {}

    @app.delete("/v1/computations/{computation}", tags=["computations"])
    async def free_computation(computation: str, request: Request) -> Done:
        await engine.free_computation(tenant_of(request), computation)
        return {}
