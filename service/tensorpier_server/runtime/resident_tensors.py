"""Tensors that stay on the server between calls: their owners, leases and place in the device's memory."""

import asyncio
import math
import secrets
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.memory.budget import Budget, Occupant, Rank
from tensorpier_server.runtime.resident_memory import ResidentFile
from tensorpier_server.targets import Tensors, size_of
from tensorpier_server.tenants.tenant import Tenant

_MAX_RESIDENTS = 16_384  # of one tenant; each costs memory however small it is
_COPIED_ON_LOOP_BYTES = 1024 * 1024
_STRING_OVERHEAD_BYTES = sys.getsizeof(b"")
_RANKS = {Residency.FIRST_VICTIM: Rank.FIRST_VICTIM, Residency.LAST_VICTIM: Rank.LAST_VICTIM}
_EPOCH_LENGTH, _SECRET_LENGTH = 8, 32

# Each input's name, and its data or the id of a resident tensor.
Given: TypeAlias = Sequence[tuple[str, Array | str]]


class Resident(Occupant):
    """`array` is None once it is evicted. The record stays until its lease ends, to say so."""

    def __init__(self, budget: Budget, owner: Tenant, tensor_id: str, size: int, residency: Residency) -> None:
        super().__init__(budget, size, _RANKS.get(residency, Rank.PINNED))
        self.owner = owner
        self.id = tensor_id
        self.residency = residency
        self.array: Array | None = None
        self.spares_models = self.rank is Rank.PINNED and owner.rights.memory is None and not owner.rights.admin
        self.expires_at = math.inf
        self.freed = False
        self._counted = True

    def evict(self) -> None:
        self.array = None
        self.budget.leave(self)
        if self._counted:
            self._counted = False
            self.owner.return_memory(self.size)

    def free(self) -> None:
        """It counts until the requests that hold it are over."""
        self.freed = True
        if not self.users:
            self.evict()

    def let_go(self) -> None:
        super().let_go()
        if self.freed:
            self.free()


class ResidentTensors:
    def __init__(self, file: ResidentFile, budget: Budget, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._file = file
        self._budget = budget
        self._epoch = secrets.token_hex(_EPOCH_LENGTH // 2)  # tells the ids of an earlier server from unknown ones
        self._owned: dict[Tenant, dict[str, Resident]] = {}

    def count(self, owner: Tenant) -> int:
        return sum(resident.array is not None for resident in self._owned.get(owner, {}).values())

    async def put(self, owner: Tenant, tensors: Tensors, residency: Residency) -> dict[str, str]:
        """Keep all of them, or none. Returns their ids."""
        sizes = [_size(array) for array in tensors.values()]
        self._budget.check_fits("keeping this needs", sum(sizes))
        owned = self._owned.setdefault(owner, {})
        if len(owned) + len(sizes) > _MAX_RESIDENTS:
            raise Cause.OVER_QUOTA.error(f"tenant {owner.name!r} is at the limit of {_MAX_RESIDENTS} resident tensors")
        owner.take_memory("keeping this", sum(sizes))
        residents = [Resident(self._budget, owner, self._new_id(), size, residency) for size in sizes]
        for resident in residents:
            resident.hold()
            owned[resident.id] = resident
        try:
            for resident, array in zip(residents, tensors.values(), strict=True):
                # One of several victims could end up waiting for the room of another.
                wait = len(residents) == 1 or resident.rank is Rank.PINNED
                await self._budget.enter(resident, min(resident.rank, Rank.LAST_VICTIM), wait)
                resident.array = await self._copy_in(array)
        except BaseException:
            for resident in residents:
                self.forget(resident)
            raise
        finally:
            self.let_go(residents)
        return {name: resident.id for name, resident in zip(tensors, residents, strict=True)}

    def hold(self, owner: Tenant, tensor_id: str) -> tuple[Resident, Array]:
        """The caller must `let_go` of it."""
        resident = self._find(owner, tensor_id)
        if resident.closing:
            resident.free()
        if resident.array is None or resident.freed:
            raise Cause.EVICTED.error(f"tensor {tensor_id} was evicted to make room on the device; put it again")
        resident.hold()
        return resident, resident.array

    def let_go(self, residents: Iterable[Resident]) -> None:
        """A use renews a lease."""
        for resident in residents:
            resident.expires_at = time.monotonic() + self.lease_seconds
            resident.let_go()

    def free(self, owner: Tenant, tensor_id: str) -> None:
        self.forget(self._find(owner, tensor_id))

    def renew(self, owner: Tenant, ids: Iterable[str]) -> list[str]:
        """Returns the ids that the owner does not have."""
        owned, now, gone = self._owned.get(owner, {}), time.monotonic(), []
        for tensor_id in ids:
            if tensor_id in owned:
                owned[tensor_id].expires_at = now + self.lease_seconds
            else:
                gone.append(tensor_id)
        return gone

    def expire(self) -> None:
        """Free what has outlived its lease or its tenant."""
        now = time.monotonic()
        for owner, owned in list(self._owned.items()):
            for resident in list(owned.values()):
                if owner.removed or (resident.expires_at < now and not resident.users):
                    self.forget(resident)
            if not owned:
                del self._owned[owner]
        self._file.trim()

    def _find(self, owner: Tenant, tensor_id: str) -> Resident:
        resident = self._owned.get(owner, {}).get(tensor_id)
        if resident is not None:
            return resident
        epoch, _, secret = tensor_id.partition("-")
        if (len(epoch), len(secret)) == (_EPOCH_LENGTH, _SECRET_LENGTH) and epoch != self._epoch:
            raise Cause.STALE_HANDLE.error(f"tensor {quoted(tensor_id)} is from before the server restarted")
        raise Cause.NOT_FOUND.error(f"unknown tensor {quoted(tensor_id)}; it may have been freed, or its lease run out")

    def forget(self, resident: Resident) -> None:
        self._owned.get(resident.owner, {}).pop(resident.id, None)
        resident.free()

    def _new_id(self) -> str:
        return f"{self._epoch}-{secrets.token_hex(_SECRET_LENGTH // 2)}"

    async def _copy_in(self, array: Array) -> Array:
        if array.nbytes < _COPIED_ON_LOOP_BYTES:
            return self._file.copy_in(array)
        return await asyncio.to_thread(self._file.copy_in, array)


class HeldInputs:
    """A request's inputs, with the resident ones looked up and held for the length of a `with`."""

    __slots__ = ("_residents", "_store", "inputs", "resident_bytes")

    def __init__(self, store: ResidentTensors, owner: Tenant, given: Given) -> None:
        self.inputs: list[tuple[str, Array]] = []
        self.resident_bytes = 0
        self._store = store
        self._residents: list[Resident] = []
        try:
            for name, data in given:
                if isinstance(data, str):
                    resident, data = store.hold(owner, data)
                    self._residents.append(resident)
                    self.resident_bytes += resident.size
                self.inputs.append((name, data))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._residents:
            self._store.let_go(self._residents)

    def were_read(self) -> None:
        for resident in self._residents:
            if resident.residency is Residency.NOT_KEPT:
                self._store.forget(resident)


def _size(array: Array) -> int:
    return size_of({"": array}) + array.size * _STRING_OVERHEAD_BYTES * array.dtype.hasobject
