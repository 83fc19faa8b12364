"""Bounds the bytes that the gRPC library holds for us: unfinished messages, and the windows of unread calls.

The library does not tell how many they are. But the kernel counts the bytes that each connection has received, and we
count those that we have read. The difference also includes framing and messages that were dropped, so it is capped by
how far the heap has really grown, and is forgotten once the connection has no calls.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.grpc.calls import Call
from tensorpier_server.api.grpc.connections import Connection, Connections, too_much_buffered
from tensorpier_server.common.process_memory import heap_bytes
from tensorpier_server.common.running_time import running_time
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.tenant import NOBODY, Caller, Tenant

# The most that a call can send before it is read.
WINDOW_BYTES = 2 * 1024 * 1024
_NEGLIGIBLE_BYTES = 64 * 1024
_ROUTINE_SECONDS = 1.0  # between measurements while the heap is small
_QUIET_SECONDS = 0.25  # without data, after which a connection is not in the middle of a burst
_GRACE_SECONDS = 1.0  # for aborted calls to end
_URGENT_FACTOR = 1.5  # times the limit, past which they get no grace
_PATIENT_CHECKS = 3  # for which another front end, whose tenants hold more, is left to act first
_CONNECTIONS_IN_A_TURN = 64
_COPIES_IN_FLIGHT = 3  # of a request on the heap: as it came, as parsed, and as tensors


class _Holder(NamedTuple):
    size: int
    connection: Connection
    caller: Caller

    def suspicion(self) -> tuple[bool, float]:
        """Connections lose their calls in this order, greatest first.

        One that has been quiet since a whole message most likely holds nothing: its size is framing and dropped
        messages. Such connections go last, and the one that has been quiet longest goes last of all.
        """
        rest = self.connection.at_rest
        if rest is None or time.monotonic() < rest[1] + _QUIET_SECONDS:
            return True, self.size
        return False, rest[1]


class BufferedBytes:
    """Keeps those bytes, over all front ends, under `max_bytes_in_flight` plus one request of the largest size.

    Over that, the tenant with most has calls aborted, on its connection with most. Idle connections go last.
    """

    def __init__(self, engine: Engine, connections: Connections) -> None:
        self._limit = engine.in_flight.limit + engine.max_request
        self._connections, self._in_flight = connections, engine.in_flight
        self._tally = engine.tally("grpc bytes buffered")
        self._published = Counter[Tenant]()
        self._least_heap = heap_bytes()
        self._routine_at = 0.0
        self._checks_over = 0
        self._barred: list[Connection] = []
        self._idle: set[Connection] = set()  # those without calls at the last routine check
        self._aborted_at: dict[Connection, float] = {}  # while the total is over the limit

    def has_room(self) -> bool:
        """Whether the library holds so little that more messages may be read at once."""
        return self._tally.total < self._limit / 2

    async def check(self) -> None:
        if not (self._connections.active or self._published):
            return
        is_routine = time.monotonic() >= self._routine_at
        is_small = self._heap_growth() + self._published.total() < self._limit / (2 * self._tally.writers)
        if is_small and not (is_routine or self._barred):
            return
        if any(connection.calls and not connection.sockets for connection in self._connections.active):
            await self._connections.take_census()
        if is_routine:
            self._routine_at = time.monotonic() + _ROUTINE_SECONDS
            await self._forget_idle_and_end_stalled()
        holders = await self._measure()
        self._publish(holders)
        self._checks_over = self._checks_over + 1 if self._tally.total > self._limit else 0
        were_barred, self._barred = self._barred, []
        for connection in were_barred:
            connection.barred = None
        if not self._checks_over:
            self._aborted_at.clear()
        elif self._is_ours_to_act():
            self._make_room(holders)

    def _heap_growth(self) -> int:
        """An upper bound of what the library holds."""
        self._least_heap = min(self._least_heap, heap := heap_bytes())
        return heap - self._least_heap

    async def _forget_idle_and_end_stalled(self) -> None:
        active, now = self._connections.active, running_time()
        were_idle, self._idle = self._idle, set()
        for index, connection in enumerate(list(active), 1):
            for call in connection.calls:
                if call.awaits_message and now > call.read_deadline:
                    call.abort(Cause.TIMEOUT.error("the request stalled: its message did not arrive in time"))
            # Twice idle, so that these are not the bytes of calls that the library has yet to hand over.
            if not connection.busy and connection in were_idle:
                connection.accounted_bytes = connection.received_bytes()
                active.discard(connection)
            elif not connection.busy:
                self._idle.add(connection)
            if not index % _CONNECTIONS_IN_A_TURN:
                await asyncio.sleep(0)

    async def _measure(self) -> list[_Holder]:
        sizes = {}
        for index, connection in enumerate(list(self._connections.active), 1):
            if connection.busy or connection.barred:
                sizes[connection] = (received := connection.received_bytes()), connection.accounted_bytes
                if connection.has_read:
                    connection.has_read, connection.at_rest = False, (received, time.monotonic())
                elif connection.at_rest and received > connection.at_rest[0] + _NEGLIGIBLE_BYTES:
                    connection.at_rest = None
            if not index % _CONNECTIONS_IN_A_TURN:
                await asyncio.sleep(0)
        holders, growth = [], self._heap_growth()
        guesses = self._guess([each for each, (received, _) in sizes.items() if each.sockets and not received], growth)
        for connection, (received, accounted) in sizes.items():
            connection.accounted_bytes = max(connection.accounted_bytes, received - growth)
            size = max(0, min(received - accounted, growth)) + sum(call.retained_bytes for call in connection.calls)
            size += guesses.get(connection, 0)
            if size > _NEGLIGIBLE_BYTES and (caller := connection.barred or _suspect(connection)):
                holders.append(_Holder(size, connection, caller))
        scale = min(1.0, growth / max(1, sum(holder.size for holder in holders)))
        return [holder._replace(size=int(holder.size * scale)) for holder in holders]

    def _guess(self, uncounted: list[Connection], growth: int) -> dict[Connection, int]:
        """Some sandboxes count no bytes. There, calls that await a message share the heap's unexplained growth."""
        unexplained = max(0, growth - _COPIES_IN_FLIGHT * self._in_flight.total)
        counts = {connection: sum(call.awaits_message for call in connection.calls) for connection in uncounted}
        calls = max(1, sum(counts.values()))
        return {connection: unexplained * count // calls for connection, count in counts.items()}

    def _publish(self, holders: list[_Holder]) -> None:
        sizes = Counter[Tenant]()
        for holder in holders:
            sizes[holder.caller.tenant] += holder.size
        for tenant in sizes.keys() | self._published.keys():
            self._tally.add(tenant, sizes[tenant] - self._published[tenant])
        self._published = sizes

    def _is_ours_to_act(self) -> bool:
        """A front end sees only the tenants that are connected to it. One of them always sees its part of the total."""
        seen, total = sum(map(self._tally.of, self._published)), self._tally.total
        return 2 * seen >= total or (self._checks_over > _PATIENT_CHECKS and seen * self._tally.writers >= total)

    def _make_room(self, holders: list[_Holder]) -> None:
        excess, by_tenant = self._tally.total - self._limit, defaultdict[Tenant, list[_Holder]](list)
        for holder in sorted(holders, key=_Holder.suspicion):
            by_tenant[holder.caller.tenant].append(holder)
        sizes = {tenant: self._tally.of(tenant) for tenant in by_tenant}
        while excess > 0 and sizes:
            # Calls that need no key take only small messages, so whatever they hold beyond that goes first.
            tenant = NOBODY.tenant if sizes.get(NOBODY.tenant, 0) > WINDOW_BYTES else max(sizes, key=sizes.__getitem__)
            if not by_tenant[tenant]:  # the rest is on other front ends
                return
            holder = by_tenant[tenant].pop()
            self._abort_some(holder)
            excess -= holder.size
            sizes[tenant] -= holder.size

    def _abort_some(self, holder: _Holder) -> None:
        """Abort one kind of call. While the connection still holds too much, later checks go on to the other kinds."""
        connection, now = holder.connection, time.monotonic()
        is_urgent = self._tally.total > self._limit * _URGENT_FACTOR
        if (aborted_at := self._aborted_at.get(connection)) is not None:
            connection.barred = holder.caller
            self._barred.append(connection)
            is_urgent = is_urgent or now > aborted_at + _GRACE_SECONDS
            if not is_urgent and any(call.refusal for call in connection.calls):
                return
        calls = [call for call in connection.calls if call.caller.principal == holder.caller.principal]
        doomed = _first_to_go([call for call in calls if call.refusal is None and call.awaits_message])
        for call in doomed:
            call.abort(too_much_buffered())
        if doomed or aborted_at is None:
            self._aborted_at[connection] = now
        elif is_urgent:  # its client reads no status, outruns the refusals, or sends what no call reads
            connection.shut_down()


def _suspect(connection: Connection) -> Caller | None:
    """Who most likely sent a connection's bytes. A gateway's connection carries the calls of several tenants."""
    by_principal = defaultdict[Hashable, list[Call]](list)
    for call in connection.calls:
        by_principal[call.caller.principal].append(call)

    def likelihood(own: list[Call]) -> tuple[int, int, int]:
        """Several unary calls come first, then several streams, then a lone unary call."""
        waiting = [call for call in own if call.awaits_message and call.refusal is None]
        unary = sum(call.route.is_unary for call in waiting)
        return max(1, unary), len(waiting), unary

    return max(by_principal.values(), key=likelihood)[0].caller if by_principal else None


def _first_to_go(calls: list[Call]) -> list[Call]:
    """A unary call has a message on its way, while a stream may be idle. The oldest read is left to finish."""
    unary, streams = ([call for call in calls if call.route.is_unary is wanted] for wanted in (True, False))
    reading, unread = ([call for call in unary if call.is_reading is wanted] for wanted in (True, False))
    return reading[1:] or unread or streams[1:] or reading or streams
