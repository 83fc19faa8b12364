"""Hands a batch's outputs or its error to its members. One that is left without either runs again."""

import itertools
import logging
import math
import operator
from collections.abc import Awaitable, Hashable

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.requests import Batch, Entry, Limits, Request, overdue
from tensorpier_server.spec.device import CrowdedOutError
from tensorpier_server.spec.jobs import Job, Timing
from tensorpier_server.spec.tensors import Tensors, result_too_large

_CAUSED_BY_INPUTS = Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.TOO_LARGE
_INPUTS_LISTED = 24

log = logging.getLogger(__name__)


def deliver(batch: Batch, rows: int, outputs: Tensors, timing: Timing, limits: Limits) -> bool:
    """False if the outputs show that the model's rows are not independent after all."""
    members = [entry.item for entry in batch.entries]
    first, target, chunks = members[0], members[0].job.target, members[0].chunks
    parts = batching.split([request.part for request in members], outputs)
    if parts is None or (chunks is not None and not chunks.add(rows, outputs)):
        or_length = ", or the lengths that its config leads one to expect" * bool(first.job.length)
        log.warning(
            "%s does not return one row for each row in%s, so its requests now run alone", target.label, or_length
        )
        target.max_batch_size = 0
        first.chunks, first.part = None, first.job
        for entry in batch.entries:
            _rerun_in(None, entry)
        return False
    if target.observer is not None:
        target.observer.ran(rows, timing)
    if chunks is None:
        seconds = sum(timing)
        for request, part in zip(members, parts, strict=True):
            request.timing, request.run_seconds = timing, seconds
            request.succeed(part)
        return True
    # Chunking is no way round the limits on a whole run.
    first.timing = Timing(*map(operator.add, first.timing, timing))
    first.run_seconds = sum(first.timing)
    if (size := chunks.size * first.job.rows // chunks.rows) > limits.max_result_bytes:
        first.fail(result_too_large(str(size), limits.max_result_bytes))
    elif not first.rows_left:
        first.succeed(chunks)
    elif first.device_seconds > limits.max_run_seconds:
        first.fail(overdue(first.job, limits.max_run_seconds))
    return True


def deliver_partial(batch: Batch, outputs: Tensors) -> None:
    """Outputs that a runner has sent ahead of its last ones."""
    members = [entry.item for entry in batch.entries]
    parts = batching.split([request.part for request in members], outputs)
    for position, request in enumerate(members):
        send_partial(request, None if parts is None or request.chunks is not None else parts[position])


def send_partial(request: Request, outputs: Tensors | None) -> Awaitable[None] | None:
    """Returns what to wait for if the reader is behind. There are no `outputs` where a batch's cannot be divided."""
    if outputs is None or request.job.on_partial is None:
        request.fail(
            Cause.NOT_OFFERED.error(
                f"{request.job.target.label} sent more than one response, and this call takes only one; "
                "use gRPC's ModelStreamInfer"
            )
        )
    elif not request.reply.done():
        request.has_responded = True
        return request.job.on_partial(outputs)
    return None


def deliver_error(batch: Batch, error: OdlaError, result: BatchResult, max_run_seconds: float) -> None:
    """A batch of several is run again in halves, so that a bad input fails only its sender and costs few reruns."""
    entries, request = batch.entries, batch.entries[0].item
    if error.cause is Cause.TOO_LARGE:
        _note_too_large(batch, error, result.overlapped)
    if len(entries) > 1:
        was_stopped, halves = batch.overran or batch.overdue_at is not None, (object(), object())
        for position, entry in enumerate(entries):
            entry.item.was_in_failed_batch = True
            _rerun_in(None if was_stopped else halves[2 * position // len(entries)], entry)
        return
    entries[0].group = None  # if it runs again, it does so alone
    if batch.overdue_at is not None:
        request.costs.distrust(request.part.size, result.device_seconds, request.principal)
        request.fail(overdue(request.job, max_run_seconds))
    elif request.runs_once:
        request.fail(_with_inputs(error, request.job))
    elif isinstance(error, CrowdedOutError) and result.overlapped and not request.main_lane_only:
        request.main_lane_only = True
    elif not batch.overran:
        request.fail(_with_inputs(error, request.job))


def _with_inputs(error: OdlaError, job: Job) -> OdlaError:
    """A runtime speaks of its own nodes, and saw a chunk or a reshaped input. This adds what the client sent."""
    if not (job.target.takes_client_tensors and job.inputs and error.cause in _CAUSED_BY_INPUTS):
        return error
    listed = itertools.islice(job.inputs.items(), _INPUTS_LISTED)
    shapes = ", ".join(f"{quoted(name)} of shape {list(array.shape)}" for name, array in listed)
    more = f", and {left} more" if (left := len(job.inputs) - _INPUTS_LISTED) > 0 else ""
    return type(error)(error.cause, f"{str(error).rstrip('. ')}; {job.target.label} was given {shapes}{more}")


def _note_too_large(batch: Batch, error: OdlaError, overlapped: bool) -> None:
    """Keeps later batches to half of one that was refused memory, unless one member proves to be the cause."""
    first = batch.entries[0].item
    if isinstance(error, CrowdedOutError) and overlapped:
        return
    if len(batch.entries) > 1:
        first.costs.limit_size(min(first.costs.size_limit, batch.size / 2))
    elif first.was_in_failed_batch:
        first.costs.limit_size(math.inf)


def _rerun_in(group: Hashable | None, entry: Entry) -> None:
    """One that cannot be rerun fails, though not with the batch's error, which may tell of another tenant's input."""
    entry.group, request = group, entry.item
    if request.has_responded:
        label = request.job.target.label
        request.fail(Cause.WORKER_LOST.error(f"{label} failed after it had sent some of its responses"))
