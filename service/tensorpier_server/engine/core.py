"""What the server does, whichever front end a request came through."""

from collections.abc import Mapping
from dataclasses import dataclass

from typing_extensions import TypedDict

from tensorpier.protocol import __version__
from tensorpier.protocol.documents import DeviceInUse, ModelMetadata, ServerStatus, TenantUsage
from tensorpier.protocol.errors import Cause
from tensorpier_server.api.deferred_responses import DeferredResponses
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.engine.computations.building import Builder
from tensorpier_server.engine.computations.created import CreatedComputations
from tensorpier_server.engine.computations.served import ServedComputations
from tensorpier_server.engine.dispatching import Dispatcher
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.running import Running
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.workers import Workers
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.model import Model, label_for
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.registry.uploads import require_right
from tensorpier_server.registry.version import ModelLoadContext, Version
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.settings import Settings
from tensorpier_server.telemetry.monitor import Monitor
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.tenant import Tenant

_SHUTTING_DOWN = "the server is shutting down"
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


@dataclass(eq=False)
class Core:
    settings: Settings
    tenants: TenantRegistry
    in_flight: BytesInFlight
    models: Catalogue
    ops: OpCatalogue
    residents: ResidentTensors
    workers: Workers
    scheduler: Scheduler
    load_context: ModelLoadContext
    started: bool = False
    leaving: bool = False  # it may still serve, while gateways learn that it is not ready

    def __post_init__(self) -> None:
        self.drain_tracker = DrainTracker()
        self.regions = Regions(self.settings.system_shared_memory)
        dispatcher = Dispatcher(self.residents, self.workers, self.scheduler, self.drain_tracker)
        self.running = Running(self.models, self.ops, dispatcher)
        builder = Builder(dispatcher, self.ops, self.load_context)
        self.computations = CreatedComputations(builder, self.models)
        self.models.computation = self.computations.entry
        self.models.repository.computed_version = ServedComputations(builder, self.models.repository).version
        self.monitor = Monitor(self.models, self.ops, self.settings.access_log, self.workers.any_on_torch)
        self.scheduler.meter = self.monitor
        self.held = DeferredResponses(self.in_flight, self.drain_tracker)
        self.local_passes = LocalPasses()
        self.workers.on_outage = self.drain_tracker.fail_waits

    def why_not_ready(self) -> str:
        """Empty when the server is ready."""
        if self.leaving:
            return _SHUTTING_DOWN
        return self._why_not_serving() or ("" if self.started else "models are still loading")

    def require_ready(self) -> None:
        if reason := self.why_not_ready():
            raise Cause.UNAVAILABLE.error(reason)

    def status(self) -> ServerStatus:
        reason = self.why_not_ready()
        return {
            "version": __version__,
            "ready": not reason,
            "reason": reason,
            "device": ", ".join(home.device.name for home in self.workers.device_contexts),
            "worker_restarts": self.workers.restarts,
            "queued": self.scheduler.queued(),
        }

    def devices_in_use(self) -> list[DeviceInUse]:
        return self.workers.in_use()

    def server_metadata(self) -> ServerMetadata:
        extensions = [*_EXTENSIONS, "system_shared_memory"] if self.regions.enabled else _EXTENSIONS
        return {"name": "tensorpier", "version": __version__, "extensions": extensions}

    def may_see_all(self, asker: Tenant) -> bool:
        """Without keys, there is no other tenant to learn of."""
        return asker.policy.admin or not self.tenants.has_keys

    def usage(self, asker: Tenant) -> list[TenantUsage]:
        return [
            {
                "tenant": tenant.name,
                "weight": tenant.policy.weight,
                "requests": tenant.requests,
                "failures": tenant.failures,
                "device_seconds": tenant.device_seconds,
                "queue_seconds": tenant.queue_seconds,
                "queued": self.scheduler.queued(tenant),
                "memory_bytes": tenant.memory_bytes,
                "memory_quota": tenant.policy.memory,
                "tensors": self.residents.count(tenant),
                "uploads": sorted(self.models.uploads.entries(tenant)),
                "quarantined": self.scheduler.quarantine.barred(tenant),
            }
            for tenant in (self.tenants if asker.policy.admin else [asker])
        ]

    def expire(self) -> None:
        self.residents.expire()
        self.regions.expire()
        self.local_passes.expire()
        self.computations.expire()
        self.models.uploads.expire()

    async def drain(self, seconds: float) -> None:
        await self.drain_tracker.drain(seconds)
        for fail in (self.drain_tracker.fail_waits, self.scheduler.fail_all):
            fail(Cause.UNAVAILABLE, "the server shut down before this request finished")

    def require_model_ready(self, tenant: Tenant, name: str, version: str) -> None:
        found = self.models.entry(tenant, name).find(version)
        if reason := self._why_not_serving():
            raise Cause.UNAVAILABLE.error(reason)
        if found.loaded is not None and self.workers.pool_for(found.on_host).is_restoring(found.loaded.target.key):
            raise Cause.UNAVAILABLE.error(f"model {name!r} is coming back after a restart of the worker")

    async def describe(self, tenant: Tenant, name: str, version: str) -> Model:
        """This counts as a first use, if the model has never been loaded."""
        found = self.models.entry(tenant, name).find(version)
        return found.known or await self._bring_in(found)

    async def model_metadata(self, tenant: Tenant, name: str, version: str) -> ModelMetadata:
        model = await self.describe(tenant, name, version)
        signature = model.signature
        return {
            "name": name,
            "versions": list(self.models.entry(tenant, name).serving),
            "platform": model.platform,
            "inputs": [spec.metadata() for spec in signature.inputs.values()],
            "outputs": [spec.metadata() for spec in signature.outputs.values()],
        }

    async def load(self, tenant: Tenant, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """With `files` it is an upload. Without, it loads the tenant's upload of this name, or the operator's."""
        uploads = self.models.uploads
        own = uploads.find(tenant, name)
        if files:
            require_right(tenant)
        elif own is None:
            _require_admin(tenant)
        config = None if config_json is None else parse_json(config_json)
        async with self.drain_tracker.accepted_wait():
            if files:
                if config is None:
                    raise Cause.BAD_REQUEST.error("a load with files also needs the parameter config, which may be {}")
                await uploads.take_whole(tenant, name, files, config)
            elif own is not None:
                await uploads.reload(tenant, name, config)
                await self._bring_in(own.find())
            else:
                await self.models.repository.discover()
                await self.models.repository.load(self.models.entry(tenant, name), config)
        if tenant.policy.admin:
            self.scheduler.quarantine.lift(label_for(name))

    async def unload(self, tenant: Tenant, name: str) -> None:
        if self.models.uploads.find(tenant, name) is not None:
            self.models.uploads.remove(tenant, name)
            return
        _require_admin(tenant)
        async with self.drain_tracker.accepted_wait():
            await self.models.repository.unload(self.models.entry(tenant, name))

    async def finish_upload(self, tenant: Tenant, upload_id: str) -> None:
        async with self.drain_tracker.accepted_wait():
            await self.models.uploads.finish(tenant, upload_id)

    async def _bring_in(self, version: Version) -> Model:
        async with self.drain_tracker.accepted_wait():
            model = await version.acquire()
        version.unpin()
        return model

    def _why_not_serving(self) -> str:
        if self.drain_tracker.draining:
            return _SHUTTING_DOWN
        return self.workers.why_not_serving()


def _require_admin(tenant: Tenant) -> None:
    if tenant.policy.admin:
        return
    if tenant.keyed:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not load or unload models (admin)")
    raise Cause.NOT_PERMITTED.error("anonymous callers may load and unload only on a loopback server without keys")
