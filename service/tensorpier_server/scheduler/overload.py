"""Load shedding in a fair queue: refusing what would wait too long, and passing over what would end too late.

A front end sheds load before a request gets here: `tenants/turn_queue.py` defers those that it would start too late,
and `api/late_refusals.py` paces their errors.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator

from tensorpier.protocol.errors import Cause
from tensorpier_server.scheduler.batching import BATCH_SECONDS
from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.requests import Entry, Request
from tensorpier_server.tenants.request_context import RequestContext

# A request is likely to meet its deadline if it has time for this many of its runs, and this part of its timeout to
# spare. Its batch is kept to that part too.
_RUNS_NEEDED = 1.5
_PART_TO_SPARE = 0.2
# A client counts as overloaded for this many times the timeout of a request that it has lost.
_OVERLOADED_TIMEOUTS = 4
# The longest expected wait of a request without a deadline.
LONGEST_WAIT_SECONDS = 600


def check_wait(
    queue: FairQueue[Request], context: RequestContext, group: Hashable | None, own_seconds: float, now: float
) -> None:
    """Refuse a request now, rather than let it hold memory until it times out."""
    if context.on_stream and context.timeout is None:
        return
    limit = LONGEST_WAIT_SECONDS if context.timeout is None else max(0.0, context.deadline - now - own_seconds)
    if (wait := queue.wait_over(limit, context.caller, context.priority, group)) is None:
        return
    if context.timeout is None:
        bound = f"the limit is {LONGEST_WAIT_SECONDS} s for one without a timeout"
    else:
        bound = f"it could not then meet its timeout of {context.timeout:.3g} s"
    raise Cause.QUEUE_FULL.error(
        f"the queue of {context.caller.label} is too long: this request would wait about {wait:.3g} s, and {bound}"
    )


def note_failure(entry: Entry, now: float) -> None:
    """Load is shed only for a client that has missed a deadline, so a queue that is in time keeps its order."""
    context = entry.item.context
    # The client's own timer may end the call a little before ours.
    if context.timeout is not None and context.deadline - now < _PART_TO_SPARE * context.timeout:
        entry.client.overloaded_until = now + _OVERLOADED_TIMEOUTS * context.timeout


def likely_in_time(first: Entry, now: float, may_run: Callable[[Entry], bool]) -> Entry:
    """The oldest request of that client and priority that is likely to meet its deadline, or else the newest.

    In a queue that only grows, the oldest would each start just before its deadline, and none would finish.
    """
    run = _run_seconds(first)
    if not _is_late(first, now, run):
        return first
    # Older requests are later, so a search by halves finds where those in time begin.
    line = first.client.holder
    oldest, end = bisect_left(line, first.order), bisect_left(line, (first.order[0] + 1,))
    start = bisect_left(line, True, oldest, end, key=lambda place: not _is_late(place[2], now, run))
    positions = itertools.chain(range(start, end), reversed(range(oldest, start)))
    return next(filter(may_run, (line[position][2] for position in positions)))


def longest_batch(leader: Entry) -> float:
    """The seconds that a batch may take, if its leader's client is overloaded."""
    return _PART_TO_SPARE * (leader.item.context.timeout or math.inf)


def in_time(line: list[Entry], leader: Entry, now: float) -> Iterator[Entry]:
    """Those of a client's requests that are likely to meet their deadlines. A run of late ones in front is skipped."""
    run_seconds = _run_seconds(leader)

    def is_in_time(entry: Entry) -> bool:
        return not _is_late(entry, now, run_seconds)

    start = 0 if is_in_time(line[0]) else bisect_left(line, True, key=is_in_time)
    return filter(is_in_time, line[start:])


def _run_seconds(entry: Entry) -> float:
    """How long the batch that this request leads may take, were it full."""
    request, job = entry.item, entry.item.job
    if entry.group is None:
        return request.predict()
    full = request.costs.predict(job.size * job.target.max_batch_size // job.rows)
    return max(request.predict(), min(full, BATCH_SECONDS, longest_batch(entry)))


def _is_late(entry: Entry, now: float, run_seconds: float) -> bool:
    request, context = entry.item, entry.item.context
    if now >= entry.client.overloaded_until:
        return False
    # Passing over a request that is half done would waste that half.
    if context.timeout is None or request.is_half_done or context.under_way:
        return False
    return context.deadline - now < _PART_TO_SPARE * context.timeout + _RUNS_NEEDED * run_seconds
