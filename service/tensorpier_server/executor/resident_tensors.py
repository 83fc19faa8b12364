"""Tensors that stay on the server between calls: their owners, leases and devices."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakSet, WeakValueDictionary

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.running_time import running_time
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.executor.budget import EvictionPriority
from tensorpier_server.executor.resident import DeviceContext, LatestBackup, Resident
from tensorpier_server.executor.staging import in_turns
from tensorpier_server.ipc import strings
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES, Arena
from tensorpier_server.ipc.bindings import Backup, Drop
from tensorpier_server.spec.tensors import Tensors, size_of
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Caller, Tenant
from tensorpier_server.tenants.turns import next_turn

_KEPT_IN_A_TURN = 32
_MAX_RESIDENTS = 16_384  # of one tenant; each costs memory however small it is
_STRING_OVERHEAD_BYTES = sys.getsizeof(b"")
_EPOCH_LENGTH, _SECRET_LENGTH = 8, 32
_HOST_MEMORY_FOR_BACKUPS = 1 / 4  # of tensors on accelerators, which may have more memory than their host


class Origin(NamedTuple):
    """Where a run left results. If they are still in its worker, each is there under `kept_under` and its name."""

    device_context: DeviceContext
    kept_under: int | None = None
    backups: Mapping[Hashable, LatestBackup] = {}  # by key


class ResidentTensors:
    """Every tenant's resident tensors, by id. It places them on devices, and frees those whose lease has run out."""

    def __init__(self, arena: Arena, device_contexts: Sequence[DeviceContext], lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.device_contexts = device_contexts
        self._arena = arena
        self._frozen_seconds, self._swept_at = 0.0, running_time()
        self._epoch = secrets.token_hex(_EPOCH_LENGTH // 2)  # tells the ids of an earlier server from unknown ones
        self._owned: dict[Tenant, dict[str, Resident]] = {}
        self._unlisted: WeakSet[Resident] = WeakSet()  # those that no id finds
        self._backups: WeakValueDictionary[Hashable, LatestBackup] = WeakValueDictionary()  # by key
        self._rescues: set[asyncio.Task[None]] = set()
        accelerators = sum(context.device.is_accelerator for context in device_contexts)
        self.backup_room = int(host_memory() * _HOST_MEMORY_FOR_BACKUPS / max(accelerators, 1))  # of each
        for context in device_contexts:
            context.supervisor.on_death = partial(self._worker_died, context)
            context.supervisor.on_backup = self._backed_up

    def lease_time(self) -> float:
        """The clock of leases, which stands still while the server or a worker is frozen."""
        return running_time() - self._frozen_seconds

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
        context, kept_under, _ = origin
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
                self._take_over(resident, name, array, origin)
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
            self._take_over(resident, name, array, origin)
        self._unlisted.add(resident)
        return resident

    async def adopt(self, caller: Caller, unlisted: Resident, residency: Residency) -> str:
        """Gives an id to a value that a run has left in a worker."""
        kept_under, name = cast(tuple[int, str], unlisted.key)
        origin = Origin(unlisted.device_context)
        if unlisted.backup is not None:  # or else that worker has died since
            origin = Origin(unlisted.device_context, kept_under, {unlisted.key: unlisted.backup})
        array = unlisted.data()
        if origin.kept_under is not None:  # only one of the two may restore it, or drop it
            unlisted.on_worker, unlisted.backup = False, None
        try:
            return (await self.put(caller, {name: array}, residency, origin))[name]
        except BaseException:
            origin.device_context.supervisor.drop(Drop(unlisted.key))
            raise

    def find(self, owner: Tenant, tensor_id: str) -> Resident:
        """For a new request. One whose room somebody is waiting for is evicted instead."""
        resident = self._find(owner, tensor_id)
        if resident.closing:
            resident.free()
        if resident.freed or not resident.exists:
            raise resident.why_gone()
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

    def note_backup(self, context: DeviceContext, backup: Backup) -> LatestBackup:
        """As a run reports it. Later reports count only while something refers to the record that this returns."""
        if (latest := self._backups.get(backup.key)) is None:
            latest = self._backups[backup.key] = LatestBackup(context)
        latest.update(backup)
        return latest

    async def rescue(self, resident: Resident) -> None:
        """Moves its data out of a dead worker's arena, to where the next worker can read it."""
        if resident.stranded and (array := resident.array) is not None:
            copy = await self.copy_in(array)
            if resident.array is array:
                resident.array, resident.stranded = copy, False

    def _backed_up(self, backup: Backup) -> None:
        if (latest := self._backups.get(backup.key)) is not None:
            latest.update(backup)

    def _take_over(self, resident: Resident, name: str, meta_tensor: Array, origin: Origin) -> None:
        backup = origin.backups[key := (origin.kept_under, name)]
        resident.left_by_a_run(key, meta_tensor, backup)
        if backup.worker_is_dead:
            self._restore([resident])

    def _worker_died(self, context: DeviceContext) -> None:
        for key, backup in list(self._backups.items()):
            if backup.device_context is context:
                backup.worker_is_dead = True
                del self._backups[key]
        everyones = [*self._unlisted, *(resident for owned in self._owned.values() for resident in owned.values())]
        self._restore([resident for resident in everyones if resident.device_context is context])

    def _restore(self, residents: list[Resident]) -> None:
        async def rescue_all(stranded: list[Resident]) -> None:
            with contextlib.suppress(MemoryError, OSError):  # the rest can stay where they are
                for resident in stranded:
                    await asyncio.sleep(0)
                    await self.rescue(resident)

        for resident in residents:
            resident.worker_died()
        in_use_first = sorted((each for each in residents if each.stranded), key=lambda each: not each.users)
        self._rescues.add(task := asyncio.create_task(rescue_all(in_use_first)))
        task.add_done_callback(self._rescues.remove)

    def unpin(self, residents: Iterable[Resident]) -> None:
        """Each use of a tensor renews its lease."""
        for resident in residents:
            resident.expires_at = self.lease_time() + self.lease_seconds
            resident.unpin()

    def release(self, resident: Resident) -> None:
        """Ends one hold, which counts as a use."""
        resident.pin()
        resident.holders -= 1
        self.unpin([resident])

    def free(self, owner: Tenant, tensor_id: str) -> None:
        self.forget(self._find(owner, tensor_id))

    def renew(self, owner: Tenant, ids: Iterable[str]) -> list[str]:
        """Returns the ids that the owner does not have."""
        owned, now, gone = self._owned.get(owner, {}), self.lease_time(), []
        for tensor_id in ids:
            if tensor_id in owned:
                owned[tensor_id].expires_at = now + self.lease_seconds
            else:
                gone.append(tensor_id)
        return gone

    async def expire(self, worker_is_frozen: bool = False) -> None:
        """Free what has outlived its lease or its tenant."""
        before, self._swept_at = self._swept_at, running_time()
        self._frozen_seconds += (self._swept_at - before) * worker_is_frozen
        await collect(self._sweep(self.lease_time()))
        self._owned = {owner: owned for owner, owned in self._owned.items() if owned}
        self._arena.trim()

    def _sweep(self, now: float) -> Iterator[None]:
        for owner, owned in list(self._owned.items()):
            for resident in filter(None, map(owned.get, list(owned))):
                if owner.removed or (resident.expires_at < now and not resident.users and not resident.holders):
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
        if resident.exists:  # accepted requests still need it
            self._unlisted.add(resident)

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
