"""The extensions of Triton that are not offered."""

from typing import NoReturn

from fastapi import FastAPI, Request

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http.control.requests import Done

_NOT_OFFERED = {
    "tracing": ["/v2/trace/setting", "/v2/models/{name}/trace/setting"],
    "log settings": ["/v2/logging"],
    "CUDA shared memory": ["/v2/cudasharedmemory/region/{region}/register"],
}


def add_absent_routes(app: FastAPI) -> None:
    # No CUDA region can be registered, but load generators list and clear them regardless.
    @app.get("/v2/cudasharedmemory/status", include_in_schema=False)
    @app.get("/v2/cudasharedmemory/region/{region}/status", include_in_schema=False)
    async def cuda_regions() -> list[Done]:
        return []

    @app.post("/v2/cudasharedmemory/unregister", include_in_schema=False)
    @app.post("/v2/cudasharedmemory/region/{region}/unregister", include_in_schema=False)
    async def unregister_cuda_regions() -> Done:
        return {}

    for feature, paths in _NOT_OFFERED.items():

        async def refuse(_: Request, feature: str = feature) -> NoReturn:
            raise Cause.NOT_OFFERED.error(f"the extension for {feature} is not offered")

        for path in paths:
            app.add_route(path, refuse, ["GET", "POST"], include_in_schema=False)
