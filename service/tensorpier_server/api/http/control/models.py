"""What is known of a model: metadata, readiness, config and statistics."""

from fastapi import FastAPI, Request, Response
from typing_extensions import TypedDict

from tensorpier.protocol.documents import ModelMetadata
from tensorpier_server.api.http.control.documents import SharedDocuments, json_response
from tensorpier_server.api.http.control.requests import tenant_of
from tensorpier_server.common.json_text import encode_list
from tensorpier_server.engine.admin import Admin
from tensorpier_server.registry.config_report import ReportedConfig
from tensorpier_server.registry.statistics import ModelStatistics

_MODEL = "/v2/models/{name}"
_VERSION = "/v2/models/{name}/versions/{version}"


class ModelReady(TypedDict):
    """Says that a model can serve now."""

    name: str
    ready: bool


class Statistics(TypedDict):
    """Triton's statistics, for each version of each model."""

    model_stats: list[ModelStatistics]


def add_model_routes(app: FastAPI, admin: Admin) -> None:
    all_models = SharedDocuments()

    async def statistics(request: Request, name: str) -> bytes:
        return b'{"model_stats":%b}' % encode_list(await admin.statistics(tenant_of(request), name, _version(request)))

    @app.get("/v2/models/stats", tags=["models"], response_model=Statistics)
    async def all_statistics(request: Request) -> Response:
        return await all_models.respond(request, lambda: statistics(request, ""))

    @app.get(_VERSION, tags=["models"], response_model=ModelMetadata)
    @app.get(_MODEL, tags=["models"], response_model=ModelMetadata)
    async def model_metadata(name: str, request: Request) -> Response:
        return json_response(await admin.model_metadata(tenant_of(request), name, _version(request)))

    @app.get(f"{_VERSION}/ready", tags=["models"])
    @app.get(f"{_MODEL}/ready", tags=["models"])
    async def model_ready(name: str, request: Request) -> ModelReady:
        """Fails, with the reason, unless the model can serve now."""
        await admin.require_model_ready(tenant_of(request), name, _version(request))
        return {"name": name, "ready": True}

    @app.get(f"{_VERSION}/config", tags=["models"], response_model=ReportedConfig)
    @app.get(f"{_MODEL}/config", tags=["models"], response_model=ReportedConfig)
    async def model_config(name: str, request: Request) -> Response:
        return json_response(await admin.model_config(tenant_of(request), name, _version(request)))

    @app.get(f"{_VERSION}/stats", tags=["models"], response_model=Statistics)
    @app.get(f"{_MODEL}/stats", tags=["models"], response_model=Statistics)
    async def model_statistics(name: str, request: Request) -> Response:
        return json_response(await statistics(request, name))


def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))
