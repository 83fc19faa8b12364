"""The fair queue: tenants share device time by weight, and a tenant's clients share its part equally.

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

from msgspec import Struct

from tensorpier.protocol.errors import Cause
from tensorpier_server.scheduler.flows import Flow, FlowGroup, Usage
from tensorpier_server.tenants.tenant import Caller, Tenant

Item = TypeVar("Item")

# Names are the clients' own choice, so each tenant's are bounded in number. The rest share one flow.
MAX_CLIENTS = 1024
_OVERFLOW_CLIENT = "(other clients)"
# 1 is the most urgent level. A request that names none yields to those and to nobody else.
DEFAULT_PRIORITY = 2
# Work that is under way holds memory, so it goes before any that its client has yet to start.
_HEAD_START = 1 << 62
# No wait is expected of a client with fewer requests waiting, so that no wrong estimate can harm a light caller.
LIGHT_QUEUE = 8
# Shorter batches leave the device mostly idle, and are not worth counting in anyone's usage.
_COUNTED_SECONDS = 0.001

# A client's waiting entries, by priority and then arrival.
_Line: TypeAlias = list[tuple[int, int, "QueueEntry[Any]"]]


@dataclass(slots=True)
class _Clients:
    rivals: FlowGroup[_Line] = field(default_factory=FlowGroup)
    by_name: dict[str, Flow[_Line]] = field(default_factory=dict)


class Sender(Struct, eq=False):
    """The two flows that a request is charged to."""

    tenant: Flow[_Clients]
    client: Flow[_Line]

    def rivals_with(self, other: "Sender") -> tuple[Flow[Any], Flow[Any]]:
        """The flows by which two senders compete. They are the same one for one client."""
        return (self.client, other.client) if self.tenant is other.tenant else (self.tenant, other.tenant)


class QueueEntry(Sender, Generic[Item]):
    """An item's turn in the queue. Entries with the same `group` may be taken together.

    One with a `device_index` may run only on that device. Both are changed only while it is not waiting.
    """

    item: Item
    size: int
    group: Hashable | None
    order: tuple[int, int]
    device_index: int | None = None
    least_seconds: float = 0.0  # a low estimate of its device time
    waiting: bool = False
    parked: bool = False  # instead of waiting: it is out of the order, and keeps its place for later
    charged: float = 0.0
    filed_in: "_Group | None" = None  # while it waits; a `group` is slow to hash


class _Group(Struct, eq=False):
    """The waiting entries of one `group`, by client and then in the order in which they were queued."""

    key: Hashable
    by_client: dict[Flow[_Line], dict[QueueEntry[Any], None]] = {}
    waiting: int = 0


class FairQueue(Generic[Item]):
    """Waiting items in the order of hierarchical fair queuing: by tenant, then by client, then by priority and age."""

    def __init__(self, clock: Callable[[], float], devices: int = 1) -> None:
        self.devices = devices
        self._usage = Usage()
        self._clock = clock
        self._rivals: FlowGroup[_Clients] = FlowGroup()
        self._tenants: dict[Tenant, Flow[_Clients]] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._placed: defaultdict[int | None, dict[QueueEntry[Item], None]] = defaultdict(dict)
        self._counter = itertools.count()
        self._waiting = 0
        self.parked: dict[QueueEntry[Item], None] = {}
        self._must_park: Callable[[Item], bool] | None = None

    def __len__(self) -> int:
        """The entries that could be taken now."""
        return self._waiting

    def placed(self, device_index: int | None) -> Collection[QueueEntry[Item]]:
        """The longest waiting first."""
        return self._placed[device_index]

    def waiting_for(self, tenant: Tenant) -> int:
        return 0 if (flow := self._tenants.get(tenant)) is None else flow.waiting + flow.parked

    def waiting_by_client(self, tenant: Tenant) -> dict[str, int]:
        clients = self._tenants[tenant].holder.by_name if tenant in self._tenants else {}
        return {name: count for name, flow in clients.items() if (count := flow.waiting + flow.parked)}

    def contended(self, entry: QueueEntry[Item]) -> bool:
        """Whether anyone but this entry's client wants the device, or lately did."""
        now = self._clock()
        return self._rivals.contended(now) or entry.client.rivals.contended(now)

    def wait_over(self, limit: float, caller: Caller, priority: int, group: Hashable | None) -> float | None:
        """How long a new request would wait behind its client's own, if that is over the limit.

        The estimate errs low. It is in device time, at the client's share of it, so a stall does not raise it.
        """
        tenant = self._tenants.get(caller.tenant)
        if tenant is None or (client := tenant.holder.by_name.get(caller.client)) is None:
            return None
        if client.waiting < LIGHT_QUEUE:
            return None
        devices = self.devices * tenant.entitlement * client.entitlement
        if client.waiting_seconds <= limit * devices:
            return None
        # It also gets whatever the others have lately been leaving unused.
        now = self._clock()
        devices = max(devices, self.devices - max(0.0, self._usage.rate(now) - client.usage.rate(now)))
        wait = self._seconds_ahead(client, priority or DEFAULT_PRIORITY, self._groups.get(group)) / devices
        return wait if wait > limit else None

    def push(
        self,
        caller: Caller,
        item: Item,
        size: int,
        priority: int = 0,
        group: Hashable | None = None,
        device_index: int | None = None,
        under_way: bool = False,
        least_seconds: float = 0.0,
        is_admitted: bool = False,
    ) -> QueueEntry[Item]:
        """One that `is_admitted` is never refused, like one that is `under_way`, but has no head start."""
        tenant = self._tenants.get(caller.tenant) or self._admit_tenant(caller.tenant)
        clients, policy = tenant.holder, caller.tenant.policy
        client = clients.by_name.get(caller.client)
        if client is None or len(clients.rivals.active) >= MAX_CLIENTS:
            client = _admit_client(clients, caller.client)
        bounded = tenant if caller.tenant.keyed else client
        if not (under_way or is_admitted) and (
            bounded.waiting + bounded.parked >= policy.max_queue
            or bounded.waiting_bytes + bounded.parked_bytes + size > policy.max_queue_bytes
        ):
            _check_bounds(caller, bounded, size)
        tenant.weight = policy.weight
        order = priority or DEFAULT_PRIORITY, next(self._counter) - under_way * _HEAD_START
        entry = QueueEntry(tenant, client, item, size, group, order, device_index, least_seconds)
        if self._must_park is not None and self._must_park(item):
            self._set_parked(entry, True)
        else:
            self._arrive(entry)
        return entry

    def park(self, must_park: Callable[[Item], bool] | None) -> None:
        """From now on, keep just these items out of the order. The rest get their places back.

        A sender with only parked entries is idle: nobody waits for it, and it earns no credit.
        """
        self._must_park = must_park
        for entry in sorted(self.parked, key=lambda parked: parked.order):
            if must_park is None or not must_park(entry.item):
                self._set_parked(entry, False)
                self._arrive(entry)
        for entry in [entry for entry in self.in_order() if must_park(entry.item)] if must_park else ():
            self.remove(entry)
            self._set_parked(entry, True)

    def first(self) -> QueueEntry[Item]:
        """The entry whose turn it is. The queue must not be empty."""
        return self._rivals.turns()[0][2].holder.rivals.turns()[0][2].holder[0][2]

    def in_order(self) -> Iterator[QueueEntry[Item]]:
        for _, _, tenant in self._rivals.turns():
            for _, _, client in tenant.holder.rivals.turns():
                for _, _, entry in client.holder:
                    yield entry

    def heads(self, clients_each: int, depth: int) -> Iterator[list[QueueEntry[Item]]]:
        """The next few entries of each waiting client, in fair order."""
        for _, _, tenant in self._rivals.turns():
            for _, _, client in tenant.holder.rivals.turns()[:clients_each]:
                yield [entry[2] for entry in client.holder[:depth]]

    def take(self, entry: QueueEntry[Item], estimate: float, in_turn: bool = True) -> None:
        """Start an entry, and charge its estimate until `settle` corrects that."""
        self._unfile(entry)
        entry.charged = estimate
        if in_turn:
            for flow in (entry.tenant, entry.client):
                if flow.virtual_time > flow.rivals.now:
                    flow.rivals.now = flow.virtual_time
        entry.tenant.update(-1, entry.size, 1, estimate)
        entry.client.update(-1, entry.size, 1, estimate)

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
        most: int,
        eligible: Callable[[Collection[QueueEntry[Item]]], Iterator[QueueEntry[Item]]] | None = None,
    ) -> list[QueueEntry[Item]]:
        """Take at `most` so many more of an entry's group, in fair order.

        Rivals may go at most `lead` seconds ahead of their turn. `eligible` picks from each client's entries.
        """
        if (group := self._groups.get(first.group)) is None:
            return []
        # One for each client. Its entries are looked at only when its turn comes, as there may be a thousand clients.
        candidates: list[tuple[float, float, tuple[int, int], QueueEntry[Item], Iterator[QueueEntry[Item]] | None]]
        candidates = [
            (head.tenant.virtual_time, client.virtual_time, head.order, head, None)
            for client, entries in group.by_client.items()
            for head in [next(iter(entries))]
        ]
        heapq.heapify(candidates)
        taken: list[QueueEntry[Item]] = []
        while candidates and len(taken) < most:
            _, _, _, head, rest = heapq.heappop(candidates)
            tenant, client = head.tenant, head.client
            if rest is None:
                entries = group.by_client[client]
                rest = iter(list(entries)) if eligible is None else eligible(entries)
            theirs, ours = head.rivals_with(first)
            for entry in rest:
                if theirs is not ours and not theirs.within(ours.virtual_time, lead):
                    break
                if (estimate := estimate_if_fits(entry.item)) is None:
                    break
                self.take(entry, estimate, False)
                taken.append(entry)
                if candidates:
                    if client in group.by_client:
                        heapq.heappush(candidates, (tenant.virtual_time, client.virtual_time, entry.order, entry, rest))
                    break
        return taken

    def raise_charge(self, entry: QueueEntry[Item], seconds: float) -> None:
        """Keep up with a running entry that has outlasted its estimate."""
        if seconds > entry.charged:
            for flow in (entry.tenant, entry.client):
                flow.update(0, 0, 0, seconds - entry.charged)
            entry.charged = seconds

    def settle(self, entry: QueueEntry[Item], seconds: float, requeue: bool = False, run_seconds: float = 0.0) -> None:
        """Replace a taken entry's estimate with its real cost. `requeue` gives it its old place back."""
        if requeue and self._must_park is not None and self._must_park(entry.item):
            self._set_parked(entry, True)
            requeue, run_seconds = False, 0.0
        elif requeue:
            self._file(entry)
        tenant, client, correction = entry.tenant, entry.client, seconds - entry.charged
        tenant.update(requeue, entry.size, -1, correction)
        client.update(requeue, entry.size, -1, correction)
        if run_seconds >= _COUNTED_SECONDS:
            self._usage.add(seconds, now := self._clock())
            client.usage.add(seconds, now)
        if not client.running and not client.waiting:
            self._leave(entry, run_seconds)

    def move_to_back(self, entry: QueueEntry[Item]) -> None:
        """Of its client's requests of that priority, for an entry that is taken and will be queued again."""
        entry.order = entry.order[0], next(self._counter)

    def remove(self, entry: QueueEntry[Item]) -> None:
        """Withdraw a waiting or parked entry."""
        if entry.parked:
            self._set_parked(entry, False)
            return
        self._unfile(entry)
        for flow in (entry.tenant, entry.client):
            flow.update(-1, entry.size, 0, 0.0)
        if entry.client.idle:
            self._leave(entry, 0.0)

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

    @staticmethod
    def _seconds_ahead(client: Flow[_Line], priority: int, group: _Group | None) -> float:
        line = client.holder
        same_group = line if group is None else group.by_client.get(client, ())
        if line[-1][0] <= priority and len(same_group) == len(line):
            return client.waiting_seconds
        if len(ahead := line[: bisect_left(line, (priority + 1,))]) < LIGHT_QUEUE:
            return 0.0
        # It may join a batch of its group that goes before the client's other requests.
        return sum([entry.least_seconds for _, _, entry in ahead if group is None or entry.filed_in is group])

    def _arrive(self, entry: QueueEntry[Item]) -> None:
        now = self._clock()
        entry.tenant.arrive(entry.size, now, entry.device_index)
        entry.client.arrive(entry.size, now, entry.device_index)
        self._file(entry)

    def _set_parked(self, entry: QueueEntry[Item], parked: bool) -> None:
        entry.parked, change = parked, 1 if parked else -1
        if parked:
            self.parked[entry] = None
        else:
            del self.parked[entry]
        for flow in (entry.tenant, entry.client):
            flow.parked += change
            flow.parked_bytes += change * entry.size

    def _leave(self, sender: Sender, run_seconds: float) -> None:
        tenant, now = sender.tenant, self._clock()
        sender.client.leave(run_seconds, now)
        if not tenant.running and not tenant.waiting:
            tenant.leave(run_seconds, now)

    def _admit_tenant(self, tenant: Tenant) -> Flow[_Clients]:
        self._rivals.turns()  # which lets go of the idle ones
        self._tenants = {
            known: flow for known, flow in self._tenants.items() if flow.parked or not (known.removed and flow.idle)
        }
        return self._tenants.setdefault(tenant, Flow(self._rivals, _Clients()))

    def _file(self, entry: QueueEntry[Item]) -> None:
        entry.waiting = True
        self._waiting += 1
        self._placed[entry.device_index][entry] = None
        entry.client.waiting_seconds += entry.least_seconds
        line, place = entry.client.holder, (*entry.order, entry)
        if line and place < line[-1]:
            insort(line, place)
        else:
            line.append(place)
        if entry.group is not None:
            if (group := self._groups.get(entry.group)) is None:
                group = self._groups[entry.group] = _Group(entry.group)
            if (entries := group.by_client.get(entry.client)) is None:
                entries = group.by_client[entry.client] = {}
            entries[entry] = None
            group.waiting += 1
            entry.filed_in = group

    def _unfile(self, entry: QueueEntry[Item]) -> None:
        entry.waiting = False
        self._waiting -= 1
        del self._placed[entry.device_index][entry]
        line = entry.client.holder
        del line[0 if line[0][2] is entry else bisect_left(line, entry.order)]
        entry.client.waiting_seconds = entry.client.waiting_seconds - entry.least_seconds if line else 0.0
        if (group := entry.filed_in) is not None:
            entry.filed_in = None
            entries = group.by_client[entry.client]
            del entries[entry]
            if not entries:
                del group.by_client[entry.client]
            group.waiting -= 1
            if not group.waiting:
                del self._groups[group.key]


def _admit_client(clients: _Clients, name: str) -> Flow[_Line]:
    """Idle names are forgotten many at a time, so that ever new ones cost little each."""
    active = clients.rivals.active
    if len(active) >= MAX_CLIENTS and clients.by_name.get(name) not in active:
        name = _OVERFLOW_CLIENT
    elif len(clients.by_name) >= 2 * MAX_CLIENTS:
        clients.by_name = {known: flow for known, flow in clients.by_name.items() if flow in active or flow.parked}
        clients.rivals.turns()  # which lets go of them too
    return clients.by_name.get(name) or clients.by_name.setdefault(name, Flow(clients.rivals, []))


def _check_bounds(caller: Caller, flow: Flow[Any], size: int) -> None:
    policy = caller.tenant.policy
    count, held = flow.waiting + flow.parked, flow.waiting_bytes + flow.parked_bytes
    caller.require_queue_room(count)
    if count and held + size > policy.max_queue_bytes:
        raise Cause.QUEUE_FULL.error(
            f"the queue of {caller.label} is full: it holds {held} bytes, this request has {size}, "
            f"and the limit is {policy.max_queue_bytes} (max_queue_bytes)"
        )
