"""`max_bytes_in_flight`: the requests and replies that the server holds, from first byte in to last byte out."""

from collections.abc import Hashable

from tensorpier.protocol.errors import Cause
from tensorpier_server.tenants.tenant import Caller

# Smaller requests are bounded by max_queue alone, so that nothing crowds out a light caller or a lease's renewal.
_COUNTED_BYTES = 64 * 1024


class BytesInFlight:
    """No party may hold more than is still free, so whatever some take, there is room left for a newcomer."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held: dict[Hashable, int] = {}

    def take(self, caller: Caller, size: int, already: int) -> None:
        """`already` is what the same request holds, which does not count against it twice."""
        party = caller.party
        held = self._held.get(party, 0)
        # One request alone is bounded by max_request and max_response.
        if self.total > already and held - already + size > self.limit - self.total:
            raise Cause.QUEUE_FULL.error(
                f"{caller.label} has {held} bytes of requests and replies in flight, and {size} more is over its "
                f"part of the limit of {self.limit} (max_bytes_in_flight)"
            )
        self._held[party] = held + size
        self.total += size

    def give_back(self, caller: Caller, size: int) -> None:
        party = caller.party
        self.total -= size
        if left := self._held.pop(party) - size:
            self._held[party] = left


class Claim:
    """One request's part of the bytes in flight."""

    __slots__ = ("_counted", "_ledger", "_size", "caller")

    def __init__(self, ledger: BytesInFlight | None, caller: Caller, size: int) -> None:
        self.caller = caller
        self._ledger = ledger
        self._size = self._counted = 0
        self.grow(size)

    @property
    def size(self) -> int:
        return self._size

    def grow(self, size: int) -> None:
        self._size += size
        if self._size > _COUNTED_BYTES and self._ledger is not None:
            self._ledger.take(self.caller, self._size - self._counted, self._counted)
            self._counted = self._size

    def release(self) -> None:
        """For good: what grows after its caller has hung up would never be given back."""
        if self._counted and self._ledger is not None:
            self._ledger.give_back(self.caller, self._counted)
        self._ledger = None
