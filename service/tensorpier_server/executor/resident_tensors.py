"""Tensors that stay on the server between calls: their owners, leases and devices."""

import asyncio
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakSet

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.executor.budget import EvictionPriority
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.executor.staging import in_turns
from tensorpier_server.ipc import strings
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES, Arena
from tensorpier_server.spec.tensors import Tensors, size_of
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Caller, Tenant
from tensorpier_server.tenants.turns import next_turn

_KEPT_IN_A_TURN = 32
_MAX_RESIDENTS = 16_384  # of one tenant; each costs memory however small it is
_STRING_OVERHEAD_BYTES = sys.getsizeof(b"")
_EPOCH_LENGTH, _SECRET_LENGTH = 8, 32


class Origin(NamedTuple):
    """Where a run left results. If they are still in its worker, each is there under `kept_under` and its name."""

    device_context: DeviceContext
    kept_under: int | None = None


class ResidentTensors:
    """Every tenant's resident tensors, by id. It places them on devices, and frees those whose lease has run out."""

    def __init__(self, arena: Arena, device_contexts: Sequence[DeviceContext], lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.device_contexts = device_contexts
        self._arena = arena
        self._epoch = secrets.token_hex(_EPOCH_LENGTH // 2)  # tells the ids of an earlier server from unknown ones
        self._owned: dict[Tenant, dict[str, Resident]] = {}
        self._unlisted: WeakSet[Resident] = WeakSet()
        for context in device_contexts:
            context.supervisor.on_death = partial(self._worker_died, context)

    def stage(self, size: int, to_keep: bool) -> Array:
        return self._arena.stage(size, to_keep)

    def count(self, owner: Tenant) -> int:
        return sum(resident.exists for resident in self._owned.get(owner, {}).values())

    async def put(
        self, caller: Caller, tensors: Tensors, residency: Residency, origin: Origin | None = None
    ) -> dict[str, str]:
        """Keep all of them, on one device, or none. Returns their ids."""
        owner, sizes = caller.tenant, [resident_size(array) for array in tensors.values()]
        if origin is None or (origin.kept_under is None and origin.device_context.budget.room < sum(sizes)):
            origin = Origin(self._device_for(caller, sum(sizes)))
        context, kept_under = origin
        context.budget.check_fits("keeping this needs", sum(sizes))
        owned = self._owned.setdefault(owner, {})
        if len(owned) + len(sizes) > _MAX_RESIDENTS:
            raise Cause.OVER_QUOTA.error(f"tenant {owner.name!r} is at the limit of {_MAX_RESIDENTS} resident tensors")
        owner.take_memory("keeping this", sum(sizes))
        residents = [Resident(context, caller, self.new_id(), size, residency) for size in sizes]
        for resident, (name, array) in zip(residents, tensors.items(), strict=True):
            resident.pin()
            owned[resident.id] = resident
            if kept_under is not None:
                resident.key, resident.meta_tensor, resident.on_worker = (kept_under, name), array, True
        try:
            for count, (resident, array) in enumerate(zip(residents, tensors.values(), strict=True), 1):
                if not count % _KEPT_IN_A_TURN:
                    await next_turn()
                # One of several victims could end up waiting for the room of another.
                wait = len(residents) == 1 or resident.rank is EvictionPriority.PINNED
                await context.budget.enter(resident, min(resident.rank, EvictionPriority.LAST_VICTIM), wait)
                if kept_under is None:
                    resident.array = await self.copy_in(array)
                elif not resident.exists:
                    raise resident.why_gone()
        except BaseException:
            for resident in residents:
                self.forget(resident)
            raise
        finally:
            self.unpin(residents)
        return {name: resident.id for name, resident in zip(tensors, residents, strict=True)}

    def unlisted(self, caller: Caller, name: str, array: Array, origin: Origin) -> Resident:
        """A computation's value. It has no id and no lease, and whoever asks for it counts its size and evicts it."""
        resident = Resident(origin.device_context, caller, repr(name), array.nbytes, Residency.PERSISTENT, listed=False)
        if origin.kept_under is None:
            resident.array = array
        else:
            resident.key, resident.meta_tensor, resident.on_worker = (origin.kept_under, name), array, True
        self._unlisted.add(resident)
        return resident

    async def adopt(self, caller: Caller, unlisted: Resident, residency: Residency) -> str:
        """Gives an id to a value that a run has left in a worker."""
        kept_under, name = cast(tuple[int, str], unlisted.key)
        ids = await self.put(caller, {name: unlisted.data()}, residency, Origin(unlisted.device_context, kept_under))
        unlisted.on_worker = False  # so that its eviction leaves the data there
        return ids[name]

    def pin(self, owner: Tenant, tensor_id: str) -> Resident:
        """The caller must `unpin` it."""
        resident = self._find(owner, tensor_id)
        if resident.closing:
            resident.free()
        if resident.freed or not resident.exists:
            raise resident.why_gone()
        resident.pin()
        return resident

    async def move(self, resident: Resident, array: Array, context: DeviceContext, last_use: int) -> Array:
        """Moves a pinned tensor to another device. `array` is its data as of `last_use`. Returns the copy kept."""
        if array is not resident.array:
            array = await self.copy_in(array)
        if resident.users > 1 or resident.last_use != last_use or not resident.exists:
            raise Cause.UNAVAILABLE.error(f"tensor {resident.id} must move to another device, but it is in use")
        await context.budget.enter(resident, min(resident.rank, EvictionPriority.LAST_VICTIM), wait=False)
        resident.move(context, array)
        return array

    def _worker_died(self, context: DeviceContext) -> None:
        for residents in (list(self._unlisted), *(owned.values() for owned in self._owned.values())):
            for resident in residents:
                if resident.device_context is context:
                    resident.worker_died()

    def unpin(self, residents: Iterable[Resident]) -> None:
        """Each use of a tensor renews its lease."""
        for resident in residents:
            resident.expires_at = time.monotonic() + self.lease_seconds
            resident.unpin()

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

    async def expire(self) -> None:
        """Free what has outlived its lease or its tenant."""
        await collect(self._sweep(time.monotonic()))
        self._owned = {owner: owned for owner, owned in self._owned.items() if owned}
        self._arena.trim()

    def _sweep(self, now: float) -> Iterator[None]:
        for owner, owned in list(self._owned.items()):
            for resident in filter(None, map(owned.get, list(owned))):
                if owner.removed or (resident.expires_at < now and not resident.users):
                    self.forget(resident)
                yield None

    def _find(self, owner: Tenant, tensor_id: str) -> Resident:
        resident = self._owned.get(owner, {}).get(tensor_id)
        if resident is None:
            raise self.unknown("tensor", tensor_id)
        return resident

    def unknown(self, kind: str, handle: str) -> OdlaError:
        epoch, _, secret = handle.removeprefix(f"{kind}-").partition("-")
        if (len(epoch), len(secret)) == (_EPOCH_LENGTH, _SECRET_LENGTH) and epoch != self._epoch:
            return Cause.STALE_HANDLE.error(f"{kind} {quoted(handle)} is from before the server restarted")
        return Cause.NOT_FOUND.error(f"unknown {kind} {quoted(handle)}; it may have been freed, or its lease run out")

    def forget(self, resident: Resident) -> None:
        self._owned.get(resident.owner, {}).pop(resident.id, None)
        resident.free()

    def _device_for(self, caller: Caller, size: int) -> DeviceContext:
        """A client's tensors stay together while there is room, as a run needs them on one device."""
        if len(self.device_contexts) == 1:
            return self.device_contexts[0]
        newest_first = reversed(self._owned.get(caller.tenant, {}).values())
        usual = next((each.device_context for each in newest_first if each.client == caller.client), None)

        def merit(context: DeviceContext) -> tuple[bool, bool, int, int]:
            budget = context.budget
            return not context.supervisor.outage, size <= budget.room and context is usual, budget.room, budget.free

        return max(self.device_contexts, key=merit)

    def new_id(self) -> str:
        return f"{self._epoch}-{secrets.token_hex(_SECRET_LENGTH // 2)}"

    async def copy_in(self, array: Array) -> Array:
        if array.dtype.hasobject:
            return await in_turns(strings.join([array]))
        if array.nbytes < COPIED_ON_LOOP_BYTES:
            return self._arena.keep(array)
        return await asyncio.to_thread(self._arena.keep, array)


def resident_size(array: Array) -> int:
    return size_of({"": array}) + array.size * _STRING_OVERHEAD_BYTES * array.dtype.hasobject
