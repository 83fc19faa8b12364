"""Lets tiny jobs merge, as a trip to the worker costs more than they do.

While the event loop is what callers wait for, the worker is always free, so each job would otherwise travel alone.
"""

import asyncio
import math
from collections.abc import Callable

from tensorpier_server.scheduler.policy import BATCH_SECONDS
from tensorpier_server.scheduler.requests import Request

_LONGEST_SECONDS = 0.005
# gRPC takes several turns of the loop to bring in each call. An idle turn lasts microseconds.
_QUIET_TURNS = 8
# A lone caller has nobody to wait for.
_CROWDED_SECONDS = 0.1
# A request with less time than this has none to spare.
_URGENT_SECONDS = 4 * _LONGEST_SECONDS


class Gathering:
    def __init__(self, dispatch: Callable[[], None], clock: Callable[[], float]) -> None:
        self._dispatch = dispatch
        self._clock = clock
        self._call_soon = asyncio.get_running_loop().call_soon
        self._turns_left = 0
        self._ends_at = self._crowded_until = -math.inf

    def takes(self, request: Request, now: float, others_wait: bool) -> bool:
        """If so, it calls `dispatch` once no more are arriving."""
        if others_wait:
            self._crowded_until = now + _CROWDED_SECONDS
        if now >= self._crowded_until or request.predict() >= BATCH_SECONDS or _is_urgent(request):
            return False
        if not self._turns_left:
            self._ends_at = now + _LONGEST_SECONDS
            self._call_soon(self._turn)
        self._turns_left = _QUIET_TURNS
        return True

    def _turn(self) -> None:
        self._turns_left -= 1
        if self._turns_left and self._clock() < self._ends_at:
            self._call_soon(self._turn)
        else:
            self._turns_left = 0
            self._dispatch()


def _is_urgent(request: Request) -> bool:
    limit = request.job.target.queue_limit
    return (request.context.timeout or math.inf) < _URGENT_SECONDS or (
        limit is not None and limit.seconds < _URGENT_SECONDS
    )
