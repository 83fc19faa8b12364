"""What is said on the two kinds of stream, apart from the transport that moves it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tensorpier._grpc import tensor_messages
from tensorpier._results import Outputs
from tensorpier._work import Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES, chunks
from tensorpier.protocol.errors import Cause, OdlaError

_Tag = TypeVar("_Tag")


class Conversation:
    """The transport may call `next_message` on one thread and `receive` on another."""

    method: str
    ended = False  # there is nothing more to say

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None  # the transport's, for when there is more to say

    def next_message(self) -> bytes | None:
        raise NotImplementedError

    def receive(self, message: bytes) -> None:
        raise NotImplementedError


class Transfer(Conversation):
    method = tensor_messages.ACCELERATOR + "Transfer"

    def __init__(self, work: Work) -> None:
        super().__init__()
        call, parts = tensor_messages.detached_call(work)
        self._opening: bytes | None = pb.TransferRequest(call=call).SerializeToString()
        self._chunks: Iterator[bytes] = chunks(parts)
        self._accepted = False
        self._reply: tensor_messages.DetachedOutputs | None = None

    def next_message(self) -> bytes | None:
        if not self._accepted:
            opening, self._opening = self._opening, None
            return opening
        chunk = next(self._chunks, None)
        self.ended = chunk is None
        return None if chunk is None else pb.TransferRequest(chunk=chunk).SerializeToString()

    def receive(self, message: bytes) -> None:
        part = pb.TransferResponse.FromString(message)
        if not self._accepted:
            self._accepted = True
            self.wake()
        elif self._reply is None:
            self._reply = tensor_messages.DetachedOutputs(part.tensors)
        else:
            self._reply.filler.add(part.chunk)

    def outputs(self) -> Outputs[Any]:
        if self._reply is None:
            raise Cause.INTERNAL.error("the transfer ended without a reply")
        return self._reply.outputs()


class Pipeline(Conversation, Generic[_Tag]):
    """Sends whatever is in `unsent` when the transport is free, so a busy stream's messages hold many calls."""

    method = tensor_messages.ACCELERATOR + "Pipeline"

    def __init__(
        self,
        unsent: deque[tuple[_Tag, bytes]],
        timeout: float | None,
        answered: Callable[[_Tag, Outputs[Any] | OdlaError], None],
    ) -> None:
        super().__init__()
        self.was_answered = False
        self._unsent = unsent
        self._sent: deque[_Tag] = deque()
        self._timeout = timeout
        self._answered = answered
        self._lock = threading.Lock()

    def next_message(self) -> bytes | None:
        calls, size = [], 0
        with self._lock:
            while self._unsent and size < CHUNK_BYTES and not self.ended:
                tag, call = self._unsent.popleft()
                self._sent.append(tag)
                calls.append(call)
                size += len(call)
        return pb.PipelineRequest(calls=calls, timeout_seconds=self._timeout).SerializeToString() if calls else None

    def receive(self, message: bytes) -> None:
        self.was_answered = True
        for wire in pb.PipelineResponse.FromString(message).replies:
            reply = pb.TensorReply.FromString(wire)
            if reply.HasField("failure"):
                self._answered(self._sent.popleft(), tensor_messages.error_in(reply.failure))
            else:
                outputs = tensor_messages.read_tensors(reply.tensors)
                self._answered(self._sent.popleft(), outputs)

    def end(self) -> list[_Tag]:
        """Returns the calls that were sent and not answered."""
        with self._lock:
            self.ended = True
            return list(self._sent)
