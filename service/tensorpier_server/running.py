"""The calls that carry tensors: from checked inputs, through the queue, to an answer or resident results."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server import tracing
from tensorpier_server.dispatching import Call as Call
from tensorpier_server.dispatching import Dispatcher, is_on_torch
from tensorpier_server.graphs.computation import Computation
from tensorpier_server.graphs.evaluation import evaluate
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.models.catalogue import Catalogue
from tensorpier_server.models.model import Model
from tensorpier_server.op_targets.catalogue import OpCatalogue
from tensorpier_server.ops.operands import DType
from tensorpier_server.runtime.held_inputs import Given, HeldInputs, all_inline
from tensorpier_server.runtime.holdings import Keep
from tensorpier_server.runtime.resident_tensors import Origin
from tensorpier_server.runtime.ties import Ties
from tensorpier_server.targets import Job, Result, Tensors, Urgency, size_of
from tensorpier_server.tenants.tenant import Caller


class Answer(NamedTuple):
    outputs: Tensors
    result: Result | None = None  # if anything ran
    kept_as: Mapping[str, str] | None = None  # the outputs' ids, where their data stays here
    lease_seconds: float = 0.0
    stackable: int = 0


@dataclass(eq=False)
class Running:
    models: Catalogue
    ops: OpCatalogue
    dispatcher: Dispatcher

    def __post_init__(self) -> None:
        dispatcher = self.dispatcher
        self.residents, self.workers, self.acceptance = dispatcher.residents, dispatcher.workers, dispatcher.acceptance

    async def infer(
        self, name: str, version: str, given: Given, outputs: Sequence[str], call: Call
    ) -> tuple[Model, Answer]:
        caller = call.claim.caller
        with self.acceptance, caller.tenant:
            self.workers.devices.require_hope()
            entry = self.models.entry(caller.tenant, name)
            found, model, urgency = await self.dispatcher.hold_model(entry, version, caller, call.urgency)
            began = time.perf_counter()
            try:
                if isinstance(model, Computation):
                    job, result, ids = await self._evaluate(model, given, outputs, call._replace(urgency=urgency))
                elif call.keep is None and all_inline(given):  # the usual request, which has nothing to hold
                    job, held = _job_for(model, given, outputs, call.stacked), None
                    result = await self.workers.scheduler.run(job, caller, urgency)
                else:
                    with HeldInputs(self.residents, caller.tenant, given) as held:
                        if held.any_resident:
                            urgency = await self.dispatcher.gather(held, is_on_torch, (), call.claim, urgency)
                        job = _job_for(model, held.inputs, outputs, call.stacked)
                        if_kept = Keep.TENSORS if self.workers.any_on_torch else Keep.NONE
                        result, ties = await self._run(job, held, call, urgency, if_kept)
            except BaseException:
                model.counters.failed(time.perf_counter() - began)
                raise
            finally:
                found.let_go()
            model.counters.succeeded(job.rows, time.perf_counter() - began, result, call.stacked)
            if isinstance(model, Computation):
                return model, Answer(result.outputs, result, ids, self.residents.lease_seconds)
            if call.stacked > 1:
                caller.tenant.requests += call.stacked - 1
                tracing.count_as(call.stacked)
            stackable = job.target.merged_rows * call.stacked // job.rows if job.by_rows else 0
            if held is not None:
                return model, await self._answer(result, ties, held, call, stackable)
            call.claim.grow(size_of(result.outputs))
            return model, Answer(result.outputs, result, None, 0.0, stackable)

    async def run_op(self, asked: OpCall, given: Given, call: Call) -> Answer:
        caller, urgency = call.claim.caller, call.urgency
        with self.acceptance, caller.tenant:
            op = self.ops.resolve(asked)
            tracing.name_target(op=op.name)
            (self.workers.devices if op.on_device else self.workers.host).require_hope()
            with HeldInputs(self.residents, caller.tenant, given) as held:
                if held.any_resident:
                    urgency = await self.dispatcher.gather(
                        held, lambda _: op.on_device, op.modified, call.claim, urgency
                    )
                job = op.job([array for _, array in held.inputs], asked)
                if not op.loaded:
                    urgency = await self.dispatcher.load_op(op, caller, urgency)
                result, ties = await self._run(job, held, call, urgency, Keep.ALL if op.on_device else Keep.NONE)
            return await self._answer(result, ties, held, call)

    async def op_shapes(self, asked: OpCall, shapes: Sequence[Shape], caller: Caller) -> list[Shape]:
        return await self.ops.resolve(asked).reshape(shapes, asked, partial(self.dispatcher.ask, caller))

    async def op_dtypes(self, asked: OpCall, dtypes: Sequence[DType], caller: Caller) -> list[DType]:
        return await self.ops.resolve(asked).dtype(dtypes, asked, partial(self.dispatcher.ask, caller))

    async def put(self, given: Given, claim: Claim, residency: Residency | None) -> Answer:
        tensors = {name or str(index): data for index, (name, data) in enumerate(given) if not isinstance(data, str)}
        if not tensors or len(tensors) < len(given):
            raise Cause.BAD_REQUEST.error("a put needs one or more inputs, each with its data, and no name given twice")
        with self.acceptance:
            ids = await self._keep(claim, tensors, residency or Residency.PERSISTENT)
        return Answer(tensors, None, ids, self.residents.lease_seconds)

    async def read(self, tensor_id: str, claim: Claim) -> Answer:
        with HeldInputs(self.residents, claim.caller.tenant, [("0", tensor_id)]) as held:
            claim.grow(held.resident_bytes)
            with self.acceptance:
                await held.gather(lambda _: False, (), partial(self.dispatcher.fetch, claim.caller, Urgency()))
        held.were_read()
        return Answer(dict(held.inputs))

    async def _evaluate(
        self, computation: Computation, given: Given, outputs: Sequence[str], call: Call
    ) -> tuple[Job, Result, Mapping[str, str] | None]:
        if call.stacked > 1:
            raise Cause.BAD_REQUEST.error("requests for a computation cannot be stacked")
        with HeldInputs(self.residents, call.claim.caller.tenant, given) as held:
            job = computation.job(held.inputs, outputs)
            result, ids = await evaluate(self.dispatcher, computation, job, held.lend(), call)
        held.were_read()
        return job, result, ids

    async def _run(
        self, job: Job, held: HeldInputs, call: Call, urgency: Urgency, if_kept: Keep
    ) -> tuple[Result, Ties | None]:
        ties = held.ties_for(job, Keep.NONE if call.keep is None else if_kept)
        return await self.dispatcher.run(job, held, ties, call.claim.caller, urgency), ties

    async def _answer(
        self, result: Result, ties: Ties | None, held: HeldInputs, call: Call, stackable: int = 0
    ) -> Answer:
        outputs, ids = result.outputs, None
        if call.keep is None:
            call.claim.grow(size_of(outputs))
        elif ties is None:
            ids = await self._keep(call.claim, outputs, call.keep)
        else:
            outputs = ties.kept or outputs
            try:
                ids = await self._keep(call.claim, outputs, call.keep, ties.origin)
            except BaseException:
                ties.close()
                raise
        held.were_read()
        return Answer(outputs, result, ids, self.residents.lease_seconds, stackable)

    async def _keep(
        self, claim: Claim, tensors: Tensors, residency: Residency, origin: Origin | None = None
    ) -> dict[str, str]:
        async with self.acceptance.waiting():
            return await self.residents.put(claim.caller, tensors, residency, origin)


def _job_for(model: Model, inputs: Sequence[tuple[str, Array]], outputs: Sequence[str], stacked: int) -> Job:
    job = model.job(inputs, outputs)
    if stacked > 1 and (not job.by_rows or job.rows % stacked):
        raise Cause.BAD_REQUEST.error(f"these inputs cannot be {stacked} stacked requests")
    return job
