"""A cache that tenants share fairly, and in which none can find another's entries."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class TenantCache(Generic[T]):
    """Holds values up to a total weight. The tenant with most gives up its longest unused."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: dict[int, OrderedDict[Hashable, tuple[T, int]]] = {}
        self._weights: Counter[int] = Counter()

    def get(self, tenant: int, key: Hashable) -> T | None:
        with self._lock:
            own = self._entries.get(tenant)
            if own is None or (entry := own.get(key)) is None:
                return None
            own.move_to_end(key)
            return entry[0]

    def put(self, tenant: int, key: Hashable, value: T, weight: int) -> list[T]:
        """Returns those that it displaced. A key's weight never falls, and none is more than half of the capacity."""
        with self._lock:
            own, displaced = self._entries.setdefault(tenant, OrderedDict()), []
            earlier = own.pop(key, (value, 0))[1]
            own[key] = value, max(min(weight, self._capacity // 2), earlier)
            self._weights[tenant] += own[key][1] - earlier
            while self._weights.total() > self._capacity:
                [(heaviest, _)] = self._weights.most_common(1)
                _, (value, weight) = self._entries[heaviest].popitem(last=False)
                self._weights[heaviest] -= weight
                displaced.append(value)
                if not self._entries[heaviest]:
                    del self._entries[heaviest], self._weights[heaviest]
            return displaced

    def drain(self) -> list[T]:
        with self._lock:
            entries, self._entries, self._weights = self._entries, {}, Counter()
        return [value for own in entries.values() for value, _ in own.values()]
