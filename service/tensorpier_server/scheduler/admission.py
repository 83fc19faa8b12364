"""Decides which of a decoder's sequences hold pages. Only those are in the fair queue.

When pages are short, they are shared like device time: among tenants by weight, and then among a tenant's clients.
A sequence that is set aside keeps its tokens, and its keys and values are computed again.
"""

import asyncio
import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from tensorpier.protocol.errors import Cause
from tensorpier_server.scheduler.fair_queue import DEFAULT_PRIORITY
from tensorpier_server.scheduler.pages import Generation, PageTable, pages_for
from tensorpier_server.spec.text import Decoding
from tensorpier_server.tenants.tenant import Caller, Tenant

# Nothing announces that a quota has room again.
_RETRY_SECONDS = 0.05
# One that has been set aside runs for this long before it makes way for a newcomer again, so that it gets somewhere.
_PROTECTED_SECONDS = 1.0


class Admission:
    """The sequences of one decoder on one device."""

    def __init__(self, decoding: Decoding, device_index: int, clock: Callable[[], float]) -> None:
        self.table = PageTable(decoding.pages, decoding.page_bytes)
        self.step_tokens = decoding.step_tokens
        self.device_index = device_index
        # Those that hold pages, each with the call that takes it out of the fair queue.
        self.running: dict[Generation, Callable[[], None] | None] = {}
        self._clock = clock
        self._waiting: dict[Caller, list[Generation]] = {}
        self._admitted: dict[Generation, asyncio.Future[None]] = {}  # for those that wait
        self._protected_until: dict[Generation, float] = {}
        self._holder: Hashable = None  # of the keys and values
        self._restarted_at = 0.0
        self._restarted: dict[Generation, int] = {}  # those that ran then and still do, with their lengths then
        self._retry: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self.running) + len(self._admitted)

    def enter(self, generation: Generation) -> asyncio.Future[None]:
        """Done once it has its pages, which it may have lost again by the time that its waiter wakes."""
        admitted = self._admitted[generation] = asyncio.get_running_loop().create_future()
        insort(self._waiting.setdefault(generation.caller, []), generation, key=_place)
        self._admit()
        return admitted

    def leave(self, generation: Generation) -> None:
        if generation in self._admitted:
            self._stop_waiting(generation)
        self._release(generation)
        self._admit()

    def grow(self, generation: Generation) -> None:
        """Finds a page for its new token if it needs one. That may set it, or others, aside."""
        table, tenant = self.table, generation.caller.tenant
        if pages_for(len(generation.tokens)) <= len(generation.pages):
            return
        while (over_quota := not self._within_quota(tenant, 1)) or not table.available:
            rivals = [each for each in self.running if each.caller.tenant is tenant] if over_quota else self.running
            self._set_aside(victim := _Shares(self.running).richest(rivals))
            if victim is generation:
                return
        table.extend(generation)

    def require_holder(self, holder: Hashable) -> None:
        """Before each step. After a worker's death or an eviction, the pages are empty and everything is recomputed."""
        if holder != self._holder:
            self._holder = holder
            self.table.clear_cache()
            for generation in self.running:
                self.table.restart(generation)
            self._restarted_at, self._restarted = self._clock(), {each: len(each.tokens) for each in self.running}

    def seconds_recomputing(self) -> float:
        """Since the pages were found empty, or 0 once each sequence that ran then has had a token or has left."""
        is_behind = any(len(generation.tokens) == length for generation, length in self._restarted.items())
        return self._clock() - self._restarted_at if is_behind else 0.0

    def _admit(self) -> None:
        barred: set[Tenant] = set()  # by their quotas
        shares = _Shares(self.running if self._waiting else ())
        while heads := [line[0] for caller, line in self._waiting.items() if caller.tenant not in barred]:
            head = min(heads, key=lambda each: (shares.of(each.caller), each.serial))
            tenant, admitted, pages = head.caller.tenant, self._admitted[head], self.table.lacks(head)
            if admitted.done():  # it was cancelled
                self._stop_waiting(head)
            elif not self._within_quota(tenant, pages + bool(tenant.page_bytes)):
                if tenant.page_bytes:
                    barred.add(tenant)
                    continue
                self._stop_waiting(head)
                admitted.set_exception(self._over_quota(tenant, pages))
            elif pages + len(self.running) <= self.table.available:  # each that runs will soon want another page
                self._stop_waiting(head)
                self.table.extend(head)
                self.running[head] = None
                shares.add(head)
                if head.was_set_aside:
                    self._protected_until[head] = self._clock() + _PROTECTED_SECONDS
                admitted.set_result(None)
            elif self._make_way_for(head, shares):
                shares = _Shares(self.running)
            else:
                break
        if self._waiting and self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._admit_later)

    def _admit_later(self) -> None:
        self._retry = None
        self._admit()

    def _make_way_for(self, newcomer: Generation, shares: "_Shares") -> bool:
        """Sets one aside, of a caller that holds more than the newcomer's would."""
        now, caller, pages = self._clock(), newcomer.caller, pages_for(len(newcomer.tokens))
        by_tenant, by_client = shares.of(caller)
        richer = [
            each
            for each in self.running
            if now >= self._protected_until.get(each, -math.inf)
            and (
                each.caller != caller and shares.of(each.caller)[1] > by_client + pages
                if each.caller.tenant is caller.tenant
                else shares.of(each.caller)[0] > by_tenant + pages / caller.tenant.policy.weight
            )
        ]
        if richer:
            self._set_aside(shares.richest(richer))
        return bool(richer)

    def _set_aside(self, generation: Generation) -> None:
        withdraw, generation.was_set_aside = self.running[generation], True
        self._release(generation)
        if withdraw is not None:
            withdraw()

    def _release(self, generation: Generation) -> None:
        self.running.pop(generation, None)
        self._protected_until.pop(generation, None)
        self._restarted.pop(generation, None)
        self.table.release(generation)

    def _stop_waiting(self, generation: Generation) -> None:
        del self._admitted[generation]
        (line := self._waiting[generation.caller]).remove(generation)
        if not line:
            del self._waiting[generation.caller]

    def _within_quota(self, tenant: Tenant, pages: int) -> bool:
        return tenant.free_caches_for(pages * self.table.page_bytes)

    def _over_quota(self, tenant: Tenant, pages: int) -> Exception:
        return Cause.OVER_QUOTA.error(
            f"the sequence's keys and values need {pages * self.table.page_bytes} bytes, but tenant {tenant.name!r} "
            f"holds {tenant.memory_bytes} and its quota is {tenant.policy.memory} (memory)"
        )


class _Shares:
    """The pages that each tenant and each client holds."""

    def __init__(self, running: Iterable[Generation]) -> None:
        self._pages: Counter[Tenant | Caller] = Counter()
        for generation in running:
            self.add(generation)

    def add(self, generation: Generation) -> None:
        self._pages[generation.caller] += len(generation.pages)
        self._pages[generation.caller.tenant] += len(generation.pages)

    def of(self, caller: Caller) -> tuple[float, int]:
        return self._pages[caller.tenant] / caller.tenant.policy.weight, self._pages[caller]

    def richest(self, among: Iterable[Generation]) -> Generation:
        """The least urgent, and then the newest, of the caller that holds the most."""
        return max(among, key=lambda each: (self.of(each.caller), _place(each)))


def _place(generation: Generation) -> tuple[int, int]:
    return generation.priority or DEFAULT_PRIORITY, generation.serial
