"""A wait for the event loop to go quiet, for gathering requests that arrive too close together for a timer to serve."""

import asyncio
from collections.abc import Callable

# One turn reads all the HTTP requests or front ends' messages that have come. gRPC's library takes several to bring in
# each call, and more while its thread waits for the GIL.
_QUIET_TURNS, _QUIET_GRPC_TURNS = 8, 32
LONGEST_SECONDS = 0.005
# A lone caller has nobody to wait for. Callers count as several for this long after they last overlapped.
CROWDED_SECONDS = 0.1


class Lull:
    """Calls back once the loop has made some turns since the last `extend`, or `LONGEST_SECONDS` after the first.

    The loop's timers are no finer than a millisecond, and an idle turn lasts microseconds.
    """

    def __init__(self, clock: Callable[[], float], callback: Callable[[], None]) -> None:
        self.is_awaited = False
        self._clock = clock
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._turns_left = 0  # 0 unless `_turn` is scheduled
        self._ends_by = 0.0

    def extend(self, frontend: str) -> None:
        """Begin the wait or count its turns anew, for a request of this front end."""
        if not self.is_awaited:
            self.is_awaited, self._ends_by = True, self._clock() + LONGEST_SECONDS
        if not self._turns_left:
            self._loop.call_soon(self._turn)
        self._turns_left = _QUIET_GRPC_TURNS if frontend == "grpc" else _QUIET_TURNS

    def cancel(self) -> None:
        self.is_awaited = False

    def _turn(self) -> None:
        if self.is_awaited and self._turns_left > 1 and self._clock() < self._ends_by:
            self._turns_left -= 1
            self._loop.call_soon(self._turn)
            return
        self._turns_left = 0
        if self.is_awaited:
            self.is_awaited = False
            self._callback()
