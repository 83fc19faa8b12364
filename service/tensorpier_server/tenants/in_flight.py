"""`max_bytes_in_flight`: the requests and responses that the server holds, from first byte in to last byte out."""

from collections.abc import Hashable
from typing import Self, TypeAlias

from tensorpier.protocol.errors import Cause
from tensorpier_server.tenants.tally import Tallies, Tally
from tensorpier_server.tenants.tenant import NOBODY, Caller

# A reservation's size, and how much of it is in each of the two ledgers.
Reserved: TypeAlias = tuple[int, int, int]

# Smaller requests are bounded by max_queue alone, so that nothing crowds out a light caller or a lease's renewal.
_COUNTED_BYTES = 64 * 1024
# Callers without a key choose their own names, so all of them together must leave room for those with one.
_KEYLESS_PART = 0.75


def _has_room(ledger: Tally, principal: Hashable, size: int, already: int, limit: int) -> bool:
    """No principal may hold more than is still free, so there is always room for a newcomer.

    `size` has just been added. `already` is what the same request held, which does not count against it twice.
    """
    total = ledger.total - size
    free = limit - total
    if isinstance(principal, Caller):
        free = min(free, int(limit * _KEYLESS_PART) - ledger.keyless + size)
    # One request alone is bounded by max_request and max_response.
    return total == already or ledger.of(principal) - already <= free


def _take(ledger: Tally, principal: Hashable, size: int, already: int, limit: int) -> bool:
    ledger.add(principal, size)
    if not (fits := _has_room(ledger, principal, size, already, limit)):
        ledger.add(principal, -size)
    return fits


class BytesInFlight:
    """The server's account of the bytes that requests hold, in two ledgers with the same limit.

    A result's size is known only after its run, when a retryable refusal would have the client run it twice. So a
    result that does not fit goes to the overdraft, and its principal can start no more runs until that is read.
    """

    def __init__(self, limit: int, tallies: Tallies | None = None) -> None:
        self.limit = limit
        self.tallies = tallies = tallies or Tallies()
        self.admitted, self.overdraft = tallies.named("bytes admitted"), tallies.named("bytes overdrawn")

    @property
    def total(self) -> int:
        return self.admitted.total + self.overdraft.total

    def require_not_overdrawn(self, caller: Caller) -> None:
        if over := self.overdraft.of(caller.principal):
            raise Cause.QUEUE_FULL.error(
                f"{caller.label} has {over} bytes of unread results over its part of the limit of {self.limit} "
                "(max_bytes_in_flight)"
            )


class ByteReservation:
    """One request's part of the bytes in flight."""

    __slots__ = ("_admitted", "_continued", "_in_flight", "_is_open", "_overdrawn", "caller", "size")

    _continued: Reserved

    def __init__(self, in_flight: BytesInFlight | None, caller: Caller, size: int) -> None:
        self.caller = caller
        self.size = size
        self._in_flight = in_flight
        self._is_open = True
        self._admitted = self._overdrawn = 0
        if size > _COUNTED_BYTES:
            self.grow(0)

    @classmethod
    def continuing(cls, in_flight: BytesInFlight, caller: Caller, reserved: Reserved) -> Self:
        """The engine's side of a reservation that a front end in another process holds. It ends with `hand_back`."""
        reservation = cls(in_flight, caller, 0)
        reservation.size, reservation._admitted, reservation._overdrawn = reservation._continued = reserved
        return reservation

    @property
    def reserved(self) -> Reserved:
        return self.size, self._admitted, self._overdrawn

    @property
    def is_counted(self) -> bool:
        return self.size > _COUNTED_BYTES

    def hand_back(self) -> Reserved:
        """End a `continuing` reservation. Returns its growth, which stays counted for the front end to `take_over`."""
        self._is_open, (size, admitted, overdrawn) = False, self._continued
        return self.size - size, self._admitted - admitted, self._overdrawn - overdrawn

    def take_over(self, growth: Reserved) -> None:
        size, admitted, overdrawn = growth
        self.size += size
        self._admitted += admitted
        self._overdrawn += overdrawn
        if not self._is_open:
            self.release()

    def grow(self, size: int, has_run: bool = False) -> None:
        """Once the request `has_run`, even in part, it is never refused in a way that invites a retry."""
        if (in_flight := self._in_flight) is None or not self._is_open:
            return
        self.size += size
        if self.size <= _COUNTED_BYTES:
            return
        principal, limit, more = self.caller.principal, in_flight.limit, self.size - self._admitted - self._overdrawn
        if _take(in_flight.admitted, principal, more, self._admitted, limit):
            self._admitted += more
        elif not has_run:
            held = in_flight.admitted.of(principal)
            raise Cause.QUEUE_FULL.error(
                f"{self.caller.label} has {held} bytes of requests and replies in flight, and {more} more is over its "
                f"part of the limit of {limit} (max_bytes_in_flight)"
            )
        elif _take(in_flight.overdraft, principal, more, self._overdrawn, limit):
            self._overdrawn += more
        else:
            raise Cause.TOO_LARGE.error(
                f"the request ran, but there is no room for its result of {size} bytes: unread results are far over "
                f"the limit of {limit} (max_bytes_in_flight)"
            )

    def shrink(self, size: int) -> None:
        """Give back the bytes of a response that has been sent, while the request goes on."""
        if self._in_flight is not None and self._is_open:
            self.size -= size
            self._give_back(self._in_flight, max(0, self._admitted + self._overdrawn - self.size))

    def release(self) -> None:
        """Give everything back. Later `grow` calls are not counted, so a cancelled request cannot leak bytes."""
        if (self._admitted or self._overdrawn) and self._in_flight is not None:
            self._give_back(self._in_flight, self._admitted + self._overdrawn)
        self._is_open = False

    def _give_back(self, in_flight: BytesInFlight, size: int) -> None:
        overdrawn = min(size, self._overdrawn)
        in_flight.overdraft.add(self.caller.principal, -overdrawn)
        in_flight.admitted.add(self.caller.principal, overdrawn - size)
        self._overdrawn -= overdrawn
        self._admitted -= size - overdrawn


# Of a request that needs no key, or that the server makes itself.
UNCOUNTED = ByteReservation(None, NOBODY, 0)
