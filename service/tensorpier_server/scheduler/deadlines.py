"""Timers for many waits, nearly all of which end early."""

import asyncio
import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Deadlines(Generic[Key]):
    """Calls `expire` with each key that is still here at its deadline.

    One timer stands for all the keys that have been added lately, and is set for the earliest of them. Only those that
    are still here when it fires get a timer each. So a request that is answered well in time never has one.
    """

    def __init__(self, clock: Callable[[], float], expire: Callable[[Key], None]) -> None:
        self._clock = clock
        self._expire = expire
        self._loop = asyncio.get_running_loop()
        self._recent: dict[Key, float] = {}
        self._shared_timer: asyncio.TimerHandle | None = None
        self._earliest = math.inf
        self._own_timers: dict[Key, asyncio.TimerHandle] = {}

    def add(self, key: Key, deadline: float) -> None:
        """`remove` must follow, whether or not the key expires."""
        self._recent[key] = deadline
        if deadline < self._earliest:
            if self._shared_timer is not None:
                self._shared_timer.cancel()
            self._earliest = deadline
            self._shared_timer = self._loop.call_later(deadline - self._clock(), self._give_own_timers)

    def remove(self, key: Key) -> None:
        if self._recent.pop(key, None) is None:
            self._own_timers.pop(key).cancel()

    def _give_own_timers(self) -> None:
        now = self._clock()
        for key, deadline in self._recent.items():
            self._own_timers[key] = self._loop.call_later(deadline - now, self._expire, key)
        self._recent, self._shared_timer, self._earliest = {}, None, math.inf
