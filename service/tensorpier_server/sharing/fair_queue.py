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
from tensorpier_server.sharing.shares import Rivals, Share
from tensorpier_server.tenants.tenant import Caller, Tenant

Item = TypeVar("Item")

# Names are the clients' own choice, so each tenant's are bounded in number. The rest share one place.
MAX_CLIENTS = 1024
_OVERFLOW_CLIENT = "(other clients)"
# 1 is the most urgent level. A request that names none yields to those and to nobody else.
_DEFAULT_PRIORITY = 2
# Work that is under way holds memory, so it goes before any that its client has yet to start.
_HEAD_START = 1 << 62

# A client's waiting tickets, by priority and then arrival.
_Line: TypeAlias = list[tuple[int, int, "Ticket[Any]"]]


@dataclass(slots=True)
class _Clients:
    rivals: Rivals[_Line] = field(default_factory=Rivals)
    by_name: dict[str, Share[_Line]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Sender:
    tenant: Share[_Clients]
    client: Share[_Line]

    def rivals_with(self, other: "Sender") -> tuple[Share[Any], Share[Any]]:
        """The shares by which two senders compete. They are the same one for one client."""
        return (self.client, other.client) if self.tenant is other.tenant else (self.tenant, other.tenant)


@dataclass(eq=False, slots=True)
class Ticket(Sender, Generic[Item]):
    """An item's turn in the queue. Tickets with the same `group` may be taken together.

    One with a `place` may run only on that device. Both are changed only while it is not waiting.
    """

    item: Item
    size: int
    group: Hashable | None
    order: tuple[int, int]
    place: int | None = None
    waiting: bool = False
    charged: float = 0.0


class FairQueue(Generic[Item]):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rivals: Rivals[_Clients] = Rivals()
        self._tenants: dict[Tenant, Share[_Clients]] = {}
        self._groups: dict[Hashable, dict[Share[_Line], dict[Ticket[Item], None]]] = {}
        self._placed: defaultdict[int | None, dict[Ticket[Item], None]] = defaultdict(dict)
        self._counter = itertools.count()
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def count(self, group: Hashable) -> int:
        return sum(map(len, self._groups.get(group, {}).values()))

    def placed(self, place: int | None) -> Collection[Ticket[Item]]:
        """The longest waiting first."""
        return self._placed[place]

    def waiting_for(self, tenant: Tenant) -> int:
        return self._tenants[tenant].waiting if tenant in self._tenants else 0

    def waiting_by_client(self, tenant: Tenant) -> dict[str, int]:
        clients = self._tenants[tenant].holder.by_name if tenant in self._tenants else {}
        return {name: share.waiting for name, share in clients.items() if share.waiting}

    def contended(self, ticket: Ticket[Item]) -> bool:
        """Whether anyone but this ticket's client wants the device, or lately did."""
        now = self._clock()
        return self._rivals.contended(now) or ticket.client.rivals.contended(now)

    def push(
        self,
        caller: Caller,
        item: Item,
        size: int,
        priority: int = 0,
        group: Hashable | None = None,
        place: int | None = None,
        under_way: bool = False,
    ) -> Ticket[Item]:
        tenant = self._tenants.get(caller.tenant) or self._admit_tenant(caller.tenant)
        client = tenant.holder.by_name.get(caller.client) or _admit_client(tenant.holder, caller.client)
        if not under_way:
            _check_bounds(caller, tenant if caller.tenant.keyed else client, size)
        tenant.weight = caller.tenant.rights.weight
        now = self._clock()
        tenant.arrive(size, now, place)
        client.arrive(size, now, place)
        order = priority or _DEFAULT_PRIORITY, next(self._counter) - under_way * _HEAD_START
        ticket = Ticket(tenant, client, item, size, group, order, place)
        self._file(ticket)
        return ticket

    def first(self) -> Ticket[Item]:
        """The ticket whose turn it is. The queue must not be empty."""
        return self._rivals.turns[0][2].holder.rivals.turns[0][2].holder[0][2]

    def in_order(self) -> Iterator[Ticket[Item]]:
        for _, _, tenant in self._rivals.turns:
            for _, _, client in tenant.holder.rivals.turns:
                for _, _, ticket in client.holder:
                    yield ticket

    def heads(self, clients_each: int, depth: int) -> Iterator[list[Ticket[Item]]]:
        """The next few tickets of each waiting client, in fair order."""
        for _, _, tenant in self._rivals.turns:
            for _, _, client in tenant.holder.rivals.turns[:clients_each]:
                yield [entry[2] for entry in client.holder[:depth]]

    def take(self, ticket: Ticket[Item], estimate: float, in_turn: bool = True) -> None:
        """Start a ticket, and charge its estimate until `settle` corrects that."""
        self._unfile(ticket)
        ticket.charged = estimate
        for share in (ticket.tenant, ticket.client):
            if in_turn and share.virtual_time > share.rivals.now:
                share.rivals.now = share.virtual_time
            share.update(-1, ticket.size, 1, estimate)

    def taken_at(self, ticket: Ticket[Item], place: int) -> None:
        """Needed only where there are several devices."""
        for share in (ticket.tenant, ticket.client):
            share.place = place
            share.rivals.limit_credit(place)

    def take_companions(
        self,
        first: Ticket[Item],
        lead: float,
        estimate_if_fits: Callable[[Item], float | None],
        eligible: Callable[[list[Ticket[Item]]], Iterator[Ticket[Item]]] = iter,
    ) -> list[Ticket[Item]]:
        """Take more of a ticket's group, in fair order. Rivals may go at most `lead` seconds ahead of their turn.

        `eligible` picks from each client's tickets.
        """
        members = self._groups.get(first.group)
        if not members:
            return []

        candidates: list[tuple[float, float, tuple[int, int], Ticket[Item], Iterator[Ticket[Item]]]] = []

        def line_up(line: Iterator[Ticket[Item]]) -> None:
            if (ticket := next(line, None)) is not None:
                place = ticket.tenant.virtual_time, ticket.client.virtual_time, ticket.order
                heapq.heappush(candidates, (*place, ticket, line))

        for tickets in members.values():
            line_up(eligible(list(tickets)))
        taken = []
        while candidates:
            _, _, _, ticket, line = heapq.heappop(candidates)
            theirs, ours = ticket.rivals_with(first)
            if theirs is not ours and not theirs.within(ours.virtual_time, lead):
                continue
            estimate = estimate_if_fits(ticket.item)
            if estimate is None:
                continue
            self.take(ticket, estimate, in_turn=False)
            taken.append(ticket)
            line_up(line)
        return taken

    def raise_charge(self, ticket: Ticket[Item], seconds: float) -> None:
        """Keep up with a running ticket that has outlasted its estimate."""
        if seconds > ticket.charged:
            for share in (ticket.tenant, ticket.client):
                share.update(0, 0, 0, seconds - ticket.charged)
            ticket.charged = seconds

    def settle(self, ticket: Ticket[Item], seconds: float, requeue: bool = False, run_seconds: float = 0.0) -> None:
        """Replace a taken ticket's estimate with its real cost. `requeue` gives it its old place back."""
        if requeue:
            self._file(ticket)
        now = self._clock()
        for share in (ticket.tenant, ticket.client):
            share.update(requeue, ticket.size, -1, seconds - ticket.charged)
            share.leave_if_idle(run_seconds, now)

    def remove(self, ticket: Ticket[Item]) -> None:
        """Withdraw a waiting ticket."""
        self._unfile(ticket)
        for share in (ticket.tenant, ticket.client):
            share.update(-1, ticket.size, 0, 0.0)
            share.leave_if_idle(0.0, self._clock())

    def held_until(self, answered: Sender, next_up: Sender) -> float:
        """How long to keep the next turn for a sender that was just answered.

        A caller with one request at a time has none waiting at the moment of choice, and would lose every other turn.
        """
        own, rival = answered.rivals_with(next_up)
        return own.expected_until(own.weight / rival.weight) if own.well_behind(rival) else -math.inf

    def _admit_tenant(self, tenant: Tenant) -> Share[_Clients]:
        self._tenants = {known: share for known, share in self._tenants.items() if not (known.removed and share.idle)}
        return self._tenants.setdefault(tenant, Share(self._rivals, _Clients()))

    def _file(self, ticket: Ticket[Item]) -> None:
        ticket.waiting = True
        self._waiting += 1
        self._placed[ticket.place][ticket] = None
        insort(ticket.client.holder, (*ticket.order, ticket))
        if ticket.group is not None:
            self._groups.setdefault(ticket.group, {}).setdefault(ticket.client, {})[ticket] = None

    def _unfile(self, ticket: Ticket[Item]) -> None:
        ticket.waiting = False
        self._waiting -= 1
        del self._placed[ticket.place][ticket]
        line = ticket.client.holder
        del line[bisect_left(line, ticket.order)]
        if ticket.group is not None:
            members = self._groups[ticket.group]
            del members[ticket.client][ticket]
            if not members[ticket.client]:
                del members[ticket.client]
            if not members:
                del self._groups[ticket.group]


def _admit_client(clients: _Clients, name: str) -> Share[_Line]:
    if len(clients.by_name) >= MAX_CLIENTS:
        clients.by_name = {known: share for known, share in clients.by_name.items() if not share.idle}
    if len(clients.by_name) >= MAX_CLIENTS:
        name = _OVERFLOW_CLIENT
    return clients.by_name.setdefault(name, Share(clients.rivals, []))


def _check_bounds(caller: Caller, share: Share[Any], size: int) -> None:
    rights = caller.tenant.rights
    caller.require_queue_room(share.waiting)
    if share.waiting and share.waiting_bytes + size > rights.max_queue_bytes:
        raise Cause.QUEUE_FULL.error(
            f"the queue of {caller.label} is full: it holds {share.waiting_bytes} bytes, this request has {size}, "
            f"and the limit is {rights.max_queue_bytes} (max_queue_bytes)"
        )
