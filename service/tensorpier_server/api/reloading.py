"""Applies the settings that can change while the server runs, and reads them again on SIGHUP."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorpier_server.api.tls import Tls, read_certificates
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.engine.core import Core
from tensorpier_server.executor.isolated_loader import IsolatedLoader
from tensorpier_server.scheduler.requests import Limits
from tensorpier_server.settings import Settings, SettingsError, load_settings
from tensorpier_server.tenants.tenant import ANONYMOUS

NEED_RESTART = (
    *("models", "model", "example", "device", "threads", "host", "http_port", "grpc_port"),
    *("max_request", "max_response", "run_memory", "upload_dir", "user_op", "kernel_cache", "portable_kernels"),
    *("local_shared_memory", "log_format", "exact_fp32"),
)

log = logging.getLogger(__name__)


@dataclass
class Reloader:
    flags: Mapping[str, Any]
    core: Core
    trials: IsolatedLoader
    tls: Tls | None

    def _apply(self, settings: Settings) -> None:
        core = self.core
        core.settings = settings
        core.tenants.configure(settings)
        core.monitor.access_log = settings.access_log
        core.in_flight.limit = bytes_in_flight_of(settings)
        core.regions.enabled = settings.system_shared_memory
        core.scheduler.limits = limits_in(settings)
        core.residents.lease_seconds = core.models.uploads.lease_seconds = settings.lease_seconds
        self.trials.seconds = settings.max_run_seconds
        core.workers.resize_budgets(settings)
        core.models.repository.retry_the_too_large()
        core.expire()

    def reload(self) -> None:
        """All of the new settings, or none."""
        running = self.core.settings
        try:
            written = load_settings(self.flags)
            # Checked again with what stays, such as a host that must not be left without keys.
            settings = load_settings(self.flags, {name: getattr(running, name) for name in NEED_RESTART})
            if _tls_mode(settings) != _tls_mode(running):
                raise SettingsError("tls_cert and tls_client_ca can be changed, but not added or removed, by a reload")
            if self.core.tenants.has_keys and ANONYMOUS in settings.all_tenants() and not settings.allow_anonymous:
                raise SettingsError("it has no keys, and would admit anyone; set allow_anonymous if that is meant")
            certificates = read_certificates(settings)
        except SettingsError as failure:
            log.error("the config is not reloaded, and the old one stays: %s", str(failure).replace("\n", "; "))
            return
        if self.tls is not None and certificates is not None:
            self.tls.current = certificates
        self._apply(settings)
        for name in NEED_RESTART:
            if getattr(written, name) != getattr(running, name):
                log.warning("the change to %s needs a restart", name)
        log.info("the config is reloaded")


def limits_in(settings: Settings) -> Limits:
    return Limits(settings.max_run_seconds, settings.max_response, settings.quarantine_seconds, settings.short_lane)


def bytes_in_flight_of(settings: Settings) -> int:
    """With their copies they take about four times as much, and models have the other half of the host."""
    return settings.max_bytes_in_flight or min(4 * 1024**3, host_memory() // 8)


def _tls_mode(settings: Settings) -> tuple[bool, bool]:
    return settings.tls_cert is not None, settings.tls_client_ca is not None
