"""`Transfer`: one call whose tensors cross in chunks, so that no message is large."""

from collections.abc import Awaitable
from functools import partial
from typing import TypeVar

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import STALL_SECONDS, Filler
from tensorpier.protocol.errors import Cause
from tensorpier_server.api.detached import DetachedCall
from tensorpier_server.api.grpc.calls import SUCCESS, Call, Handler
from tensorpier_server.api.grpc.message_fields import parse_request, payload
from tensorpier_server.api.grpc.replies import chunk_messages
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.api.stalls import stall_timeout
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.common.running_time import running_time
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import TURNS

_Result = TypeVar("_Result")

_PATH = "/tensorpier.v1.Accelerator/Transfer"
_SLOWEST_BYTES_A_SECOND = 32 * 1024


def transfer_handlers(calls: TensorCalls) -> dict[str, Handler]:
    return {_PATH: Handler(partial(_serve, calls), False)}


async def _serve(calls: TensorCalls, stream: Call) -> None:
    with stream.open_scope() as scope:
        try:
            await TURNS.run(stream.caller, _Transfer(stream).run(calls, scope))
            stream.rpc.set_trailing_metadata(SUCCESS)
            scope.end()
        except Exception as failure:
            await stream.refuse(scope, failure)


class _Transfer:
    def __init__(self, stream: Call) -> None:
        self._stream = stream
        self._seconds_left = STALL_SECONDS

    async def run(self, calls: TensorCalls, scope: RequestScope) -> None:
        if (wire := await self._read()) is None:
            return
        context = scope.context
        self._stream.admit(scope, len(wire))
        opening, size = await parse_request(pb.TransferRequest, wire, context), context.reservation.size
        del wire
        if not opening.HasField("call"):
            raise Cause.BAD_REQUEST.error("a transfer must begin with its call")
        call = DetachedCall(calls, opening.call, context)
        context.reservation.release()
        self._stream.admit(scope, size + call.size)
        await self._receive(call.make_room(), call.size, context)
        self._stream.apply_deadline(context)
        message, parts = await call.run()
        self._seconds_left = STALL_SECONDS
        await self._write(pb.TransferResponse(tensors=message).SerializeToString())
        for chunk in chunk_messages(pb.TransferResponse.CHUNK_FIELD_NUMBER, parts):
            await self._write(chunk)
            self._moved(len(chunk))

    async def _receive(self, filler: Filler, size: int, context: RequestContext) -> None:
        await self._write(b"")  # an empty message
        while (wire := await self._read()) is not None:
            scratch = RequestContext(context.caller, 0.0)
            chunk = payload((await parse_request(pb.TransferRequest, wire, scratch)).chunk, scratch.payloads)
            if not chunk:
                raise Cause.BAD_REQUEST.error("after its call, each message of a transfer must hold a chunk")
            if len(chunk) > filler.missing:
                raise Cause.BAD_REQUEST.error(f"the inputs were declared as {size} bytes, but more came")
            await off_loop_if(len(chunk) >= COPIED_ON_LOOP_BYTES, context.caller, filler.add, chunk)
            self._moved(len(chunk))
        if filler.missing:
            raise Cause.BAD_REQUEST.error(f"the inputs were declared as {size} bytes, but {size - filler.missing} came")

    async def _read(self) -> bytes | None:
        return await self._unless_stalled(self._stream.receive())

    async def _write(self, message: bytes) -> None:
        await self._unless_stalled(self._stream.write(message))

    async def _unless_stalled(self, step: Awaitable[_Result]) -> _Result:
        began = running_time()
        try:
            async with stall_timeout(self._seconds_left):
                return await step
        except TimeoutError:
            raise Cause.TIMEOUT.error(
                f"the transfer stalled: it fell {STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
            ) from None
        finally:
            self._seconds_left -= running_time() - began

    def _moved(self, size: int) -> None:
        """Extend the stall timer by what these bytes may take, so that a trickle cannot keep its reservation."""
        self._seconds_left = min(STALL_SECONDS, self._seconds_left + size / _SLOWEST_BYTES_A_SECOND)
