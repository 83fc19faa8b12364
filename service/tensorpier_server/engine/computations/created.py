"""The computations that tenants have created: their ids, quotas and leases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from tensorpier.protocol.computations import ID_PREFIX
from tensorpier.protocol.documents import CreatedComputation
from tensorpier.protocol.errors import Cause
from tensorpier_server.engine.computations import document
from tensorpier_server.engine.computations.building import Builder, BuildSpec
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.version import ComputedVersion
from tensorpier_server.executor.pinned_inputs import Inputs
from tensorpier_server.executor.resident_tensors import resident_size
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Caller, Tenant

_MAX_COMPUTATIONS = 1024  # of one tenant
_MAX_STEPS = 32 * document.MAX_STEPS  # of one tenant
_MAX_DOCUMENT_BYTES = 32 * 1024 * 1024  # likewise
_LISTING_BYTES = 64  # about what JSON takes to list a constant, beside its name
_LABEL = "a computation"
_NUMBER = "1"


@dataclass(eq=False)
class _Created:
    entry: ModelEntry
    size: int  # of its constants
    steps: int
    document_bytes: int
    expires_at: float = float("inf")


class CreatedComputations:
    """Each tenant's computations, by id. They count against its quota, and go when their lease runs out."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._store = builder.submitter.residents
        self._owned: dict[Tenant, dict[str, _Created]] = {}

    async def create(
        self, caller: Caller, text: bytes, constants: Inputs, find_model: Callable[[str], ModelEntry]
    ) -> CreatedComputation:
        owner, described = caller.tenant, document.parse(text)
        size = sum(resident_size(data) for _, data in constants if not isinstance(data, str))
        computation_id, counters = ID_PREFIX + self._store.new_id(), Counters()
        document_bytes = len(text) + sum(len(name) + _LISTING_BYTES for name, _ in constants)
        created = _Created(ModelEntry(computation_id), size, len(described.steps), document_bytes)
        owned = self._owned.setdefault(owner, {})
        _require_room(owner, [*owned.values(), created])
        self._builder.load_context.budget.check_fits("its constants are", size)
        owner.take_memory("the computation's constants", size)
        owned[computation_id] = created
        spec = BuildSpec(described, constants, caller, find_model, label=_LABEL)
        build = partial(self._builder.build, spec, computation_id, _NUMBER, counters)
        version = ComputedVersion(self._builder.load_context, computation_id, _NUMBER, counters, build)
        version.spares_models = owner.policy.memory is None and not owner.policy.admin
        try:
            async with self._builder.submitter.drain.accepted_wait():
                await version.load()
        except BaseException:
            del owned[computation_id]
            owner.return_memory(size)
            raise
        assert isinstance(version.known, Computation)
        created.entry.serving, signature, graph = {_NUMBER: version}, version.known.signature, version.known.graph
        self._renew(created)
        return {
            "id": computation_id,
            "lease_seconds": self._store.lease_seconds,
            "inputs": [spec.metadata() for spec in signature.inputs.values()],
            "outputs": [spec.metadata() for spec in signature.outputs.values()],
            "changed": sorted(graph.changed),
        }

    def entry(self, owner: Tenant, computation_id: str) -> ModelEntry:
        """Find a computation, and renew its lease."""
        created = self._find(owner, computation_id)
        self._renew(created)
        return created.entry

    def free(self, owner: Tenant, computation_id: str) -> None:
        """Remove a computation. Its memory counts until the requests that are using it end."""
        created = self._find(owner, computation_id)
        del self._owned[owner][computation_id]
        created.entry.serving[_NUMBER].retire(partial(owner.return_memory, created.size))

    def renew(self, owner: Tenant, ids: Iterable[str]) -> list[str]:
        """Returns the ids that the owner does not have."""
        owned, gone = self._owned.get(owner, {}), []
        for handle in ids:
            if handle in owned:
                self._renew(owned[handle])
            else:
                gone.append(handle)
        return gone

    async def expire(self) -> None:
        """Free what has outlived its lease or its tenant."""
        await collect(self._sweep(self._store.lease_time()))
        self._owned = {owner: owned for owner, owned in self._owned.items() if owned}

    def _sweep(self, now: float) -> Iterator[None]:
        for owner, owned in list(self._owned.items()):
            for created in filter(None, map(owned.get, list(owned))):
                version = created.entry.serving.get(_NUMBER)
                if version is not None and version.users:
                    self._renew(created)
                if version is not None and (owner.removed or created.expires_at < now):
                    self.free(owner, created.entry.name)
                yield None

    def _find(self, owner: Tenant, computation_id: str) -> _Created:
        created = self._owned.get(owner, {}).get(computation_id)
        if created is None or not created.entry.serving:
            raise self._store.unknown("computation", computation_id)
        return created

    def _renew(self, created: _Created) -> None:
        created.expires_at = self._store.lease_time() + self._store.lease_seconds


def _require_room(owner: Tenant, all_of_them: list[_Created]) -> None:
    for what, count, most in (
        ("computations", len(all_of_them), _MAX_COMPUTATIONS),
        ("steps in all its computations", sum(each.steps for each in all_of_them), _MAX_STEPS),
        (
            "bytes of JSON in all its computations",
            sum(each.document_bytes for each in all_of_them),
            _MAX_DOCUMENT_BYTES,
        ),
    ):
        if count > most:
            raise Cause.OVER_QUOTA.error(f"tenant {owner.name!r} would have {count} {what}; the limit is {most}")
