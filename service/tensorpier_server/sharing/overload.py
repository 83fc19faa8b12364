"""Keeps the device from working for callers that are about to give up.

In a line that only grows, the oldest request is always the one with the least time left. Taken in order, each would
start just before its deadline, and none would finish.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tensorpier_server.sharing import merging
from tensorpier_server.sharing.fair_queue import Ticket
from tensorpier_server.sharing.requests import Request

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

    def gave_up(self, ticket: Ticket[Request]) -> None:
        now = self._clock()
        waited = now - ticket.item.began
        self._clients[ticket.client] = _Impatience(waited, now + _REMEMBERED * waited)

    def instead_of(self, first: Ticket[Request], may_run: Callable[[Ticket[Request]], bool]) -> Ticket[Request]:
        """The oldest of that client and priority that has time left, or else the newest. So turns stay as they are."""
        self._forget()
        if (too_late := self._test_for(first)) is None:
            return first
        line = (ticket for _, _, ticket in first.client.holder if may_run(ticket))
        for chosen in itertools.takewhile(lambda ticket: ticket.order[0] == first.order[0], line):
            if not too_late(chosen.item):
                break
        return chosen

    def longest_run(self, first: Ticket[Request], seconds: float) -> float:
        impatience = self._clients.get(first.client)
        return seconds if impatience is None else min(seconds, _PART_FOR_A_RUN * impatience.seconds)

    def in_time(self, tickets: list[Ticket[Request]]) -> Iterator[Ticket[Request]]:
        """Those of one client's tickets that are worth merging into a run."""
        if (too_late := self._test_for(tickets[0])) is None:
            return iter(tickets)
        return (ticket for ticket in tickets if not too_late(ticket.item))

    def _forget(self) -> None:
        if (now := self._clock()) >= self._forget_at:
            self._clients = {client: each for client, each in self._clients.items() if now < each.forgotten_at}
            self._forget_at = now + _FORGETTING_SECONDS

    def _test_for(self, head: Ticket[Request]) -> Callable[[Request], bool] | None:
        """Whether it is too late for a request of this ticket's client, whose runs are taken to be like this one's."""
        if (impatience := self._clients.get(head.client)) is None:
            return None
        now, run = self._clock(), head.item.predict()
        if head.group is not None:
            run = max(run, self.longest_run(head, min(run * head.item.job.target.merged_rows, merging.MERGED_SECONDS)))

        def too_late(request: Request) -> bool:
            patience, waited = request.timeout or impatience.seconds, now - request.began
            # Passing over a request that is half done would waste that half.
            return request.slices is None and (
                (1 - _PART_TO_SPARE) * patience - _RUNS_NEEDED * run < waited < _OUTLASTED * patience
            )

        return too_late
