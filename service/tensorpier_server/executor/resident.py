"""One resident tensor: where its data is, and the room that it and its prepacked forms take.

It belongs to one device. Its data is in the server (`array`), in that device's worker (`on_worker`), or in both.
"""

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.executor.budget import Allocation, Budget, EvictionPriority
from tensorpier_server.executor.supervisor import Supervisor
from tensorpier_server.ipc.bindings import Drop, lost_with_the_worker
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
        self.meta_tensor: Array | None = None  # while only the worker has the data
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
        array = self.meta_tensor if self.array is None else self.array
        if array is None:
            raise self.why_gone()
        return array

    def why_gone(self) -> OdlaError:
        if self._lost:
            return lost_with_the_worker(f"tensor {self.id}")
        return Cause.EVICTED.error(f"tensor {self.id} was evicted to make room on the device; put it again")

    def evict(self) -> None:
        self.array = self.meta_tensor = None
        self._leave_worker()
        self.budget.leave(self)
        if self._counted:
            self._counted = False
            self.owner.return_memory(self.size)

    def free(self) -> None:
        """Its memory stays counted until the requests that have pinned it are over."""
        self.freed = True
        if not self.users:
            self.evict()

    def unpin(self) -> None:
        super().unpin()
        if self.freed:
            self.free()

    def used_by_worker(self, modified: bool, prepacked_bytes: int) -> None:
        self.on_worker = True
        if not self.exists:  # freed while a run that its caller had left was still going
            self.evict()
            return
        if modified and self.array is not None:
            self.meta_tensor, self.array = meta_tensor(self.array.shape, self.array.dtype), None
        self._count_forms(prepacked_bytes)

    def move(self, context: DeviceContext, array: Array) -> None:
        """It has entered that device's budget already, and nothing else is using it."""
        self._leave_worker()
        self.budget.leave(self)
        self.device_context, self.budget, self.key = context, context.budget, next(keys)
        self.array, self.meta_tensor = array, None

    def worker_died(self) -> None:
        self.on_worker = False
        self._count_forms(0)
        if self.meta_tensor is not None:
            self._lost = True
            self.evict()

    def drop_forms(self) -> None:
        self._count_forms(0)
        self.device_context.supervisor.drop(Drop(self.key, only_prepacked=True))

    def _leave_worker(self) -> None:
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
