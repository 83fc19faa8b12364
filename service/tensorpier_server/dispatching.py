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
from tensorpier_server.acceptance import Acceptance
from tensorpier_server.memory.in_flight import Claim
from tensorpier_server.models.entry import Entry
from tensorpier_server.models.model import Model
from tensorpier_server.models.version import Version
from tensorpier_server.op_targets.served import ServedOp
from tensorpier_server.runtime.held_inputs import HeldInputs
from tensorpier_server.runtime.holdings import READ
from tensorpier_server.runtime.resident import Resident
from tensorpier_server.runtime.resident_tensors import ResidentTensors
from tensorpier_server.runtime.ties import Ties
from tensorpier_server.sharing.requests import timed_out
from tensorpier_server.targets import Device, Job, Result, Target, Urgency
from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.workers import Workers

T = TypeVar("T")


class Call(NamedTuple):
    """Who asks, how it waits, and whether its results are to stay on the server."""

    claim: Claim
    urgency: Urgency
    keep: Residency | None = None
    stacked: int = 1  # how many requests its caller has joined along their rows


@dataclass(eq=False)
class Dispatcher:
    """A method that may wait returns the urgency anew, with that wait added."""

    residents: ResidentTensors
    workers: Workers
    acceptance: Acceptance = field(default_factory=Acceptance)
    _awaiting_loads: Counter[Hashable] = field(default_factory=Counter)  # by party
    _reader: Target = field(default_factory=lambda: Target(READ, "the read of a resident tensor"))

    async def hold_model(
        self, entry: Entry, version: str, caller: Caller, urgency: Urgency
    ) -> tuple[Version, Model, Urgency]:
        """The caller must `let_go` of the version."""
        found = None if entry.changes else entry.find(version)
        if found is not None and (model := found.loaded) is not None and not found.closing:
            found.hold()
        else:
            (found, model), urgency = await self._wait_for_load(partial(_acquire, entry, version), caller, urgency)
        return found, model, urgency

    async def load_op(self, op: ServedOp, caller: Caller, urgency: Urgency) -> Urgency:
        return (await self._wait_for_load(partial(op.load, caller.party), caller, urgency))[1]

    async def gather(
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
            return self.fetch(claim.caller, urgency._replace(waited=time.monotonic() - began), resident, outline)

        await held.gather(in_place, modified, fetch)
        return urgency._replace(waited=time.monotonic() - began)

    async def fetch(self, caller: Caller, urgency: Urgency, resident: Resident, outline: Array) -> Array:
        """It takes its turn on the tensor's device, and is charged."""
        job = Job(self._reader, {"0": outline}, ("0",), resident.size)
        ties = Ties(self.residents.homes, resident.home, {"0": resident})
        return (await self.workers.scheduler.run(job, caller, urgency, resident.size, ties)).outputs["0"]

    async def run(self, job: Job, held: HeldInputs, ties: Ties | None, caller: Caller, urgency: Urgency) -> Result:
        try:
            return await self.workers.scheduler.run(job, caller, urgency, held.resident_bytes, ties)
        except BaseException:
            if ties is not None:
                ties.close()
            raise

    async def ask(self, caller: Caller, question: Job) -> Result:
        with self.acceptance:
            self.workers.host.require_hope()
            return await self.workers.scheduler.run(question, caller, Urgency())

    async def _wait_for_load(
        self, load: Callable[[], Awaitable[T]], caller: Caller, urgency: Urgency
    ) -> tuple[T, Urgency]:
        """The wait counts toward the request's deadline and its queue's length, but is not charged as device time."""
        began, timeout, party = time.monotonic() - urgency.waited, urgency.timeout, caller.party
        if not urgency.under_way:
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


def is_on_torch(device: Device) -> bool:
    """Elsewhere, a model reads a resident tensor in the server's memory, from any worker."""
    return device.on_torch


async def _acquire(entry: Entry, version: str) -> tuple[Version, Model]:
    found = await entry.find_once_loaded(version)
    return found, await found.acquire()
