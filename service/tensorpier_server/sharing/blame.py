"""Which request, if any, a worker's death is put down to."""

from collections.abc import Sequence

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.runtime.deaths import Death, Manner
from tensorpier_server.sharing.requests import Batch, Request, overdue

# A rerun starts with the worker to itself. After that others go on beside it, as it may be endless.
_PRIVATE_SECONDS = 0.5
# A request can bring a kill from outside only by exhausting the host's memory, which takes time.
_SHORTEST_FATAL_SECONDS = 0.2
# However unlucky it is, a request cannot be rerun for ever.
_MOST_DEATHS = 25


def judge(batches: Sequence[Batch], death: Death, now: float, max_run_seconds: float) -> list[Request]:
    """Fail the culprits among the requests that were running, and return them. The rest become suspects."""
    running = [(batch, ticket.item) for batch in batches for ticket in batch.runs[0]]
    alone = len(running) == 1 and not death.during_load
    culprits = []
    for batch, request in running:
        if death.manner is Manner.HUNG and batch.overdue_at is None:
            continue
        elapsed = now - batch.started
        request.lost_seconds += (elapsed - batch.shared_seconds) / len(batch.runs[0])
        error: OdlaError | None = None
        if death.manner is Manner.HUNG:
            error = overdue(request.job, max_run_seconds) if len(batch.runs[0]) == 1 else None
        elif death.manner is Manner.OUT_OF_MEMORY and alone:
            error = Cause.TOO_LARGE.error(f"{request.job.target.label} was stopped: {death.description}")
        elif _killed_it_again(request, death, alone, elapsed):
            error = Cause.WORKER_LOST.error(
                f"the worker died twice while running this request on {request.job.target.label} ({death.description})"
            )
        if error is None:
            _suspect(request, death, alone, elapsed)
        else:
            request.fail(error)
            culprits.append(request)
    return culprits


def isolate(request: Request, elapsed: float) -> None:
    """Give the request's next run the worker to itself, until well past the point where this one went wrong."""
    request.private_seconds = 2 * elapsed + _PRIVATE_SECONDS
    request.main_lane_only = True


def _killed_it_again(request: Request, death: Death, alone: bool, elapsed: float) -> bool:
    if request.deaths + 1 >= _MOST_DEATHS:
        return True
    if death.manner is Manner.KILLED:
        return request.deaths > 0 and elapsed >= _SHORTEST_FATAL_SECONDS and not death.during_load
    return request.deaths > 0 and alone


def _suspect(request: Request, death: Death, alone: bool, elapsed: float) -> None:
    if request.deaths and death.manner is not Manner.KILLED:
        isolate(request, elapsed)
    request.private_seconds = max(request.private_seconds, _PRIVATE_SECONDS)
    request.caught_alone = alone and death.manner is Manner.CRASHED
    request.deaths += 1
