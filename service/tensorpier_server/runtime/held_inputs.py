"""A request's inputs, with the resident ones looked up and held for the length of a `with`."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Self, TypeAlias

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.runtime.resident import Home, Resident
from tensorpier_server.runtime.resident_tensors import ResidentTensors
from tensorpier_server.runtime.ties import Ties
from tensorpier_server.targets import Device, Job
from tensorpier_server.tenants.tenant import Tenant

# Each input's name, and its data or the id of a resident tensor.
Given: TypeAlias = Sequence[tuple[str, Array | str]]


class HeldInputs:
    __slots__ = ("_home", "_modified", "_residents", "_store", "inputs", "resident_bytes")

    def __init__(self, store: ResidentTensors, owner: Tenant, given: Given) -> None:
        self.inputs: list[tuple[str, Array]] = []
        self.resident_bytes = 0
        self._store = store
        self._residents: dict[int, Resident] = {}  # by position
        self._modified: Sequence[Resident] = ()
        self._home: Home | None = None
        try:
            for position, (name, data) in enumerate(given):
                if isinstance(data, str):
                    self._residents[position], data = store.hold(owner, data)
                    self.resident_bytes += self._residents[position].size
                self.inputs.append((name, data))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._residents:
            self._store.let_go(self._residents.values())

    def choose_home(self, uses_in_place: Callable[[Device], bool], modified: Container[int] = ()) -> list[int]:
        """The device that holds the tensors which the job changes, or else the most of its inputs.

        Returns the positions of those whose data must first be fetched from a worker.
        """
        if not self._residents:
            return []
        residents = list(self._residents.values())
        self._modified = [resident for position, resident in self._residents.items() if position in modified]
        if any(residents.count(resident) > 1 for resident in self._modified):
            raise Cause.BAD_REQUEST.error("a tensor that the op changes cannot also be another of its inputs")
        weights: Counter[Home] = Counter()
        for resident in self._modified or residents:
            home = resident.home
            if uses_in_place(home.device) and (self._modified or not home.supervisor.outage):
                weights[home] += resident.size
        if self._modified and len(weights) > 1:
            raise Cause.BAD_REQUEST.error("the tensors that the op changes lie on different devices; put them together")
        if weights:
            self._home = max(weights, key=weights.__getitem__)
            self._home.supervisor.require_hope()
        return [
            position
            for position, resident in self._residents.items()
            if resident.array is None and resident.home is not self._home
        ]

    def resident_at(self, position: int) -> Resident:
        return self._residents[position]

    def replace(self, position: int, array: Array) -> None:
        self.inputs[position] = self.inputs[position][0], array

    def ties_for(self, job: Job, keep: bool) -> Ties | None:
        """`keep` lets results stay in the worker that makes them."""
        if self._home is None and not keep:
            return None
        at_home = {id(self.inputs[at][1]): each for at, each in self._residents.items() if each.home is self._home}
        by_name = {name: at_home[id(array)] for name, array in job.inputs.items() if id(array) in at_home}
        job.by_rows = False
        return Ties(self._store.homes, self._home, by_name, self._modified, keep)

    def were_read(self) -> None:
        for resident in self._residents.values():
            if resident.residency is Residency.NOT_KEPT:
                self._store.forget(resident)
