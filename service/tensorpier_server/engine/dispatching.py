"""Takes one job to its result: it waits for the target to load, brings the inputs within reach, and queues it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.tracing import current_id
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.executor.pinned_inputs import PinnedInputs
from tensorpier_server.executor.resident import Resident
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.executor.workers import Workers
from tensorpier_server.ipc.bindings import READ
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.ops.served import ServedOp
from tensorpier_server.registry.version import Version
from tensorpier_server.scheduler.requests import timed_out
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job, JobResult, Target
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

T = TypeVar("T")


class Urgency(NamedTuple):
    """How a request waits. `timeout` is in seconds; `priority` 1 is the most urgent and 0 the default."""

    timeout: float | None = None
    priority: int = 0
    waited: float = 0.0  # already, for its model to load or for its earlier steps
    under_way: bool = (
        False  # its earlier steps have run, so it is not refused now, and goes before its client's new work
    )


class Call(NamedTuple):
    """Who asks, how it waits, and whether its results are to stay on the server."""

    reservation: ByteReservation
    urgency: Urgency
    keep: Residency | None = None
    stacked: int = 1  # how many requests its caller has joined along their rows


@dataclass(eq=False)
class Dispatcher:
    """A method that may wait returns the urgency anew, with that wait added."""

    residents: ResidentTensors
    workers: Workers
    scheduler: Scheduler
    drain_tracker: DrainTracker = field(default_factory=DrainTracker)
    _awaiting_loads: Counter[Hashable] = field(default_factory=Counter)  # by principal
    _reader: Target = field(default_factory=lambda: Target(READ, "the read of a resident tensor"))

    async def pin_model(
        self, entry: ModelEntry, version: str, caller: Caller, urgency: Urgency
    ) -> tuple[Version, Model, Urgency]:
        """The caller must `unpin` of the version."""
        found = None if entry.changes else entry.find(version)
        if found is not None and (model := found.loaded) is not None and not found.closing:
            found.pin()
        else:
            (found, model), urgency = await self._wait_for_load(partial(_acquire, entry, version), caller, urgency)
        return found, model, urgency

    async def load_op(self, op: ServedOp, caller: Caller, urgency: Urgency) -> Urgency:
        return (await self._wait_for_load(partial(op.load, caller.principal), caller, urgency))[1]

    async def gather(
        self,
        held: PinnedInputs,
        in_place: Callable[[Device], bool],
        modified: Container[int],
        reservation: ByteReservation,
        urgency: Urgency,
    ) -> Urgency:
        began = time.monotonic() - urgency.waited

        def fetch(resident: Resident, meta_tensor: Array) -> Awaitable[Array]:
            reservation.grow(resident.size)
            return self.fetch(
                reservation.caller, urgency._replace(waited=time.monotonic() - began), resident, meta_tensor
            )

        await held.gather(in_place, modified, fetch)
        return urgency._replace(waited=time.monotonic() - began)

    async def fetch(self, caller: Caller, urgency: Urgency, resident: Resident, meta_tensor: Array) -> Array:
        """It takes its turn on the tensor's device, and is charged."""
        job = Job(self._reader, {"0": meta_tensor}, ("0",), resident.size)
        bindings = TensorBindings(self.residents.device_contexts, resident.home, {"0": resident})
        return (await self.scheduler.run(job, context_of(caller, urgency), resident.size, bindings)).outputs["0"]

    async def run(
        self, job: Job, held: PinnedInputs, bindings: TensorBindings | None, caller: Caller, urgency: Urgency
    ) -> JobResult:
        try:
            return await self.scheduler.run(job, context_of(caller, urgency), held.resident_bytes, bindings)
        except BaseException:
            if bindings is not None:
                bindings.close()
            raise

    async def ask(self, caller: Caller, question: Job) -> JobResult:
        with self.drain_tracker:
            self.workers.host.check_available()
            return await self.scheduler.run(question, context_of(caller, Urgency()))

    async def _wait_for_load(
        self, load: Callable[[], Awaitable[T]], caller: Caller, urgency: Urgency
    ) -> tuple[T, Urgency]:
        """The wait counts toward the request's deadline and its queue's length, but is not charged as device time."""
        began, timeout, principal = time.monotonic() - urgency.waited, urgency.timeout, caller.principal
        if not urgency.under_way:
            caller.require_queue_room(self._awaiting_loads[principal])
        self._awaiting_loads[principal] += 1
        try:
            async with asyncio.timeout(timeout and timeout - urgency.waited), self.drain_tracker.waiting():
                loaded = await load()
        except TimeoutError:
            raise timed_out(timeout or 0.0) from None
        finally:
            self._awaiting_loads -= Counter([principal])
        return loaded, urgency._replace(waited=time.monotonic() - began)


def context_of(caller: Caller, urgency: Urgency) -> RequestContext:
    context = RequestContext(caller, time.perf_counter() - urgency.waited)
    context.priority, context.under_way, context.known_id = urgency.priority, urgency.under_way, current_id()
    if urgency.timeout is not None:
        context.has_own_timeout = True
        context.set_timeout(urgency.timeout, context.arrived)
    return context


async def _acquire(entry: ModelEntry, version: str) -> tuple[Version, Model]:
    found = await entry.find_once_loaded(version)
    return found, await found.acquire()
