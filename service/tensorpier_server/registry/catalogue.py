"""The models as one tenant sees them: its own uploads first, then those of the operator's that it may call."""

import itertools
from collections.abc import Callable

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.documents import ModelState
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.repository import Repository
from tensorpier_server.registry.statistics import ModelStatistics
from tensorpier_server.registry.uploads import Uploads
from tensorpier_server.tenants.tenant import Tenant

_NAMES_LISTED = 20


class Catalogue:
    """Resolves a model's name for a tenant, and lists the models that the tenant may see."""

    def __init__(
        self, repository: Repository, uploads: Uploads, computation: Callable[[Tenant, str], ModelEntry]
    ) -> None:
        """`computation` finds one that a tenant created, whose id serves as a model's name."""
        self._computation = computation
        self.repository = repository
        self.uploads = uploads

    def entry(self, tenant: Tenant, name: str) -> ModelEntry:
        if (own := self.uploads.find(tenant, name)) is not None:
            return own
        if is_computation_id(name):
            return self._computation(tenant, name)
        if not tenant.may_call(name):  # whether or not it exists
            raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not use model {quoted(name)} (models)")
        entry = self.repository.entries.get(name)
        if entry is None:
            visible = self.visible(tenant)
            names = [repr(known) for known in itertools.islice(visible, _NAMES_LISTED)]
            listed = ", ".join(names) + (" and more" if len(visible) > len(names) else "")
            raise Cause.NOT_FOUND.error(f"unknown model {quoted(name)}; the models are: {listed or 'none'}")
        return entry

    async def index(self, tenant: Tenant, ready_only: bool = False) -> list[ModelState]:
        await self.repository.discover()
        states = [state for _, entry in sorted(self.visible(tenant).items()) for state in entry.states()]
        return [state for state in states if state["state"] == "READY"] if ready_only else states

    def statistics(self, tenant: Tenant, name: str, version: str) -> list[ModelStatistics]:
        """The statistics of one version, of one model if `version` is empty, or of all models if `name` is too."""
        if name:
            entry = self.entry(tenant, name)
            found = entry.find(version)
            versions = [found] if version else list(entry.serving.values())
        else:
            versions = [found for entry in self.visible(tenant).values() for found in entry.serving.values()]
        return [found.counters.report(found.name, found.number) for found in versions]

    def visible(self, tenant: Tenant) -> dict[str, ModelEntry]:
        permitted = {name: entry for name, entry in self.repository.entries.items() if tenant.may_call(name)}
        return permitted | self.uploads.entries(tenant)
