"""When the device waits a moment, though the queue is not empty, for callers that it has just answered."""

import math

from tensorpier_server.scheduler.batching import MERGED_SECONDS
from tensorpier_server.scheduler.fair_queue import FairQueue, QueueEntry, Sender
from tensorpier_server.scheduler.requests import Batch, Request

_GATHERING_SHARE = 0.2
# The event loop's timers are no finer than a millisecond.
SHORTEST_RUN_SECONDS = 0.001


class Pause:
    def __init__(
        self, queue: FairQueue[Request], answered: Batch, seconds: float, now: float, earlier: "Pause | None"
    ) -> None:
        self._queue = queue
        # Not the tickets, which would keep their tensors alive.
        self._senders = {entry.client: Sender(entry.tenant, entry.client) for entry in answered}
        self._expected = list(self._senders.values())
        for sender in earlier._expected if earlier is not None else ():  # the other lane's
            if sender.client not in self._senders and sender.client.expected_until() > now:
                self._expected.append(sender)
        first = answered[0]
        gathering = _GATHERING_SHARE * min(seconds, MERGED_SECONDS)
        self._gather_until = now + gathering if gathering >= SHORTEST_RUN_SECONDS else -math.inf
        job = first.item.job
        fitting = min(job.target.max_batch_size // job.rows, int(MERGED_SECONDS * len(answered) / seconds))
        self._group = first.group
        self._wanted = min(len(answered) + len(queue), fitting)

    def notice(self, arrival: QueueEntry[Request]) -> None:
        """Nobody waits for another tenant's callers, or for one client's many, though a crowd waits for its own."""
        tenant = next(iter(self._senders.values())).tenant
        if arrival.client not in self._senders and (len(self._senders) == 1 or arrival.tenant is not tenant):
            self._gather_until = -math.inf

    def ends(self, next_up: Sender) -> float:
        """When to run what is waiting now."""
        return max(self._gathering_ends(), *(self._queue.held_until(each, next_up) for each in self._expected))

    def _gathering_ends(self) -> float:
        """Callers that send again at once would otherwise split for good into two half-sized runs that take turns."""
        waiting = len(self._queue)
        if self._group is not None and self._wanted > waiting == self._queue.count(self._group):
            return self._gather_until
        return -math.inf
