"""The calls that a Python model makes to other models. Each is its caller's, for rights, deadline and billing."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.executor.instance_process import InstanceProcess
from tensorpier_server.executor.staging import in_shared_memory, read_strings
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.instance_messages import SEQUENCE_END, SEQUENCE_START, CallReply, Failure
from tensorpier_server.scheduler.instances.owners import SERVER
from tensorpier_server.scheduler.instances.runs import OpenRequest, Run
from tensorpier_server.scheduler.requests import Entry
from tensorpier_server.spec.jobs import JobResult, OnPartial
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext, RequestExtras
from tensorpier_server.tenants.tenant import Caller, Tenant

MAX_DEPTH = 16
# A streamed call's model is made to wait once this many of its responses are unread.
_UNREAD_RESPONSES = 16
# A call counts toward its run's max_run_seconds for at most this long. Its model has a limit of its own.
_MOST_COUNTED_SECONDS = 1.0


class Models(Protocol):
    """The engine, as a model that calls others sees it."""

    async def infer(
        self,
        model: str,
        version: str,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[str],
        context: RequestContext,
        on_partial: OnPartial | None,
    ) -> JobResult: ...

    async def require_ready(self, tenant: Tenant, model: str, version: str) -> None: ...


class CallContext(RequestContext):
    """The context of a request that a Python model has made."""

    def __init__(self, caller: Caller, arrived: float, depth: int) -> None:
        super().__init__(caller, arrived)
        self.depth = depth
        self.entries: list[tuple[Any, Entry]] = []  # its jobs for Python models, with their pools


class Call:
    """One call, from its start until the instance has its last response or has dropped it."""

    task: asyncio.Task[None]

    def __init__(self, number: int, context: CallContext, owners: list[OpenRequest], run: Run | None) -> None:
        self.number = number
        self.context = context
        self.owners = owners
        self.run = run  # which waits for it
        self.is_streamed = False
        self.asked_at: float | None = None  # while the instance waits for a response
        self.queue_seconds = 0.0
        self.unread: deque[tuple[Tensors, OdlaError | None, bool]] = deque()
        self.has_ended = False
        self.caught_up: asyncio.Future[None] | None = None
        self.in_use: list[Array] = []


class Calls:
    """The calls of one instance."""

    def __init__(self, process: InstanceProcess, models: Models, clock: Callable[[], float]) -> None:
        self.by_number: dict[int, Call] = {}
        self._process = process
        self._models = models
        self._clock = clock

    def start(
        self,
        message: messages.Call | messages.IsReady,
        owners: list[OpenRequest],
        caller: Caller | None,
        run: Run | None,
    ) -> None:
        """`owners` are the requests that it may be for, oldest first. Without a `caller`, it is refused."""
        wanting = [each.entry.item.context for each in owners if not each.entry.item.reply.done()]
        parents = wanting or [each.entry.item.context for each in owners]
        depth = 1 + max((parent.depth for parent in parents if isinstance(parent, CallContext)), default=0)
        context = CallContext(parents[0].caller if parents else caller or SERVER, self._clock(), depth)
        if parents:
            latest = max(parents, key=lambda parent: parent.deadline)
            context.deadline, context.timeout = latest.deadline, latest.timeout
            context.priority, context.known_id = parents[0].priority, parents[0].known_id
        if len(owners) == 1:
            context.timeline = parents[0].timeline
        call = self.by_number[message.call] = Call(message.call, context, owners, run)
        if isinstance(message, messages.Call):
            inputs, unread = self._process.unpack(message.inputs)
            call.is_streamed, work = message.streamed, partial(self._infer, call, message, inputs, unread)
        else:
            work = partial(self._ask_if_ready, call, message)
        call.task = asyncio.create_task(self._run(call, work))
        if not call.is_streamed:
            self.next(call.number)
        if caller is None:
            self.fail(call, Cause.UNAVAILABLE.error("a call has one caller, but this one could be several tenants'"))
        self._cancel_if_unwanted(call)

    def next(self, number: int) -> None:
        call = self.by_number[number]
        call.asked_at = self._clock()
        call.in_use = []
        if call.run is not None and not call.unread:
            call.run.suspend()
        elif call.unread:
            self._answer(call, was_suspended=False)

    def drop(self, number: int) -> None:
        self.fail(self.by_number[number], CANCELLED)  # another of the model's threads may be waiting for it
        del self.by_number[number]

    def fail(self, call: Call, error: OdlaError) -> None:
        call.task.cancel()
        self._add(call, {}, error, final=True)

    def cancel_unwanted(self) -> None:
        for call in list(self.by_number.values()):
            self._cancel_if_unwanted(call)

    def close(self) -> None:
        while self.by_number:
            self.by_number.popitem()[1].task.cancel()

    def _cancel_if_unwanted(self, call: Call) -> None:
        if call.run is not None and call.run.must_split:
            self.fail(call, Cause.UNAVAILABLE.error("a call has one caller, so this batch is run again in parts"))
        elif call.owners and all(each.is_cancelled for each in call.owners):
            self.fail(call, CANCELLED)

    async def _run(self, call: Call, work: Callable[[], Awaitable[Tensors]]) -> None:
        try:
            self._add(call, await work(), None, final=True)
        except Exception as failure:
            self._add(call, {}, to_client_error(failure), final=True)

    async def _ask_if_ready(self, call: Call, message: messages.IsReady) -> Tensors:
        await self._models.require_ready(call.context.caller.tenant, message.model, message.version)
        return {}

    async def _infer(
        self, call: Call, message: messages.Call, inputs: list[tuple[str, Array]], unread: list[Any]
    ) -> Tensors:
        context, (request_id, parameters, sequence_id, flags, timeout) = call.context, message.extras
        if context.depth > MAX_DEPTH:
            raise Cause.LIBRARY_FAILED.error(
                f"models call one another over {MAX_DEPTH} deep, at {quoted(message.model)}"
            )
        if not all(each.entry.item.caller.tenant.may_call(message.model) for each in call.owners):
            raise Cause.NOT_PERMITTED.error(f"the caller may not use model {quoted(message.model)} (models)")
        starts, ends = bool(flags & SEQUENCE_START), bool(flags & SEQUENCE_END)
        context.extras = RequestExtras(request_id, parameters or {}, sequence_id, starts, ends)
        if timeout:
            context.set_timeout(timeout / 1e6, self._clock())
        await read_strings(unread)
        on_partial = partial(self._add_earlier, call) if call.is_streamed else None
        result = await self._models.infer(message.model, message.version, inputs, message.outputs, context, on_partial)
        call.queue_seconds = result.queue_seconds
        for each in call.owners:
            each.entry.item.device_seconds += result.device_seconds / len(call.owners)
        return dict(await in_shared_memory(list(result.outputs.items()), self._process.arena))

    def _add_earlier(self, call: Call, outputs: Tensors) -> Awaitable[None] | None:
        self._add(call, outputs, None, final=False)
        if len(call.unread) > 1000 * _UNREAD_RESPONSES:  # its sender would not wait, as it serves others too
            self.fail(call, Cause.TOO_LARGE.error("too many of the call's responses are unread"))
        if len(call.unread) >= _UNREAD_RESPONSES and call.caught_up is None:
            call.caught_up = asyncio.get_running_loop().create_future()
        return call.caught_up

    def _add(self, call: Call, outputs: Tensors, error: OdlaError | None, final: bool) -> None:
        if not call.has_ended:
            call.has_ended = final
            call.unread.append((outputs, error, final))
            if call.asked_at is not None:
                self._answer(call, was_suspended=call.run is not None)

    def _answer(self, call: Call, was_suspended: bool) -> None:
        assert call.asked_at is not None
        (outputs, error, final), waited, call.asked_at = call.unread.popleft(), self._clock() - call.asked_at, None
        if call.caught_up is not None and not call.unread:
            if not call.caught_up.done():
                call.caught_up.set_result(None)
            call.caught_up = None
        failure = None if error is None else Failure(error.cause.name, str(error))
        reply = CallReply(call.number, self._process.pack(outputs.items(), call.in_use), failure, final)
        if final and not call.is_streamed and not any(each.place or each.laid_out for each in reply.outputs):
            del self.by_number[call.number]  # any other gets a `Drop`
        if was_suspended and call.run is not None:
            call.run.own_seconds += max(0.0, min(waited - call.queue_seconds, _MOST_COUNTED_SECONDS))
            call.run.resume(partial(self._process.tell, reply))
        else:
            self._process.tell(reply)
