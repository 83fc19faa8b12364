"""The routes of Triton's extension for system shared memory."""

from fastapi import FastAPI, Request, Response

from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import json_response
from tensorpier_server.api.http.control.requests import Done, body_of, caller_of
from tensorpier_server.api.regions import Regions, RegionStatus
from tensorpier_server.common.json_text import encode

_ALL = "/v2/systemsharedmemory"
_ONE = "/v2/systemsharedmemory/region/{region:path}"  # clients do not escape a slash in a name


def add_region_routes(app: FastAPI, regions: Regions) -> None:
    @app.get(f"{_ONE}/status", tags=["shared memory"], response_model=list[RegionStatus])
    @app.get(f"{_ALL}/status", tags=["shared memory"], response_model=list[RegionStatus])
    async def region_status(request: Request) -> Response:
        """Only the caller's own regions."""
        return json_response(encode(await regions.status(caller_of(request), request.path_params.get("region", ""))))

    @app.post(f"{_ONE}/register", tags=["shared memory"])
    async def register_region(region: str, request: Request) -> Done:
        """Fails with 501 unless the server has the setting `system_shared_memory`."""
        body = await body_of(request, bodies.RegisterRequest)
        await regions.register(caller_of(request), region, body.key, body.offset, body.byte_size)
        return {}

    @app.post(f"{_ONE}/unregister", tags=["shared memory"])
    @app.post(f"{_ALL}/unregister", tags=["shared memory"])
    async def unregister_regions(request: Request) -> Done:
        """One or all of the caller's own. Requests that use them still finish, and an unknown name is no error."""
        await regions.unregister(caller_of(request), request.path_params.get("region", ""))
        return {}
