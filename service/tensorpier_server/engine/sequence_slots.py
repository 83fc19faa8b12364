"""The room for sequences in a Python model's instances, which hold the state themselves."""

import asyncio
import heapq
import itertools
import math
import secrets
from collections import Counter

from tensorpier_server.registry.model import Model
from tensorpier_server.spec.jobs import SequenceSlot
from tensorpier_server.tenants.tenant import Tenant

_IDS_REMEMBERED = 65_536
_LARGEST_MADE_UP_ID = 2**31 - 1


class Slots:
    """One model's slots. A slot that comes free goes to the waiting tenant that holds fewest."""

    def __init__(self, model: Model) -> None:
        assert model.sequences is not None
        self._most = model.sequences.slots or math.inf
        self._taken = [0] * model.instance_count
        self._gaps: list[list[int]] = [[] for _ in self._taken]  # a heap of each instance's released positions
        self._held: Counter[Tenant] = Counter()
        self._waiting: dict[asyncio.Future[SequenceSlot], Tenant] = {}
        # Ids under which the model may still hold state, as it has not seen their end.
        self._id_owners: dict[str, Tenant] = {}

    def take(self, tenant: Tenant) -> SequenceSlot | None:
        """On the instance with fewest sequences."""
        if (taken := min(self._taken)) >= self._most:
            return None
        instance = self._taken.index(taken)
        position = heapq.heappop(gaps) if (gaps := self._gaps[instance]) else taken
        self._taken[instance] += 1
        self._held[tenant] += 1
        return SequenceSlot(instance, position)

    async def wait(self, tenant: Tenant) -> SequenceSlot:
        granted: asyncio.Future[SequenceSlot] = asyncio.get_running_loop().create_future()
        self._waiting[granted] = tenant
        try:
            return await granted
        except BaseException:
            if self._waiting.pop(granted, None) is None and not granted.cancelled():
                self.release(tenant, granted.result())
            raise

    def release(self, tenant: Tenant, slot: SequenceSlot) -> None:
        self._taken[slot.instance] -= 1
        heapq.heappush(self._gaps[slot.instance], slot.position)
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        if waiting := [each for each in self._waiting if not each.done()]:
            granted = min(waiting, key=lambda each: self._held[self._waiting[each]])
            free = self.take(self._waiting.pop(granted))
            assert free is not None
            granted.set_result(free)

    def private_id(self, tenant: Tenant, wanted: int | str) -> int | str:
        """The client's id, unless the model may hold another tenant's state under it."""
        if self._id_owners.get(str(wanted), tenant if len(self._id_owners) < _IDS_REMEMBERED else None) is not tenant:
            made_up = (1 + secrets.randbelow(_LARGEST_MADE_UP_ID) for _ in itertools.count())
            wanted = type(wanted)(next(each for each in made_up if str(each) not in self._id_owners))
        if len(self._id_owners) < _IDS_REMEMBERED:
            self._id_owners[str(wanted)] = tenant
        return wanted

    def release_id(self, own_id: int | str) -> None:
        self._id_owners.pop(str(own_id), None)
