"""The steps between a checked request and the scheduler, shared by single calls and by computations."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.text.requests import TextRequests
from tensorpier_server.executor.pinned_inputs import PinnedInputs
from tensorpier_server.executor.resident import Resident
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.executor.workers import Workers
from tensorpier_server.ipc.bindings import READ
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.ops.served import ServedOp
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.registry.version import Version
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job, JobResult, OnPartial, Target
from tensorpier_server.tenants.request_context import RequestContext

_Result = TypeVar("_Result")


class PinnedModel:
    """One request's use of a loaded model, which cannot be evicted until the `with` block ends.

    It records the request in the model's statistics: as a failure if the block raises, or else at `succeeded`.
    """

    __slots__ = ("_began", "model", "version")

    def __init__(self, version: Version, model: Model) -> None:
        self.model = model
        self.version = version
        self._began = time.perf_counter()

    def __enter__(self) -> Model:
        return self.model

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            self.model.counters.failed(time.perf_counter() - self._began)
        self.version.unpin()

    def job(
        self,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[str],
        stacked: int = 1,
        on_partial: OnPartial | None = None,
    ) -> Job:
        """Check a request against the model. Without `on_partial`, a model that responds twice fails the request."""
        job = self.model.job(inputs, outputs)
        if stacked > 1 and (not job.by_rows or job.rows % stacked):
            raise Cause.BAD_REQUEST.error(f"these inputs cannot be {stacked} stacked requests")
        job.on_partial = on_partial
        return job

    def succeeded(self, job: Job, result: JobResult, stacked: int = 1) -> None:
        self.model.counters.succeeded(job.rows, time.perf_counter() - self._began, result, stacked)


class JobSubmitter:
    """Waits for a job's target to load, brings its resident inputs to one device, and queues it."""

    def __init__(self, residents: ResidentTensors, workers: Workers, scheduler: Scheduler, drain: DrainTracker) -> None:
        self.residents = residents
        self.workers = workers
        self.scheduler = scheduler
        self.drain = drain
        self._waiting_outside: Counter[Hashable] = Counter()  # requests, by principal
        self._text = TextRequests(workers, scheduler, drain)
        self._reader = Target(READ, "the read of a resident tensor")

    def run(
        self, job: Job, context: RequestContext, resident_bytes: int = 0, bindings: TensorBindings | None = None
    ) -> Awaitable[JobResult]:
        if isinstance(job.params, TextModel):
            return self._text.run(job.params, job, context)
        return self.scheduler.run(job, context, resident_bytes, bindings)

    def pin_if_loaded(self, entry: ModelEntry, version: str) -> PinnedModel | None:
        found = None if entry.changes else entry.find(version)
        if found is None or (model := found.loaded) is None or found.closing:
            return None
        self.workers.pool_for(found.on_host).check_available()
        found.pin()
        return PinnedModel(found, model)

    async def pin_model(self, entry: ModelEntry, version: str, context: RequestContext) -> PinnedModel:
        if (pinned := self.pin_if_loaded(entry, version)) is not None:
            return pinned
        self.workers.pool_for(entry.runs_on_host(version)).check_available()
        return await self.wait_outside_queue(partial(_load_and_pin, entry, version), context)

    async def describe(self, entry: ModelEntry, version: str) -> Model:
        """The model, for its signature and config. One that has never been loaded is loaded now."""
        found = entry.find(version)
        if found.known is not None:
            return found.known
        async with self.drain.accepted_wait():
            model = await found.acquire()
        found.unpin()
        return model

    async def load_op(self, op: ServedOp, context: RequestContext) -> None:
        await self.wait_outside_queue(partial(op.load, context.caller.principal), context)

    async def gather(
        self,
        inputs: PinnedInputs,
        context: RequestContext,
        in_place: Callable[[Device], bool],
        modified: Container[int] = (),
    ) -> None:
        """Choose the job's device, and fetch the resident inputs that it cannot use `in_place` there."""

        def fetch(resident: Resident, meta_tensor: Array) -> Awaitable[Array]:
            context.reservation.grow(resident.size, has_run=context.under_way)
            return self.fetch(context, resident, meta_tensor)

        if inputs.any_resident:
            await inputs.gather(in_place, modified, fetch)

    async def fetch(self, context: RequestContext, resident: Resident, meta_tensor: Array) -> Array:
        """Copy a resident tensor from its worker. The copy is a job, so it is queued and billed."""
        job = Job(self._reader, {"0": meta_tensor}, ("0",), resident.size)
        bindings = TensorBindings(self.residents, resident.device_context, {"0": resident})
        return (await self.scheduler.run(job, context, resident.size, bindings)).outputs["0"]

    async def query(self, context: RequestContext, job: Job) -> JobResult:
        """Ask a user op for its outputs' shapes or types, which only the host's worker can work out."""
        with self.drain:
            self.workers.host.check_available()
            return await self.scheduler.run(job, context)

    async def wait_outside_queue(self, wait: Callable[[], Awaitable[_Result]], context: RequestContext) -> _Result:
        """For a load or a sequence's turn. The wait counts toward the deadline and `max_queue`, and is not billed."""
        principal = context.caller.principal
        if not context.under_way:
            context.caller.require_queue_room(self._waiting_outside[principal])
        self._waiting_outside[principal] += 1
        try:
            async with self.drain.waiting_until_deadline(context, self.scheduler.clock()):
                return await wait()
        finally:
            self._waiting_outside[principal] -= 1
            if not self._waiting_outside[principal]:
                del self._waiting_outside[principal]


@contextmanager
def closing_on_failure(bindings: TensorBindings | None) -> Iterator[None]:
    """Free the outputs that a job left on its device, if the request fails before they have an owner."""
    try:
        yield
    except BaseException:
        if bindings is not None:
            bindings.close()
        raise


async def _load_and_pin(entry: ModelEntry, version: str) -> PinnedModel:
    found = await entry.find_once_loaded(version)
    return PinnedModel(found, await found.acquire())
