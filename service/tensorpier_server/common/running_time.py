"""A clock that stands still while this process does: under SIGSTOP, in a paused container or VM, or on a stalled loop.

Leases and limits on run time go by it, since nobody could renew the one or answer within the other meanwhile.
"""

import asyncio
import time

_TICK_SECONDS = 0.1
# A longer gap between two readings is a freeze, of which only this much is counted.
_LONGEST_GAP_SECONDS = 0.3


class RunningTime:
    """The seconds for which the event loop has been running. Call it to read it, on the loop's thread."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_GAP_SECONDS)
        return self._seconds

    def keep_ticking(self) -> None:
        """Without this, an idle process would seem frozen."""
        self()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self.keep_ticking)


running_time = RunningTime()
