"""`Pipeline`: an ordered stream with many calls in each message, as gRPC's cost for a message dwarfs a small call's."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

import grpc

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import tensor_calls
from tensorpier_server.api.grpc.calls import parse
from tensorpier_server.api.grpc.streams import Stream, StreamMethod
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.tenants.request_context import RequestContext, timed_out

# A message's calls are admitted one by one, so the rest of it waits uncounted.
_LARGEST_MESSAGE = 4 * 1024 * 1024
_LONGEST_SECONDS = 1e9


def pipeline_method(calls: TensorCalls) -> StreamMethod:
    async def respond(call: pb.TensorCall, context: RequestContext, _: object) -> pb.TensorReply:
        return pb.TensorReply(tensors=await calls.run_inline(tensor_calls.request_in(call, context), context))

    return StreamMethod(respond, _refusal, _Pipeline, pb.TensorCall)


def _refusal(call: object, error: OdlaError, context: RequestContext) -> pb.TensorReply:
    return pb.TensorReply(failure=tensor_calls.failure_of(error, context))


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
        """Write the oldest response in one message with those behind it that are ready."""
        oldest = await self._oldest_reply()
        if isinstance(oldest, OdlaError):
            return oldest
        replies, size = [oldest], len(oldest)
        for pending in itertools.islice(self._pending, 1, None):
            reply = pending.reply.result() if pending.reply.done() else None
            if not isinstance(reply, bytes) or (size := size + len(reply)) > CHUNK_BYTES:
                break
            replies.append(reply)
        await self._rpc.write(pb.PipelineResponse(replies=replies).SerializeToString())
        for _ in replies:
            self._retire_oldest()
        return None

    async def _oldest_reply(self) -> bytes | OdlaError:
        """Wait for the oldest response. Its timeout starts now, so that the wait for earlier calls does not count."""
        oldest, timeout = self._pending[0], self._timeout
        if timeout is not None and not oldest.reply.done():
            await asyncio.wait([oldest.reply], timeout=timeout)
            if oldest.reply.cancel():
                return _refusal(None, oldest.scope.fail(timed_out(timeout)), oldest.scope.context).SerializeToString()
        return await oldest.reply
