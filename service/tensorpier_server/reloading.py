"""Applies the settings that can change while the server runs, and reads them again on SIGHUP."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorpier.protocol.errors import OdlaError
from tensorpier_server import example
from tensorpier_server.api.processes.pool import FrontEndPool
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.tls import Tls, read_certificates
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.executor.isolated_loader import IsolatedLoader
from tensorpier_server.registry.model_control import ModelControl
from tensorpier_server.registry.sources import Sources
from tensorpier_server.scheduler.requests import Limits
from tensorpier_server.settings import Settings, SettingsError, load_settings
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.config import withhold
from tensorpier_server.tenants.tenant import ANONYMOUS

NEED_RESTART = (
    *("example", "device", "threads", "host", "http_port", "grpc_port"),
    *("model_control_mode", "load_model", "repository_poll_secs", "log_level", "idle_timeout_seconds"),
    *("max_request", "max_response", "run_memory", "state_dir", "upload_dir", "user_op", "kernel_cache"),
    *("portable_kernels", "local_shared_memory", "log_format", "exact_fp32", "frontends", "standby_worker"),
)

log = logging.getLogger(__name__)


@dataclass
class Reloader:
    """Reads the config again, and hands the new settings to each part that keeps some."""

    flags: Mapping[str, Any]
    state: ServerState
    regions: Regions
    upload_loader: IsolatedLoader
    control: ModelControl
    sources: Sources  # of the latest settings
    tls: Tls | None
    expire: Callable[[], Awaitable[None]]  # frees what the tenants that a reload removed have left
    frontends: FrontEndPool | None = None
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    _reloads: set[asyncio.Task[None]] = field(default_factory=set)

    def _apply(self, settings: Settings) -> None:
        state = self.state
        state.settings = settings
        withhold(settings.key_variables)
        state.tenants.configure(settings)
        state.usage_keeper.follow_tenants()
        state.models.uploads.restore(state.tenants)
        state.in_flight.limit = bytes_in_flight_of(settings)
        self.regions.enabled = settings.system_shared_memory
        state.scheduler.limits = limits_in(settings)
        state.residents.lease_seconds = state.models.uploads.lease_seconds = settings.lease_seconds
        self.upload_loader.seconds = settings.max_run_seconds
        state.workers.resize_budgets(settings)
        state.models.repository.retry_the_too_large()

    def reload_soon(self) -> None:
        self._reloads.add(task := asyncio.create_task(self._reload_in_turn()))
        task.add_done_callback(self._reloads.remove)

    async def _reload_in_turn(self) -> None:
        async with self._one_at_a_time:
            if not await self._reload():
                return
        # Outside the lock, so that a model's long download never holds up the removal of a key.
        try:
            await self.control.reconfigure(self.sources)
        except OSError as failure:
            log.error("the models cannot be listed: %s", failure)
        log.info("the config is reloaded")

    async def _reload(self) -> bool:
        """Apply all of the new settings or, if any is wrong, none."""
        running = self.state.settings
        try:
            written = await asyncio.to_thread(load_settings, self.flags)  # a large config takes long to parse
            # Checked again with what stays, such as a host that must not be left without keys.
            pinned = {name: getattr(running, name) for name in NEED_RESTART}
            settings = await asyncio.to_thread(load_settings, self.flags, pinned)
            if _tls_mode(settings) != _tls_mode(running):
                raise SettingsError("tls_cert and tls_client_ca can be changed, but not added or removed, by a reload")
            if self.state.tenants.has_keys and ANONYMOUS in settings.all_tenants() and not settings.allow_anonymous:
                raise SettingsError("it has no keys, and would admit anyone; set allow_anonymous if that is meant")
            certificates = read_certificates(settings)
            self.sources = await asyncio.to_thread(self.sources.changed_to, settings.models, model_tables_in(settings))
        except (SettingsError, OdlaError, OSError) as failure:
            log.error("the config is not reloaded, and the old one stays: %s", str(failure).replace("\n", "; "))
            return False
        if self.tls is not None and certificates is not None:
            self.tls.current = certificates
        self._apply(settings)
        if self.frontends is not None:
            await self.frontends.reconfigure()
        await self.expire()
        for name in NEED_RESTART:
            if getattr(written, name) != getattr(running, name):
                log.warning("the change to %s needs a restart", name)
        return True


def model_tables_in(settings: Settings) -> dict[str, ModelTable]:
    return settings.model_tables({example.NAME: str(example.PATH)} if settings.example else {})


def limits_in(settings: Settings) -> Limits:
    return Limits(settings.max_run_seconds, settings.max_response, settings.quarantine_seconds, settings.short_lane)


def bytes_in_flight_of(settings: Settings) -> int:
    """The limit. Its default allows for about four copies of each byte, and leaves half of the host to models."""
    return settings.max_bytes_in_flight or min(4 * 1024**3, host_memory() // 8)


def _tls_mode(settings: Settings) -> tuple[bool, bool]:
    return settings.tls_cert is not None, settings.tls_client_ca is not None
