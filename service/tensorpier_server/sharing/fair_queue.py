"""Start-time fair queuing over clients, by device time. Pure logic: it has no clock and does no I/O.

Each client has a virtual time, which is the device time that it has been charged. The waiting client with the
lowest goes next. A client that returns from idling is brought up to the present, so idling earns no credit.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tensorpier.protocol.errors import Cause, quoted

Item = TypeVar("Item")

# Names are the clients' own choice, so their number is bounded. The rest share one place.
MAX_CLIENTS = 1024
_OVERFLOW_CLIENT = "(other clients)"
# 1 is the most urgent level. A request that names none yields to those and to nobody else.
_DEFAULT_PRIORITY = 2


@dataclass(eq=False, slots=True)
class _Client(Generic[Item]):
    name: str
    virtual_time: float
    # A heap by priority, then arrival. Entries that no longer wait are skipped when they surface.
    tickets: list[tuple[int, int, "Ticket[Item]"]] = field(default_factory=list)
    waiting: int = 0
    waiting_bytes: int = 0
    running: int = 0
    turn: int = -1  # which entry of the turn heap is current


@dataclass(eq=False, slots=True)
class Ticket(Generic[Item]):
    """An item's place in the queue. Tickets with the same `group` may be taken together."""

    item: Item
    size: int
    group: Hashable | None
    client: _Client[Item]
    order: tuple[int, int]
    waiting: bool = False
    charged: float = 0.0


class FairQueue(Generic[Item]):
    def __init__(self, max_waiting: int, max_waiting_bytes: int) -> None:
        self._max_waiting = max_waiting
        self._max_waiting_bytes = max_waiting_bytes
        self._clients: dict[str, _Client[Item]] = {}
        self._turns: list[tuple[float, int, _Client[Item]]] = []
        self._groups: dict[Hashable, dict[_Client[Item], dict[Ticket[Item], None]]] = {}
        self._counter = itertools.count()
        self._now = 0.0
        self._waiting = 0
        self._running = 0

    def __len__(self) -> int:
        return self._waiting

    @property
    def contended(self) -> bool:
        """Whether more than one client has wanted the device since it was last idle."""
        return len(self._clients) > 1

    def count(self, group: Hashable) -> int:
        return sum(map(len, self._groups.get(group, {}).values()))

    def push(self, name: str, item: Item, size: int, priority: int = 0, group: Hashable | None = None) -> Ticket[Item]:
        client = self._clients.get(name) or self._admit(name)
        if client.waiting >= self._max_waiting:
            raise Cause.QUEUE_FULL.error(
                f"the queue of client {quoted(client.name)} is full: the limit is {self._max_waiting} "
                "waiting requests (max_queue)"
            )
        if client.waiting and client.waiting_bytes + size > self._max_waiting_bytes:
            raise Cause.QUEUE_FULL.error(
                f"the queue of client {quoted(client.name)} is full: it holds {client.waiting_bytes} bytes, this "
                f"request has {size}, and the limit is {self._max_waiting_bytes} (max_queue_bytes)"
            )
        if not client.waiting and not client.running:
            client.virtual_time = max(client.virtual_time, self._now)
        ticket = Ticket(item, size, group, client, (priority or _DEFAULT_PRIORITY, next(self._counter)))
        self._enqueue(ticket)
        return ticket

    def pop(self, estimate: Callable[[Item], float]) -> Ticket[Item] | None:
        """Take the ticket whose turn it is, and charge its estimate until `settle` corrects that."""
        while self._turns:
            _, turn, client = heapq.heappop(self._turns)
            if turn != client.turn or not client.waiting:
                continue
            while not (ticket := heapq.heappop(client.tickets)[2]).waiting:
                pass
            self._now = max(self._now, client.virtual_time)
            self._start(ticket, estimate(ticket.item))
            return ticket
        return None

    def pop_companions(
        self, group: Hashable, lead: float, estimate_if_fits: Callable[[Item], float | None]
    ) -> list[Ticket[Item]]:
        """Take more of a group, in fair order, from clients at most `lead` seconds ahead of their turn."""
        members = self._groups.get(group)
        if not members:
            return []
        candidates = [(client.virtual_time, client.turn, client) for client in members]
        heapq.heapify(candidates)
        taken = []
        while candidates and candidates[0][0] <= self._now + lead:
            client = heapq.heappop(candidates)[2]
            ticket = next(iter(members[client]))
            estimate = estimate_if_fits(ticket.item)
            if estimate is None:
                continue
            self._start(ticket, estimate)
            taken.append(ticket)
            if client in members:
                heapq.heappush(candidates, (client.virtual_time, client.turn, client))
        return taken

    def settle(self, ticket: Ticket[Item], seconds: float, requeue: bool = False) -> None:
        """Replace a taken ticket's estimate with what it really cost. `requeue` gives it its old place back."""
        client = ticket.client
        client.virtual_time += seconds - ticket.charged
        client.running -= 1
        self._running -= 1
        if requeue:
            self._enqueue(ticket)
        self._reschedule(client)

    def remove(self, ticket: Ticket[Item]) -> None:
        """Withdraw a waiting ticket."""
        self._dequeue(ticket)
        self._tidy(ticket.client)

    def _admit(self, name: str) -> _Client[Item]:
        if len(self._clients) >= MAX_CLIENTS:
            self._clients = {key: client for key, client in self._clients.items() if client.waiting or client.running}
        if len(self._clients) >= MAX_CLIENTS:
            name = _OVERFLOW_CLIENT
        return self._clients.setdefault(name, _Client(name, self._now))

    def _enqueue(self, ticket: Ticket[Item]) -> None:
        client = ticket.client
        heapq.heappush(client.tickets, (*ticket.order, ticket))
        ticket.waiting = True
        client.waiting += 1
        client.waiting_bytes += ticket.size
        self._waiting += 1
        if ticket.group is not None:
            self._groups.setdefault(ticket.group, {}).setdefault(client, {})[ticket] = None
        if client.waiting == 1:
            self._reschedule(client)

    def _dequeue(self, ticket: Ticket[Item]) -> None:
        client = ticket.client
        ticket.waiting = False
        client.waiting -= 1
        client.waiting_bytes -= ticket.size
        self._waiting -= 1
        if ticket.group is not None:
            members = self._groups[ticket.group]
            del members[client][ticket]
            if not members[client]:
                del members[client]
            if not members:
                del self._groups[ticket.group]

    def _start(self, ticket: Ticket[Item], estimate: float) -> None:
        self._dequeue(ticket)
        ticket.charged = estimate
        ticket.client.virtual_time += estimate
        ticket.client.running += 1
        self._running += 1
        self._reschedule(ticket.client)

    def _reschedule(self, client: _Client[Item]) -> None:
        if client.waiting:
            client.turn = next(self._counter)
            heapq.heappush(self._turns, (client.virtual_time, client.turn, client))
        self._tidy(client)

    def _tidy(self, client: _Client[Item]) -> None:
        """Drop stale heap entries once they outnumber the live ones, and all debts once nobody wants the device."""
        if not self._waiting and not self._running:
            self._clients.clear()
            self._turns.clear()
            return
        if len(client.tickets) > 2 * client.waiting:
            client.tickets = [entry for entry in client.tickets if entry[2].waiting]
            heapq.heapify(client.tickets)
        if len(self._turns) > 4 * len(self._clients) + 64:
            self._turns = [entry for entry in self._turns if entry[1] == entry[2].turn and entry[2].waiting]
            heapq.heapify(self._turns)
