"""The control plane, as the front ends see it: health, metadata, the model repository, uploads and monitoring."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from typing_extensions import TypedDict

from tensorpier.protocol import __version__
from tensorpier.protocol.documents import DeviceInUse, ModelMetadata, ServerStatus, UploadTicket
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.leased_uploads import is_leased_name
from tensorpier_server.common.json_text import encode, encode_each
from tensorpier_server.engine.submitter import JobSubmitter
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.model import Model, label_for
from tensorpier_server.registry.upload_files import File
from tensorpier_server.registry.uploads import require_right
from tensorpier_server.telemetry.metrics import exposition
from tensorpier_server.telemetry.overview import overview
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.telemetry.usage_report import usage_reports
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Tenant

_SHUTTING_DOWN = "the server is shutting down"
_UPLOAD_CHUNK_BYTES = 4 * 1024 * 1024
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
]


class ServerMetadata(TypedDict):
    """The Open Inference Protocol's description of a server."""

    name: str
    version: str
    extensions: list[str]


class Readiness(NamedTuple):
    """What a health check reports, and whether the server has begun to drain."""

    ready: bool
    draining: bool


class OpSchemas(NamedTuple):
    """Every op's schema as JSON, and a number that changes whenever the list does."""

    revision: int
    schemas: list[bytes]


class _ModelDocuments:
    """One kind of JSON document for each loaded model. A reload makes a new `Model`, and so drops the old document."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[Model, tuple[Hashable, bytes]] = WeakKeyDictionary()

    def get(self, model: Model, variable: Hashable, make: Callable[[], object]) -> bytes:
        """`variable` is the part of the document's source that can change while the model stays."""
        if (kept := self._kept.get(model)) is None or kept[0] != variable:
            kept = self._kept[model] = variable, encode(make())
        return kept[1]


