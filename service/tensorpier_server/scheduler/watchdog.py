"""Stops the runs that have gone on for too long."""

import logging

from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.ipc.messages import SHORT
from tensorpier_server.scheduler import costs
from tensorpier_server.scheduler.policy import LONG_SECONDS
from tensorpier_server.scheduler.requests import Submission, overdue

_INTERRUPT_GRACE_SECONDS = 1.0
# How long a suspect whose caller has left is given to crash again.
_ABANDONED_RERUN_SECONDS = 2.0
# A short run shares the cores, so it has overrun only when it is far past its prediction.
_OVERRUN_FACTOR = 8
_OVERRUN_SLACK_SECONDS = 0.1
_USUAL_OVERRUN_LIMIT_SECONDS = 1.0
_LEAST_OVERRUN_FACTOR = 3

log = logging.getLogger(__name__)


def check(worker: WorkerProcess, lane: int, submission: Submission, now: float, max_run_seconds: float) -> None:
    elapsed, first = now - submission.started, submission.runs[0][0].item
    submission.long = submission.long or elapsed >= LONG_SECONDS
    if submission.overdue_at is not None:
        if now - submission.overdue_at > _INTERRUPT_GRACE_SECONDS:
            worker.kill(ExitReason.HUNG, "a run would not stop")
        return
    if elapsed > max_run_seconds:
        submission.overdue_at = now
        for caller, request in {entry.item.caller: entry.item for entry in submission.runs[0]}.items():
            noted = fault("hang", caller.tenant, request.context.id)
            log.warning("%s, for %s", overdue(request.job, max_run_seconds), caller.label, extra=noted)
    elif (
        (lane == SHORT or len(submission.runs) > 1)
        and not submission.overran
        and elapsed > _allowed(submission.predicted)
    ):
        submission.overran = True
        for request in (entry.item for entry in submission.runs[0]):
            costs.distrust(request.job.target, request.piece.size, elapsed, request.principal)
        if first.writes:
            return
    elif first.crashes and first.reply.done() and elapsed > _ABANDONED_RERUN_SECONDS:
        first.clear_suspicion()
    else:
        return
    worker.lanes[lane].interrupt()


def _allowed(predicted: float) -> float:
    """For a run that is in others' way: in the short lane, or with more of its batch behind it."""
    usual = min(_OVERRUN_FACTOR * predicted + _OVERRUN_SLACK_SECONDS, _USUAL_OVERRUN_LIMIT_SECONDS)
    return max(usual, _LEAST_OVERRUN_FACTOR * predicted)
