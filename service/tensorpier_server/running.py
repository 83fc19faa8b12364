"""The calls that carry tensors: from checked inputs, through the queue, to an answer or resident results."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server import tracing
from tensorpier_server.acceptance import Acceptance
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.models.catalogue import Catalogue
from tensorpier_server.models.entry import Entry
from tensorpier_server.models.model import Model
from tensorpier_server.models.version import Version
from tensorpier_server.op_targets.catalogue import OpCatalogue
from tensorpier_server.ops.operands import DType
from tensorpier_server.runtime.held_inputs import Given, HeldInputs
from tensorpier_server.runtime.holdings import READ, Keep
from tensorpier_server.runtime.resident import Resident
from tensorpier_server.runtime.resident_tensors import Origin, ResidentTensors
from tensorpier_server.runtime.ties import Ties
from tensorpier_server.sharing.requests import timed_out
from tensorpier_server.sharing.scheduler import Scheduler
from tensorpier_server.targets import Device, Job, Result, Target, Tensors, Urgency, size_of
from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.workers import Workers

T = TypeVar("T")


class Call(NamedTuple):
    """Who asks, how it waits, and whether its results are to stay on the server."""

    claim: Claim
    urgency: Urgency
    keep: Residency | None = None


class Answer(NamedTuple):
    outputs: Tensors
    result: Result | None = None  # if anything ran
    kept_as: Mapping[str, str] | None = None  # the outputs' ids, where their data stays here
    lease_seconds: float = 0.0


@dataclass(eq=False)
class Running:
    models: Catalogue
    ops: OpCatalogue
    residents: ResidentTensors
    scheduler: Scheduler
    workers: Workers
    acceptance: Acceptance
    _awaiting_loads: Counter[Hashable] = field(default_factory=Counter)  # by party
    _reader: Target = field(default_factory=lambda: Target(READ, "the read of a resident tensor"))

    async def infer(
        self, name: str, version: str, given: Given, outputs: Sequence[str], call: Call
    ) -> tuple[Model, Answer]:
        caller, urgency = call.claim.caller, call.urgency
        with self.acceptance, caller.tenant:
            self.workers.devices.require_hope()
            entry = self.models.entry(caller.tenant, name)
            found = None if entry.changes else entry.find(version)
            if found is not None and (model := found.loaded) is not None and not found.closing:
                found.hold()
            else:
                (found, model), urgency = await self._wait_for_load(partial(_acquire, entry, version), caller, urgency)
            began = time.perf_counter()
            try:
                with HeldInputs(self.residents, caller.tenant, given) as held:
                    if held.any_resident:
                        urgency = await self._gather(held, _is_on_torch, (), call.claim, urgency)
                    job = model.job(held.inputs, outputs)
                    if_kept = Keep.TENSORS if self.workers.any_on_torch else Keep.NONE
                    result, ties = await self._run(job, held, call, urgency, if_kept)
            except BaseException:
                model.counters.failed(time.perf_counter() - began)
                raise
            finally:
                found.let_go()
            model.counters.succeeded(job.rows, time.perf_counter() - began, result)
            return model, await self._answer(result, ties, held, call)

    async def run_op(self, asked: OpCall, given: Given, call: Call) -> Answer:
        caller, urgency = call.claim.caller, call.urgency
        with self.acceptance, caller.tenant:
            op = self.ops.resolve(asked)
            tracing.name_target(op=op.name)
            (self.workers.devices if op.on_device else self.workers.host).require_hope()
            with HeldInputs(self.residents, caller.tenant, given) as held:
                if held.any_resident:
                    urgency = await self._gather(held, lambda _: op.on_device, op.modified, call.claim, urgency)
                job = op.job([array for _, array in held.inputs], asked)
                if not op.loaded:
                    _, urgency = await self._wait_for_load(partial(op.load, caller.party), caller, urgency)
                result, ties = await self._run(job, held, call, urgency, Keep.ALL if op.on_device else Keep.NONE)
            return await self._answer(result, ties, held, call)

    async def op_shapes(self, asked: OpCall, shapes: Sequence[Shape], caller: Caller) -> list[Shape]:
        return await self.ops.resolve(asked).reshape(shapes, asked, partial(self._run_question, caller))

    async def op_dtypes(self, asked: OpCall, dtypes: Sequence[DType], caller: Caller) -> list[DType]:
        return await self.ops.resolve(asked).dtype(dtypes, asked, partial(self._run_question, caller))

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
                await held.gather(lambda _: False, (), partial(self._fetch, claim.caller, Urgency()))
        held.were_read()
        return Answer(dict(held.inputs))

    async def _gather(
        self,
        held: HeldInputs,
        in_place: Callable[[Device], bool],
        modified: Container[int],
        claim: Claim,
        urgency: Urgency,
    ) -> Urgency:
        began = time.monotonic() - urgency.waited

        def fetch(resident: Resident, outline: Array) -> Awaitable[Array]:
            claim.grow(resident.size)
            return self._fetch(claim.caller, urgency._replace(waited=time.monotonic() - began), resident, outline)

        await held.gather(in_place, modified, fetch)
        return urgency._replace(waited=time.monotonic() - began)

    async def _fetch(self, caller: Caller, urgency: Urgency, resident: Resident, outline: Array) -> Array:
        """It takes its turn on the tensor's device, and is charged."""
        job = Job(self._reader, {"0": outline}, ("0",), resident.size)
        ties = Ties(self.residents.homes, resident.home, {"0": resident})
        return (await self.scheduler.run(job, caller, urgency, resident.size, ties)).outputs["0"]

    async def _run(
        self, job: Job, held: HeldInputs, call: Call, urgency: Urgency, if_kept: Keep
    ) -> tuple[Result, Ties | None]:
        ties = held.ties_for(job, Keep.NONE if call.keep is None else if_kept)
        try:
            return await self.scheduler.run(job, call.claim.caller, urgency, held.resident_bytes, ties), ties
        except BaseException:
            if ties is not None:
                ties.close()
            raise

    async def _answer(self, result: Result, ties: Ties | None, held: HeldInputs, call: Call) -> Answer:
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
        return Answer(outputs, result, ids, self.residents.lease_seconds)

    async def _keep(
        self, claim: Claim, tensors: Tensors, residency: Residency, origin: Origin | None = None
    ) -> dict[str, str]:
        async with self.acceptance.waiting():
            return await self.residents.put(claim.caller, tensors, residency, origin)

    async def _run_question(self, caller: Caller, job: Job) -> Result:
        with self.acceptance:
            self.workers.host.require_hope()
            return await self.scheduler.run(job, caller, Urgency())

    async def _wait_for_load(
        self, load: Callable[[], Awaitable[T]], caller: Caller, urgency: Urgency
    ) -> tuple[T, Urgency]:
        """The wait counts toward the request's deadline and its queue's length, but is not charged as device time."""
        began, timeout, party = time.monotonic() - urgency.waited, urgency.timeout, caller.party
        caller.require_queue_room(self._awaiting_loads[party])
        self._awaiting_loads[party] += 1
        try:
            async with asyncio.timeout(timeout and timeout - urgency.waited), self.acceptance.waiting():
                loaded = await load()
        except TimeoutError:
            raise timed_out(timeout or 0.0) from None
        finally:
            self._awaiting_loads -= Counter([party])
        return loaded, urgency._replace(waited=time.monotonic() - began)


def _is_on_torch(device: Device) -> bool:
    """Elsewhere, a model reads a resident tensor in the server's memory, from any worker."""
    return device.torch_device is not None


async def _acquire(entry: Entry, version: str) -> tuple[Version, Model]:
    found = await entry.find_once_loaded(version)
    return found, await found.acquire()
