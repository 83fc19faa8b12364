"""`Pipeline`: an ordered stream with many calls in each message, as gRPC's cost for a message dwarfs a small call's."""

import asyncio
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import tensor_calls
from tensorpier_server.api.grpc.calls import Context, parse
from tensorpier_server.api.grpc.streams import Stream, StreamMethod
from tensorpier_server.common import tracing
from tensorpier_server.engine.core import Core
from tensorpier_server.scheduler.requests import timed_out
from tensorpier_server.tenants.in_flight import ByteReservation

# A message's calls are admitted one by one, so the rest of it waits uncounted.
_LARGEST_MESSAGE = 4 * 1024 * 1024
_LONGEST_SECONDS = 1e9


def pipeline_method(core: Core) -> StreamMethod:
    return StreamMethod(partial(_answer, core), _refusal, _Pipeline, pb.TensorCall)


async def _answer(core: Core, call: pb.TensorCall, context: Context, reservation: ByteReservation) -> pb.TensorReply:
    return pb.TensorReply(tensors=await tensor_calls.answer_inline(core, tensor_calls.request_in(call), reservation))


def _refusal(call: object, error: OdlaError) -> pb.TensorReply:
    return pb.TensorReply(failure=tensor_calls.failure_of(error))


class _Pipeline(Stream):
    _unread: Iterator[bytes] = iter(())
    _timeout: float | None = None

    async def _receive(self) -> Any:
        while (call := next(self._unread, None)) is None:
            wire: Any = await super()._receive()
            if wire is grpc.aio.EOF:
                return wire
            if len(wire) > _LARGEST_MESSAGE:
                raise Cause.TOO_LARGE.error(
                    f"a pipeline's message is {len(wire)} bytes; the limit is {_LARGEST_MESSAGE}"
                )
            message: Any = parse(pb.PipelineRequest, wire)
            self._unread = iter(message.calls)
            self._timeout = message.timeout_seconds if 0 < message.timeout_seconds < _LONGEST_SECONDS else None
        return call

    async def _write_oldest(self) -> OdlaError | None:
        """And with it those behind it that are ready."""
        oldest = await self._oldest_reply()
        if isinstance(oldest, OdlaError):
            return oldest
        replies, size = [oldest], len(oldest)
        for pending in itertools.islice(self._pending, 1, None):
            reply = pending.reply.result() if pending.reply.done() else None
            if not isinstance(reply, bytes) or (size := size + len(reply)) > CHUNK_BYTES:
                break
            replies.append(reply)
        await self._context.write(pb.PipelineResponse(replies=replies).SerializeToString())
        for _ in replies:
            self._retire_oldest()
        return None

    async def _oldest_reply(self) -> bytes | OdlaError:
        """Its time starts now, so that a call is not timed out by the wait for those before it."""
        oldest, timeout = self._pending[0], self._timeout
        if timeout is not None and not oldest.reply.done():
            await asyncio.wait([oldest.reply], timeout=timeout)
            if oldest.reply.cancel():
                tracing.current.set(oldest.trace)  # for the id in the reply
                self._core.monitor.end(oldest.trace, error := timed_out(timeout))
                return _refusal(None, error).SerializeToString()
        return await oldest.reply
