"""Paces the errors for missed deadlines, once there are so many that the front end itself is overloaded.

Such an error is of little use to its client, and frees a connection for a request that costs as much to refuse as to
serve. Holding it back keeps a pool of connections to what the server can do.
"""

import time
from collections.abc import Callable, Hashable

from tensorpier_server.tenants.tenant import Caller

_RATE, _BURST = 400, 1024  # for all callers together; a twentieth of a core
_OWN_RATE, _OWN_BURST = 10, 32  # a principal within these is never held for what others do
LONGEST_SECONDS = 5.0
_PRINCIPALS_KEPT = 4096


class LateRefusals:
    """Two leaky buckets, each kept as the time at which it will be empty."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._empty_at = 0.0
        self._own_empty_at: dict[Hashable, float] = {}

    def delay_for(self, caller: Caller) -> float:
        """Count one such error, and return the seconds for which to hold it."""
        now, principal = self._clock(), caller.principal
        if len(self._own_empty_at) >= _PRINCIPALS_KEPT:  # clients choose their names
            self._own_empty_at.clear()
        self._own_empty_at[principal], own = _add(self._own_empty_at.get(principal, now), now, _OWN_RATE, _OWN_BURST)
        self._empty_at, overall = _add(self._empty_at, now, _RATE, _BURST)
        return min(own, overall)


def _add(empty_at: float, now: float, rate: float, burst: int) -> tuple[float, float]:
    """A bucket with one more in it, and the seconds by which that is over its burst."""
    level = min(max(empty_at - now, 0.0) + 1 / rate, burst / rate + LONGEST_SECONDS)
    return now + level, max(0.0, level - burst / rate)


# Each front end's process has one.
LATE_REFUSALS = LateRefusals()
