"""`max_bytes_in_flight`: the requests and replies that the server holds, from first byte in to last byte out."""

from collections.abc import Hashable

from tensorpier.protocol.errors import Cause
from tensorpier_server.tenants.tenant import NOBODY, Caller

# Smaller requests are bounded by max_queue alone, so that nothing crowds out a light caller or a lease's renewal.
_COUNTED_BYTES = 64 * 1024
# Callers without a key choose their own names, so all of them together must leave room for those with one.
_KEYLESS_PART = 0.75


class BytesInFlight:
    """No principal may hold more than is still free, so whatever some take, there is room left for a newcomer."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = self._keyless = 0
        self._held: dict[Hashable, int] = {}

    def take(self, caller: Caller, size: int, already: int) -> None:
        """`already` is what the same request holds, which does not count against it twice."""
        principal = caller.principal
        held = self._held.get(principal, 0)
        free = self.limit - self.total
        if isinstance(principal, Caller):
            free = min(free, int(self.limit * _KEYLESS_PART) - self._keyless)
        # One request alone is bounded by max_request and max_response.
        if self.total > already and held - already + size > free:
            raise Cause.QUEUE_FULL.error(
                f"{caller.label} has {held} bytes of requests and replies in flight, and {size} more is over its "
                f"part of the limit of {self.limit} (max_bytes_in_flight)"
            )
        self._change(principal, size)

    def give_back(self, caller: Caller, size: int) -> None:
        self._change(caller.principal, -size)

    def _change(self, principal: Hashable, size: int) -> None:
        self.total += size
        if isinstance(principal, Caller):
            self._keyless += size
        if held := self._held.pop(principal, 0) + size:
            self._held[principal] = held


class ByteReservation:
    """One request's part of the bytes in flight."""

    __slots__ = ("_counted", "_ledger", "caller", "size")

    def __init__(self, ledger: BytesInFlight | None, caller: Caller, size: int) -> None:
        self.caller = caller
        self.size = size
        self._ledger = ledger
        self._counted = 0
        if size > _COUNTED_BYTES:
            self.grow(0)

    def grow(self, size: int) -> None:
        self.size += size
        if self.size > _COUNTED_BYTES and self._ledger is not None:
            self._ledger.take(self.caller, self.size - self._counted, self._counted)
            self._counted = self.size

    def release(self) -> None:
        """For good: what grows after its caller has hung up would never be given back."""
        if self._counted and self._ledger is not None:
            self._ledger.give_back(self.caller, self._counted)
        self._ledger = None


# Of a request that needs no key, or that the server makes itself.
UNCOUNTED = ByteReservation(None, NOBODY, 0)
