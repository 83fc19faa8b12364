"""The data plane, as the front ends see it: admission, and the calls that carry tensors."""

import math
from collections.abc import Awaitable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from tensorpier.protocol.documents import CreatedComputation, Renewal
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall, checked_shapes
from tensorpier.protocol.residency import MAX_RENEWALS, Residency
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.created import CreatedComputations
from tensorpier_server.engine.computations.evaluation import evaluate
from tensorpier_server.engine.holds import Holds
from tensorpier_server.engine.messages import Inputs, ModelInfo, ModelRequest, Response
from tensorpier_server.engine.responses import OnEarlier, ResponseStream
from tensorpier_server.engine.sequences import Sequences
from tensorpier_server.engine.submitter import JobSubmitter, PinnedModel, closing_on_failure
from tensorpier_server.executor.pinned_inputs import PinnedInputs, all_inline
from tensorpier_server.executor.resident_tensors import Origin
from tensorpier_server.executor.staging import has_many_strings, measured
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model import Model
from tensorpier_server.settings import Settings
from tensorpier_server.spec.jobs import Job, JobResult, OnPartial
from tensorpier_server.spec.tensors import Tensors, size_of
from tensorpier_server.telemetry.requests import RequestRecorder
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.rate_limit import burst_of, over_rate_limit
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras
from tensorpier_server.tenants.tenant import Tenant


