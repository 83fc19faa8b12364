"""The models as one tenant sees them: its own uploads first, then those of the operator's that it may call."""

import itertools
from collections.abc import Callable, Iterator

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.documents import ModelState
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.leased_uploads import is_leased_name
from tensorpier_server.registry.entry import ModelEntry, unknown_model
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
            self.uploads.renew(tenant, [name])
            return own
        if is_leased_name(name):
            raise unknown_model(name, "is not found; it was freed, its lease ran out, or the server restarted")
        if is_computation_id(name):
            return self._computation(tenant, name)
        return self.operators_entry(tenant, name)

    def operators_entry(self, tenant: Tenant, name: str) -> ModelEntry:
        """The operator's model of this name, even if the tenant has an upload of the same."""
        if not tenant.may_call(name):  # whether or not it exists
            raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not use model {quoted(name)} (models)")
        entry = self.repository.entries.get(name)
        if entry is None:
            names = [repr(known.name) for known in itertools.islice(self.visible(tenant), _NAMES_LISTED + 1)]
            listed = ", ".join(names[:_NAMES_LISTED]) + (" and more" if len(names) > _NAMES_LISTED else "")
            raise unknown_model(name, f"is not found; the models are: {listed or 'none'}")
        return entry

    def entry_to_load(self, tenant: Tenant, name: str) -> ModelEntry:
        """Triton's clients tell a load of a missing model by the words "failed to load"."""
        try:
            return self.entry(tenant, name)
        except OdlaError as error:
            raise error.cause.error(f"failed to load {quoted(name)}: {error}") from None

    def index(self, tenant: Tenant, ready_only: bool) -> Iterator[ModelState]:
        states = (state for entry in self.visible(tenant) for state in entry.states())
        return (state for state in states if not ready_only or state["state"] == "READY")

    def statistics(self, tenant: Tenant, name: str, version: str) -> Iterator[ModelStatistics]:
        """The statistics of one version, of one model if `version` is empty, or of all models if `name` is too."""
        for entry in [self.entry(tenant, name)] if name else self.visible(tenant):
            versions = list(entry.serving.values())
            if name:
                named = entry.find(version)  # or why the model cannot serve
                versions = [named] if version else versions
            yield from (found.counters.report(found.name, found.number) for found in versions)

    def visible(self, tenant: Tenant) -> Iterator[ModelEntry]:
        """In order of name. It is lazy, and the registry may change while it is in use."""
        own, operators = self.uploads.entries(tenant), self.repository.entries
        for name in sorted(operators | own):
            if name in own:
                yield own[name]
            elif tenant.may_call(name) and (entry := operators.get(name)) is not None:
                yield entry
