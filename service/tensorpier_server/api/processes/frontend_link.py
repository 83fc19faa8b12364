"""The engine's end of its link to one front end's process."""

import asyncio
import itertools
import pickle
import socket
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.api.ordering import Line, SequenceLines
from tensorpier_server.api.processes import messages
from tensorpier_server.api.processes.link import Link, References, dumps, loads
from tensorpier_server.api.region import Region
from tensorpier_server.api.regions import Regions
from tensorpier_server.common import tracing
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelInfo, ModelRequest, Response
from tensorpier_server.engine.responses import Backlog, weight_of
from tensorpier_server.executor.staging import in_shared_memory, read_strings
from tensorpier_server.ipc import arena
from tensorpier_server.ipc.arena import SHARED_BYTES, Arena, ArenaReader, Place, mapping_of
from tensorpier_server.ipc.tensors import Borrowed
from tensorpier_server.settings import SettingsError
from tensorpier_server.spec.tensors import meta_tensor
from tensorpier_server.telemetry.requests import RequestRecorder
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Caller, Tenant
from tensorpier_server.tenants.timeline import Timeline
from tensorpier_server.tenants.turns import TURNS

_Arrays: TypeAlias = list[tuple[str, Array]]
_Call: TypeAlias = messages.Infer | messages.Call
_Run: TypeAlias = Callable[..., Coroutine[Any, Any, None]]

# Every front end obeys an order before or after these calls, so that their callers see what one front end would show.
_ORDERED_BEFORE = {("admin", "metrics"): "report", ("admin", "overview"): "report"}
_ORDERED_AFTER = {("regions", "unregister"): "forget_regions"}


class Services(NamedTuple):
    """The parts of the engine's process that serve front ends."""

    engine: Engine
    admin: Admin
    regions: Regions
    tenants: TenantRegistry
    recorder: RequestRecorder
    arena: Arena


class _MetaTensor(NamedTuple):
    """Pickles as a meta tensor of the array's shape and type."""

    array: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return meta_tensor, (self.array.shape, self.array.dtype)


class _Sharing:
    """Gives a front end the lasting objects that results refer to. As a `SharedMemory`, it is every arena."""

    def __init__(self, link: Link, descriptors: socket.socket, inputs: Arena) -> None:
        self.empty, self.copy = inputs.empty, inputs.copy
        self._link = link
        self._descriptors = descriptors
        self._numbers: dict[int, int] = {}  # by each object's id
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}  # by number
        self._counter = itertools.count(1)

    def close(self) -> None:
        """Or objects that outlast the front end would keep its link alive."""
        for finalizer in list(self._finalizers.values()):
            finalizer.detach()
        del self._link

    def number_of(self, shared: ModelInfo | arena.Mapping | Region) -> int:
        return self._numbers.get(id(shared)) or self._define(shared)

    def forget(self, number: int) -> None:
        if (finalizer := self._finalizers.get(number)) is not None:
            finalizer()

    def place_of(self, array: Array) -> Place | None:
        if (mapping := mapping_of(array)) is None:
            return None
        return Place(self.number_of(mapping), len(mapping), array.ctypes.data - mapping.address)

    def needs_copy(self, array: Array) -> bool:
        return array.nbytes >= SHARED_BYTES and not array.dtype.hasobject and mapping_of(array) is None

    def _define(self, shared: ModelInfo | arena.Mapping | Region) -> int:
        value: object = shared
        if not isinstance(shared, ModelInfo):
            value = shared.opener()
            try:
                socket.send_fds(self._descriptors, [b"\0"], [shared.descriptor])
            except OSError as failure:
                raise Cause.UNAVAILABLE.error(f"the front end cannot be given its memory: {failure.strerror}") from None
        number = self._numbers[id(shared)] = next(self._counter)
        self._link.send(messages.Define(number, pickle.dumps(value), value is not shared))
        self._finalizers[number] = finalizer = weakref.finalize(shared, self._forget, id(shared))
        finalizer.atexit = False
        return number

    def _forget(self, object_id: int) -> None:
        del self._finalizers[number := self._numbers.pop(object_id)]
        self._link.send_from_any_thread(messages.Forget(number))


