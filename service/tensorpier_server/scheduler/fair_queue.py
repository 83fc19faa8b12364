"""The one queue: tenants share device time by weight, and a tenant's clients share its part equally.

Pure logic. It does no I/O, and is given its clock.
"""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from tensorpier.protocol.errors import Cause
from tensorpier_server.scheduler.flows import Flow, FlowGroup
from tensorpier_server.tenants.tenant import Caller, Tenant

Item = TypeVar("Item")

# Names are the clients' own choice, so each tenant's are bounded in number. The rest share one flow.
MAX_CLIENTS = 1024
_OVERFLOW_CLIENT = "(other clients)"
# 1 is the most urgent level. A request that names none yields to those and to nobody else.
_DEFAULT_PRIORITY = 2
# Work that is under way holds memory, so it goes before any that its client has yet to start.
_HEAD_START = 1 << 62

# A client's waiting entries, by priority and then arrival.
_Line: TypeAlias = list[tuple[int, int, "QueueEntry[Any]"]]


@dataclass(slots=True)
class _Clients:
    rivals: FlowGroup[_Line] = field(default_factory=FlowGroup)
    by_name: dict[str, Flow[_Line]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Sender:
    """The two flows that a request is charged to."""

    tenant: Flow[_Clients]
    client: Flow[_Line]

    def rivals_with(self, other: "Sender") -> tuple[Flow[Any], Flow[Any]]:
        """The flows by which two senders compete. They are the same one for one client."""
        return (self.client, other.client) if self.tenant is other.tenant else (self.tenant, other.tenant)


@dataclass(eq=False, slots=True)
class QueueEntry(Sender, Generic[Item]):
    """An item's turn in the queue. Entries with the same `group` may be taken together.

    One with a `device_index` may run only on that device. Both are changed only while it is not waiting.
    """

    item: Item
    size: int
    group: Hashable | None
    order: tuple[int, int]
    device_index: int | None = None
    waiting: bool = False
    charged: float = 0.0


class FairQueue(Generic[Item]):
    """Waiting items in the order of hierarchical fair queuing: by tenant, then by client, then by priority and age."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rivals: FlowGroup[_Clients] = FlowGroup()
        self._tenants: dict[Tenant, Flow[_Clients]] = {}
        self._groups: dict[Hashable, dict[Flow[_Line], dict[QueueEntry[Item], None]]] = {}
        self._placed: defaultdict[int | None, dict[QueueEntry[Item], None]] = defaultdict(dict)
        self._counter = itertools.count()
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def count(self, group: Hashable) -> int:
        return sum(map(len, self._groups.get(group, {}).values()))

    def placed(self, device_index: int | None) -> Collection[QueueEntry[Item]]:
        """The longest waiting first."""
        return self._placed[device_index]

    def waiting_for(self, tenant: Tenant) -> int:
        return self._tenants[tenant].waiting if tenant in self._tenants else 0

    def waiting_by_client(self, tenant: Tenant) -> dict[str, int]:
        clients = self._tenants[tenant].holder.by_name if tenant in self._tenants else {}
        return {name: flow.waiting for name, flow in clients.items() if flow.waiting}

    def contended(self, entry: QueueEntry[Item]) -> bool:
        """Whether anyone but this entry's client wants the device, or lately did."""
        now = self._clock()
        return self._rivals.contended(now) or entry.client.rivals.contended(now)

    def push(
        self,
        caller: Caller,
        item: Item,
        size: int,
        priority: int = 0,
        group: Hashable | None = None,
        device_index: int | None = None,
        under_way: bool = False,
    ) -> QueueEntry[Item]:
        tenant = self._tenants.get(caller.tenant) or self._admit_tenant(caller.tenant)
        client = tenant.holder.by_name.get(caller.client) or _admit_client(tenant.holder, caller.client)
        if not under_way:
            _check_bounds(caller, tenant if caller.tenant.keyed else client, size)
        tenant.weight = caller.tenant.policy.weight
        now = self._clock()
        tenant.arrive(size, now, device_index)
        client.arrive(size, now, device_index)
        order = priority or _DEFAULT_PRIORITY, next(self._counter) - under_way * _HEAD_START
        entry = QueueEntry(tenant, client, item, size, group, order, device_index)
        self._file(entry)
        return entry

    def first(self) -> QueueEntry[Item]:
        """The entry whose turn it is. The queue must not be empty."""
        return self._rivals.turns[0][2].holder.rivals.turns[0][2].holder[0][2]

    def in_order(self) -> Iterator[QueueEntry[Item]]:
        for _, _, tenant in self._rivals.turns:
            for _, _, client in tenant.holder.rivals.turns:
                for _, _, entry in client.holder:
                    yield entry

    def heads(self, clients_each: int, depth: int) -> Iterator[list[QueueEntry[Item]]]:
        """The next few entries of each waiting client, in fair order."""
        for _, _, tenant in self._rivals.turns:
            for _, _, client in tenant.holder.rivals.turns[:clients_each]:
                yield [entry[2] for entry in client.holder[:depth]]

    def take(self, entry: QueueEntry[Item], estimate: float, in_turn: bool = True) -> None:
        """Start an entry, and charge its estimate until `settle` corrects that."""
        self._unfile(entry)
        entry.charged = estimate
        for flow in (entry.tenant, entry.client):
            if in_turn and flow.virtual_time > flow.rivals.now:
                flow.rivals.now = flow.virtual_time
            flow.update(-1, entry.size, 1, estimate)

    def taken_at(self, entry: QueueEntry[Item], device_index: int) -> None:
        """Needed only where there are several devices."""
        for flow in (entry.tenant, entry.client):
            flow.device_index = device_index
            flow.rivals.limit_credit(device_index)

    def take_companions(
        self,
        first: QueueEntry[Item],
        lead: float,
        estimate_if_fits: Callable[[Item], float | None],
        eligible: Callable[[list[QueueEntry[Item]]], Iterator[QueueEntry[Item]]] = iter,
    ) -> list[QueueEntry[Item]]:
        """Take more of an entry's group, in fair order. Rivals may go at most `lead` seconds ahead of their turn.

        `eligible` picks from each client's entries.
        """
        members = self._groups.get(first.group)
        if not members:
            return []

        candidates: list[tuple[float, float, tuple[int, int], QueueEntry[Item], Iterator[QueueEntry[Item]]]] = []

        def line_up(line: Iterator[QueueEntry[Item]]) -> None:
            if (entry := next(line, None)) is not None:
                turn = entry.tenant.virtual_time, entry.client.virtual_time, entry.order
                heapq.heappush(candidates, (*turn, entry, line))

        for entries in members.values():
            line_up(eligible(list(entries)))
        taken = []
        while candidates:
            _, _, _, entry, line = heapq.heappop(candidates)
            theirs, ours = entry.rivals_with(first)
            if theirs is not ours and not theirs.within(ours.virtual_time, lead):
                continue
            estimate = estimate_if_fits(entry.item)
            if estimate is None:
                continue
            self.take(entry, estimate, in_turn=False)
            taken.append(entry)
            line_up(line)
        return taken

    def raise_charge(self, entry: QueueEntry[Item], seconds: float) -> None:
        """Keep up with a running entry that has outlasted its estimate."""
        if seconds > entry.charged:
            for flow in (entry.tenant, entry.client):
                flow.update(0, 0, 0, seconds - entry.charged)
            entry.charged = seconds

    def settle(self, entry: QueueEntry[Item], seconds: float, requeue: bool = False, run_seconds: float = 0.0) -> None:
        """Replace a taken entry's estimate with its real cost. `requeue` gives it its old place back."""
        if requeue:
            self._file(entry)
        now = self._clock()
        for flow in (entry.tenant, entry.client):
            flow.update(requeue, entry.size, -1, seconds - entry.charged)
            flow.leave_if_idle(run_seconds, now)

    def remove(self, entry: QueueEntry[Item]) -> None:
        """Withdraw a waiting entry."""
        self._unfile(entry)
        for flow in (entry.tenant, entry.client):
            flow.update(-1, entry.size, 0, 0.0)
            flow.leave_if_idle(0.0, self._clock())

    def held_until(self, answered: Sender, next_up: Sender) -> float:
        """How long to keep the next turn for a sender that was just answered.

        A caller with one request at a time has none waiting at the moment of choice, and would lose every other turn.
        """
        own, rival = answered.rivals_with(next_up)
        return own.expected_until(own.weight / rival.weight) if own.well_behind(rival) else -math.inf

    def is_owed_a_turn(self, running: Sender, next_up: Sender) -> bool:
        """Whether the next turn should be kept open until a heavier sender, now running, has had time to send again."""
        own, rival = running.rivals_with(next_up)
        return own.weight > rival.weight and own.well_behind(rival) and own.is_prompt(own.weight / rival.weight)

    def _admit_tenant(self, tenant: Tenant) -> Flow[_Clients]:
        self._tenants = {known: flow for known, flow in self._tenants.items() if not (known.removed and flow.idle)}
        return self._tenants.setdefault(tenant, Flow(self._rivals, _Clients()))

    def _file(self, entry: QueueEntry[Item]) -> None:
        entry.waiting = True
        self._waiting += 1
        self._placed[entry.device_index][entry] = None
        insort(entry.client.holder, (*entry.order, entry))
        if entry.group is not None:
            self._groups.setdefault(entry.group, {}).setdefault(entry.client, {})[entry] = None

    def _unfile(self, entry: QueueEntry[Item]) -> None:
        entry.waiting = False
        self._waiting -= 1
        del self._placed[entry.device_index][entry]
        line = entry.client.holder
        del line[bisect_left(line, entry.order)]
        if entry.group is not None:
            members = self._groups[entry.group]
            del members[entry.client][entry]
            if not members[entry.client]:
                del members[entry.client]
            if not members:
                del self._groups[entry.group]


def _admit_client(clients: _Clients, name: str) -> Flow[_Line]:
    if len(clients.by_name) >= MAX_CLIENTS:
        clients.by_name = {known: flow for known, flow in clients.by_name.items() if not flow.idle}
    if len(clients.by_name) >= MAX_CLIENTS:
        name = _OVERFLOW_CLIENT
    return clients.by_name.setdefault(name, Flow(clients.rivals, []))


def _check_bounds(caller: Caller, flow: Flow[Any], size: int) -> None:
    policy = caller.tenant.policy
    caller.require_queue_room(flow.waiting)
    if flow.waiting and flow.waiting_bytes + size > policy.max_queue_bytes:
        raise Cause.QUEUE_FULL.error(
            f"the queue of {caller.label} is full: it holds {flow.waiting_bytes} bytes, this request has {size}, "
            f"and the limit is {policy.max_queue_bytes} (max_queue_bytes)"
        )
