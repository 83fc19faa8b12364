"""A front end's end of its link to the engine's process."""

import asyncio
import errno
import itertools
import os
import pickle
import socket
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.api.ordering import SequenceLines
from tensorpier_server.api.processes import messages
from tensorpier_server.api.processes.link import Link, References, dumps, loads
from tensorpier_server.api.region import Region
from tensorpier_server.common import tracing
from tensorpier_server.common.lull import CROWDED_SECONDS
from tensorpier_server.engine.messages import ModelInfo, ModelRequest, Response
from tensorpier_server.engine.responses import OnEarlier
from tensorpier_server.engine.sequence_order import LastResponse, SendingOrder
from tensorpier_server.executor.staging import in_shared_memory, read_strings
from tensorpier_server.ipc.arena import Arena, Place
from tensorpier_server.ipc.strings import Steps, finish
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Tenant

# Ended requests are reported this much later, so that they cost the engine little and never wake it on their own.
_REPORT_SECONDS = 0.02
_LOWEST_PRIORITY = 2**64 - 1
# The engine's loop would have to read it. No request that it accepts comes near this.
_LARGEST_CALL_BYTES = 8 * 1024 * 1024


class _Pending(NamedTuple):
    result: asyncio.Future[Any]
    context: RequestContext | None
    on_earlier: OnEarlier | None
    last: LastResponse | None  # where it is part of a sequence, and takes earlier responses


