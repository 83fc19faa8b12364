"""Runs one request for a computation. Each stage is a job in the fair queue, so others get turns in between."""

import asyncio
import copy
import itertools
import operator
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

from msgspec.structs import replace

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.computations.computation import MAX_DEPTH, Computation
from tensorpier_server.engine.computations.document import in_step
from tensorpier_server.engine.computations.jobs import JobSequence, Made, combined
from tensorpier_server.engine.computations.planning import OnnxSegment, OpSegment, Plan, SingleStep
from tensorpier_server.engine.computations.steps import ModelStep, OpStep, stateful_among, with_rank
from tensorpier_server.engine.computations.values import MemoryTally, Values
from tensorpier_server.engine.holds import Holds
from tensorpier_server.engine.messages import Response
from tensorpier_server.engine.responses import OnEarlier, ResponseStream
from tensorpier_server.engine.sequences import NOT_RUN, Sequences
from tensorpier_server.engine.submitter import JobSubmitter, PinnedModel
from tensorpier_server.executor.pinned_inputs import PinnedInputs, Value
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.registry.ops.onnx.served import require_right
from tensorpier_server.spec.jobs import Job, JobResult, OnPartial
from tensorpier_server.spec.onnx_programs import ProgramRun
from tensorpier_server.spec.op_jobs import PROGRESS, SegmentParams
from tensorpier_server.spec.tensors import Tensors, result_too_large, size_of
from tensorpier_server.tenants.request_context import RequestContext

_Value = TypeVar("_Value")
_turns = itertools.count()
_NO_SPAN = nullcontext()
_MOST_TRACED_NAMES, _LONGEST_TRACED_NAME = 32, 64


async def evaluate(
    submitter: JobSubmitter,
    sequences: Sequences,
    computation: Computation,
    whole: Job,
    arguments: dict[str, Value],
    context: RequestContext,
    holds: Holds,
) -> tuple[JobResult, dict[str, str] | None]:
    """The result of a checked request and, if its outputs are to be kept, their ids."""
    jobs = JobSequence(submitter, sequences, context, whole)
    tally = MemoryTally(
        context.reservation, min(each.device.run_memory for each in submitter.residents.device_contexts)
    )
    while True:
        try:
            evaluation = _Evaluation(submitter, jobs, holds, tally, computation, 1)
            outputs, ids = await evaluation.run(arguments, whole, context.keep)
            _pass_on_unused_flags(jobs, computation)
            return replace(jobs.spent, outputs=outputs), ids
        except OdlaError as error:
            if jobs.advanced and error.cause in NOT_RUN:
                raise Cause.WORKER_LOST.error(
                    f"its sequence has moved on, so it cannot be sent again: {error}"
                ) from None
            if jobs.cautious or jobs.wrote or not jobs.lost_its_values(error):
                raise
            # An accelerator's worker died with values of earlier steps. Start again with values in the server, so that
            # each job can be rerun, and its faults attributed, as usual.
            jobs.cautious = True


def _pass_on_unused_flags(jobs: JobSequence, computation: Computation) -> None:
    """The steps after one that streams do not run if it sends nothing."""
    if (extras := jobs.context.extras) is None:
        return
    if extras.sequence_end:
        for name in (computation.graph.stateful | jobs.advanced) - jobs.ended:
            jobs.sequences.close(name, jobs.context)
    elif extras.sequence_start:
        for name in computation.graph.stateful - jobs.advanced:
            jobs.sequences.start_later(name, jobs.context)


