"""Hands the outcome of a run to its members. One that is left unanswered runs again."""

import logging
import operator

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.runtime.lane import Outcome
from tensorpier_server.sharing import costs, merging
from tensorpier_server.sharing.requests import Batch, Limits, Request, overdue
from tensorpier_server.sharing.slicing import Slices
from tensorpier_server.targets import CrowdedOutError, Tensors, Timing, result_too_large

log = logging.getLogger(__name__)


def answer(members: list[Request], rows: int, size: int, outcome: Outcome, batch: Batch, limits: Limits) -> None:
    """`rows` and `size` are those of the whole run."""
    first, outputs = members[0], outcome.answer
    if first.deaths and not batch.overran:  # a suspect runs unmerged, and the worker has survived it
        first.close_case()
    if isinstance(outputs, OdlaError):
        if len(members) == 1:  # the members of a merged run try alone
            _fail(first, outputs, outcome, batch, limits.max_run_seconds)
        return
    target, slices, alone = first.job.target, first.slices, len(members) == 1
    answers = [outputs] if alone else merging.split([request.piece for request in members], outputs)
    if answers is None or (slices is not None and not slices.add(rows, outputs)):
        log.warning("%s does not return one row for each row in, so its requests now run alone", target.label)
        target.merged_rows = 0
        first.slices, first.piece = None, first.job
        return
    costs.learn(target, size, outcome.device_seconds, first.party if alone else None)
    if target.observer is not None:
        target.observer.ran(rows, outcome.timing)
    if slices is not None:
        first.timing = Timing(*map(operator.add, first.timing, outcome.timing))
        _continue_slicing(first, slices, limits.max_run_seconds, limits.max_result_bytes)
        return
    for position, request in enumerate(members):
        request.timing = outcome.timing
        _succeed(request, answers[position])


def _succeed(request: Request, outputs: Tensors | Slices) -> None:
    if not request.reply.done():
        request.reply.set_result(outputs)


def _fail(request: Request, error: OdlaError, outcome: Outcome, batch: Batch, max_run_seconds: float) -> None:
    if batch.overdue_at is not None:
        costs.distrust(request.job.target, request.piece.size, outcome.device_seconds, request.party)
        request.fail(overdue(request.job, max_run_seconds))
    elif request.writes:
        request.fail(error)
    elif batch.overran:
        return
    elif isinstance(error, CrowdedOutError) and outcome.overlapped and not request.main_lane_only:
        request.main_lane_only = True
    else:
        request.fail(error)


def _continue_slicing(request: Request, slices: Slices, max_run_seconds: float, max_result: int) -> None:
    """Slicing is no way round the limits on a whole run."""
    size = slices.size * request.job.rows // slices.rows
    if size > max_result:
        request.fail(result_too_large(str(size), max_result))
    elif not request.rows_left:
        _succeed(request, slices)
    elif request.device_seconds > max_run_seconds:
        request.fail(overdue(request.job, max_run_seconds))
