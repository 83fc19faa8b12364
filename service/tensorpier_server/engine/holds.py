"""What an accepted request has named, and keeps while it waits."""

import contextlib
from collections.abc import Iterable
from typing import Self

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.steps import ModelStep
from tensorpier_server.executor.pinned_inputs import Inputs, Value
from tensorpier_server.executor.resident import Resident
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.version import Version
from tensorpier_server.tenants.tenant import Tenant


class Holds:
    """One request's resident tensors and created computations, which outlast their leases and a `free` until `release`.

    Unlike a pin, a hold lets a tensor be evicted for a model that cannot load otherwise, which the request itself may
    be waiting for.
    """

    def __init__(self, store: ResidentTensors, owner: Tenant, inputs: Inputs) -> None:
        self.computations: dict[str, ModelEntry] = {}  # by id
        self._store = store
        self._owner = owner
        self._tensors: dict[str, Resident] = {}
        self._held: list[Resident] = []
        self._pinned: list[Version] = []
        for resident in [store.find(owner, data) for _, data in inputs if isinstance(data, str)]:
            self._hold(resident)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        for version in self._pinned:
            version.unpin()

    def add_parts_of(self, computation: Computation) -> None:
        """Its resident constants, and the computations that it calls. One that is gone fails the step that needs it."""
        for tensor_id in computation.resident_ids.values():
            with contextlib.suppress(OdlaError):
                self._hold(self._store.find(self._owner, tensor_id))
        for step in computation.graph.steps if computation.graph.depth > 1 else ():
            if isinstance(step, ModelStep) and is_computation_id(step.model) and step.model not in self.computations:
                with contextlib.suppress(OdlaError):
                    self._add_computation(computation.find_model(step.model))

    def resolve(self, named: Iterable[tuple[str, Array | str]]) -> list[tuple[str, Value]]:
        """The same inputs, with each held tensor in its id's place."""
        return [(name, self._tensors.get(data, data) if isinstance(data, str) else data) for name, data in named]

    def release(self) -> None:
        """Lets go of the tensors, once they are pinned or have been read."""
        while self._held:
            self._store.release(self._held.pop())

    def _hold(self, resident: Resident) -> None:
        resident.holders += 1
        self._held.append(resident)
        self._tensors[resident.id] = resident

    def _add_computation(self, entry: ModelEntry) -> None:
        version = entry.find()
        version.pin()
        self._pinned.append(version)
        self.computations[entry.name] = entry
        assert isinstance(version.loaded, Computation)
        self.add_parts_of(version.loaded)
