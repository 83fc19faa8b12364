"""Keeps a request that only one device can run from waiting for ever.

Shares count time on every device. So a tenant that has the other devices to itself is always ahead of one that keeps
this device busy, and by its turn alone would never be served here.
"""

import math
from collections.abc import Collection, Hashable

from tensorpier_server.scheduler.fair_queue import QueueEntry
from tensorpier_server.scheduler.requests import Request

_PATIENCE_SECONDS = 0.5
# Runs out of turn take at most this part of the device's time.
_SHARE = 0.1


class StarvationGuard:
    def __init__(self) -> None:
        self._unserved_clients: set[Hashable] = set()
        self._due_at = -math.inf

    def served(self, entry: QueueEntry[Request]) -> None:
        self._unserved_clients.discard(entry.client)

    def overdue(self, placed_here: Collection[QueueEntry[Request]], now: float) -> QueueEntry[Request] | None:
        """A ticket whose client has waited for this device, and had nothing of it, since the last look."""
        if now < self._due_at:
            return None
        entry = next((each for each in placed_here if each.client in self._unserved_clients), None)
        self._unserved_clients = {each.client for each in placed_here}
        self._due_at = now + max(_PATIENCE_SECONDS, entry.item.predict() / _SHARE if entry else 0.0)
        return entry
