"""One resident tensor: where its data is, and the room that it and its prepacked forms take.

It belongs to one device. Its data is in the server (`array`), in that device's worker (`on_worker`), or in both. Of
what only the worker has, the server holds a backup, which it reads only once that worker has died.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.executor.budget import Allocation, Budget, EvictionPriority
from tensorpier_server.executor.supervisor import Supervisor
from tensorpier_server.ipc.arena import discard_once_freed, mapping_of
from tensorpier_server.ipc.bindings import Backup, Drop, lost_with_the_worker
from tensorpier_server.ipc.tensors import PackedTensor
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.tensors import meta_tensor
from tensorpier_server.tenants.tenant import Caller

_RANKS = {Residency.FIRST_VICTIM: EvictionPriority.FIRST_VICTIM, Residency.LAST_VICTIM: EvictionPriority.LAST_VICTIM}

keys = itertools.count()


class DeviceContext(NamedTuple):
    """A device, with its memory budget and the supervisor of its worker."""

    number: int
    device: Device
    budget: Budget
    supervisor: Supervisor


@dataclass(eq=False)
class LatestBackup:
    """What a worker last reported of one tensor's backup."""

    device_context: DeviceContext
    version: int = -1
    array: Array | None = None
    worker_is_dead: bool = False

    def update(self, backup: Backup) -> None:
        """Reports come over three sockets, and so in any order."""
        if (backup.version, backup.data is not None) > (self.version, self.array is not None):
            assert not isinstance(backup.data, PackedTensor)
            self.version, self.array = backup.version, backup.data


class Writer(Protocol):
    """A job that changes a tensor in place."""

    closed: bool  # its request has failed or been cancelled


class Resident(Allocation):
    """A tensor that stays on the server. Its record outlasts an eviction or a loss, so that its owner learns which."""

    def __init__(
        self,
        context: DeviceContext,
        maker: Caller,
        tensor_id: str,
        size: int,
        residency: Residency,
        listed: bool = True,
    ) -> None:
        """A `listed` one has an id, and its size has been taken from its owner's quota."""
        super().__init__(context.budget, size, _RANKS.get(residency, EvictionPriority.PINNED))
        self.device_context = context
        self.owner, self.client = maker
        self.id = tensor_id
        self.key: Hashable = next(keys)
        self.residency = residency
        self.array: Array | None = None
        self.meta_tensor: Array | None = None  # while its values must be asked of the worker
        self.backup: LatestBackup | None = None
        self.stranded = False  # `array` lies in a dead worker's arena
        self.writers: set[Writer] = set()  # that the worker has been sent, and has not answered
        # Those that were writing to `array` when the worker died. Only they may have it, and their reruns mend it.
        self.torn_by: set[Writer] = set()
        self.holders = 0
        self.on_worker = False
        policy = self.owner.policy
        self.spares_models = self.rank is EvictionPriority.PINNED and policy.memory is None and not policy.admin
        self.expires_at = math.inf
        self.freed = False
        self._lost = False
        self.listed = self._counted = listed
        self._forms: _Forms | None = None

    @property
    def exists(self) -> bool:
        return self.array is not None or self.meta_tensor is not None

    def data(self) -> Array:
        """Its values, or its meta tensor if only a worker has them."""
        array = self.array if self.meta_tensor is None else self.meta_tensor
        if array is None:
            raise self.why_gone()
        return array

    def left_by_a_run(self, key: Hashable, meta_tensor: Array, backup: LatestBackup) -> None:
        """It becomes a result that a run has left in the worker."""
        self.key, self.meta_tensor, self.backup, self.on_worker = key, meta_tensor, backup, True

    def why_gone(self) -> OdlaError:
        if self._lost:
            return lost_with_the_worker(f"tensor {self.id}")
        return Cause.EVICTED.error(f"tensor {self.id} was evicted to make room on the device; put it again")

    def evict(self) -> None:
        self.array = self.meta_tensor = None
        self.torn_by.clear()
        self._leave_worker()
        self.budget.leave(self)
        if self._counted:
            self._counted = False
            self.owner.return_memory(self.size)

    def lose(self) -> None:
        self._lost = True
        self.evict()

    def free(self) -> None:
        """Its memory stays counted until the requests that pin or hold it are over."""
        self.freed = True
        if not self.users and not self.holders:
            self.evict()

    def unpin(self) -> None:
        super().unpin()
        if self.freed:
            self.free()

    def used_by_worker(self, prepacked_bytes: int, backup: LatestBackup | None) -> None:
        """There is a `backup` if the run has changed it."""
        self.on_worker = True
        if not self.exists:  # freed while a run that its caller had left was still going
            self.evict()
            return
        if backup is not None:
            self.backup, self.stranded = backup, False
            if self.array is not None:
                self.meta_tensor, self.array = meta_tensor(self.array.shape, self.array.dtype), None
        self._count_forms(prepacked_bytes)

    def move(self, context: DeviceContext, array: Array) -> None:
        """It has entered that device's budget already, and nothing else is using it."""
        self._leave_worker()
        self.budget.leave(self)
        self.device_context, self.budget, self.key = context, context.budget, next(keys)
        self.array, self.meta_tensor, self.stranded = array, None, self.stranded and array is self.array

    def worker_died(self) -> None:
        self.on_worker = False
        self._count_forms(0)
        backup, writers, self.backup, self.writers = self.backup, self.writers, None, set()
        if self.array is not None or self.meta_tensor is None:
            return
        if backup is None or backup.array is None:
            self.lose()
            return
        self.array, self.stranded = backup.array, mapping_of(backup.array) is not None
        discard_once_freed(self.array)
        backup.array = None
        if self.stranded and not self.device_context.device.is_accelerator:  # the backup is what runs write to
            self.torn_by |= writers
        if any(writer.closed for writer in self.torn_by):
            self.lose()
        elif not self.torn_by:
            self.meta_tensor = None

    def drop_forms(self) -> None:
        self._count_forms(0)
        self.device_context.supervisor.drop(Drop(self.key, only_prepacked=True))

    def _leave_worker(self) -> None:
        self.backup = None
        self._count_forms(0)
        if self.on_worker:
            self.on_worker = False
            self.device_context.supervisor.drop(Drop(self.key))

    def _count_forms(self, size: int) -> None:
        if self._forms is not None:
            self.device_context.budget.leave(self._forms)
            self.owner.return_memory(self._forms.size)
            self.owner.caches.pop(self, None)
            self._forms = None
        if not size:
            return
        forms = _Forms(self, size)
        if size > self.owner.memory_left or not self.device_context.budget.enter_if_free(forms):
            self.drop_forms()
            return
        self.owner.take_memory("a cache", size)
        self._forms, self.owner.caches[self] = forms, self.drop_forms


class _Forms(Allocation):
    """The memory of a resident tensor's prepacked forms, which is evicted before anything else."""

    def __init__(self, source: Resident, size: int) -> None:
        super().__init__(source.device_context.budget, size, EvictionPriority.FIRST_VICTIM)
        self._source = source

    def evict(self) -> None:
        self._source.drop_forms()