class Admin:
    """Serves the calls that carry no tensors. It takes and returns plain data, and checks each tenant's rights.

    Every method is a coroutine, so that a proxy can forward it from a front end in another process. What can be
    long is returned as JSON, whole or as a list of items, and is built in short pieces.
    """

    def __init__(self, state: ServerState, submitter: JobSubmitter) -> None:
        self.started = False  # the models that load at start-up have done so, or failed
        self.leaving = False  # it reports not ready but still serves, so that gateways have time to notice
        self._state = state
        self._started_at = int(time.time())
        self._models, self._uploads, self._workers = state.models, state.models.uploads, state.workers
        self._submitter, self._drain = submitter, submitter.drain
        self._metadata, self._configs = _ModelDocuments(), _ModelDocuments()

    # The server

    async def drain(self, seconds: float) -> None:
        """Refuse new work, wait this long for accepted work, and fail what is left."""
        await self._drain.drain(seconds)
        for fail in (self._drain.fail_waits, self._state.scheduler.fail_all):
            fail(Cause.UNAVAILABLE, "the server shut down before this request finished")

    async def is_live(self) -> bool:
        """A front end in another process asks, so that a liveness probe fails if the engine has hung."""
        return True

    async def is_leaving(self) -> bool:
        return self.leaving

    async def readiness(self) -> Readiness:
        return Readiness(not self._why_not_ready(), self._drain.draining)

    async def require_ready(self) -> None:
        if reason := self._why_not_ready():
            raise Cause.UNAVAILABLE.error(reason)

    async def status(self) -> ServerStatus:
        reason = self._why_not_ready()
        return {
            "version": __version__,
            "ready": not reason,
            "reason": reason,
            "device": ", ".join(each.device.name for each in self._workers.device_contexts),
            "worker_restarts": self._workers.restarts,
            "queued": self._state.scheduler.queued(),
        }

    async def server_metadata(self) -> ServerMetadata:
        optional = ["system_shared_memory"] if self._state.settings.system_shared_memory else []
        return {"name": "tensorpier", "version": __version__, "extensions": _EXTENSIONS + optional}

    async def devices_in_use(self, tenant: Tenant) -> list[DeviceInUse]:
        return self._state.devices_in_use(with_load=tenant.policy.admin)

    async def usage(self, tenant: Tenant, since: str, until: str) -> list[bytes]:
        return await collect(encode_each(await usage_reports(self._state, tenant, since, until)))

    async def overview(self, tenant: Tenant) -> bytes:
        return await overview(self._state, tenant, self._why_not_ready())

    async def metrics(self, tenant: Tenant) -> bytes:
        return await exposition(self._state, tenant, ready=not self._why_not_ready())

    async def op_schemas(self, unless_revision: int | None) -> OpSchemas | None:
        """None if the list is still at the revision that the caller has."""
        ops = self._state.ops
        return None if ops.revision == unless_revision else OpSchemas(ops.revision, await ops.all_schemas_json())

    async def op_schema(self, name: str) -> bytes:
        return await self._state.ops.schema_json(name)

    # Models

    async def require_model_ready(self, tenant: Tenant, name: str, version: str) -> None:
        found = self._models.entry(tenant, name).find(version)
        if reason := self._why_not_serving():
            raise Cause.UNAVAILABLE.error(reason)
        for each in (found, *found.steps()):
            if each.loaded is not None and self._workers.pool_for(each.on_host).is_restoring(each.loaded.target.key):
                raise Cause.UNAVAILABLE.error(f"model {name!r} is coming back after a restart of the worker")

    async def model_metadata(self, tenant: Tenant, name: str, version: str) -> bytes:
        entry = self._models.entry(tenant, name)
        model, versions = await self._submitter.describe(entry, version), tuple(entry.serving)
        return self._metadata.get(model, (name, versions), lambda: _metadata(model, name, versions))

    async def model_config(self, tenant: Tenant, name: str, version: str) -> bytes:
        model = await self._submitter.describe(self._models.entry(tenant, name), version)
        return self._configs.get(model, model.target.max_batch_size, model.config)

    async def statistics(self, tenant: Tenant, name: str, version: str) -> list[bytes]:
        return await collect(encode_each(self._models.statistics(tenant, name, version)))

    async def index(self, tenant: Tenant, ready_only: bool) -> list[bytes]:
        await self._models.repository.discover()
        return await collect(encode_each(self._models.index(tenant, ready_only)))

    async def callable_models(self, tenant: Tenant, name: str) -> tuple[list[str], int]:
        """The names of the models that the tenant can call, or only `name`, and the Unix time of the server's start."""
        await self._models.repository.discover()
        if name:
            self._models.entry(tenant, name).find()  # or why it cannot be called
            return [name], self._started_at
        names = await collect(state["name"] for state in self._models.index(tenant, ready_only=True))
        return list(dict.fromkeys(names)), self._started_at

    async def load(self, tenant: Tenant, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        """With `files` it is an upload. Without, it loads the tenant's upload of this name, or the operator's."""
        own = self._uploads.find(tenant, name)
        if files:
            require_right(tenant)
        elif own is None:
            _require_admin(tenant)
        if config is not None:
            parse_json(config)  # a config that cannot be read is refused before anything changes
        async with self._drain.accepted_wait():
            if files:
                if config is None:
                    raise Cause.BAD_REQUEST.error("a load with files also needs the parameter config, which may be {}")
                await self._uploads.take_whole(tenant, name, files, config)
            elif own is not None:
                await self._uploads.reload(tenant, name, config)
                await (found := own.find()).acquire()
                found.unpin()
            else:
                await self._models.repository.discover()
                await self._models.repository.load(self._models.entry_to_load(tenant, name), config)
        if tenant.policy.admin:
            self._state.scheduler.quarantine.lift(label_for(name), tenant if files or own is not None else None)

    async def unload(self, tenant: Tenant, name: str) -> None:
        if is_leased_name(name) or self._uploads.find(tenant, name) is not None:
            await self._uploads.remove(tenant, name)
            return
        _require_admin(tenant)
        async with self._drain.accepted_wait():
            await self._models.repository.unload(self._models.entry(tenant, name))

    async def pin(self, tenant: Tenant, name: str, version: str) -> None:
        _require_admin(tenant, "pin")
        if not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise Cause.BAD_REQUEST.error(f"a version is a whole number, but this one is {quoted(version)}")
        await self._set_pin(tenant, name, str(int(version)))

    async def unpin(self, tenant: Tenant, name: str) -> None:
        _require_admin(tenant, "unpin")
        await self._set_pin(tenant, name, None)

    async def _set_pin(self, tenant: Tenant, name: str, version: str | None) -> None:
        async with self._drain.accepted_wait():
            await (repository := self._models.repository).discover()
            if version is None and tenant.may_call(name) and await repository.unpin_if_gone(name):
                return
            await repository.set_pin(self._models.operators_entry(tenant, name), version)

    # Uploads in chunks

    async def begin_upload(self, tenant: Tenant, name: str, files: list[File]) -> UploadTicket:
        with self._drain:
            upload_id = self._uploads.begin(tenant, name, files)
        return {"id": upload_id, "chunk_bytes": min(_UPLOAD_CHUNK_BYTES, self._state.settings.max_request // 2)}

    async def write_upload(self, tenant: Tenant, upload_id: str, position: int, offset: int, chunk: bytes) -> None:
        await self._uploads.write(tenant, upload_id, position, offset, chunk)

    async def finish_upload(self, tenant: Tenant, upload_id: str) -> None:
        async with self._drain.accepted_wait():
            await self._uploads.finish(tenant, upload_id)

    async def cancel_upload(self, tenant: Tenant, upload_id: str) -> None:
        await self._uploads.cancel(tenant, upload_id)

    def _why_not_ready(self) -> str:
        """Empty when the server is ready."""
        if self.leaving:
            return _SHUTTING_DOWN
        if self._state.settings.strict_readiness and any(
            entry.failures for entry in self._models.repository.entries.values()
        ):
            return "a model has failed to load, and strict_readiness is set"
        return self._why_not_serving() or ("" if self.started else "models are still loading")

    def _why_not_serving(self) -> str:
        return _SHUTTING_DOWN if self._drain.draining else self._workers.why_not_serving()


def _metadata(model: Model, name: str, versions: Iterable[str]) -> ModelMetadata:
    return {
        "name": name,
        "versions": list(versions),
        "platform": model.platform,
        "inputs": [spec.metadata() for spec in model.client_signature.inputs.values()],
        "outputs": [spec.metadata() for spec in model.client_signature.outputs.values()],
    }


def _require_admin(tenant: Tenant, action: str = "load or unload") -> None:
    if tenant.policy.admin:
        return
    if tenant.keyed:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not {action} models (admin)")
    raise Cause.NOT_PERMITTED.error(f"anonymous callers may {action} models only on a loopback server without keys")
