"""Hands the outcome of a run to its members. One that is left unanswered runs again."""

import logging
import operator

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.runtime.lane import Outcome
from tensorpier_server.sharing import costs, merging
from tensorpier_server.sharing.requests import Batch, Request, overdue
from tensorpier_server.sharing.slicing import Slices
from tensorpier_server.targets import CrowdedOutError, Tensors, Timing, result_too_large

log = logging.getLogger(__name__)


def answer(members: list[Request], outcome: Outcome, batch: Batch, max_run_seconds: float, max_result: int) -> None:
    first = members[0]
    if first.deaths and not batch.overran:  # a suspect runs unmerged, and the worker has survived it
        first.close_case()
    if isinstance(outcome.answer, OdlaError):
        if len(members) == 1:  # the members of a merged run try alone
            _fail(first, outcome.answer, outcome, batch, max_run_seconds)
        return
    pieces = [request.piece for request in members]
    target, slices = first.job.target, first.slices
    answers = merging.split(pieces, outcome.answer)
    if answers is None or (slices is not None and not slices.add(first.piece.rows, outcome.answer)):
        log.warning("%s does not return one row for each row in, so its requests now run alone", target.label)
        target.merged_rows = 0
        first.slices, first.piece = None, first.job
        return
    party = first.party if len(members) == 1 else None
    costs.learn(target, sum([piece.size for piece in pieces]), outcome.device_seconds, party)
    if target.observer is not None:
        target.observer.ran(sum([piece.rows for piece in pieces]), outcome.timing)
    if slices is not None:
        first.timing = Timing(*map(operator.add, first.timing, outcome.timing))
        _continue_slicing(first, slices, max_run_seconds, max_result)
        return
    for request, outputs in zip(members, answers, strict=True):
        request.timing = outcome.timing
        _succeed(request, outputs)


def _succeed(request: Request, outputs: Tensors | Slices) -> None:
    if not request.reply.done():
        request.reply.set_result(outputs)


def _fail(request: Request, error: OdlaError, outcome: Outcome, batch: Batch, max_run_seconds: float) -> None:
    if batch.overdue_at is not None:
        costs.distrust(request.job.target, request.piece.size, outcome.device_seconds, request.party)
        request.fail(overdue(request.job, max_run_seconds))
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
