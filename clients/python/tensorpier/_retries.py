"""When to try a call again, and for how long."""

import math
import random
import time
from collections.abc import Callable
from types import EllipsisType
from typing import TypeAlias

from tensorpier._calls import NoReplyError, UnreachableError, timed_out
from tensorpier._correlation import not_retried
from tensorpier._stops import Stop
from tensorpier.protocol.errors import Cause, OdlaError

# Seconds, None for no limit, or ... for the client's default.
Timeout: TypeAlias = float | EllipsisType | None

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
# Long enough to ride out a restart, and short enough that a wrong address is soon reported.
_UNREACHABLE_SECONDS = 5.0


class Attempts:
    """The tries of one call, which share one deadline."""

    def __init__(self, timeout: float | None, retries: int | None, stop: Stop | None = None) -> None:
        self.stop = stop
        self.patience: Callable[[], float] = lambda: 0.0  # for a server that is out of reach, beyond the usual
        self.paused_by: OdlaError | None = None  # between tries
        self.resends = True  # whether a request that got no reply is simply sent again
        self.lost_a_reply = False
        self.was_rate_limited = False
        self.at_most_once = False  # only a request that has certainly not run is sent again
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._retries = math.inf if retries is None else retries
        self._pause = _FIRST_PAUSE_SECONDS
        self._unreachable_since = math.inf

    def time_left(self) -> float | None:
        left = self._deadline - time.monotonic()
        self.paused_by = None
        if left <= 0 or (self.stop is not None and self.stop.requested):
            raise timed_out()
        return None if left == math.inf else left

    def single(self, seconds: float) -> "Attempts":
        """One try of a side call, within this deadline."""
        return Attempts(min(seconds, self.time_left() or seconds), 0, self.stop)

    def pause_after(self, error: OdlaError) -> float:
        """How long to wait before the next try. Raises `error` if there is to be none."""
        if self.at_most_once and error.retryable and _may_have_run(error):
            raise not_retried(f"the call was not sent again, because it may have run: {error}", error) from error
        if isinstance(error, NoReplyError):
            self.lost_a_reply = True
            if not self.resends:
                raise error
        now = time.monotonic()
        unreachable = isinstance(error, UnreachableError)
        self._unreachable_since = min(self._unreachable_since, now) if unreachable else math.inf
        out_of_patience_at = self._unreachable_since + _UNREACHABLE_SECONDS + self.patience()
        # Jitter keeps refused clients from all coming back at once.
        pause = (error.retry_after or 0.0) + self._pause * random.uniform(0.5, 1.0)
        self.was_rate_limited |= error.retry_after is not None
        give_up_at = min(self._deadline - _FIRST_PAUSE_SECONDS, out_of_patience_at)
        if not error.retryable or self._retries <= 0 or now + pause >= give_up_at:
            raise error
        self._retries -= 1
        self.paused_by = error
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause


def _may_have_run(error: OdlaError) -> bool:
    """A 503 may come from a gateway whose replica has died, or from a shutdown that cut a run short."""
    if isinstance(error, UnreachableError):
        return isinstance(error, NoReplyError)
    return error.cause is not Cause.QUEUE_FULL
