"""The routes that carry no tensors: health, metadata, statistics, the repository, uploads, leases and ops' schemas."""

from typing import NoReturn, TypeVar

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from tensorpier.protocol import __version__
from tensorpier.protocol.documents import (
    LocalOffer,
    ModelMetadata,
    ModelState,
    OpSchema,
    Renewal,
    ServerDevices,
    ServerStatus,
    TenantUsage,
    UploadTicket,
)
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api import load_parameters, op_queries, rules
from tensorpier_server.api.devices import list_devices
from tensorpier_server.api.http import bodies, monitoring_routes
from tensorpier_server.api.http.region_routes import add_region_routes
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.core import Core, ServerMetadata
from tensorpier_server.models.config_report import ModelConfig
from tensorpier_server.models.statistics import ModelStatistics
from tensorpier_server.models.upload_files import File
from tensorpier_server.op_targets.calls import op_call
from tensorpier_server.tenants.tenant import Caller, Tenant

_Body = TypeVar("_Body")

OPEN_PATHS = frozenset(("/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json", *monitoring_routes.FILES))
WATCHING_PATHS = OPEN_PATHS | {monitoring_routes.METRICS, "/v1/status", "/v1/overview"}
_MODEL = "/v2/models/{name}"
_VERSION = "/v2/models/{name}/versions/{version}"
_LONGEST_NUMBER = 19
_NOT_OFFERED = {
    "tracing": ["/v2/trace/setting", f"{_MODEL}/trace/setting"],
    "log settings": ["/v2/logging"],
    "CUDA shared memory": ["/v2/cudasharedmemory/region/{region}/register"],
}


class Live(TypedDict):
    live: bool


class Ready(TypedDict):
    ready: bool


class ModelReady(TypedDict):
    name: str
    ready: bool


class Statistics(TypedDict):
    model_stats: list[ModelStatistics]


class OpShapes(TypedDict):
    shapes: list[tuple[int, ...]]


class OpDtypes(TypedDict):
    datatypes: list[str]


class Done(TypedDict):
    pass


def create_app(core: Core) -> FastAPI:
    app = FastAPI(
        title="tensorpier",
        version=__version__,
        summary="/v2 is the Open Inference Protocol. /v1 adds ops, resident tensors, uploads and more element types.",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={HTTPException: _refuse_route},
    )
    _add_server_routes(app, core)
    _add_model_routes(app, core)
    _add_repository_routes(app, core)
    _add_upload_routes(app, core)
    _add_tensor_routes(app, core)
    _add_op_routes(app, core)
    add_region_routes(app, core.regions)
    _add_absent_extensions(app)
    monitoring_routes.add_monitoring_routes(app, core)
    return app


async def _body(request: Request, kind: type[_Body]) -> _Body:
    return bodies.parse((await request.body()).strip() or b"{}", kind)


def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def _tenant(request: Request) -> Tenant:
    return _caller(request).tenant


def _number(name: str, text: str) -> int:
    if not text.isdecimal() or len(text) > _LONGEST_NUMBER:
        raise Cause.BAD_REQUEST.error(f"the {name} must be a number, but is {quoted(text)}")
    return int(text)


def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))


async def _refuse_route(request: Request, failure: HTTPException) -> NoReturn:
    path = quoted(request.scope["path"])
    if failure.status_code == Cause.BAD_METHOD.http_code:
        raise Cause.BAD_METHOD.error(f"{path} does not take {request.method}")
    raise Cause.NOT_FOUND.error(f"there is no route {path}; the routes are listed at /docs")


def _add_server_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v2/health/live", tags=["server"])
    async def live() -> Live:
        """Succeeds whenever the server process answers."""
        return {"live": True}

    @app.get("/v2/health/ready", tags=["server"])
    async def ready() -> Ready:
        """Fails with 503 while the server starts, restarts its worker or drains."""
        core.require_ready()
        return {"ready": True}

    @app.get("/v2", tags=["server"])
    async def server_metadata() -> ServerMetadata:
        return core.server_metadata()

    @app.get("/v1/status", tags=["server"])
    async def status() -> ServerStatus:
        return core.status()

    @app.get("/v1/devices", tags=["server"])
    async def devices(request: Request) -> ServerDevices:
        """What the machine has, why each other type is absent, and what is in use. The first call can take seconds."""
        return await list_devices(core, _tenant(request))

    @app.post("/v1/local", tags=["server"])
    async def offer_local(request: Request) -> LocalOffer:
        """For the SDK: a ticket for one connection to the server's Unix socket, if the caller is on its host."""
        authorization, body = dict(request.scope["headers"]).get(b"authorization", b""), bodies.LocalRequest
        return core.local_passes.offer(_caller(request), authorization, (await _body(request, body)).host)

    @app.get("/v1/usage", tags=["server"])
    async def usage(request: Request) -> list[TenantUsage]:
        """The caller's own tenant or, for an admin, every tenant."""
        return core.usage(_tenant(request))


