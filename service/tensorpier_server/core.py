"""What the server does, whichever door a request came through."""

from collections.abc import Mapping
from dataclasses import dataclass

from typing_extensions import TypedDict

from tensorpier.protocol import __version__
from tensorpier.protocol.documents import DeviceInUse, ModelMetadata, ServerStatus, TenantUsage
from tensorpier.protocol.errors import Cause
from tensorpier_server.acceptance import Acceptance
from tensorpier_server.dispatching import Dispatcher
from tensorpier_server.graphs.building import Builder
from tensorpier_server.graphs.created import CreatedComputations
from tensorpier_server.graphs.served import ServedComputations
from tensorpier_server.held_answers import HeldAnswers
from tensorpier_server.memory.in_flight import BytesInFlight
from tensorpier_server.memory.regions import Regions
from tensorpier_server.models.catalogue import Catalogue
from tensorpier_server.models.config_syntax import parse_json
from tensorpier_server.models.model import Model, label_for
from tensorpier_server.models.uploads import require_right
from tensorpier_server.models.version import Site, Version
from tensorpier_server.monitoring.monitor import Monitor
from tensorpier_server.op_targets.catalogue import OpCatalogue
from tensorpier_server.running import Running
from tensorpier_server.runtime.resident_tensors import ResidentTensors
from tensorpier_server.settings import Settings
from tensorpier_server.tenants.directory import Directory
from tensorpier_server.tenants.local_passes import LocalPasses
from tensorpier_server.tenants.tenant import Tenant
from tensorpier_server.workers import Workers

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
    tenants: Directory
    in_flight: BytesInFlight
    models: Catalogue
    ops: OpCatalogue
    residents: ResidentTensors
    workers: Workers
    site: Site
    started: bool = False
    leaving: bool = False  # it may still serve, while gateways learn that it is not ready

    def __post_init__(self) -> None:
        self.acceptance = Acceptance()
        self.regions = Regions(self.settings.system_shared_memory)
        self.scheduler = self.workers.scheduler
        dispatcher = Dispatcher(self.residents, self.workers, self.acceptance)
        self.running = Running(self.models, self.ops, dispatcher)
        builder = Builder(dispatcher, self.ops, self.site)
        self.computations = CreatedComputations(builder, self.models)
        self.models.computation = self.computations.entry
        self.models.repository.computed_version = ServedComputations(builder, self.models.repository).version
        self.monitor = Monitor(self.models, self.ops, self.settings.access_log, self.workers.any_on_torch)
        self.scheduler.meter = self.monitor
        self.held = HeldAnswers(self.in_flight, self.acceptance)
        self.local_passes = LocalPasses()
        self.workers.on_outage = self.acceptance.fail_waits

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
            "device": ", ".join(home.device.name for home in self.workers.homes),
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
        return asker.rights.admin or not self.tenants.has_keys

    def usage(self, asker: Tenant) -> list[TenantUsage]:
        return [
            {
                "tenant": tenant.name,
                "weight": tenant.rights.weight,
                "requests": tenant.requests,
                "failures": tenant.failures,
                "device_seconds": tenant.device_seconds,
                "queue_seconds": tenant.queue_seconds,
                "queued": self.scheduler.queued(tenant),
                "memory_bytes": tenant.memory_bytes,
                "memory_quota": tenant.rights.memory,
                "tensors": self.residents.count(tenant),
                "uploads": sorted(self.models.uploads.entries(tenant)),
                "quarantined": self.scheduler.quarantine.barred(tenant),
            }
            for tenant in (self.tenants if asker.rights.admin else [asker])
        ]

    def expire(self) -> None:
        self.residents.expire()
        self.regions.expire()
        self.local_passes.expire()
        self.computations.expire()
        self.models.uploads.expire()

    async def drain(self, seconds: float) -> None:
        await self.acceptance.drain(seconds)
        for fail in (self.acceptance.fail_waits, self.scheduler.fail_all):
            fail(Cause.UNAVAILABLE, "the server shut down before this request finished")

    def require_model_ready(self, tenant: Tenant, name: str, version: str) -> None:
        found = self.models.entry(tenant, name).find(version)
        if reason := self._why_not_serving():
            raise Cause.UNAVAILABLE.error(reason)
        if found.loaded is not None and self.workers.devices.is_restoring(found.loaded.target.key):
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
        async with self.acceptance.accepted_wait():
            if files:
                if config is None:
                    raise Cause.BAD_REQUEST.error("a load with files also needs the parameter config, which may be {}")
                await uploads.take_whole(tenant, name, files, config)
            elif own is not None:
                await uploads.reload(tenant, name, config)
                await self._bring_in(own.find())
            else:
                self.models.repository.discover()
                await self.models.repository.load(self.models.entry(tenant, name), config)
        if tenant.rights.admin:
            self.scheduler.quarantine.lift(label_for(name))

    async def unload(self, tenant: Tenant, name: str) -> None:
        if self.models.uploads.find(tenant, name) is not None:
            self.models.uploads.remove(tenant, name)
            return
        _require_admin(tenant)
        async with self.acceptance.accepted_wait():
            await self.models.repository.unload(self.models.entry(tenant, name))

    async def finish_upload(self, tenant: Tenant, upload_id: str) -> None:
        async with self.acceptance.accepted_wait():
            await self.models.uploads.finish(tenant, upload_id)

    async def _bring_in(self, version: Version) -> Model:
        async with self.acceptance.accepted_wait():
            model = await version.acquire()
        version.let_go()
        return model

    def _why_not_serving(self) -> str:
        if self.acceptance.draining:
            return _SHUTTING_DOWN
        return self.workers.why_not_serving()


def _require_admin(tenant: Tenant) -> None:
    if tenant.rights.admin:
        return
    if tenant.keyed:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not load or unload models (admin)")
    raise Cause.NOT_PERMITTED.error("anonymous callers may load and unload only on a loopback server without keys")
