"""The values of a computation while it runs, and the memory that they count for."""

from collections.abc import Iterable
from typing import Self

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.executor.pinned_inputs import Value
from tensorpier_server.executor.resident import Resident
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.in_flight import ByteReservation


class MemoryTally:
    """The bytes of one request's live values. It enforces `run_memory`, and reserves their peak as in flight."""

    def __init__(self, reservation: ByteReservation, limit: int) -> None:
        self._reservation = reservation
        self._limit = limit
        self._held = self._most = 0

    def add(self, size: int) -> None:
        self._held += size

    def settle(self) -> None:
        """Check the limit and reserve the bytes, between stages."""
        if self._held > self._limit:
            raise Cause.TOO_LARGE.error(
                f"the computation holds {self._held} bytes of values at once; the limit is {self._limit} (run_memory)"
            )
        self.reach(self._held)

    def reach(self, size: int) -> None:
        if size > self._most:
            self._reservation.grow(size - self._most, has_run=True)
            self._most = size


class Values(dict[str, Value]):
    """A running computation's values, by name. Those that steps made are freed after their last use, or on exit."""

    def __init__(self, tally: MemoryTally, given: dict[str, Value]) -> None:
        super().__init__(given)
        # A step may change the caller's resident tensors, and nothing else.
        self.in_place = frozenset(name for name, value in given.items() if isinstance(value, Resident) and value.listed)
        self._tally = tally
        self._made: dict[str, int] = {}  # with their sizes

    def add(self, name: str, value: Array | Resident) -> None:
        self[name] = value
        self._made[name] = value.size if isinstance(value, Resident) else size_of({name: value})
        self._tally.add(self._made[name])

    def made_on_device(self, name: str) -> Resident | None:
        value = self.get(name)
        return value if name in self._made and isinstance(value, Resident) else None

    def free(self, names: Iterable[str]) -> None:
        for name in names:
            if (resident := self.made_on_device(name)) is not None:
                resident.evict()
            self._tally.add(-self._made.pop(name, 0))
            self.pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free(list(self._made))