class FrontEndLink(Link):
    """Runs one front end's calls, each in a task, and sends it their results and the pool's orders."""

    def __init__(
        self,
        services: Services,
        descriptors: socket.socket,
        inputs: ArenaReader,
        in_flight: BytesInFlight,
        order_all: Callable[[str], Awaitable[None]],
    ) -> None:
        """`inputs` reads the front end's share of the arena. `in_flight` has a column for this link alone."""
        super().__init__(
            {
                messages.Infer: self._start_infer,
                messages.Call: self._start_call,
                messages.Cancel: self._cancel,
                messages.Taken: self._taken,
                messages.Ended: self._record,
                messages.Forget: lambda forget: self._sharing.forget(forget.number),
                messages.Obeyed: self._obeyed,
            }
        )
        self.in_flight = in_flight
        self._services = services
        self._inputs = inputs
        self._order_all = order_all
        self._sharing = sharing = _Sharing(self, descriptors, services.arena)
        self._by_number: References = {ModelInfo: sharing.number_of, Region: sharing.number_of}
        self._running: dict[int, tuple[asyncio.Task[None], RequestContext | None]] = {}
        self._backlogs: dict[int, Backlog] = {}  # of the running calls that have sent earlier responses
        self._timelines: dict[int, Timeline] = {}  # by the front end's numbers, until their requests have ended
        self._sequences = SequenceLines()
        self._orders: dict[int, asyncio.Future[None]] = {}
        self._order_ids = itertools.count()

    def order(self, method: str, *arguments: object) -> asyncio.Future[None]:
        """Call a method of the front end's `Orders`. The future also ends, without an error, if the process does."""
        return self.order_pickled(method, pickle.dumps(arguments))

    def order_pickled(self, method: str, arguments: bytes) -> asyncio.Future[None]:
        obeyed = self._loop.create_future()
        if self.channel.closed.is_set():
            obeyed.set_result(None)
        else:
            self._orders[order_id := next(self._order_ids)] = obeyed
            self.send(messages.Order(order_id, method, arguments))
        return obeyed

    def abandon(self) -> None:
        """The process has ended. Cancel its requests, and let go of all that it held."""
        while self._running:
            task, context = self._running.popitem()[1]
            task.cancel()
            if context is not None:
                context.reservation.hand_back()
                self._services.recorder.record(context, CANCELLED)
        for order_id in list(self._orders):
            self._obeyed(messages.Obeyed(order_id))
        self._lent.clear()
        self._backlogs.clear()
        self._timelines.clear()
        self._handlers.clear()
        self._sharing.close()
        del self._inputs, self.in_flight

    def _obeyed(self, report: messages.Obeyed) -> None:
        if (obeyed := self._orders.pop(report.id)).done():
            return
        if report.error:
            obeyed.set_exception(SettingsError(report.error))
        else:
            obeyed.set_result(None)

    def _start_infer(self, call: messages.Infer) -> None:
        context = self._open(call.context)
        context.model = call.model
        self._start(call, context.caller, context, self._infer)

    def _start_call(self, call: messages.Call) -> None:
        context = None if call.context is None else self._open(call.context)
        caller = Caller(self._services.tenants.numbered.get(call.caller[0], NOBODY.tenant), call.caller[1])
        self._start(call, caller, context, self._call)

    def _start(self, call: _Call, caller: Caller, context: RequestContext | None, run: _Run) -> None:
        try:
            borrowed = self.borrow(call.tensors, call.loan, self._inputs)
        except OSError as failure:  # out of address space or descriptors
            error = Cause.UNAVAILABLE.error(f"the server cannot map the request's tensors: {failure.strerror}")
            self.send(messages.Returned(call.id, None, [], 0, pickle.dumps(error)))
            return
        task = self._loop.create_task(self._serve(call, caller, context, run, borrowed))
        self._running[call.id] = task, context

    def _open(self, given: messages.Context) -> RequestContext:
        caller = Caller(self._services.tenants.numbered.get(given.tenant, NOBODY.tenant), given.client)
        context = RequestContext(caller, given.opened_at)
        context.reservation = ByteReservation.continuing(self.in_flight, caller, given.reserved)
        context.deadline, context.timeout = given.deadline, given.timeout
        context.has_own_timeout, context.priority = given.has_own_timeout, given.priority
        context.stacked, context.known_id, context.frontend = given.stacked, given.id, given.frontend
        context.on_stream, context.extras = given.on_stream, given.extras
        if number := given.timeline:
            context.timeline = self._timelines.setdefault(number, Timeline(self._services.engine.is_traced))
        if given.keep is not None:
            context.keep = Residency[given.keep]
        return context

    async def _serve(
        self, call: _Call, caller: Caller, context: RequestContext | None, run: _Run, borrowed: Borrowed
    ) -> None:
        """The engine's loop is shared between tenants as a front end's is."""
        tracing.current.set(context)
        line = self._sequences.join(context) if context is not None and context.extras is not None else None
        try:
            if call.context is not None:
                self._tenant(call.context.tenant)
            arrays, unread = borrowed
            if unread:
                await TURNS.run(caller, read_strings(unread), context, in_order=True)
            if line is None or context is None:
                await TURNS.run(caller, run(call, arrays, context), context, not isinstance(call, messages.Infer))
            else:
                await TURNS.run(caller, _run_in_line(line, context, partial(run, call, arrays)), context, in_order=True)
        except Exception as failure:
            self._fail(call.id, error := to_client_error(failure))
            if error.cause is Cause.TIMEOUT and context is not None and context.timeout:
                TURNS.missed(caller, context.timeout)
        finally:
            if line is not None and context is not None:
                line.leave(context)

    async def _infer(self, call: messages.Infer, inputs: _Arrays, context: RequestContext) -> None:
        request = ModelRequest(call.model, call.version, inputs, call.outputs)
        on_earlier = partial(self._respond_early, call.id) if call.streams else None
        response = await self._services.engine.infer(request, context, on_earlier)
        if response.kept_as is None and not context.reservation.is_counted:
            self._respond(call.id, response)
        else:
            await self._return(call.id, response)

    async def _call(self, call: messages.Call, arrays: _Arrays, context: RequestContext | None) -> None:
        arguments, named, streams = loads(
            call.arguments, arrays, {Tenant: self._tenant, RequestContext: lambda _: context}
        )
        if streams:
            named["on_earlier"] = partial(self._respond_early, call.id)
        if order := _ORDERED_BEFORE.get((call.service, call.method)):
            await self._order_all(order)
        try:
            result = await getattr(getattr(self._services, call.service), call.method)(*arguments, **named)
        finally:
            if order := _ORDERED_AFTER.get((call.service, call.method)):
                await self._order_all(order)
        await self._return(call.id, result)

    def _tenant(self, number: int) -> Tenant:
        if (tenant := self._services.tenants.numbered.get(number)) is None:
            raise Cause.UNAUTHENTICATED.error("the key is no longer one of this server's")
        return tenant

    def _respond_early(self, call_id: int, response: Response) -> Awaitable[None] | None:
        if call_id not in self._running:
            return None
        self._respond(call_id, response, weight := weight_of(response))
        return self._backlogs.setdefault(call_id, Backlog()).add(weight)

    def _taken(self, taken: messages.Taken) -> None:
        if (backlog := self._backlogs.get(taken.id)) is not None:
            backlog.remove(taken.size)

    def _respond(self, call_id: int, response: Response, weight: int = 0) -> None:
        if call_id in self._running:
            model = 0 if response.model is None else self._sharing.number_of(response.model)
            tensors, loan = self.lend(response.outputs.items(), self._sharing)
            outcome = self._finish(call_id) if response.final else None
            waited, ran = response.queue_seconds, response.device_seconds
            self.send(
                messages.Inferred(call_id, outcome, tensors, loan, model, waited, ran, response.stackable, weight)
            )

    async def _return(self, call_id: int, result: object) -> None:
        if isinstance(result, Response) and result.kept_as is None:
            result.outputs = dict(await in_shared_memory(list(result.outputs.items()), self._sharing))
            self._respond(call_id, result)
            return
        if isinstance(result, Response):  # its outputs stay here
            kept: Any = {name: _MetaTensor(array) for name, array in result.outputs.items()}
            result = replace(result, outputs=kept)
        value, arrays = dumps(result, self._by_number)
        shared = await in_shared_memory(arrays, self._sharing)
        if call_id in self._running:
            tensors, loan = self.lend(shared, self._sharing)
            self.send(messages.Returned(call_id, self._finish(call_id), tensors, loan, value))

    def _fail(self, call_id: int, error: OdlaError) -> None:
        if call_id in self._running:
            self.send(messages.Returned(call_id, self._finish(call_id), [], 0, pickle.dumps(error)))

    def _cancel(self, cancel: messages.Cancel) -> None:
        if (running := self._running.get(cancel.id)) is not None:
            running[0].cancel()
            self._fail(cancel.id, CANCELLED)

    def _finish(self, call_id: int) -> messages.Outcome | None:
        if self._backlogs and (backlog := self._backlogs.pop(call_id, None)) is not None:
            backlog.wake_senders()
        if (context := self._running.pop(call_id)[1]) is None:
            return None
        context.ended = True
        return messages.Outcome(context.reservation.hand_back(), context.op)

    def _record(self, ended: messages.Ended) -> None:
        numbered = self._services.tenants.numbered
        caller, trace, failure, text = loads(ended.context, (), {Tenant: lambda at: numbered.get(at, NOBODY.tenant)})
        context = RequestContext(NOBODY if caller.tenant is NOBODY.tenant else caller, time.perf_counter())
        context.restore(trace)
        if ended.timeline:
            context.timeline = self._timelines.pop(ended.timeline, None) or Timeline(self._services.engine.is_traced)
        cause, was_cancelled = failure or (None, False)
        error = CANCELLED if was_cancelled else None if cause is None else cause.error(text)
        self._services.recorder.record_all(context, error, ended.seconds)


async def _run_in_line(line: Line, context: RequestContext, run: _Run) -> None:
    await line.reach_front(context)
    line.leave(context)
    await run(context)
