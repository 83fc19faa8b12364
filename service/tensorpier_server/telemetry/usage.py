"""Keeps the tenants' usage across restarts and reloads, and finds it by period."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterable

import msgspec

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.store.database import Database
from tensorpier_server.store.usage_history import QUARTER, Account, Usage, UsageRow
from tensorpier_server.telemetry.usage_buffer import UsageBuffer
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.tenant import Tenant

_SAVE_SECONDS = 1.0
_MERGE_SECONDS = 60.0
# While the database cannot be written, more rows than this are merged in memory.
_MOST_UNSAVED_ROWS = 20_000

log = logging.getLogger(__name__)


class UsageKeeper:
    """Moves usage from the buffer to the database. It goes by a tenant's name, and so outlasts the tenant."""

    def __init__(self, database: Database, tenants: TenantRegistry, buffer: UsageBuffer) -> None:
        self._database = database
        self._registry = tenants
        self._buffer = buffer
        self._totals = database.usage_totals()
        self._unsaved: list[UsageRow] = []
        self._followed: set[Tenant] = set()
        self._saving = asyncio.Lock()
        self._reads: dict[str | None, asyncio.Lock] = {}
        self._failing = False

    @property
    def restored(self) -> int:
        """How many of the tenants have saved totals."""
        return sum(tenant.name in self._totals for tenant in self._registry)

    def follow_tenants(self) -> None:
        """Call it whenever the tenants have been configured, so that a new one starts from the totals of its name."""
        totals = self.totals()
        for tenant in self._registry:
            if tenant not in self._followed and tenant.name in totals:
                for name, amount in msgspec.structs.asdict(total_of(totals[tenant.name].models.values())).items():
                    setattr(tenant, name, amount)
        self._followed = set(self._registry)

    def totals(self) -> dict[str, Account]:
        """All usage up to now, by tenant."""
        rows = self._buffer.take()
        for row in rows:
            models = (self._totals.get(row.tenant) or self._totals.setdefault(row.tenant, Account({}))).models
            total = models.setdefault((row.model, row.kind), Usage())
            total += row.used
        self._unsaved += rows
        return self._totals

    async def in_period(self, tenant: str | None, since: int | None, until: int | None) -> dict[str, Account]:
        """One tenant's account, or everyone's. It fails if the latest usage cannot be saved, and so be counted."""
        # One at a time for each, so that a tenant's reads cannot fill the database's queue.
        async with self._reads.setdefault(tenant, asyncio.Lock()):
            await self._save_or_raise()
            return await self._database.usage_in_period(tenant, since, until)

    async def save_for_ever(self) -> None:
        merged_at = -math.inf
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            await self.save()
            if time.monotonic() > merged_at + _MERGE_SECONDS:
                merged_at = time.monotonic()
                with contextlib.suppress(OdlaError):  # `save` reports a database that cannot be written
                    await self._database.merge_aged_usage(time.time_ns() // 1000)

    async def save(self) -> None:
        """A failure is logged once, and the usage is saved by a later call."""
        with contextlib.suppress(OdlaError):
            await self._save_or_raise()

    async def _save_or_raise(self) -> None:
        # Shielded, as only the end of a write tells whether its rows must be written again.
        if failure := await asyncio.shield(self._write()):
            raise failure

    async def _write(self) -> OdlaError | None:
        async with self._saving:
            self.totals()
            rows, self._unsaved = self._unsaved, []
            try:
                if rows:
                    await self._database.add_usage(rows)
            except OdlaError as failure:
                if not self._failing:
                    log.warning("usage is kept in memory for now: %s", failure)
                self._failing = True
                self._unsaved += rows if len(rows) < _MOST_UNSAVED_ROWS else _merged(rows, QUARTER)
                return failure
            self._failing = False
            return None


def total_of(amounts: Iterable[Usage]) -> Usage:
    total = Usage()
    for used in amounts:
        total += used
    return total


def _merged(rows: Iterable[UsageRow], resolution: int) -> list[UsageRow]:
    merged: dict[tuple[str, str, str, int], UsageRow] = {}
    for row in rows:
        into = merged.setdefault((row.tenant, row.model, row.kind, row.first // resolution), row)
        into.resolution = resolution
        if into is not row:
            into.first, into.last = min(into.first, row.first), max(into.last, row.last)
            into.used += row.used
    return list(merged.values())