class SharedObjects(dict[int, Any]):
    """What the engine has defined, by number. In a result's `Place`, the segment is the number of a mapping."""

    def __missing__(self, number: int) -> NoReturn:
        raise OSError(errno.ENOMEM, "it is out of descriptors or of address space")

    def array_at(self, place: Place, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array: Array = self[place.segment].array_at(place.offset, shape, dtype)
        return array


class EngineLink(Link):
    """Sends calls to the engine, waits for their results, and reports the requests that have ended."""

    arena: Arena  # from the first order

    def __init__(self, descriptors: socket.socket, obey: Callable[[messages.Order], None]) -> None:
        self._shared = shared = SharedObjects()
        super().__init__(
            {
                messages.Inferred: self._inferred,
                messages.Returned: self._returned,
                messages.Define: self._define,
                messages.Forget: lambda forget: shared.pop(forget.number, None),
                messages.Order: obey,
            }
        )
        self._descriptors = descriptors
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._sequences = SequenceLines()
        self._responses = SendingOrder()  # of all sequences
        self._crowded_until = 0.0
        self._ended: dict[Hashable, messages.Ended] = {}
        self._by_number: References = {ModelInfo: shared.__getitem__, Region: shared.__getitem__}

    async def infer(
        self,
        request: ModelRequest,
        inputs: Sequence[tuple[str, Array]],
        context: RequestContext,
        on_earlier: OnEarlier | None,
    ) -> Response:
        if context.reservation.is_counted or (context.extras is not None and context.extras.sequence_id):
            _require_short(sum(map(len, (request.model, request.version, *request.outputs, *dict(inputs)))))
            inputs = await self._share_in_order(inputs, context)
        tensors, loan = self.lend(inputs, self.arena)
        outputs: Any = request.outputs
        call_id, streams = next(self._ids), on_earlier is not None
        call = messages.Infer(call_id, _wire(context), tensors, loan, request.model, request.version, outputs, streams)
        response: Response = await self._result_of(call, context, on_earlier)
        return response

    async def call(
        self,
        service: messages.ServiceName,
        method: str,
        /,
        *arguments: object,
        on_earlier: OnEarlier | None = None,
        **named: object,
    ) -> Any:
        """Call a coroutine method in the engine's process."""
        context = next((each for each in (*arguments, *named.values()) if isinstance(each, RequestContext)), None)
        pickled, arrays = dumps((arguments, named, on_earlier is not None), _TO_ENGINE)
        _require_short(len(pickled))
        tensors, loan = self.lend(await self._share_in_order(arrays, context), self.arena)
        sender = context or tracing.current.get()
        caller = sender.caller if isinstance(sender, RequestContext) else NOBODY
        wire, turns = None if context is None else _wire(context), (caller.tenant.number, caller.client)
        call = messages.Call(next(self._ids), wire, tensors, loan, service, method, pickled, turns)
        return await self._result_of(call, context, on_earlier)

    def note_ended(self, context: RequestContext, error: OdlaError | None, is_logged: bool) -> None:
        seconds, caller = time.perf_counter() - context.opened_at, context.caller
        outcome = error and (error.cause, error is CANCELLED)
        target = None if caller is NOBODY else (context.model, context.op)  # a stranger's is not counted apart
        timeline = 0 if context.timeline is None else context.timeline.number
        if is_alone := is_logged or timeline:  # its reply must name the id that the engine logs
            context.known_id = context.id
        alike = object() if is_alone else (caller, target, context.stacked, outcome)
        if (ended := self._ended.get(alike)) is None:
            if not self._ended:
                self._loop.call_later(_REPORT_SECONDS, self.report_ended)
            trace = caller, context.trace(), outcome, str(error)
            ended = self._ended[alike] = messages.Ended(dumps(trace, _TO_ENGINE)[0], [], timeline)
        ended.seconds.append(seconds)
        if is_logged:
            self.report_ended()

    def report_ended(self) -> None:
        for ended in self._ended.values():
            self.send(ended)
        self._ended.clear()

    def close(self) -> None:
        """Hang up, once the engine has all that is due to it."""
        self.report_ended()
        self._loop.call_soon(self.channel.close)

    async def _share_in_order(
        self, arrays: Sequence[tuple[str, Array]], context: RequestContext | None
    ) -> Sequence[tuple[str, Array]]:
        """Copy large arrays to shared memory. The requests of a sequence return in the order in which they came."""
        if context is None or (line := self._sequences.join(context)) is None:
            return await in_shared_memory(arrays, self.arena)
        try:
            await line.reach_front(context)
            return await in_shared_memory(arrays, self.arena)
        finally:
            line.leave(context)

    def _result_of(
        self, call: messages.Infer | messages.Call, context: RequestContext | None, on_earlier: OnEarlier | None
    ) -> Awaitable[Any]:
        if on_earlier is None or context is None or context.extras is None or not context.extras.sequence_id:
            return self._send_and_wait(call, context, on_earlier, None)
        return self._result_in_order(call, context, on_earlier)

    async def _result_in_order(
        self, call: messages.Infer | messages.Call, context: RequestContext, on_earlier: OnEarlier
    ) -> Any:
        async with LastResponse(self._responses) as last:
            return await self._send_and_wait(call, context, partial(self._responses.send, on_earlier), last)

    async def _send_and_wait(
        self,
        call: messages.Infer | messages.Call,
        context: RequestContext | None,
        on_earlier: OnEarlier | None,
        last: LastResponse | None,
    ) -> Any:
        # A turn of the loop reads every HTTP request that has come, but brings in only one gRPC call.
        if context is not None and context.frontend == "grpc" and self._is_crowded():
            self.send_with_others(call)
        else:
            self.send(call)
        self._pending[call.id] = _Pending(result := self._loop.create_future(), context, on_earlier, last)
        try:
            value, unread = await result
        except asyncio.CancelledError:
            if call.id in self._pending:
                self.send(messages.Cancel(call.id))
            raise
        finally:
            del result  # an error's traceback would hold this frame, and so itself
        if unread:
            await read_strings(unread)
        return value

    def _is_crowded(self) -> bool:
        now = time.perf_counter()
        if self._pending:
            self._crowded_until = now + CROWDED_SECONDS
        return now < self._crowded_until

    def _inferred(self, reply: messages.Inferred) -> None:
        try:
            outputs, unread = self.borrow(reply.tensors, reply.loan, self._shared)
        except OSError as failure:
            self._give_up(reply, failure)
            return
        model = self._shared.get(reply.model)
        response = Response(dict(outputs), model, reply.queue_seconds, reply.device_seconds, reply.stackable)
        if reply.outcome is not None:
            self._finish(reply.id, reply.outcome, response, unread)
        elif (pending := self._pending[reply.id]).on_earlier is not None and not pending.result.done():
            for steps in unread:
                finish(steps)
            response.final = False
            taken = messages.Taken(reply.id, reply.weight)
            if (room := pending.on_earlier(response)) is None:
                self.send(taken)
            else:
                asyncio.ensure_future(room).add_done_callback(lambda _: self.send(taken))

    def _returned(self, reply: messages.Returned) -> None:
        try:
            arrays, unread = self.borrow(reply.tensors, reply.loan, self._shared)
            value = loads(reply.value, arrays, self._by_number)
        except OSError as failure:
            self._give_up(reply, failure)
        else:
            self._finish(reply.id, reply.outcome, value, unread)

    def _give_up(self, reply: messages.Inferred | messages.Returned, failure: OSError) -> None:
        """The call may have run, so its error does not invite a retry."""
        error = Cause.OVER_QUOTA.error(f"the front end cannot open the call's shared memory: {failure.strerror}")
        if reply.outcome is not None or isinstance(reply, messages.Returned):
            self._finish(reply.id, reply.outcome, error, [])
        elif not (result := self._pending[reply.id].result).done():
            result.set_exception(error)
            self.send(messages.Cancel(reply.id))

    def _finish(self, call_id: int, outcome: messages.Outcome | None, value: object, unread: list[Steps[None]]) -> None:
        result, context, _, last = self._pending.pop(call_id)
        if outcome is not None and context is not None:
            context.reservation.take_over(outcome.reserved_more)
            context.op = outcome.op or context.op
        if result.done():
            return
        if last is not None:
            last.has_come()
        if isinstance(value, OdlaError):
            result.set_exception(value)
        else:
            result.set_result((value, unread))

    def _define(self, define: messages.Define) -> None:
        value = pickle.loads(define.value)
        if define.has_descriptor:
            try:
                _, (descriptor,), _, _ = socket.recv_fds(self._descriptors, 1, 1, socket.MSG_CMSG_CLOEXEC)
                with os.fdopen(descriptor, "rb", buffering=0):
                    value = value(descriptor)
            except (OSError, ValueError):  # at the limit on open files, the message comes without its descriptor
                self.send(messages.Forget(define.number))
                return
        self._shared[define.number] = value


_TO_ENGINE: References = {Tenant: lambda tenant: tenant.number, RequestContext: lambda _: None}


def _require_short(size: int) -> None:
    if size > _LARGEST_CALL_BYTES:
        raise Cause.TOO_LARGE.error(
            f"the request's names and parameters are {size} bytes; the limit is {_LARGEST_CALL_BYTES}"
        )


def _wire(context: RequestContext) -> messages.Context:
    tenant, client = context.caller
    return messages.Context(
        tenant.number,
        client,
        context.frontend,
        context.opened_at,
        context.deadline,
        context.timeout,
        context.has_own_timeout,
        min(context.priority, _LOWEST_PRIORITY),
        context.keep and context.keep.name,
        context.stacked,
        context.id,
        context.reservation.reserved,
        context.on_stream,
        context.extras,
        0 if context.timeline is None or context.ended else context.timeline.number,
    )
