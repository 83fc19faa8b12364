"""`Pipeline`: an ordered stream with many calls in each message, as gRPC's cost for a message dwarfs a small call's."""

import asyncio
import itertools
import time
from collections.abc import Iterator

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import tensor_calls
from tensorpier_server.api.grpc.message_fields import parse_request
from tensorpier_server.api.grpc.replies import SerializedReply, chunk_messages, tensors_reply
from tensorpier_server.api.grpc.streams import Stream, StreamedRequest, StreamMethod
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.api.tensor_calls import LONGEST_TIMEOUT_SECONDS, TensorCalls
from tensorpier_server.tenants.request_context import RequestContext, timed_out

# A message's calls are admitted one by one, so the rest of it waits, and counts as unfinished.
_LARGEST_MESSAGE = 4 * 1024 * 1024


def pipeline_method(calls: TensorCalls) -> StreamMethod:
    async def respond(call: pb.TensorCall, context: RequestContext, streamed: StreamedRequest) -> SerializedReply:
        inputs = await calls.decode(request := tensor_calls.request_in(call, context), context)
        if call.infer.parameters_json:  # it may be part of a sequence
            await streamed.wait_for_earlier()
        streamed.let_later_pass()
        response = await calls.run(request, inputs, context)
        return await tensors_reply(response, context, pb.TensorReply.TENSORS_FIELD_NUMBER)

    return StreamMethod(respond, _refusal, _Pipeline, pb.TensorCall)


def _refusal(call: object, error: OdlaError, context: RequestContext) -> pb.TensorReply:
    return pb.TensorReply(failure=tensor_calls.failure_of(error, context))


class _Pipeline(Stream):
    _unread: Iterator[bytes] = iter(())
    _timeout: float | None = None
    _splits_replies = False
    _message_bytes = 0  # of the message that `_unread` is from

    def _open_scope(self) -> RequestScope:
        scope = super()._open_scope()
        if self._timeout is not None and not self._pending:  # otherwise its time has not begun
            scope.context.set_timeout(self._timeout, time.perf_counter())
        return scope

    async def _receive(self) -> bytes | None:
        while (call := next(self._unread, None)) is None:
            self._call.retained_bytes -= self._message_bytes
            self._message_bytes = 0
            if (wire := await super()._receive()) is None:
                return None
            if len(wire) > _LARGEST_MESSAGE:
                raise Cause.TOO_LARGE.error(
                    f"a pipeline's message is {len(wire)} bytes; the limit is {_LARGEST_MESSAGE}"
                )
            self._message_bytes = len(wire)
            self._call.retained_bytes += len(wire)
            message = await parse_request(pb.PipelineRequest, wire, RequestContext(self._call.caller, 0.0))
            self._unread = iter(message.calls)
            self._splits_replies = message.split_replies
            self._timeout = message.timeout_seconds if 0 < message.timeout_seconds < LONGEST_TIMEOUT_SECONDS else None
        return call

    async def _write_oldest(self) -> OdlaError | None:
        """Write the oldest response in one message with those behind it that are ready."""
        oldest = await self._oldest_reply()
        if not isinstance(oldest, bytes):
            return oldest
        if self._splits_replies and len(oldest) > CHUNK_BYTES:
            for message in chunk_messages(pb.PipelineResponse.PART_FIELD_NUMBER, [memoryview(oldest)]):
                await self._call.write(message)
            oldest = b""
        replies, size = [oldest], len(oldest)
        for pending in itertools.islice(self._pending, 1, None):
            reply = pending.reply.result() if pending.reply.done() else None
            if not isinstance(reply, bytes) or (size := size + len(reply)) > CHUNK_BYTES:
                break
            replies.append(reply)
        await self._call.write(pb.PipelineResponse(replies=replies).SerializeToString())
        for _ in replies:
            self._retire_oldest()
        return None

    async def _oldest_reply(self) -> bytes | OdlaError | None:
        """Wait for the oldest response. Its timeout starts now, so that the wait for earlier calls does not count."""
        oldest, timeout = self._pending[0], self._timeout
        if timeout is not None and not oldest.reply.done():
            oldest.scope.context.set_timeout(timeout, time.perf_counter())
            await asyncio.wait([oldest.reply], timeout=timeout)
            if oldest.reply.cancel():
                oldest.task.cancel()
                oldest.let_later_pass()
                return _refusal(None, oldest.scope.fail(timed_out(timeout)), oldest.scope.context).SerializeToString()
        return await oldest.reply
