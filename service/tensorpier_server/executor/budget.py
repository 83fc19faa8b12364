"""The memory budget of each device (`device_memory`): what is counted against it, and what is evicted to make room."""

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum

from tensorpier.protocol.errors import Cause

# How long a new allocation waits for busy ones before they are closed to new requests, and asked to make way.
TURN_SECONDS = 1.0
_uses = itertools.count()


class EvictionPriority(IntEnum):
    """The order of eviction, lowest first. PINNED allocations are never evicted."""

    FIRST_VICTIM = 0
    MODEL = 1
    LAST_VICTIM = 2
    PINNED = 3


class Allocation(ABC):
    """A model, resident tensor or cache that counts against a budget. It is never evicted while a request pins it."""

    spares_models = False  # it is refused if the largest model could then no longer load
    # Accepted requests that will need it, but may be waiting for a model's room; or sequences whose state is in it.
    holders = 0

    def __init__(self, budget: "Budget | Budgets", size: int, rank: EvictionPriority) -> None:
        self.budget = budget
        self.size = size
        self.rank = rank
        self.users = 0
        self.last_use = next(_uses)
        self.closing = False  # someone waits for its room, so new requests should not pin it

    @abstractmethod
    def evict(self) -> None:
        """Frees the memory, and leaves the budget."""

    def make_way(self) -> None:  # noqa: B027
        """It has just been closed. If it can leave before its requests are over, it begins to."""

    def pin(self) -> None:
        if not self.users:
            self.last_use = next(_uses)
        self.users += 1

    def unpin(self) -> None:
        self.users -= 1
        self.last_use = next(_uses)
        if not self.users:
            self.budget.changed.set()


