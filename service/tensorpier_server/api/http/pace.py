"""The slowest pace at which an HTTP client may send and read, and how long it may idle."""

import time

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, OdlaError

_SLOWEST_BYTES_A_SECOND = 1024
_SLOW_READER_SECONDS = 120


class Pace:
    """How far one connection's client lags the slowest rate. It is sampled, so that no request reads the clock."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self.active_at = time.monotonic()  # roughly
        self._stage, self._moved = (0, False), 0
        self._seconds_behind = 0.0

    def check(
        self, elapsed: float, replies: int, moved: int, is_receiving: bool, is_busy: bool, is_sending: bool
    ) -> OdlaError | None:
        """The reason to drop the connection, if there is one. `replies` and the bytes `moved` count from its start."""
        stage_before, moved_before = self._stage, self._moved
        self._stage, self._moved = (replies, is_receiving), moved
        if self._stage != stage_before or (is_busy and not is_sending):
            self._seconds_behind, self.active_at = 0.0, time.monotonic()
            return None
        earned = max(0, moved - moved_before) / _SLOWEST_BYTES_A_SECOND
        self._seconds_behind = max(0.0, self._seconds_behind + elapsed - earned)
        allowed = _SLOW_READER_SECONDS if is_sending else STALL_SECONDS if is_receiving else self._idle_seconds
        if self._seconds_behind <= allowed:
            return None
        pace = f"{STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
        return Cause.TIMEOUT.error(f"the request stalled: it fell {pace}")
