"""Keeps the tenants' usage totals across restarts."""

import logging
from operator import attrgetter

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.store.database import Database, Usage
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.tenant import Tenant

log = logging.getLogger(__name__)

_read_totals = attrgetter(*Usage._fields)


class UsageKeeper:
    """Gives each tenant the totals that were saved under its name, and saves those that have changed."""

    def __init__(self, database: Database, tenants: TenantRegistry) -> None:
        self._database = database
        self._registry = tenants
        self._saved = database.usage()
        self._tenants: dict[str, Tenant] = {}
        self._failing = False

    @property
    def restored(self) -> int:
        """How many of the tenants have saved totals."""
        return sum(any(self._saved.get(name, ())) for name in self._tenants)

    def follow_tenants(self) -> None:
        """Call it whenever the tenants have been configured. One that a reload has removed loses its totals."""
        for tenant in self._registry:
            if tenant.name not in self._tenants:
                for name, total in self._saved.get(tenant.name, Usage())._asdict().items():
                    setattr(tenant, name, total)
            self._tenants[tenant.name] = tenant

    async def save(self) -> None:
        """A failure is logged once, and the totals are saved by a later call."""
        totals = {name: _totals_of(tenant) for name, tenant in self._tenants.items()}
        if not (changed := {name: each for name, each in totals.items() if each != self._saved.get(name, Usage())}):
            return
        try:
            await self._database.save_usage(changed)
        except OdlaError as failure:
            if not self._failing:
                log.warning("usage is kept in memory for now: %s", failure)
            self._failing = True
        else:
            self._saved |= changed
            self._failing = False


def _totals_of(tenant: Tenant) -> Usage:
    return Usage() if tenant.removed else Usage(*_read_totals(tenant))