class Engine:
    """Runs requests for any front end. It takes and returns plain data, so a proxy can stand in for it.

    The proxy forwards each coroutine method to the engine's process, and has the other members itself.
    """

    def __init__(self, state: ServerState, submitter: JobSubmitter, computations: CreatedComputations) -> None:
        self.max_request = state.settings.max_request
        self.in_flight = state.in_flight
        self.tally = state.in_flight.tallies.named
        self.identify = state.tenants.identify
        self.recorder = RequestRecorder(state)
        self.record = self.recorder.record
        self.is_traced = state.traces is not None
        self._state = state
        self._models, self._ops, self._residents = state.models, state.ops, state.residents
        self._workers, self._scheduler = state.workers, state.scheduler
        self._submitter, self._drain = submitter, submitter.drain
        self._computations = computations
        self._sequences = Sequences(submitter)
        self._infos: WeakKeyDictionary[Model, ModelInfo] = WeakKeyDictionary()

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def has_keys(self) -> bool:
        return self._state.tenants.has_keys

    # Models

    async def describe(self, tenant: Tenant, name: str, version: str) -> ModelInfo:
        return self._info(await self._submitter.describe(self._models.entry(tenant, name), version))

    async def infer(
        self, request: ModelRequest, context: RequestContext, on_earlier: OnEarlier | None = None
    ) -> Response:
        """The last response to a request. If the model sends earlier ones, the request fails without `on_earlier`."""
        tenant = context.caller.tenant
        with self._drain, self.recorder.counting(context, request.model, ""):
            self._accept(context)
            entry, inputs = self._models.entry(tenant, request.model), request.inputs
            pinned = None
            is_usual = context.keep is None and (context.extras is None or not _names_a_sequence(context.extras))
            if is_usual and all_inline(inputs) and not has_many_strings(inputs):
                pinned = self._submitter.pin_if_loaded(entry, request.version)
                if pinned is not None and (model := pinned.model).is_plain:
                    # The usual request holds no tensors, and is run here to spare it a coroutine.
                    info = self._infos.get(model) or self._info(model)
                    if context.timeline is not None:
                        context.timeline.version = model.version
                    on_partial = partial(_send_earlier, on_earlier, info) if on_earlier else None
                    with pinned:
                        job = pinned.job(inputs, request.outputs, context.stacked, on_partial)
                        result = await self._scheduler.run(job, context)
                        pinned.succeeded(job, result, context.stacked)
                    response = _inline_response(result, context, _stackable(job, context))
                    response.model = info
                    return response
            return await self._hold_and_run(entry, pinned, request, context, on_earlier)

    def stream(self, request: ModelRequest, context: RequestContext) -> ResponseStream:
        """Start a request, for a front end that can send any number of responses."""
        return ResponseStream(partial(self.infer, request, context), context.reservation, self.settings.max_response)

    async def infer_for_model(
        self, request: ModelRequest, context: RequestContext, on_earlier: OnEarlier | None = None
    ) -> Response:
        """A call that a Python model makes while it serves the request whose caller and deadline `context` has."""
        context.arrived, context.under_way = self._scheduler.clock(), True
        entry = self._models.operators_entry(context.caller.tenant, request.model)
        return await self._hold_and_run(entry, None, request, context, on_earlier)

    # Ops

    async def run_op(self, call: OpCall, inputs: Inputs, context: RequestContext) -> Response:
        tenant, submitter = context.caller.tenant, self._submitter
        with self._drain, self.recorder.counting(context, "", call.op) as counted:
            self._accept(context)
            op = await self._ops.resolve_for(tenant, call)
            context.op = op.name
            counted.series = self.recorder.series_of(context.caller, "", op.name)  # the call may have had its number
            (self._workers.devices if op.on_device else self._workers.host).check_available()
            with PinnedInputs(self._residents, tenant, inputs) as pinned:
                await pinned.measure_strings()
                await submitter.gather(pinned, context, lambda _: op.on_device, op.modified)
                job = op.job([array for _, array in pinned.inputs], call)
                if not op.loaded:
                    await submitter.load_op(op, context)
                bindings = pinned.bindings_for(
                    job, Keep.ALL if context.keep is not None and op.on_device else Keep.NONE
                )
                with closing_on_failure(bindings):
                    result = await self._scheduler.run(job, context, pinned.resident_bytes, bindings)
            return await self._respond(result, context, pinned, bindings)

    async def op_shapes(self, call: OpCall, shapes: Sequence[Sequence[int]], context: RequestContext) -> list[Shape]:
        checked = checked_shapes(shapes)
        op = await self._ops.resolve_for(context.caller.tenant, call)
        return await op.reshape(checked, call, partial(self._submitter.query, context))

    async def op_datatypes(self, call: OpCall, datatypes: Sequence[str], context: RequestContext) -> list[str]:
        dtypes = [ElementType.named(datatype).dtype for datatype in datatypes]
        op = await self._ops.resolve_for(context.caller.tenant, call)
        results = await op.dtype(dtypes, call, partial(self._submitter.query, context))
        return [ElementType.of(dtype).name for dtype in results]

    # Resident tensors and computations

    def allocate(self, size: int, to_keep: bool) -> Array:
        """Room for an input's bytes, from which a worker can read them, or a put keep them, without a copy."""
        return self._residents.stage(size, to_keep)

    async def put(self, inputs: Inputs, context: RequestContext) -> Response:
        inputs = await measured(inputs)
        tensors = {name or str(index): data for index, (name, data) in enumerate(inputs) if not isinstance(data, str)}
        if not tensors or len(tensors) < len(inputs):
            raise Cause.BAD_REQUEST.error("a put needs one or more inputs, each with its data, and no name given twice")
        with self._drain:
            ids = await self._keep(tensors, context)
        return Response(tensors, kept_as=ids, lease_seconds=self._residents.lease_seconds)

    async def read(self, tensor_id: str, context: RequestContext) -> Response:
        with PinnedInputs(self._residents, context.caller.tenant, [("0", tensor_id)]) as pinned:
            context.reservation.grow(pinned.resident_bytes)
            with self._drain:
                await pinned.gather(lambda _: False, (), partial(self._submitter.fetch, context))
        pinned.were_read()
        return Response(dict(pinned.inputs))

    async def free_tensor(self, tenant: Tenant, tensor_id: str) -> None:
        self._residents.free(tenant, tensor_id)

    async def create_computation(self, text: bytes, constants: Inputs, context: RequestContext) -> CreatedComputation:
        find_model = partial(self._models.entry, context.caller.tenant)
        with Holds(self._residents, context.caller.tenant, constants):
            return await self._computations.create(context.caller, text, await measured(constants), find_model)

    async def require_computation(self, tenant: Tenant, computation_id: str) -> None:
        self._computations.entry(tenant, computation_id)

    async def free_computation(self, tenant: Tenant, computation_id: str) -> None:
        self._computations.free(tenant, computation_id)

    async def renew(self, tenant: Tenant, ids: Sequence[str]) -> Renewal:
        """Renew the leases of resident tensors, computations and leased uploads."""
        if len(ids) > MAX_RENEWALS:
            raise Cause.BAD_REQUEST.error(f"the request renews {len(ids)} tensors; the limit is {MAX_RENEWALS}")
        gone = self._computations.renew(tenant, self._residents.renew(tenant, ids))
        return {"lease_seconds": self._residents.lease_seconds, "gone": self._models.uploads.renew(tenant, gone)}

    def _accept(self, context: RequestContext) -> None:
        context.arrived = self._scheduler.clock()
        if self.in_flight.overdraft.total:
            self.in_flight.require_not_overdrawn(context.caller)
        tenant = context.caller.tenant
        if (rate := tenant.policy.rate_limit) and (wait := tenant.bucket.take(context.stacked, rate, context.arrived)):
            raise over_rate_limit(tenant.name, rate, context.stacked, wait)

    async def _hold_and_run(
        self,
        entry: ModelEntry,
        pinned: PinnedModel | None,
        request: ModelRequest,
        context: RequestContext,
        on_earlier: OnEarlier | None,
    ) -> Response:
        """For a request that may wait before it is queued. One that comes with its model `pinned` names no tensors."""
        with Holds(self._residents, context.caller.tenant, request.inputs) as holds:
            async with self._sequences.in_order(entry.name, context):
                pinned = pinned or await self._submitter.pin_model(entry, request.version, context)
                model = pinned.model
                info = self._infos.get(model) or self._info(model)
                if context.timeline is not None:  # a Python model's own calls share its timeline
                    context.timeline.version = context.timeline.version or model.version
                on_partial = partial(_send_earlier, on_earlier, info) if on_earlier else None
                if _only_closes(model, request, context):
                    with pinned:
                        for version in (pinned.version, *pinned.version.steps()):
                            self._sequences.close(version.name, context)
                    response = Response({})
                elif isinstance(model, Computation):
                    response = await self._run_computation(pinned, model, request, context, holds, on_partial)
                elif model.sequences is not None:
                    response = await self._run_in_sequence(pinned, request, context, holds, on_partial)
                else:
                    response = await self._run_model(pinned, request, context, holds, on_partial)
        response.model = info
        return response

    async def _run_computation(
        self,
        pinned: PinnedModel,
        computation: Computation,
        request: ModelRequest,
        context: RequestContext,
        holds: Holds,
        on_partial: OnPartial | None,
    ) -> Response:
        with pinned:
            _check_call(computation, context, on_partial)
            holds.add_parts_of(computation)
            with PinnedInputs(self._residents, context.caller.tenant, holds.resolve(request.inputs)) as inputs:
                await inputs.measure_strings()
                job = pinned.job(inputs.inputs, request.outputs, on_partial=on_partial)
                result, ids = await evaluate(
                    self._submitter, self._sequences, computation, job, inputs.lend(), context, holds
                )
            inputs.were_read()
            pinned.succeeded(job, result)
        lease = self._residents.lease_seconds
        return Response(result.outputs, None, result.queue_seconds, result.device_seconds, 0, ids, lease)

    async def _run_in_sequence(
        self,
        pinned: PinnedModel,
        request: ModelRequest,
        context: RequestContext,
        holds: Holds,
        on_partial: OnPartial | None,
    ) -> Response:
        with pinned, PinnedInputs(self._residents, context.caller.tenant, holds.resolve(request.inputs)) as inputs:
            _check_call(pinned.model, context, on_partial)
            await inputs.measure_strings()
            await self._submitter.gather(inputs, context, lambda _: False)
            run_job = partial(self._scheduler.run, context=context)
            job, result = await self._sequences.run(
                pinned, inputs.inputs, request.outputs, context, on_partial, run_job
            )
            pinned.succeeded(job, result)
        try:
            return await self._respond(result, context, inputs, None)
        except OdlaError as error:  # it has run, so its client must not be told to retry
            raise Cause.TOO_LARGE.error(str(error)) from None

    async def _run_model(
        self,
        pinned: PinnedModel,
        request: ModelRequest,
        context: RequestContext,
        holds: Holds,
        on_partial: OnPartial | None,
    ) -> Response:
        with pinned, PinnedInputs(self._residents, context.caller.tenant, holds.resolve(request.inputs)) as inputs:
            _check_call(pinned.model, context, on_partial)
            holds.release()
            await inputs.measure_strings()
            await self._submitter.gather(inputs, context, pinned.model.reads_in_place)
            job = pinned.job(inputs.inputs, request.outputs, context.stacked, on_partial)
            on_device = context.keep is not None and self._workers.any_on_torch and not pinned.version.on_host
            bindings = inputs.bindings_for(job, Keep.TENSORS if on_device else Keep.NONE)
            with closing_on_failure(bindings):
                result = await self._submitter.run(job, context, inputs.resident_bytes, bindings)
                pinned.succeeded(job, result, context.stacked)
        # Keeping the outputs may need the room of the model or the inputs, so they are unpinned first.
        response = await self._respond(result, context, inputs, bindings)
        response.stackable = _stackable(job, context)
        return response

    async def _respond(
        self, result: JobResult, context: RequestContext, inputs: PinnedInputs, bindings: TensorBindings | None
    ) -> Response:
        if context.keep is None:
            response = _inline_response(result, context)
        else:
            outputs = bindings.kept if bindings is not None and bindings.kept else result.outputs
            with closing_on_failure(bindings):
                ids = await self._keep(outputs, context, bindings.origin if bindings else None)
            lease = self._residents.lease_seconds
            response = Response(outputs, None, result.queue_seconds, result.device_seconds, 0, ids, lease)
        inputs.were_read()
        return response

    async def _keep(self, tensors: Tensors, context: RequestContext, origin: Origin | None = None) -> dict[str, str]:
        residency = Residency.PERSISTENT if context.keep is None else context.keep
        async with self._drain.waiting():
            return await self._residents.put(context.caller, tensors, residency, origin)

    def _info(self, model: Model) -> ModelInfo:
        rank = next(filter(model.classifies_by_rows, range(3)), math.inf)
        info = ModelInfo(
            model.name,
            model.version,
            model.client_signature,
            model.labels,
            model.has_rows,
            rank,
            model.decoupled,
            model.task,
        )
        return self._infos.setdefault(model, info)


