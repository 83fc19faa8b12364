"""Which request, if any, a worker's death is put down to."""

from collections.abc import Sequence

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.scheduler import costs
from tensorpier_server.scheduler.requests import Request, Submission, overdue

# One that crashes too late in its run to be caught alone is known by being there each time.
_CRASHES_IN_COMPANY = 3
# A request can bring a kill from outside only by exhausting the host's memory. That takes time, and is not what a run
# does that is going like its sender's earlier ones.
_SHORTEST_FATAL_SECONDS = 0.2
_UNUSUAL_FACTOR = 4
# However unlucky it is, a request cannot be rerun for ever.
_MOST_DEATHS = 25


def judge(submissions: Sequence[Submission], death: WorkerExit, now: float, max_run_seconds: float) -> list[Request]:
    """Fail the culprits among the requests that were running, and return them. The rest become suspects."""
    running = [(submission, entry.item) for submission in submissions for entry in submission.runs[0]]
    if death.reason is ExitReason.HUNG:
        running = [(submission, request) for submission, request in running if submission.overdue_at is not None]
    for submission, request in running:
        request.lost_seconds += (now - submission.started - submission.shared_seconds) / len(submission.runs[0])
        request.deaths += 1
        request.crashes += death.reason in (ExitReason.CRASHED, ExitReason.OUT_OF_MEMORY)
    culprits = []
    for submission, request in running:
        others = [other for _, other in running if other is not request]
        if _is_guilty(request, submission, others, death, now - submission.started):
            request.fail(_error(request, death, max_run_seconds))
            culprits.append(request)
    return culprits


def excuse_unless_it_may_rerun(request: Request, death: WorkerExit) -> bool:
    """One that was changing resident tensors, or needs some that are lost, fails untried. Returns whether it did."""
    excused = request.deaths > 0 and request.bindings is not None and not request.bindings.may_rerun
    if excused:
        request.clear_suspicion()
        request.fail(
            Cause.WORKER_LOST.error(
                f"the worker died ({death.description}) during this request on {request.job.target.label}, which "
                "is not rerun: it changes resident tensors, or needs some that were lost with the worker"
            )
        )
    return excused


def _is_guilty(
    request: Request, submission: Submission, others: list[Request], death: WorkerExit, elapsed: float
) -> bool:
    if request.deaths >= _MOST_DEATHS:
        return True
    if death.reason is ExitReason.HUNG:
        return len(submission.runs[0]) == 1
    if death.during_load:
        return False
    if death.reason is ExitReason.KILLED:
        usual = costs.predict(request.job.target, request.piece.size, request.principal)
        return request.deaths > 1 and elapsed >= max(_SHORTEST_FATAL_SECONDS, _UNUSUAL_FACTOR * usual)
    if others:
        return request.crashes >= _CRASHES_IN_COMPANY and all(other.crashes < request.crashes for other in others)
    return request.deaths > 1 or (death.reason is ExitReason.OUT_OF_MEMORY and not submission.shared_seconds)


def _error(request: Request, death: WorkerExit, max_run_seconds: float) -> OdlaError:
    label = request.job.target.label
    if death.reason is ExitReason.HUNG:
        return overdue(request.job, max_run_seconds)
    if death.reason is ExitReason.OUT_OF_MEMORY:
        return Cause.TOO_LARGE.error(f"{label} was stopped: {death.description}")
    return Cause.WORKER_LOST.error(
        f"the worker died {request.deaths} times while running this request on {label} ({death.description})"
    )
