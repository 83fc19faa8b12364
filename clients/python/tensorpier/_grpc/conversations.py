"""What is said on a stream, apart from the transport that moves it, and the stream for one large call."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorpier._grpc import tensor_messages
from tensorpier._results import Outputs
from tensorpier._work import Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import chunks
from tensorpier.protocol.errors import Cause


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
