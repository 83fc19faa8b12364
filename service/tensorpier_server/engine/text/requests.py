"""Hands each request for a Hugging Face model to the code for its task."""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from weakref import WeakKeyDictionary

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.text import inputs, prompts, sampling
from tensorpier_server.engine.text.encoding import EncoderRequest
from tensorpier_server.engine.text.generation import GenerationRequest
from tensorpier_server.engine.text.grammars import grammar_for
from tensorpier_server.executor.workers import Workers
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.scheduler.admission import Admission
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.jobs import Job, JobResult
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext

# What the engine holds for each token of a sequence: its id, its text and its part in a page table.
_TOKEN_BYTES = 8


class TextRequests:
    """Runs the checked requests of Hugging Face models."""

    def __init__(self, workers: Workers, scheduler: Scheduler, drain: DrainTracker) -> None:
        self._workers = workers
        self._scheduler = scheduler
        self._drain = drain
        self._admissions: WeakKeyDictionary[TextModel, list[Admission]] = WeakKeyDictionary()  # by device
        self._sequences: Counter[Hashable] = Counter()  # by principal

    async def run(self, model: TextModel, job: Job, context: RequestContext) -> JobResult:
        if model.text.encoding is not None:
            return await EncoderRequest(model, job, context).run(self._scheduler)
        if model.text.decoding is not None:
            return await self._generate(model, job, context)
        return await self._scheduler.run(_for_a_pipeline(model, job, context), context)

    async def _generate(self, model: TextModel, job: Job, context: RequestContext) -> JobResult:
        caller, fields = context.caller, sampling.read_fields(model, job.inputs, context)
        request = GenerationRequest(model, job, context, fields, self._scheduler, self._drain)
        self._require_room(context, fields.n)
        is_heavy = job.size > inputs.LOOP_BYTES or text.MESSAGES in job.inputs
        read = await off_loop_if(is_heavy, caller, prompts.read_prompts, model, job.inputs, fields)
        schema = fields.schema
        grammar = "" if schema is None else await off_loop_if(True, caller, grammar_for, caller.tenant.name, schema)
        fitted = [prompts.within_quota(model, ids, fields, caller.tenant) for ids in read]
        self._require_room(context, count := len(fitted) * fields.n)
        context.reservation.grow(_TOKEN_BYTES * fields.n * sum(map(len, read)), has_run=context.under_way)
        self._sequences[caller.principal] += count
        try:
            return await request.run(fitted, grammar, partial(self._least_busy, model))
        finally:
            self._sequences[caller.principal] -= count
            if not self._sequences[caller.principal]:
                del self._sequences[caller.principal]

    def _require_room(self, context: RequestContext, count: int) -> None:
        """Each unfinished sequence counts as a waiting request, but one request alone always has room."""
        if not context.under_way and (unfinished := self._sequences[context.caller.principal]):
            context.caller.require_queue_room(unfinished + count - 1)

    def _least_busy(self, model: TextModel) -> Admission:
        assert model.text.decoding is not None
        supervisors = self._workers.devices.supervisors
        if (admissions := self._admissions.get(model)) is None:
            admissions = [Admission(model.text.decoding, at, self._scheduler.clock) for at in range(len(supervisors))]
            self._admissions[model] = admissions
            model.recomputing = [each.seconds_recomputing for each in admissions]
        return min(
            admissions,
            key=lambda each: (bool((worker := supervisors[each.device_index]).outage), not worker.ready, len(each)),
        )


def _for_a_pipeline(model: TextModel, job: Job, context: RequestContext) -> Job:
    """Only requests with equal parameters share a batch."""
    ((name, files),) = job.inputs.items()
    if not len(files):
        raise Cause.BAD_REQUEST.error(f"input {name!r} is empty")
    parameters = context.extras.parameters if context.extras else {}
    job.rows, group = len(files), repr(sorted(parameters.items()))
    own = Job(job.target, job.inputs, job.outputs, job.size, parameters or None, job.rows, row_shapes=group)
    own.by_rows, own.private = job.target.max_batch_size > 0, model.is_private
    return own
