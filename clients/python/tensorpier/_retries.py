"""When to try a call again, and for how long."""

import math
import random
import time
from types import EllipsisType
from typing import TypeAlias

from tensorpier._calls import UnreachableError, timed_out
from tensorpier.protocol.errors import OdlaError

# Seconds, None for no limit, or ... for the client's default.
Timeout: TypeAlias = float | EllipsisType | None

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
# Long enough to ride out a restart, and short enough that a wrong address is soon reported.
_UNREACHABLE_SECONDS = 5.0
_YEAR_SECONDS = 365 * 24 * 3600


class Attempts:
    """The tries of one call, which share one deadline."""

    def __init__(self, timeout: float | None, retries: int | None) -> None:
        self._deadline = math.inf if timeout is None or timeout > _YEAR_SECONDS else time.monotonic() + timeout
        self._retries = math.inf if retries is None else retries
        self._pause = _FIRST_PAUSE_SECONDS
        self._unreachable_until = math.inf

    def time_left(self) -> float | None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise timed_out()
        return None if left == math.inf else left

    def pause_after(self, error: OdlaError) -> float:
        """How long to wait before the next try. Raises `error` if there is to be none."""
        now = time.monotonic()
        unreachable = isinstance(error, UnreachableError)
        self._unreachable_until = min(self._unreachable_until, now + _UNREACHABLE_SECONDS) if unreachable else math.inf
        # Jitter keeps refused clients from all coming back at once.
        pause = self._pause * random.uniform(0.5, 1.0)
        give_up_at = min(self._deadline - _FIRST_PAUSE_SECONDS, self._unreachable_until)
        if not error.retryable or self._retries <= 0 or now + pause >= give_up_at:
            raise error
        self._retries -= 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause
