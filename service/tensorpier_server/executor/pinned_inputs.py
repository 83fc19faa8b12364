"""A request's inputs, with the resident ones looked up and pinned for the length of a `with`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from typing import Self, TypeAlias, TypeGuard

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.executor.budget import EvictionPriority
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.staging import measured
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job
from tensorpier_server.tenants.tenant import Tenant

# Each input's name, and its data or the id of a resident tensor.
Inputs: TypeAlias = Sequence[tuple[str, Array | str]]
# Or the tensor itself, which a request holds or has made.
Value: TypeAlias = Array | str | Resident
# Copies a tensor, of which it is given the meta tensor, from the worker that alone has it.
Fetch: TypeAlias = Callable[[Resident, Array], Awaitable[Array]]

# While a device has less than this part of its memory left, results that are to be kept are made on the emptiest.
_NEARLY_FULL = 0.1


def all_inline(given: Inputs) -> TypeGuard[Sequence[tuple[str, Array]]]:
    for _, data in given:  # noqa: SIM110, as a generator costs a small request more than this loop
        if isinstance(data, str):
            return False
    return True


class PinnedInputs:
    """A request's inputs as arrays. The resident ones cannot be evicted until the `with` block ends."""

    __slots__ = ("_device_context", "_modified", "_residents", "_store", "_taken", "inputs", "resident_bytes")

    def __init__(self, store: ResidentTensors, owner: Tenant, given: Iterable[tuple[str, Value]]) -> None:
        self.inputs: list[tuple[str, Array]] = []
        self.resident_bytes = 0
        self._store = store
        self._residents: dict[int, Resident] = {}  # by position
        self._taken: list[Resident] = []
        self._modified: Sequence[Resident] = ()
        self._device_context: DeviceContext | None = None
        try:
            for position, (name, data) in enumerate(given):
                if isinstance(data, str):
                    data = store.find(owner, data)
                if isinstance(data, Resident):
                    if data.listed:
                        data.pin()
                        self._taken.append(data)
                    self._residents[position] = data
                    self.resident_bytes += data.size
                    data = data.data()
                self.inputs.append((name, data))
        except BaseException:
            self.__exit__()
            raise

    @property
    def any_resident(self) -> bool:
        return bool(self._residents)

    async def measure_strings(self) -> None:
        self.inputs = list(await measured(self.inputs))

    def lend(self) -> dict[str, Value]:
        """The inputs for a computation's steps. Evictable ones are unpinned, as a step's model may need their room."""
        self._store.unpin(each for each in self._taken if each.rank is not EvictionPriority.PINNED)
        self._taken = [each for each in self._taken if each.rank is EvictionPriority.PINNED]
        return {name: self._residents.get(position, array) for position, (name, array) in enumerate(self.inputs)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._taken:
            self._store.unpin(self._taken)

    async def gather(self, uses_in_place: Callable[[Device], bool], modified: Container[int], fetch: Fetch) -> None:
        """Chooses the job's device, and brings within its reach the tensors that are on another."""
        residents = list(self._residents.values())
        self._modified = [resident for position, resident in self._residents.items() if position in modified]
        if any(residents.count(resident) > 1 for resident in self._modified):
            raise Cause.BAD_REQUEST.error("a tensor that the op changes cannot also be another of its inputs")
        self._device_context = context = self._choose_device(uses_in_place)
        for position, resident in self._residents.items():
            if resident.device_context is context:
                await self._store.rescue(resident)
                continue
            (name, array), last_use = self.inputs[position], resident.last_use
            array = resident.data() if resident.meta_tensor is None else await fetch(resident, array)
            if context is not None and resident in self._modified:
                array = await self._store.move(resident, array, context, last_use)
            self.inputs[position] = name, array

    def bindings_for(self, job: Job, keep: Keep, returned: frozenset[str] = frozenset()) -> TensorBindings | None:
        context, device_contexts = self._device_context, self._store.device_contexts
        if context is None and not keep:
            return None
        local = {id(self.inputs[at][1]): each for at, each in self._residents.items() if each.device_context is context}
        by_name = {name: local[id(array)] for name, array in job.inputs.items() if id(array) in local}
        if context is None and any(
            each.budget.room < max(job.size, each.budget.capacity * _NEARLY_FULL) for each in device_contexts
        ):
            context = max(device_contexts, key=lambda each: (not each.supervisor.outage, each.budget.room))
        job.by_rows = False
        return TensorBindings(self._store, context, by_name, self._modified, keep, returned)

    def were_read(self) -> None:
        for resident in self._taken:
            if resident.residency is Residency.NOT_KEPT:
                self._store.forget(resident)

    def _choose_device(self, uses_in_place: Callable[[Device], bool]) -> DeviceContext | None:
        """The device with most room for the tensors that the job changes, or else with most of its inputs."""
        weights: Counter[DeviceContext] = Counter()
        for resident in self._modified or self._residents.values():
            if uses_in_place(resident.device_context.device) and not resident.device_context.supervisor.outage:
                weights[resident.device_context] += resident.size
        if not self._modified:
            return max(weights, key=weights.__getitem__, default=None)
        candidates = weights or [context for context in self._store.device_contexts if not context.supervisor.outage]
        return max(candidates, key=lambda context: weights[context] + context.budget.room)
