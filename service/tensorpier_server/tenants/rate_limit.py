"""`rate_limit`: how many requests a second a tenant may start."""

import math

from tensorpier.protocol.errors import Cause, OdlaError


def burst_of(rate: float) -> int:
    """How many requests may come at once: one second's worth."""
    return math.ceil(rate)


class TokenBucket:
    """A tenant's budget of requests. It is in the engine's process, so all front ends draw on it.

    The rate comes with each call, as a reload may change it.
    """

    __slots__ = ("_counted_at", "_tokens")

    def __init__(self) -> None:
        self._tokens = math.inf
        self._counted_at = 0.0

    def take(self, count: int, rate: float, now: float) -> float:
        """Take `count` tokens and return 0, or take none and return the seconds until there are enough."""
        self._tokens = min(self._tokens + (now - self._counted_at) * rate, burst_of(rate))
        self._counted_at = now
        if self._tokens < count:
            return (count - self._tokens) / rate
        self._tokens -= count
        return 0.0


def over_rate_limit(tenant: str, rate: float, stacked: int, wait: float) -> OdlaError:
    too_many = stacked > burst_of(rate)
    wait = math.ceil((1 / rate if too_many else wait) * 1000) / 1000
    advice = f"stack at most {burst_of(rate)}" if too_many else f"try again in {wait:g} s"
    error = Cause.QUEUE_FULL.error(
        f"tenant {tenant!r} is over its rate limit of {rate:g} requests a second (rate_limit); {advice}"
    )
    error.retry_after = wait
    return error
