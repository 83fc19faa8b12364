"""Hands the outcome of a run to its members. One that is left unanswered runs again."""

import logging
import operator

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.scheduler import batching, costs
from tensorpier_server.scheduler.chunks import Chunks
from tensorpier_server.scheduler.requests import Limits, Request, Submission, overdue
from tensorpier_server.spec.device import CrowdedOutError
from tensorpier_server.spec.jobs import Timing
from tensorpier_server.spec.tensors import Tensors, result_too_large

log = logging.getLogger(__name__)


def answer(
    members: list[Request], rows: int, size: int, outcome: BatchResult, submission: Submission, limits: Limits
) -> None:
    """`rows` and `size` are those of the whole run."""
    first, outputs = members[0], outcome.answer
    if first.deaths and not submission.overran:  # a suspect runs unmerged, and the worker has survived it
        first.clear_suspicion()
    if isinstance(outputs, OdlaError):
        if len(members) == 1:  # the members of a merged run try alone
            _fail(first, outputs, outcome, submission, limits.max_run_seconds)
        return
    target, chunks, alone = first.job.target, first.chunks, len(members) == 1
    answers = [outputs] if alone else batching.split([request.piece for request in members], outputs)
    if answers is None or (chunks is not None and not chunks.add(rows, outputs)):
        log.warning("%s does not return one row for each row in, so its requests now run alone", target.label)
        target.max_batch_size = 0
        first.chunks, first.piece = None, first.job
        return
    costs.learn(target, size, outcome.device_seconds, first.principal if alone else None)
    if target.observer is not None:
        target.observer.ran(rows, outcome.timing)
    if chunks is not None:
        first.timing = Timing(*map(operator.add, first.timing, outcome.timing))
        _continue_slicing(first, chunks, limits.max_run_seconds, limits.max_result_bytes)
        return
    for position, request in enumerate(members):
        request.timing = outcome.timing
        _succeed(request, answers[position])


def _succeed(request: Request, outputs: Tensors | Chunks) -> None:
    if not request.reply.done():
        request.reply.set_result(outputs)


def _fail(
    request: Request, error: OdlaError, outcome: BatchResult, submission: Submission, max_run_seconds: float
) -> None:
    if submission.overdue_at is not None:
        costs.distrust(request.job.target, request.piece.size, outcome.device_seconds, request.principal)
        request.fail(overdue(request.job, max_run_seconds))
    elif request.writes:
        request.fail(error)
    elif submission.overran:
        return
    elif isinstance(error, CrowdedOutError) and outcome.overlapped and not request.main_lane_only:
        request.main_lane_only = True
    else:
        request.fail(error)


def _continue_slicing(request: Request, chunks: Chunks, max_run_seconds: float, max_result: int) -> None:
    """Slicing is no way round the limits on a whole run."""
    size = chunks.size * request.job.rows // chunks.rows
    if size > max_result:
        request.fail(result_too_large(str(size), max_result))
    elif not request.rows_left:
        _succeed(request, chunks)
    elif request.device_seconds > max_run_seconds:
        request.fail(overdue(request.job, max_run_seconds))