class Budget:
    """Accounts for one device's memory, and evicts idle allocations, by priority and then least recently used.

    If only busy allocations could make room, a new one waits. After a while it closes them to new requests, so that
    they drain or make way.
    """

    def __init__(self, capacity: int, sibling: "Budget | None" = None) -> None:
        """`sibling` is the budget of another device with the same models.

        The two share their wake-ups and model sizes.
        """
        self.capacity = capacity
        self.used = 0
        self.evictions = 0
        self.changed: asyncio.Event = sibling.changed if sibling else asyncio.Event()
        # The sizes of the served models, loaded or not, for `spares_models`.
        self.model_sizes: dict[object, int] = sibling.model_sizes if sibling else {}
        self._pinned = 0
        self._allocations: set[Allocation] = set()
        self._evictable: set[Allocation] = set()
        self._waiting_line = asyncio.Lock()
        self._reopened: asyncio.Event = sibling._reopened if sibling else asyncio.Event()

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def room(self) -> int:
        """The bytes that are free, or could be freed by eviction."""
        return self.capacity - self._pinned

    def check_fits(self, what: str, size: int) -> None:
        if size > self.capacity:
            raise Cause.TOO_LARGE.error(f"{what} {size} bytes, and the device has {self.capacity} (device_memory)")

    def enter_if_free(self, newcomer: Allocation) -> bool:
        """Adds the allocation if that needs no eviction, and says whether it did."""
        if fits := newcomer.size <= self.free:
            self.add(newcomer)
        return fits

    async def enter(
        self, newcomer: Allocation, displacing: EvictionPriority = EvictionPriority.LAST_VICTIM, wait: bool = True
    ) -> None:
        """Adds the allocation, evicting idle ones of priority `displacing` or lower, and waiting for busy ones if need
        be.
        """
        if self._try_enter(newcomer, displacing):
            return
        if not wait:
            raise self._full(newcomer)
        async with self._waiting_line:
            closed: list[Allocation] = []
            close_at = asyncio.get_running_loop().time() + TURN_SECONDS
            try:
                while not self._try_enter(newcomer, displacing):
                    too_soon = asyncio.get_running_loop().time() < close_at
                    if not too_soon:
                        closed += self._close_next_for(newcomer, displacing)
                    self.changed.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout_at(close_at if too_soon else None):
                            await self.changed.wait()
            finally:
                for allocation in closed:
                    allocation.closing = False
                self._reopened.set()
                self._reopened.clear()

    async def wait_while_closing(self, allocation: Allocation) -> None:
        while allocation.closing:
            await self._reopened.wait()

    def add(self, allocation: Allocation) -> None:
        """Counts the allocation, whether or not there is room."""
        if allocation in self._allocations:
            return
        self._allocations.add(allocation)
        self.used += allocation.size
        if allocation.rank is EvictionPriority.PINNED:
            self._pinned += allocation.size
        else:
            self._evictable.add(allocation)

    def leave(self, allocation: Allocation) -> None:
        if allocation in self._allocations:
            self._allocations.remove(allocation)
            self._evictable.discard(allocation)
            self.used -= allocation.size
            self._pinned -= allocation.size * (allocation.rank is EvictionPriority.PINNED)
            self.changed.set()

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        for victim in self._enough(_idle(self._evictable), self.used - capacity):
            self.evict(victim)
        self.changed.set()

    def _try_enter(self, newcomer: Allocation, displacing: EvictionPriority) -> bool:
        """Adds the allocation if evicting idle ones makes room. Raises if no amount of waiting would."""
        if newcomer.spares_models and newcomer.size <= self.room < newcomer.size + self._largest_model():
            raise self._full(newcomer, "; without a quota, tensors must leave room for the largest model")
        if self.enter_if_free(newcomer):
            return True
        lacking = self.used + newcomer.size - self.capacity
        candidates = self._candidates(newcomer, displacing)
        if sum(allocation.size for allocation in candidates) < lacking:
            raise self._full(newcomer)
        victims = self._enough(_idle(candidates), lacking)
        if sum(victim.size for victim in victims) < lacking:
            return False
        for victim in victims:
            self.evict(victim)
        self.add(newcomer)
        return True

    def evict(self, victim: Allocation) -> None:
        self.evictions += 1
        victim.evict()

    def _close_next_for(self, newcomer: Allocation, displacing: EvictionPriority) -> list[Allocation]:
        """Closes the longest-busy allocation that is in the way, unless one is closed already.

        They are closed one at a time, so that no model stands closed while another finishes a long run.
        """
        candidates = self._candidates(newcomer, displacing)
        candidates.sort(key=lambda each: (not each.closing, each.holders > 0, each.rank, each.users))
        busy = [one for one in self._enough(candidates, self.used + newcomer.size - self.capacity) if one.users]
        if not busy or any(allocation.closing for allocation in busy):
            return []
        # Tensors go first, as the requests that pin them may be those of a model that would make way.
        longest = min(busy, key=lambda allocation: (allocation.rank is EvictionPriority.MODEL, allocation.last_use))
        longest.closing = True
        if newcomer.rank is EvictionPriority.MODEL:  # a tensor would stay, and fail the requests that had made way
            longest.make_way()
        return [longest]

    def _candidates(self, newcomer: Allocation, displacing: EvictionPriority) -> list[Allocation]:
        """What may be evicted. What has holders goes only for a model that needs its room."""
        allowed = [each for each in self._evictable if each.rank <= displacing]
        unheld = [each for each in allowed if not each.holders]
        is_short = sum(each.size for each in unheld) < newcomer.size - self.free
        return allowed if is_short and newcomer.rank is EvictionPriority.MODEL else unheld

    @staticmethod
    def _enough(candidates: Iterable[Allocation], lacking: int) -> list[Allocation]:
        chosen = []
        for candidate in candidates:
            if lacking <= 0:
                break
            chosen.append(candidate)
            lacking -= candidate.size
        return chosen

    def _largest_model(self) -> int:
        return max((size for size in self.model_sizes.values() if size <= self.capacity), default=0)

    def _full(self, newcomer: Allocation, hint: str = "") -> Exception:
        # Not how much is in use: that would tell one tenant what the others hold.
        return Cause.OVER_QUOTA.error(
            f"the device has no room now for {newcomer.size} more bytes in its {self.capacity} (device_memory){hint}"
        )


def _idle(allocations: Iterable[Allocation]) -> list[Allocation]:
    idle = [each for each in allocations if not each.users]
    return sorted(idle, key=lambda each: (each.holders > 0, each.rank, each.last_use))


class Budgets:
    """The budgets of all devices as one, for a model, which is loaded on each of them."""

    def __init__(self, capacities: Sequence[int]) -> None:
        first = Budget(capacities[0])
        self.each = [first, *(Budget(capacity, first) for capacity in capacities[1:])]
        self.changed, self.model_sizes = first.changed, first.model_sizes
        self.wait_while_closing = first.wait_while_closing

    @property
    def free(self) -> int:
        return min(budget.free for budget in self.each)

    @property
    def capacity(self) -> int:
        return min(budget.capacity for budget in self.each)

    def evict(self, victim: Allocation) -> None:
        self.each[0].evict(victim)

    def check_fits(self, what: str, size: int) -> None:
        for budget in self.each:
            budget.check_fits(what, size)

    def enter_if_free(self, newcomer: Allocation) -> bool:
        if fits := all(newcomer.size <= budget.free for budget in self.each):
            self.add(newcomer)
        return fits

    async def enter(self, newcomer: Allocation) -> None:
        try:
            for budget in self.each:
                await budget.enter(newcomer)
        except BaseException:
            self.leave(newcomer)
            raise

    def add(self, allocation: Allocation) -> None:
        for budget in self.each:
            budget.add(allocation)

    def leave(self, allocation: Allocation) -> None:
        for budget in self.each:
            budget.leave(allocation)
