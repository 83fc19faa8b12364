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
from tensorpier_server.common import tracing
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.evaluation import evaluate
from tensorpier_server.engine.dispatching import Call as Call
from tensorpier_server.engine.dispatching import Dispatcher, Urgency, context_of
from tensorpier_server.executor.pinned_inputs import Inputs, PinnedInputs, all_inline
from tensorpier_server.executor.resident_tensors import Origin
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.ops.operands import DType
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.spec.jobs import Job, JobResult
from tensorpier_server.spec.tensors import Tensors, size_of
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.tenant import Caller


class Response(NamedTuple):
    outputs: Tensors
    result: JobResult | None = None  # if anything ran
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
        self.residents, self.workers, self.drain_tracker = (
            dispatcher.residents,
            dispatcher.workers,
            dispatcher.drain_tracker,
        )

    async def infer(
        self, name: str, version: str, given: Inputs, outputs: Sequence[str], call: Call
    ) -> tuple[Model, Response]:
        caller = call.reservation.caller
        with self.drain_tracker, caller.tenant:
            entry = self.models.entry(caller.tenant, name)
            self.workers.pool_for(entry.runs_on_host(version)).check_available()
            found, model, urgency = await self.dispatcher.pin_model(entry, version, caller, call.urgency)
            began = time.perf_counter()
            try:
                if isinstance(model, Computation):
                    job, result, ids = await self._evaluate(model, given, outputs, call._replace(urgency=urgency))
                elif call.keep is None and all_inline(given):  # the usual request, which has nothing to hold
                    job, held = _job_for(model, given, outputs, call.stacked), None
                    result = await self.dispatcher.scheduler.run(job, context_of(caller, urgency))
                else:
                    with PinnedInputs(self.residents, caller.tenant, given) as held:
                        if held.any_resident:
                            urgency = await self.dispatcher.gather(
                                held, model.reads_in_place, (), call.reservation, urgency
                            )
                        job = _job_for(model, held.inputs, outputs, call.stacked)
                        if_kept = Keep.TENSORS if self.workers.any_on_torch and not found.on_host else Keep.NONE
                        result, bindings = await self._run(job, held, call, urgency, if_kept)
            except BaseException:
                model.counters.failed(time.perf_counter() - began)
                raise
            finally:
                found.unpin()
            model.counters.succeeded(job.rows, time.perf_counter() - began, result, call.stacked)
            if isinstance(model, Computation):
                return model, Response(result.outputs, result, ids, self.residents.lease_seconds)
            if call.stacked > 1:
                caller.tenant.requests += call.stacked - 1
                tracing.count_as(call.stacked)
            stackable = job.target.max_batch_size * call.stacked // job.rows if job.by_rows else 0
            if held is not None:
                return model, await self._answer(result, bindings, held, call, stackable)
            call.reservation.grow(size_of(result.outputs))
            return model, Response(result.outputs, result, None, 0.0, stackable)

    async def run_op(self, asked: OpCall, given: Inputs, call: Call) -> Response:
        caller, urgency = call.reservation.caller, call.urgency
        with self.drain_tracker, caller.tenant:
            op = self.ops.resolve(asked)
            tracing.name_target(op=op.name)
            (self.workers.devices if op.on_device else self.workers.host).check_available()
            with PinnedInputs(self.residents, caller.tenant, given) as held:
                if held.any_resident:
                    urgency = await self.dispatcher.gather(
                        held, lambda _: op.on_device, op.modified, call.reservation, urgency
                    )
                job = op.job([array for _, array in held.inputs], asked)
                if not op.loaded:
                    urgency = await self.dispatcher.load_op(op, caller, urgency)
                result, bindings = await self._run(job, held, call, urgency, Keep.ALL if op.on_device else Keep.NONE)
            return await self._answer(result, bindings, held, call)

    async def op_shapes(self, asked: OpCall, shapes: Sequence[Shape], caller: Caller) -> list[Shape]:
        return await self.ops.resolve(asked).reshape(shapes, asked, partial(self.dispatcher.ask, caller))

    async def op_dtypes(self, asked: OpCall, dtypes: Sequence[DType], caller: Caller) -> list[DType]:
        return await self.ops.resolve(asked).dtype(dtypes, asked, partial(self.dispatcher.ask, caller))

    async def put(self, given: Inputs, reservation: ByteReservation, residency: Residency | None) -> Response:
        tensors = {name or str(index): data for index, (name, data) in enumerate(given) if not isinstance(data, str)}
        if not tensors or len(tensors) < len(given):
            raise Cause.BAD_REQUEST.error("a put needs one or more inputs, each with its data, and no name given twice")
        with self.drain_tracker:
            ids = await self._keep(reservation, tensors, residency or Residency.PERSISTENT)
        return Response(tensors, None, ids, self.residents.lease_seconds)

    async def read(self, tensor_id: str, reservation: ByteReservation) -> Response:
        with PinnedInputs(self.residents, reservation.caller.tenant, [("0", tensor_id)]) as held:
            reservation.grow(held.resident_bytes)
            with self.drain_tracker:
                await held.gather(lambda _: False, (), partial(self.dispatcher.fetch, reservation.caller, Urgency()))
        held.were_read()
        return Response(dict(held.inputs))

    async def _evaluate(
        self, computation: Computation, given: Inputs, outputs: Sequence[str], call: Call
    ) -> tuple[Job, JobResult, Mapping[str, str] | None]:
        if call.stacked > 1:
            raise Cause.BAD_REQUEST.error("requests for a computation cannot be stacked")
        with PinnedInputs(self.residents, call.reservation.caller.tenant, given) as held:
            job = computation.job(held.inputs, outputs)
            result, ids = await evaluate(self.dispatcher, computation, job, held.lend(), call)
        held.were_read()
        return job, result, ids

    async def _run(
        self, job: Job, held: PinnedInputs, call: Call, urgency: Urgency, if_kept: Keep
    ) -> tuple[JobResult, TensorBindings | None]:
        bindings = held.bindings_for(job, Keep.NONE if call.keep is None else if_kept)
        return await self.dispatcher.run(job, held, bindings, call.reservation.caller, urgency), bindings

    async def _answer(
        self, result: JobResult, bindings: TensorBindings | None, held: PinnedInputs, call: Call, stackable: int = 0
    ) -> Response:
        outputs, ids = result.outputs, None
        if call.keep is None:
            call.reservation.grow(size_of(outputs))
        elif bindings is None:
            ids = await self._keep(call.reservation, outputs, call.keep)
        else:
            outputs = bindings.kept or outputs
            try:
                ids = await self._keep(call.reservation, outputs, call.keep, bindings.origin)
            except BaseException:
                bindings.close()
                raise
        held.were_read()
        return Response(outputs, result, ids, self.residents.lease_seconds, stackable)

    async def _keep(
        self, reservation: ByteReservation, tensors: Tensors, residency: Residency, origin: Origin | None = None
    ) -> dict[str, str]:
        async with self.drain_tracker.waiting():
            return await self.residents.put(reservation.caller, tensors, residency, origin)


def _job_for(model: Model, inputs: Sequence[tuple[str, Array]], outputs: Sequence[str], stacked: int) -> Job:
    job = model.job(inputs, outputs)
    if stacked > 1 and (not job.by_rows or job.rows % stacked):
        raise Cause.BAD_REQUEST.error(f"these inputs cannot be {stacked} stacked requests")
    return job
