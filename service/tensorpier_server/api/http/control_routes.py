"""The FastAPI application, which serves the routes that carry no tensors."""

from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from tensorpier.protocol import __version__
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.http import docs_page, monitoring_routes
from tensorpier_server.api.http.control import absent, leases, models, ops, regions, repository, server, uploads
from tensorpier_server.api.http.exchange import WrongMethodError
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine

OPEN_PATHS = {"/v2/health/live", "/v2/health/ready", "/openapi.json", *docs_page.PATHS, *monitoring_routes.PAGE_PATHS}
PROBE_PATHS = OPEN_PATHS | {monitoring_routes.METRICS, "/v1/status", "/v1/overview"}


def create_app(engine: Engine, admin: Admin, shared_memory: Regions, passes: LocalPasses) -> FastAPI:
    app = FastAPI(
        title="tensorpier",
        version=__version__,
        summary="/v2 is the Open Inference Protocol. /v1 adds OpenAI's routes, ops, resident tensors and uploads.",
        openapi_url=None,  # openapi.py serves it
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse_route},
    )
    server.add_server_routes(app, admin, passes)
    models.add_model_routes(app, admin)
    repository.add_repository_routes(app, admin)
    uploads.add_upload_routes(app, admin)
    leases.add_lease_routes(app, engine)
    ops.add_op_routes(app, engine, admin)
    regions.add_region_routes(app, shared_memory)
    absent.add_absent_routes(app)
    monitoring_routes.add_monitoring_routes(app, engine, admin)
    docs_page.add_docs_page(app)
    return app


async def _refuse_route(request: Request, failure: HTTPException) -> NoReturn:
    path = request.scope["path"]
    if failure.headers and (allowed := failure.headers.get("Allow")):
        raise WrongMethodError(path, request.method, allowed)
    raise Cause.NOT_FOUND.error(f"there is no route {quoted(path)}; the routes are listed at /docs")
