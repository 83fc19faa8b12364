"""Sequences: requests of one tenant to a stateful model, which run in order and pass their state on."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec.structs import replace

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.sequence_inputs import SequenceInputs
from tensorpier_server.engine.sequence_order import LastResponse, ReadingOrder, SendingOrder
from tensorpier_server.engine.sequence_slots import Slots
from tensorpier_server.engine.submitter import JobSubmitter, PinnedModel
from tensorpier_server.executor.resident_tensors import resident_size
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.version import Version
from tensorpier_server.spec.jobs import Job, JobResult, OnPartial, Overlap, SequenceSlot, SequenceStep
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras
from tensorpier_server.tenants.tenant import Tenant

# For each tenant. As many that have ended unasked are remembered, so that their next requests can be told why.
MAX_SEQUENCES = 4096
# The request has not reached the model, and may be sent again.
NOT_RUN = (Cause.QUEUE_FULL, Cause.OVER_QUOTA, Cause.UNAVAILABLE)

_Key = tuple[str, int | str]  # the model's name, and the id


@dataclass(eq=False)
class _Sequence:
    owner: Tenant
    key: _Key
    model: Model
    own_id: int | str  # as the model sees it
    version: Version  # which it holds while it has a slot, as an eviction would end the instance with its state
    slot: SequenceSlot | None = None
    state: Tensors = field(default_factory=dict)
    state_bytes: int = 0
    expires_at: float = 0.0
    timer: asyncio.TimerHandle | None = None
    reached_by: set[str] = field(default_factory=set)  # the names of its model and of the ensembles that have run it
    responses: SendingOrder = field(default_factory=SendingOrder)


class _Request(NamedTuple):
    """A request whose turn it is in its sequence."""

    name: str  # of the model or ensemble that it is for
    end_turn: Callable[[], None]


class _Turn:
    """A held lock, for a `with` block. That gives a function which releases it early."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock: asyncio.Lock | None = lock

    def __enter__(self) -> Callable[[], None]:
        return self.__exit__

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


@dataclass
class _Account:
    """One tenant's sequences."""

    live: dict[_Key, _Sequence] = field(default_factory=dict)
    lost: dict[_Key, str] = field(default_factory=dict)  # with the reason
    unstarted: dict[_Key, None] = field(default_factory=dict)  # an ensemble's first request did not reach the model
    busy: Counter[_Key] = field(default_factory=Counter)  # accepted requests, by what they name
    state_bytes: int = 0


