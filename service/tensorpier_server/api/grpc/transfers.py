"""`Transfer`: one call whose tensors cross in chunks, so that no message is large."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeVar

import grpc

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import STALL_SECONDS, Filler, chunks
from tensorpier.protocol.errors import Cause
from tensorpier_server.api import rules
from tensorpier_server.api.detached import DetachedCall
from tensorpier_server.api.grpc.calls import SUCCESS, Context, begin, parse, report, sender_of
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.core import Core
from tensorpier_server.telemetry.monitor import CANCELLED
from tensorpier_server.tenants.in_flight import ByteReservation

_Result = TypeVar("_Result")

_PATH = "/tensorpier.v1.Accelerator/Transfer"
_SLOWEST_BYTES_A_SECOND = 32 * 1024


def transfer_handlers(core: Core) -> dict[str, Any]:
    return {_PATH: grpc.stream_stream_rpc_method_handler(partial(_serve, core))}


async def _serve(core: Core, _: object, context: Context) -> None:
    transfer, error, trace = _Transfer(core, context), None, begin(_PATH, context.invocation_metadata())
    try:
        await transfer.run()
        context.set_trailing_metadata(SUCCESS)
    except (asyncio.CancelledError, grpc.aio.InternalError):  # the latter, if the client left during a write
        error = CANCELLED
        raise asyncio.CancelledError from None
    except Exception as failure:
        report(context, error := to_client_error(failure), trace)
    finally:
        core.monitor.end(trace, error)
        transfer.reservation.release()


class _Transfer:
    def __init__(self, core: Core, context: Context) -> None:
        self.reservation: ByteReservation = rules.admit_anyone()
        self._core = core
        self._context = context
        self._patience = STALL_SECONDS

    async def run(self) -> None:
        if (opening := await self._read()) is None:
            return
        if not opening.HasField("call"):
            raise Cause.BAD_REQUEST.error("a transfer must begin with its call")
        call = DetachedCall(self._core, opening.call)
        self.reservation = rules.admit(self._core, *sender_of(self._context), opening.ByteSize() + call.size)
        await self._receive(call.make_room(), call.size)
        message, parts = await call.run(self.reservation)
        self._patience = STALL_SECONDS
        await self._write(pb.TransferResponse(tensors=message))
        for chunk in chunks(parts):
            await self._write(pb.TransferResponse(chunk=chunk))
            self._moved(len(chunk))

    async def _receive(self, filler: Filler, size: int) -> None:
        await self._write(pb.TransferResponse())
        while (message := await self._read()) is not None:
            chunk = message.chunk
            if not chunk:
                raise Cause.BAD_REQUEST.error("after its call, each message of a transfer must hold a chunk")
            if len(chunk) > filler.missing:
                raise Cause.BAD_REQUEST.error(f"the inputs were declared as {size} bytes, but more came")
            filler.add(chunk)
            self._moved(len(chunk))
        if filler.missing:
            raise Cause.BAD_REQUEST.error(f"the inputs were declared as {size} bytes, but {size - filler.missing} came")

    async def _read(self) -> Any:
        wire: Any = await self._unless_stalled(self._context.read())
        return None if wire is grpc.aio.EOF else parse(pb.TransferRequest, wire)

    async def _write(self, message: pb.TransferResponse) -> None:
        await self._unless_stalled(self._context.write(message.SerializeToString()))

    async def _unless_stalled(self, step: Awaitable[_Result]) -> _Result:
        loop = asyncio.get_running_loop()
        began = loop.time()
        try:
            async with asyncio.timeout(self._patience):
                return await step
        except TimeoutError:
            raise Cause.TIMEOUT.error(
                f"the transfer stalled: it fell {STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
            ) from None
        finally:
            self._patience -= loop.time() - began

    def _moved(self, size: int) -> None:
        """Bytes earn time, so that a trickle cannot hold the room for ever."""
        self._patience = min(STALL_SECONDS, self._patience + size / _SLOWEST_BYTES_A_SECOND)
