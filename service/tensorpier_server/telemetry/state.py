"""The server's long-lived parts, and the figures that more than one report takes from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorpier.protocol.documents import DeviceInUse, TenantUsage
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.workers import Workers
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.settings import Settings
from tensorpier_server.telemetry.monitor import Monitor
from tensorpier_server.telemetry.usage import UsageKeeper
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.tenant import Tenant

if TYPE_CHECKING:
    from tensorpier_server.telemetry.trace_export import TraceExporter


@dataclass(eq=False, slots=True)
class ServerState:
    """What the engine works on and telemetry reports. Front ends never see it."""

    settings: Settings  # a reload replaces them
    tenants: TenantRegistry
    in_flight: BytesInFlight
    models: Catalogue
    ops: OpCatalogue
    residents: ResidentTensors
    workers: Workers
    scheduler: Scheduler
    monitor: Monitor
    usage_keeper: UsageKeeper
    traces: "TraceExporter | None"
    frontend_count: int  # 1 stands for a front end in the engine's own process
    frontend_pids: set[int] = field(default_factory=set)  # of those in processes of their own, while they serve

    def may_see_all(self, viewer: Tenant) -> bool:
        """An admin may see every tenant's figures, and so may anyone on a server without keys."""
        return viewer.policy.admin or not self.tenants.has_keys

    def devices_in_use(self, with_load: bool) -> list[DeviceInUse]:
        """A device's load tells what other tenants do, so not everyone gets it."""
        devices = self.workers.in_use()
        return devices if with_load else [{**each, "memory_used": None, "device_seconds": None} for each in devices]

    def usage(self, viewer: Tenant) -> Iterator[TenantUsage]:
        """Every tenant's for an admin, and otherwise the viewer's own. Each is read as it is reached."""
        return map(self.usage_of, list(self.tenants) if viewer.policy.admin else [viewer])

    def usage_of(self, tenant: Tenant) -> TenantUsage:
        return {
            "tenant": tenant.name,
            "weight": tenant.policy.weight,
            "requests": tenant.requests,
            "failures": tenant.failures,
            "device_seconds": tenant.device_seconds,
            "queue_seconds": tenant.queue_seconds,
            "prompt_tokens": tenant.prompt_tokens,
            "generated_tokens": tenant.generated_tokens,
            "queued": self.scheduler.queued(tenant),
            "memory_bytes": tenant.memory_bytes,
            "memory_quota": tenant.policy.memory,
            "tensors": self.residents.count(tenant),
            "uploads": sorted(self.models.uploads.entries(tenant)),
            "quarantined": self.scheduler.quarantine.barred(tenant),
        }