class Sequences:
    """Every tenant's live sequences. It supplies their control inputs and state, and ends those that fall idle."""

    def __init__(self, submitter: JobSubmitter) -> None:
        self._submitter = submitter
        self._clock = submitter.residents.lease_time
        self._accounts: dict[Tenant, _Account] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._requests: dict[RequestContext, _Request] = {}
        self._reading_orders: WeakValueDictionary[Hashable, ReadingOrder] = WeakValueDictionary()
        self._inputs: WeakKeyDictionary[Model, SequenceInputs] = WeakKeyDictionary()
        self._slots: WeakKeyDictionary[Model, Slots] = WeakKeyDictionary()

    @contextlib.asynccontextmanager
    async def in_order(self, name: str, context: RequestContext) -> AsyncIterator[None]:
        """Waits for the sequence's earlier requests. It must be entered as the request arrives, before any wait."""
        extras, tenant = context.extras, context.caller.tenant
        if extras is None or not extras.sequence_id:
            if extras is not None and (extras.sequence_start or extras.sequence_end):
                raise Cause.BAD_REQUEST.error("sequence_start and sequence_end need a sequence_id")
            yield
            return
        busy, key = self._account(tenant).busy, (name, extras.sequence_id)
        busy[key] += 1
        try:
            with await self._turn(("request", tenant, key), context) as end_turn:
                self._requests[context] = _Request(name, end_turn)
                yield
        finally:
            self._requests.pop(context, None)
            busy[key] -= 1
            if not busy[key]:
                del busy[key]

    def reading_order(self, step: Hashable, context: RequestContext) -> ReadingOrder:
        """For the responses of an ensemble's step. The requests of one sequence share it."""
        if context not in self._requests:
            return ReadingOrder()
        name = self._requests[context].name
        key = context.caller.tenant, name, _extras_of(name, context).sequence_id, step
        return self._reading_orders.setdefault(key, ReadingOrder())

    def start_later(self, name: str, context: RequestContext) -> None:
        """The request starts a sequence but has not run this model, so the model's next run gets the START flag."""
        self.close(name, context)
        unstarted = self._account(context.caller.tenant).unstarted
        unstarted[name, _extras_of(name, context).sequence_id] = None
        if len(unstarted) > MAX_SEQUENCES:
            del unstarted[next(iter(unstarted))]

    def close(self, name: str, context: RequestContext) -> None:
        """Ends the request's sequence on this model, if it has one, without running anything."""
        account, key = self._account(context.caller.tenant), (name, _extras_of(name, context).sequence_id)
        account.lost.pop(key, None)
        account.unstarted.pop(key, None)
        if (sequence := account.live.get(key)) is not None:
            self._end(sequence)

    async def run(
        self,
        pinned: PinnedModel,
        given: Sequence[tuple[str, Array]],
        wanted: Sequence[str],
        context: RequestContext,
        on_partial: OnPartial | None,
        run_job: Callable[[Job], Awaitable[JobResult]],
        may_start: bool = True,
        may_end: bool = True,
        may_overlap: bool = True,
    ) -> tuple[Job, JobResult]:
        """Runs one request of a sequence. A request that fails leaves the state that the server holds as it was.

        An ensemble's request may run a step several times, of which only the first `may_start` the sequence, and
        only the last `may_end` it. Only its last stateful run `may_overlap` with its next request.
        """
        model, tenant = pinned.model, context.caller.tenant
        extras, inputs = _extras_of(model.name, context), self._inputs_of(model)
        key = model.name, extras.sequence_id
        end = extras.sequence_end and may_end
        shown = inputs.check(given, wanted, extras.sequence_id)
        # An ensemble's request and a direct one may name the same sequence.
        with await self._turn(("step", tenant, key), context) as end_turn:
            start = (extras.sequence_start and may_start) or key in self._account(tenant).unstarted
            sequence = await self._begin(pinned, key, context) if start else self._find(model, key, tenant)
            request = self._requests[context]
            sequence.reached_by.add(request.name)

            def move_on() -> None:
                if not end:  # or its slot and its id would be given away while the model still works on it
                    end_turn()
                    if may_overlap:
                        request.end_turn()

            try:
                state = inputs.initial if start else sequence.state
                supplied = inputs.supplied(sequence.own_id, start, end, state)
                job = pinned.job([*given, *supplied.items()], [*shown, *inputs.state_outputs] if shown else ())
                latest: Tensors = {}  # a decoupled model may send its state with any response
                if on_partial is not None:
                    job.on_partial = lambda outputs: on_partial(inputs.split(outputs, shown, latest))
                if sequence.slot is not None:
                    job.sequence = SequenceStep(sequence.own_id, start, end, sequence.slot, inputs.filler(job))
                # As in Triton, unless the next request needs a state that may come with any response.
                overlaps = model.decoupled and not inputs.state_outputs
                result = await (
                    _run_overlapping(job, run_job, sequence.responses, move_on) if overlaps else run_job(job)
                )
                result = replace(result, outputs=inputs.split(result.outputs, shown, latest))
                if not end:
                    await self._keep(sequence, state | latest)
            except BaseException as failure:
                self._note_failure(sequence, failure, end)
                raise
            if end:
                self._end(sequence, told_the_model=True)
            else:
                self._renew(sequence)
        return job, result

    async def _turn(self, key: Hashable, context: RequestContext) -> _Turn:
        lock = self._locks.get(key)
        if lock is None:
            lock = self._locks[key] = asyncio.Lock()
            await lock.acquire()
        else:
            await self._submitter.wait_outside_queue(lock.acquire, context)
        return _Turn(lock)

    def _account(self, tenant: Tenant) -> _Account:
        if (account := self._accounts.get(tenant)) is None:
            self._accounts = {owner: each for owner, each in self._accounts.items() if each.live or not owner.removed}
            account = self._accounts[tenant] = _Account()
        return account

    def _inputs_of(self, model: Model) -> SequenceInputs:
        return self._inputs.get(model) or self._inputs.setdefault(model, SequenceInputs(model))

    async def _begin(self, pinned: PinnedModel, key: _Key, context: RequestContext) -> _Sequence:
        """A start replaces a live sequence of its id, as in Triton."""
        model, tenant, account = pinned.model, context.caller.tenant, self._account(context.caller.tenant)
        if (earlier := account.live.get(key)) is not None:
            self._end(earlier)
        if len(account.live) >= MAX_SEQUENCES:
            raise Cause.OVER_QUOTA.error(f"tenant {tenant.name!r} is at the limit of {MAX_SEQUENCES} live sequences")
        account.lost.pop(key, None)
        sequence = account.live[key] = _Sequence(tenant, key, model, key[1], pinned.version)
        if model.backend.own_processes:
            slots = self._slots.get(model) or self._slots.setdefault(model, Slots(model))
            try:
                sequence.slot = slots.take(tenant) or await self._submitter.wait_outside_queue(
                    lambda: slots.wait(tenant), context
                )
            except BaseException:
                self._end(sequence)
                raise
            sequence.version.holders += 1
            sequence.own_id = slots.private_id(tenant, key[1])
        account.unstarted.pop(key, None)
        return sequence

    def _find(self, model: Model, key: _Key, tenant: Tenant) -> _Sequence:
        account = self._account(tenant)
        if (sequence := account.live.get(key)) is not None and sequence.model is not model:
            self._lose(sequence, "its model was loaded again, or this is another version of it")
        elif sequence is not None:
            sequence.expires_at = float("inf")
            return sequence
        # Triton's words, which its clients match on.
        due = f"sequence {_named(key)} must specify the START flag on the first request of the sequence"
        if (reason := account.lost.get(key)) is not None:
            raise Cause.EVICTED.error(f"the state of this sequence is lost, as {reason}; a request for {due}")
        raise Cause.BAD_REQUEST.error(f"inference request for {due}")

    async def _keep(self, sequence: _Sequence, state: Tensors) -> None:
        owner, account = sequence.owner, self._account(sequence.owner)
        # A view would hold on to its whole batch's outputs.
        state = {name: await self._submitter.residents.copy_in(array) for name, array in state.items()}
        more = sum(map(resident_size, state.values())) - sequence.state_bytes
        if more > 0:
            if account.state_bytes + more > (limit := owner.policy.max_queue_bytes):
                raise Cause.TOO_LARGE.error(
                    f"the state of the sequences of tenant {owner.name!r} would be over {limit} bytes (max_queue_bytes)"
                )
            try:
                owner.take_memory("this sequence's state", more)
            except OdlaError as error:  # it has run, so its client must not be told to retry
                raise Cause.TOO_LARGE.error(str(error)) from None
        else:
            owner.return_memory(-more)
        account.state_bytes += more
        sequence.state, sequence.state_bytes = state, sequence.state_bytes + more

    def _note_failure(self, sequence: _Sequence, failure: BaseException, end: bool) -> None:
        cause = failure.cause if isinstance(failure, OdlaError) else None
        in_instance = sequence.slot is not None and sequence.slot.process is not None
        if sequence.slot is not None and sequence.slot.is_lost:
            self._lose(sequence, "the process that held it has ended")
        elif not (in_instance or sequence.expires_at) or (end and in_instance and cause not in NOT_RUN):
            self._end(sequence)  # it never began, or its model has seen its end
        elif in_instance and not sequence.state and self._inputs_of(sequence.model).state_outputs:
            self._lose(sequence, "its first request failed")
        else:
            self._renew(sequence)

    def _is_live(self, sequence: _Sequence) -> bool:
        """A request that overlaps with later ones may outlast its sequence."""
        return self._account(sequence.owner).live.get(sequence.key) is sequence

    def _renew(self, sequence: _Sequence) -> None:
        if not self._is_live(sequence):
            return
        seconds = self._inputs_of(sequence.model).config.idle_seconds
        sequence.expires_at = self._clock() + seconds
        if sequence.timer is None:
            sequence.timer = asyncio.get_running_loop().call_later(seconds, self._expire_if_idle, sequence)

    def _expire_if_idle(self, sequence: _Sequence) -> None:
        seconds, left = self._inputs_of(sequence.model).config.idle_seconds, sequence.expires_at - self._clock()
        busy = self._account(sequence.owner).busy
        is_busy = any((name, sequence.key[1]) in busy for name in sequence.reached_by)
        if left > 0 or is_busy:
            wait = seconds if is_busy else min(left, seconds)
            sequence.timer = asyncio.get_running_loop().call_later(wait, self._expire_if_idle, sequence)
        else:
            self._lose(sequence, f"it was idle for {seconds:g} s (max_sequence_idle_microseconds)")

    def _lose(self, sequence: _Sequence, reason: str) -> None:
        if not self._is_live(sequence):
            return
        self._end(sequence)
        lost = self._account(sequence.owner).lost
        lost[sequence.key] = reason
        if len(lost) > MAX_SEQUENCES:
            del lost[next(iter(lost))]

    def _end(self, sequence: _Sequence, told_the_model: bool = False) -> None:
        if not self._is_live(sequence):
            return
        account = self._account(sequence.owner)
        del account.live[sequence.key]
        account.state_bytes -= sequence.state_bytes
        sequence.owner.return_memory(sequence.state_bytes)
        if sequence.timer is not None:
            sequence.timer.cancel()
        if sequence.slot is not None:
            sequence.version.holders -= 1
            sequence.version.budget.changed.set()
            slots = self._slots[sequence.model]
            slots.release(sequence.owner, sequence.slot)
            if told_the_model:
                slots.release_id(sequence.own_id)


async def _run_overlapping(
    job: Job, run_job: Callable[[Job], Awaitable[JobResult]], order: SendingOrder, on_returned: Callable[[], None]
) -> JobResult:
    """A decoupled model may keep a request open until it has had later ones, so they start once `execute` returns."""
    assert job.sequence is not None
    assert job.on_partial is not None
    async with LastResponse(order) as last:
        job.sequence = job.sequence._replace(overlap=Overlap(on_returned, last.has_come))
        job.on_partial = partial(order.send, job.on_partial)
        return await run_job(job)


def _extras_of(name: str, context: RequestContext) -> RequestExtras:
    if context.extras is None or not context.extras.sequence_id:
        raise Cause.BAD_REQUEST.error(
            f"inference request to model {name!r} must specify a non-zero or non-empty correlation ID (sequence_id)"
        )
    return context.extras


def _named(key: _Key) -> str:
    name, sequence_id = key
    return f"{quoted(sequence_id) if isinstance(sequence_id, str) else sequence_id} to model {name!r}"
