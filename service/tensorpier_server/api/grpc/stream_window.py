"""How far a stream may run ahead of its client's reading. Past that it waits, where a single call would be refused."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.tenant import NOBODY, Caller, Tenant

_MOST_MESSAGES = 256
_MOST_BYTES = 64 * 1024 * 1024
_PARTS_IN_FLIGHT = 8  # a stream may have one such part of max_bytes_in_flight


@dataclass
class _Principal:
    """What all the streams of one principal have read and not yet responded to."""

    tenant: Tenant
    busy_streams: int = 0
    count: int = 0
    size: int = 0


_principals: WeakValueDictionary[Hashable, _Principal] = WeakValueDictionary()


class Window:
    """The requests that one stream has read and not yet responded to.

    A principal's busy streams share half of its queue equally, which leaves the rest for its other calls.
    Each always has room for one request, so it waits only for its own replies.
    """

    def __init__(self, in_flight: BytesInFlight) -> None:
        self._in_flight = in_flight
        self._principal = _Principal(NOBODY.tenant)  # until the first request
        self._count = self._size = 0
        self._freed = asyncio.Event()

    async def wait_for_room(self, size: int) -> None:
        while self._count and not self._has_room(size):
            await self.wait_for_change()

    async def wait_for_change(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def wake(self) -> None:
        self._freed.set()

    def take(self, caller: Caller, size: int) -> None:
        if not self._count:
            if self._principal.tenant is not caller.tenant:
                self._principal = _principals.setdefault(caller.principal, _Principal(caller.tenant))
            self._principal.busy_streams += 1
        self._change(1, size)

    def give_back(self, size: int) -> None:
        self._change(-1, -size)
        if not self._count:
            self._principal.busy_streams -= 1
        self._freed.set()

    def _change(self, count: int, size: int) -> None:
        self._count += count
        self._size += size
        self._principal.count += count
        self._principal.size += size

    def _has_room(self, size: int) -> bool:
        principal, policy = self._principal, self._principal.tenant.policy
        most, most_bytes = policy.max_queue // 2, policy.max_queue_bytes // 2
        own_bytes = min(_MOST_BYTES, most_bytes // principal.busy_streams, self._in_flight.limit // _PARTS_IN_FLIGHT)
        return (
            principal.count < most
            and principal.size + size <= most_bytes
            and self._count < min(_MOST_MESSAGES, most // principal.busy_streams)
            and self._size + size <= own_bytes
        )
