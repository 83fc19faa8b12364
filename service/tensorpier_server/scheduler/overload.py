"""Keeps the device from working for callers that are about to give up.

In a line that only grows, the oldest request is always the one with the least time left. Taken in order, each would
start just before its deadline, and none would finish.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.fair_queue import QueueEntry
from tensorpier_server.scheduler.requests import Request

# A request is worth starting if it has time for this many of its runs, and this part of its patience to spare.
_RUNS_NEEDED = 1.5
_PART_TO_SPARE = 0.2
# A merged run takes at most this part of its first member's patience.
_PART_FOR_A_RUN = 0.2
# One that has waited this many times its client's patience has shown that it has more.
_OUTLASTED = 1.25
# In times its patience: how long a client counts as overloaded after it last gave up.
_REMEMBERED = 4
_FORGETTING_SECONDS = 0.1


class _Impatience(NamedTuple):
    seconds: float
    forgotten_at: float


class Overload:
    """A client's patience is how long it waited when it last gave up, since most deadlines reach us as a hang-up."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._clients: dict[Hashable, _Impatience] = {}
        self._forget_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._clients)

    def gave_up(self, entry: QueueEntry[Request]) -> None:
        now = self._clock()
        waited = now - entry.item.context.arrived
        self._clients[entry.client] = _Impatience(waited, now + _REMEMBERED * waited)

    def instead_of(
        self, first: QueueEntry[Request], may_run: Callable[[QueueEntry[Request]], bool]
    ) -> QueueEntry[Request]:
        """The oldest of that client and priority that has time left, or else the newest. So turns stay as they are."""
        self._forget()
        if (too_late := self._test_for(first)) is None:
            return first
        line = (entry for _, _, entry in first.client.holder if may_run(entry))
        for chosen in itertools.takewhile(lambda entry: entry.order[0] == first.order[0], line):
            if not too_late(chosen.item):
                break
        return chosen

    def longest_run(self, first: QueueEntry[Request], seconds: float) -> float:
        impatience = self._clients.get(first.client)
        return seconds if impatience is None else min(seconds, _PART_FOR_A_RUN * impatience.seconds)

    def in_time(self, entries: list[QueueEntry[Request]]) -> Iterator[QueueEntry[Request]]:
        """Those of one client's tickets that are worth merging into a run."""
        if (too_late := self._test_for(entries[0])) is None:
            return iter(entries)
        return (entry for entry in entries if not too_late(entry.item))

    def _forget(self) -> None:
        if (now := self._clock()) >= self._forget_at:
            self._clients = {client: each for client, each in self._clients.items() if now < each.forgotten_at}
            self._forget_at = now + _FORGETTING_SECONDS

    def _test_for(self, head: QueueEntry[Request]) -> Callable[[Request], bool] | None:
        """Whether it is too late for a request of this ticket's client, whose runs are taken to be like this one's."""
        if (impatience := self._clients.get(head.client)) is None:
            return None
        now, run = self._clock(), head.item.predict()
        if head.group is not None:
            run = max(
                run, self.longest_run(head, min(run * head.item.job.target.max_batch_size, batching.MERGED_SECONDS))
            )

        def too_late(request: Request) -> bool:
            patience, waited = request.context.timeout or impatience.seconds, now - request.context.arrived
            # Passing over a request that is half done would waste that half.
            return request.chunks is None and (
                (1 - _PART_TO_SPARE) * patience - _RUNS_NEEDED * run < waited < _OUTLASTED * patience
            )

        return too_late