def _add_model_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v2/models/stats", tags=["models"])
    async def all_statistics(request: Request) -> Statistics:
        return {"model_stats": core.models.statistics(_tenant(request), "", "")}

    @app.get(_VERSION, tags=["models"])
    @app.get(_MODEL, tags=["models"])
    async def model_metadata(name: str, request: Request) -> ModelMetadata:
        return await core.model_metadata(_tenant(request), name, _version(request))

    @app.get(f"{_VERSION}/ready", tags=["models"])
    @app.get(f"{_MODEL}/ready", tags=["models"])
    async def model_ready(name: str, request: Request) -> ModelReady:
        """Fails, with the reason, unless the model can serve now."""
        core.require_model_ready(_tenant(request), name, _version(request))
        return {"name": name, "ready": True}

    @app.get(f"{_VERSION}/config", tags=["models"])
    @app.get(f"{_MODEL}/config", tags=["models"])
    async def model_config(name: str, request: Request) -> ModelConfig:
        return (await core.describe(_tenant(request), name, _version(request))).config()

    @app.get(f"{_VERSION}/stats", tags=["models"])
    @app.get(f"{_MODEL}/stats", tags=["models"])
    async def model_statistics(name: str, request: Request) -> Statistics:
        return {"model_stats": core.models.statistics(_tenant(request), name, _version(request))}


def _add_repository_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v2/repository/index", tags=["repository"])
    async def index(request: Request) -> list[ModelState]:
        return core.models.index(_tenant(request), (await _body(request, bodies.IndexRequest)).ready)

    @app.post("/v2/repository/models/{name}/load", tags=["repository"])
    async def load(name: str, request: Request) -> Done:
        """Answers once the model is usable. A loaded model is reloaded, and keeps serving if that fails.

        The body's `parameters` may hold `config`, a string of JSON, and with it `file:PATH` entries in base64.
        """
        body = await request.body()
        config, files = await off_loop_if(len(body) > LOOP_BYTES, _caller(request), load_parameters.from_http, body)
        await core.load(_tenant(request), name, config, files)
        return {}

    @app.post("/v2/repository/models/{name}/unload", tags=["repository"])
    async def unload(name: str, request: Request) -> Done:
        """Requests that were already accepted still finish. A tenant's own upload is deleted."""
        await core.unload(_tenant(request), name)
        return {}


def _add_upload_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v1/uploads", tags=["uploads"])
    async def begin_upload(request: Request) -> UploadTicket:
        """The files' sizes count against the tenant's quota from here on."""
        body = await _body(request, bodies.UploadRequest)
        return rules.begin_upload(core, _tenant(request), body.name, [File(f.path, f.size) for f in body.files])

    @app.put("/v1/uploads/{upload}/files/{position}/{offset}", tags=["uploads"])
    async def write_upload(upload: str, position: str, offset: str, request: Request) -> Done:
        """A chunk of the file at this position in the list. Chunks go in order; sending one again is harmless."""
        place = _number("position", position), _number("offset", offset)
        await core.models.uploads.write(_tenant(request), upload, *place, await request.body())
        return {}

    @app.post("/v1/uploads/{upload}/finish", tags=["uploads"])
    async def finish_upload(upload: str, request: Request) -> Done:
        """Answers once the model is usable."""
        await core.finish_upload(_tenant(request), upload)
        return {}

    @app.delete("/v1/uploads/{upload}", tags=["uploads"])
    async def cancel_upload(upload: str, request: Request) -> Done:
        await core.models.uploads.cancel(_tenant(request), upload)
        return {}


def _add_tensor_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v1/tensors/renew", tags=["resident tensors"])
    async def renew_tensors(request: Request) -> Renewal:
        return rules.renew(core, _tenant(request), (await _body(request, bodies.RenewRequest)).ids)

    @app.delete("/v1/tensors/{tensor}", tags=["resident tensors"])
    async def free_tensor(tensor: str, request: Request) -> Done:
        core.residents.free(_tenant(request), tensor)
        return {}

    @app.delete("/v1/computations/{computation}", tags=["computations"])
    async def free_computation(computation: str, request: Request) -> Done:
        core.computations.free(_tenant(request), computation)
        return {}


def _add_op_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v1/ops", tags=["ops"])
    async def list_ops() -> list[OpSchema]:
        return [op.schema() for op in core.ops]

    @app.get("/v1/ops/{op}", tags=["ops"])
    async def op_schema(op: str) -> OpSchema:
        return core.ops.find(op).schema()

    @app.post("/v1/ops/{op}/shapes", tags=["ops"])
    async def op_shapes(op: str, request: Request) -> OpShapes:
        """The output shapes for these input shapes, or their upper bound where they depend on values."""
        body = await _body(request, bodies.OpShapesRequest)
        asked = op_call(op, bytes(body.params), body.param_struct)
        return {"shapes": await op_queries.shapes(core, asked, body.shapes, _caller(request))}

    @app.post("/v1/ops/{op}/dtypes", tags=["ops"])
    async def op_dtypes(op: str, request: Request) -> OpDtypes:
        body = await _body(request, bodies.OpDtypesRequest)
        asked = op_call(op, bytes(body.params), body.param_struct)
        return {"datatypes": await op_queries.datatypes(core, asked, body.datatypes, _caller(request))}


def _add_absent_extensions(app: FastAPI) -> None:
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
