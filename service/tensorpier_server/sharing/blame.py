"""Which request, if any, a worker's death is put down to."""

from collections.abc import Sequence

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.runtime.deaths import Death, Manner
from tensorpier_server.sharing import costs
from tensorpier_server.sharing.requests import Batch, Request, overdue

# One that crashes too late in its run to be caught alone is known by being there each time.
_CRASHES_IN_COMPANY = 3
# A request can bring a kill from outside only by exhausting the host's memory. That takes time, and is not what a run
# does that is going like its sender's earlier ones.
_SHORTEST_FATAL_SECONDS = 0.2
_UNUSUAL_FACTOR = 4
# However unlucky it is, a request cannot be rerun for ever.
_MOST_DEATHS = 25


def judge(batches: Sequence[Batch], death: Death, now: float, max_run_seconds: float) -> list[Request]:
    """Fail the culprits among the requests that were running, and return them. The rest become suspects."""
    running = [(batch, ticket.item) for batch in batches for ticket in batch.runs[0]]
    if death.manner is Manner.HUNG:
        running = [(batch, request) for batch, request in running if batch.overdue_at is not None]
    for batch, request in running:
        request.lost_seconds += (now - batch.started - batch.shared_seconds) / len(batch.runs[0])
        request.deaths += 1
        request.crashes += death.manner in (Manner.CRASHED, Manner.OUT_OF_MEMORY)
    culprits = []
    for batch, request in running:
        others = [other for _, other in running if other is not request]
        if _is_guilty(request, batch, others, death, now - batch.started):
            request.fail(_error(request, death, max_run_seconds))
            culprits.append(request)
    return culprits


def excuse_unless_it_may_rerun(request: Request, death: Death) -> bool:
    """One that was changing resident tensors, or needs some that are lost, fails untried. Returns whether it did."""
    excused = request.deaths > 0 and request.ties is not None and not request.ties.may_rerun
    if excused:
        request.close_case()
        request.fail(
            Cause.WORKER_LOST.error(
                f"the worker died ({death.description}) during this request on {request.job.target.label}, which "
                "is not rerun: it changes resident tensors, or needs some that were lost with the worker"
            )
        )
    return excused


def _is_guilty(request: Request, batch: Batch, others: list[Request], death: Death, elapsed: float) -> bool:
    if request.deaths >= _MOST_DEATHS:
        return True
    if death.manner is Manner.HUNG:
        return len(batch.runs[0]) == 1
    if death.during_load:
        return False
    if death.manner is Manner.KILLED:
        usual = costs.predict(request.job.target, request.piece.size, request.party)
        return request.deaths > 1 and elapsed >= max(_SHORTEST_FATAL_SECONDS, _UNUSUAL_FACTOR * usual)
    if others:
        return request.crashes >= _CRASHES_IN_COMPANY and all(other.crashes < request.crashes for other in others)
    return request.deaths > 1 or (death.manner is Manner.OUT_OF_MEMORY and not batch.shared_seconds)


def _error(request: Request, death: Death, max_run_seconds: float) -> OdlaError:
    label = request.job.target.label
    if death.manner is Manner.HUNG:
        return overdue(request.job, max_run_seconds)
    if death.manner is Manner.OUT_OF_MEMORY:
        return Cause.TOO_LARGE.error(f"{label} was stopped: {death.description}")
    return Cause.WORKER_LOST.error(
        f"the worker died {request.deaths} times while running this request on {label} ({death.description})"
    )
