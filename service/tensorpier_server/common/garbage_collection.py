"""When Python collects garbage in a process with an event loop: seldom under load, and soon after it."""

import asyncio
import gc
import time

# The requests in flight alone pass Python's first threshold of 700 objects, and are then walked for nothing.
_THRESHOLDS = 10_000, 2, 10
_FULL_COLLECTIONS_PART = 0.01
_NEVER = 2**31 - 1
_IDLE_SECONDS, _IDLE_PART = 2.0, 0.02  # of a core
_LONGEST_GAP_SECONDS = 10.0


def tune_collector() -> None:
    """Call it on the loop, once the imports are done."""
    gc.freeze()  # or each full collection holds the loop while it walks the libraries
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append((pacer := _FullCollectionPacer()).observe)
    _collect_when_due(pacer, time.process_time(), was_busy=False)


def _collect_when_due(pacer: "_FullCollectionPacer", cpu_seconds_before: float, was_busy: bool) -> None:
    """A quiet process allocates too little to start a collection, and its last load's cycles can hold shared memory.

    Scrapes and probes alone may keep it from ever being idle.
    """
    is_busy = time.process_time() - cpu_seconds_before > _IDLE_PART * _IDLE_SECONDS
    if (was_busy and not is_busy) or pacer.is_overdue():
        gc.collect()
    asyncio.get_running_loop().call_later(_IDLE_SECONDS, _collect_when_due, pacer, time.process_time(), is_busy)


class _FullCollectionPacer:
    """Keeps full garbage collections to a small part of the time.

    With thousands of connections each holds the loop for a tenth of a second, and under load Python would start several
    a second. With few objects they are short, and come as often as ever.
    """

    def __init__(self) -> None:
        self._began = self._next_allowed = time.monotonic()

    def is_overdue(self) -> bool:
        return time.monotonic() > max(self._next_allowed, self._began + _LONGEST_GAP_SECONDS)

    def observe(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 1 and time.monotonic() > self._next_allowed:
            gc.set_threshold(*_THRESHOLDS)
        elif info["generation"] == 2 and phase == "start":
            self._began = time.monotonic()
        elif info["generation"] == 2:
            self._next_allowed = self._began + (time.monotonic() - self._began) / _FULL_COLLECTIONS_PART
            gc.set_threshold(*_THRESHOLDS[:2], _NEVER)