def _names_a_sequence(extras: RequestExtras) -> bool:
    return bool(extras.sequence_id or extras.sequence_start or extras.sequence_end)


def _only_closes(model: Model, request: ModelRequest, context: RequestContext) -> bool:
    """Whether the request ends a sequence, and lacks the inputs that running it would need."""
    if request.inputs or context.extras is None or not context.extras.sequence_end:
        return False
    return not all(spec.optional for spec in model.client_signature.inputs.values())


def _check_call(model: Model, context: RequestContext, on_partial: OnPartial | None) -> None:
    label = model.target.label
    if context.stacked > 1 and not model.is_plain:
        raise Cause.BAD_REQUEST.error(f"requests for {label} cannot be stacked")
    if model.decoupled and on_partial is None:
        raise Cause.NOT_OFFERED.error(
            f"{label} has a decoupled transaction policy, and may send many responses; "
            "call it with ModelStreamInfer, generate_stream or the SDK's stream"
        )
    if model.decoupled and context.keep is not None:
        raise Cause.NOT_OFFERED.error(f"{label} may send many responses, which cannot be kept")


def _send_earlier(on_earlier: OnEarlier, model: ModelInfo, outputs: Tensors) -> Awaitable[None] | None:
    return on_earlier(Response(outputs, model, final=False))


def _inline_response(result: JobResult, context: RequestContext, stackable: int = 0) -> Response:
    context.reservation.grow(size_of(result.outputs), has_run=True)
    return Response(result.outputs, None, result.queue_seconds, result.device_seconds, stackable)


def _stackable(job: Job, context: RequestContext) -> int:
    most = job.target.max_batch_size * context.stacked // job.rows if job.by_rows else 0
    return min(most, burst_of(rate)) if (rate := context.caller.tenant.policy.rate_limit) else most