class _Evaluation:
    """One pass over a computation's plan. A step that is itself a computation gets another."""

    _plan: Plan
    _values: Values
    _position = 0  # of the running stage
    _run_afterwards: frozenset[str] = frozenset()  # the stateful models that the request may run after this pass

    def __init__(
        self,
        submitter: JobSubmitter,
        jobs: JobSequence,
        holds: Holds,
        tally: MemoryTally,
        computation: Computation,
        depth: int,
    ) -> None:
        self._submitter = submitter
        self._store, self._workers = submitter.residents, submitter.workers
        self._jobs, self._context = jobs, jobs.context
        self._holds = holds
        self._tally = tally
        self._computation = computation
        self._depth = depth

    async def run(
        self, arguments: dict[str, Value], request: Job, keep: Residency | None
    ) -> tuple[Tensors, dict[str, str] | None]:
        computation, before = self._computation, self._jobs.spent
        self._plan = computation.plan_for(frozenset(request.outputs), keep is not None, self._workers.any_on_torch)
        residents = self._holds.resolve(computation.resident_ids.items())
        with (
            PinnedInputs(self._store, self._context.caller.tenant, residents) as constants,
            Values(self._tally, arguments | constants.lend()) as self._values,
        ):
            if computation.graph.reshape_argument:
                await self._reshape_arguments()
            outputs = await self._run_from(0, request, keep)
        constants.were_read()
        computation.counters.ran(request.rows, combined(self._jobs.spent, before, operator.sub).timing)
        return outputs

    async def _run_from(
        self, start: int, request: Job, keep: Residency | None
    ) -> tuple[Tensors, dict[str, str] | None]:
        """Past a step that streams, the results go to the request's `on_partial`, and none are returned."""
        for position, stage in enumerate(self._plan.stages[start:], start):
            self._position = position
            if isinstance(stage, OpSegment):
                with self._span("ops", (op.step for op in stage.ops)):
                    await self._run_segment(stage)
            elif isinstance(stage, OnnxSegment):
                with self._span("ops", stage.steps):
                    await self._run_onnx_segment(stage)
            elif isinstance(stage.step, ModelStep) and stage.step.streams:
                await self._run_for_each_response(stage, position + 1, request)
                return {}, None
            else:
                self._advance(await self._run_single(stage), stage.spent)
        return await self._hand_over(request.outputs, keep)

    async def _run_for_each_response(self, stage: SingleStep, rest: int, request: Job) -> None:
        async def run(on_earlier: OnEarlier) -> Response:
            last = await self._run_single(stage, lambda outputs: on_earlier(Response(outputs, final=False)))
            return Response(cast(Tensors, last))  # such a step leaves nothing on a device

        async def run_rest(made: Tensors, is_last: bool) -> Awaitable[None] | None:
            assert request.on_partial is not None
            self._context.under_way = True
            branch = copy.copy(self)
            if not is_last:
                branch._run_afterwards = self._stateful_later()
            with Values(self._tally, self._values) as branch._values:
                branch._advance(dict(made), stage.spent)
                outputs, _ = await branch._run_from(rest, request, None)
            return request.on_partial(outputs) if outputs else None

        self._jobs.wrote, extras = True, self._context.extras
        with ResponseStream(run, self._context.reservation, self._computation.max_result_bytes) as responses:
            if extras is not None and extras.sequence_end and self._stateful_later() - self._run_afterwards:
                async for made, is_last in _one_behind(responses):
                    if (room := await run_rest(made, is_last)) is not None:
                        await room
                return
            order = self._jobs.sequences.reading_order((self._computation, stage.step.name), self._context)
            responses.on_arrival = order.note_for(responses)
            try:
                async for response in responses:
                    await order.wait_for_turn(responses)
                    room = await run_rest(response.outputs, False) if response.outputs else None
                    order.end_turn()
                    if room is not None:
                        await room
            finally:
                order.leave(responses)

    def _span(self, target: str, steps: Iterable[str]) -> AbstractContextManager[None]:
        """The span of one stage, which runs these steps."""
        if (timeline := self._context.timeline) is None or not timeline.is_traced:
            return _NO_SPAN
        names = [name[:_LONGEST_TRACED_NAME] for name in itertools.islice(steps, _MOST_TRACED_NAMES)]
        return timeline.step(f"step {target}", {"tensorpier.steps": names})

    def _stateful_later(self) -> frozenset[str]:
        """The stateful models that the request may run after the running stage."""
        if self._context.extras is None or not self._context.extras.sequence_id:
            return frozenset()
        stages = self._plan.stages[self._position + 1 :]
        return self._run_afterwards | stateful_among(each.step for each in stages if isinstance(each, SingleStep))

    async def _reshape_arguments(self) -> None:
        reshapes = self._computation.graph.reshape_argument
        with self._pin(zip(reshapes, reshapes, strict=True), False) as pinned:
            await self._submitter.gather(pinned, self._context, lambda _: False)
        self._values.update({name: reshapes[name](array) for name, array in pinned.inputs})

    async def _run_segment(self, segment: OpSegment) -> None:
        (self._workers.devices if segment.on_device else self._workers.host).check_available()
        for op in segment.builtins:
            if not op.loaded:
                await self._submitter.load_op(op, self._context)
        start = 0
        while start < len(segment.ops):
            start += await self._run_chunk(segment, start)

    async def _run_chunk(self, segment: OpSegment, start: int) -> int:
        """Returns how many ops ran."""
        chunk, on_device = segment.chunk(start), segment.on_device
        in_place = chunk.changed & self._values.in_place
        with self._pin(zip(chunk.reads, chunk.reads, strict=True), on_device) as pinned:
            changed = [position for position, name in enumerate(chunk.reads) if name in in_place]
            await self._submitter.gather(pinned, self._context, lambda _: on_device, changed)
            self._jobs.wrote |= bool(in_place)
            inputs = dict(pinned.inputs)
            job = Job(chunk.target, inputs, (), size_of(inputs), SegmentParams(chunk.pickled, in_place))
            keep = Keep.ALL if on_device else Keep.NONE
            made, seconds = await self._jobs.run(job, pinned, keep, self._plan.returned | {PROGRESS})
        progress = made.pop(PROGRESS)
        assert not isinstance(progress, Resident)
        count = int(progress)
        segment.ran(start, count, seconds)
        self._advance(made, (name for op in segment.ops[start : start + count] for name in op.spent))
        return count

    async def _run_onnx_segment(self, segment: OnnxSegment) -> None:
        tenant, on_device = self._context.caller.tenant, segment.ops.on_device
        if is_computation_id(self._computation.name):  # otherwise its steps are the operator's
            require_right(tenant)
        self._workers.pool_for(not on_device).check_available()
        if not segment.ops.runs.done:
            await self._submitter.wait_outside_queue(segment.ops.runs.wait, self._context)
        with self._pin(zip(segment.reads, segment.reads, strict=True), on_device) as pinned:
            await self._submitter.gather(pinned, self._context, lambda _: on_device)
            inputs = dict(pinned.inputs)
            job = Job(
                segment.target, inputs, segment.makes, size_of(inputs), ProgramRun(tenant.number, segment.pickled)
            )
            stays = on_device and not self._plan.returned.issuperset(segment.makes)
            made, _ = await self._jobs.run(job, pinned, Keep.ALL if stays else Keep.NONE, self._plan.returned)
        self._advance(made, segment.spent)

    async def _run_single(self, stage: SingleStep, on_partial: OnPartial | None = None) -> Made:
        step = stage.step
        try:
            if isinstance(step, OpStep):
                with self._span(step.op.name, [step.name]):
                    return await self._run_user_op(step)
            with self._span("computation" if is_computation_id(step.model) else step.model, [step.name]):
                entry = self._holds.computations.get(step.model) or self._computation.find_model(step.model)
                with (use := await self._submitter.pin_model(entry, step.version, self._context)):
                    return await self._run_model(use, step, stage, on_partial)
        except OdlaError as error:
            raise in_step(step.name, error) from None

    async def _run_user_op(self, step: OpStep) -> Made:
        self._workers.host.check_available()
        with self._pin([(str(position), value) for position, value in enumerate(step.reads)], False) as pinned:
            await self._submitter.gather(pinned, self._context, lambda _: False)
            job = step.op.job([array for _, array in pinned.inputs], step.call)
            made, _ = await self._jobs.run(job, pinned, Keep.NONE, frozenset())
        if len(made) != len(step.makes):
            raise Cause.LIBRARY_FAILED.error(f"{step.op.name} gave {len(made)} results, and not {len(step.makes)}")
        return dict(zip(step.makes, made.values(), strict=True))

    async def _run_model(
        self, use: PinnedModel, step: ModelStep, stage: SingleStep, on_partial: OnPartial | None
    ) -> Made:
        model, before, on_host = use.model, self._jobs.spent, use.model.target.on_host
        if model.decoupled != step.streams:
            raise Cause.NOT_OFFERED.error(
                f"the model_transaction_policy of {model.target.label} has changed; load this again"
            )
        self._workers.pool_for(on_host).check_available()
        wanted = [name for name, value in step.outputs.items() if value in stage.makes]

        def as_values(outputs: Mapping[str, _Value]) -> dict[str, _Value]:
            if missing := [name for name in wanted if name not in outputs]:
                if step.streams and len(missing) == len(wanted):
                    return {}
                raise Cause.NOT_OFFERED.error(f"{model.target.label} gave no output {missing[0]!r}, or not as a tensor")
            return {step.outputs[name]: outputs[name] for name in wanted}

        failures: list[OdlaError] = []

        def send(outputs: Tensors) -> Awaitable[None] | None:
            try:
                return None if failures or on_partial is None else on_partial(as_values(outputs))
            except OdlaError as error:  # this runs in the scheduler's callback, which must not raise
                failures.append(error)
                return None

        in_server = bool(step.ranks or model.sequences)
        with self._pin(step.inputs.items(), stage.on_device and not (on_host or in_server)) as pinned:
            if in_server:
                await self._submitter.gather(pinned, self._context, lambda _: False)
                pinned.inputs = [(name, with_rank(array, step.ranks.get(name))) for name, array in pinned.inputs]
            elif not isinstance(model, Computation):
                await self._submitter.gather(pinned, self._context, model.reads_in_place)
            sink = send if step.streams else None
            if model.sequences is not None:
                jobs = self._jobs
                jobs.wrote = True
                later = self._stateful_later()
                flags = model.name not in jobs.advanced, model.name not in later, not later
                job, result = await jobs.sequences.run(
                    use, pinned.inputs, wanted, self._context, sink, jobs.submit, *flags
                )
                made: Made = dict(result.outputs)
                jobs.advanced.add(model.name)
                if model.name not in later:
                    jobs.ended.add(model.name)
            elif isinstance(model, Computation):
                job = use.job(pinned.inputs, wanted, on_partial=sink)
                job.outputs = tuple(wanted)  # none, if it runs only for what it writes
                made = await self._call(model, job, dict(pinned.inputs) if step.ranks else pinned.lend())
            else:
                job = use.job(pinned.inputs, wanted, on_partial=sink)
                returned = frozenset(name for name in wanted if step.outputs[name] in self._plan.returned)
                stays = self._workers.any_on_torch and not on_host and len(returned) < len(wanted)
                made, _ = await self._jobs.run(job, pinned, Keep.TENSORS if stays else Keep.NONE, returned)
        try:
            if failures:
                raise failures[0]
            values = as_values(made)
        except OdlaError:
            for value in made.values():
                if isinstance(value, Resident):
                    value.evict()
            raise
        use.succeeded(job, combined(self._jobs.spent, before, operator.sub))
        return values

    async def _call(self, inner: Computation, job: Job, arguments: dict[str, Value]) -> Made:
        if self._depth == MAX_DEPTH:
            raise Cause.TOO_LARGE.error(f"computations may call one another {MAX_DEPTH} deep")
        await asyncio.sleep(0)  # it may have no step that waits
        evaluation = _Evaluation(self._submitter, self._jobs, self._holds, self._tally, inner, self._depth + 1)
        evaluation._run_afterwards = self._stateful_later()
        return dict((await evaluation.run(arguments, job, None))[0])

    def _pin(self, named: Iterable[tuple[str, str]], on_device: bool) -> PinnedInputs:
        """Pin a job's inputs, given as pairs of input name and value name. Absent optional arguments are left out."""
        constants, values = self._computation.constants, self._values
        present = [(name, value) for name, value in named if value in values or value in constants.arrays]
        device = self._device_for(value for _, value in present) if on_device and constants.arrays else None
        given: dict[str, Value] = {}
        for name, value in present:
            if value in values:
                given[name] = values[value]
            else:
                given[name] = constants.arrays[value] if device is None else constants.at(device, value)
        return self._jobs.pin(given)

    def _device_for(self, names: Iterable[str]) -> DeviceContext:
        """The device of a job's largest resident input or, without one, each working device in turn."""
        if residents := [value for name in names if isinstance(value := self._values.get(name), Resident)]:
            return max(residents, key=lambda resident: resident.size).device_context
        device_contexts = [
            device for device in self._store.device_contexts if device.supervisor.ready
        ] or self._store.device_contexts
        return device_contexts[next(_turns) % len(device_contexts)]

    def _advance(self, made: Made, spent: Iterable[str]) -> None:
        for name, value in made.items():
            self._values.add(name, value)
        self._values.free(spent)
        self._tally.settle()

    async def _hand_over(self, wanted: Iterable[str], keep: Residency | None) -> tuple[Tensors, dict[str, str] | None]:
        graph, reshapes = self._computation.graph, self._computation.graph.reshape_output
        named, staying = {name: graph.outputs[name] for name in wanted}, dict[str, Resident]()
        for name, value in named.items() if keep else ():
            resident = self._values.made_on_device(value)
            if resident is not None and resident.exists and resident not in staying.values() and name not in reshapes:
                staying[name] = resident
        with self._pin([pair for pair in named.items() if pair[0] not in staying], False) as pinned:
            self._count_outputs([(named[name], array) for name, array in pinned.inputs])
            await self._submitter.gather(pinned, self._context, lambda _: False)
        arrays = {name: reshapes[name](array) if name in reshapes else array for name, array in pinned.inputs}
        if keep is None:
            return arrays, None
        outputs = {name: staying[name].data() if name in staying else arrays[name] for name in named}
        self._holds.release()  # keeping the outputs may need the room of the inputs
        return outputs, await self._keep(arrays, staying, keep)

    def _count_outputs(self, by_value: list[tuple[str, Array]]) -> None:
        """Check and reserve the size of the outputs. A value under many names is measured once, for long strings."""
        sizes = {value: size_of({value: array}) for value, array in dict(by_value).items()}
        size, limit = sum(sizes[value] for value, _ in by_value), self._computation.max_result_bytes
        if size > limit:
            raise result_too_large(str(size), limit)
        self._tally.reach(size)

    async def _keep(self, arrays: Tensors, staying: dict[str, Resident], residency: Residency) -> dict[str, str]:
        caller, ids = self._context.caller, dict[str, str]()
        try:
            async with self._submitter.drain.waiting():
                for name, resident in staying.items():
                    ids[name] = await self._store.adopt(caller, resident, residency)
                return ids | (await self._store.put(caller, arrays, residency) if arrays else {})
        except BaseException:
            for tensor_id in ids.values():
                self._store.free(caller.tenant, tensor_id)
            raise


async def _one_behind(responses: ResponseStream) -> AsyncIterator[tuple[Tensors, bool]]:
    """The outputs of each response and whether they are the last, which only the next response or the end tells."""
    held: Tensors = {}
    try:
        async for response in responses:
            if response.outputs:
                if held:
                    yield held, False
                held = response.outputs
    except OdlaError:
        if held:
            yield held, False
        raise
    if held:
        yield held, True
