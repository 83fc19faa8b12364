"""Puts a job's wait and its batches on its request's timeline."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorpier_server.tenants.timeline import Attributes, Span, Timeline

if TYPE_CHECKING:
    from tensorpier_server.scheduler.requests import Request

# A decoder's sequence has a batch for each token. The last span stands for all that follow it too.
MOST_BATCH_SPANS = 8
_ROWS, _BATCHES = "tensorpier.batch.tenant_rows", "tensorpier.batch.count"


class JobRecord:
    """One job's part of a timeline, from its arrival until `end`."""

    def __init__(self, timeline: Timeline, request: "Request", arrived: float) -> None:
        self._timeline, self._request, self._arrived = timeline, request, arrived
        self._parent = timeline.current_step()
        self._latest: Span | None = None
        self._batches, self._batch_seconds = 0, 0.0
        timeline.jobs += 1
        timeline.unfinished.add(self.end)

    def ran(self, start: float, end: float, attributes: Attributes) -> None:
        self._batches += 1
        self._batch_seconds += end - start
        if self._latest is None:
            self._add("queue", self._arrived, start, {})
        if self._latest is None or self._batches <= MOST_BATCH_SPANS:
            self._latest = self._add("batch", start, end, attributes)
        else:
            self._latest.end = end
            self._latest.attributes[_BATCHES] = self._batches - MOST_BATCH_SPANS + 1

    def end(self, now: float, waited: float | None = None) -> None:
        """`waited` is the queue time of a job that has succeeded."""
        timeline, request = self._timeline, self._request
        if self.end not in timeline.unfinished:
            return
        timeline.unfinished.remove(self.end)
        request.record = None
        timeline.device_seconds += request.device_seconds
        # Its batch is still running, or was lost, or is a Python model's, whose response can come before its end.
        if (self._arrived if self._latest is None else self._latest.end) <= request.started_at < now:
            self.ran(request.started_at, now, {})
            if waited is None and request.job.target.pool is None:
                timeline.device_seconds += now - request.started_at
        elif self._latest is None:
            self._add("queue", self._arrived, now, {})
        timeline.queue_seconds += max(0.0, now - self._arrived - self._batch_seconds) if waited is None else waited

    def _add(self, name: str, start: float, end: float, attributes: Attributes) -> Span:
        attributes["tensorpier.target"] = self._request.job.target.name
        return self._timeline.add(Span(name, start, end, self._parent, attributes))


def record_batch(members: Sequence["Request"], start: float, end: float) -> None:
    """A member's span counts only its own tenant's rows, since the batch's size would tell of other tenants."""
    rows: Counter[int] = Counter()
    for request in members:
        rows[request.caller.tenant.number] += request.part.rows
    for request in members:
        if request.record is not None:
            request.record.ran(start, end, {_ROWS: rows[request.caller.tenant.number]})
