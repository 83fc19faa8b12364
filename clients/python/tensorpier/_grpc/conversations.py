"""The messages of streaming calls, apart from the transport that moves them."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorpier._arriving import ArrivingOutputs
from tensorpier._grpc import tensor_messages
from tensorpier._results import Outputs
from tensorpier._work import Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import chunks
from tensorpier.protocol.errors import Cause


class Conversation:
    """The client's side of one stream. The transport may call `next_message` and `receive` on different threads."""

    method: str
    ended = False  # there is nothing more to send

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None  # set by the transport; call it when there is more to send

    def next_message(self) -> bytes | None:
        raise NotImplementedError

    def receive(self, message: bytes) -> None:
        raise NotImplementedError


class _OneReply(Conversation):
    """Receives a `TensorsResponse`, and then the chunks of its outputs unless they were inside it."""

    _inline: Outputs[Any] | None = None
    _detached: ArrivingOutputs | None = None

    def receive(self, message: bytes) -> None:
        part = pb.TransferResponse.FromString(message)
        if self._detached is not None:
            self._detached.add(part.chunk)
        elif any(output.size for output in part.tensors.outputs):
            self._detached = tensor_messages.detached_outputs(part.tensors)
        else:
            self._inline = tensor_messages.read_tensors(part.tensors)

    @property
    def is_whole(self) -> bool:
        return self._detached is None or not self._detached.filler.missing

    def outputs(self) -> Outputs[Any]:
        if self._detached is not None:
            return self._detached.outputs()
        if self._inline is None:
            raise Cause.INTERNAL.error("the call ended without a reply")
        return self._inline


class StreamReader:
    """The `ResponseReader` for `Stream`, each of whose responses has the form of a call's reply."""

    def __init__(self) -> None:
        self._reply = _OneReply()

    def feed(self, received: bytes) -> Iterator[Outputs[Any]]:
        (reply := self._reply).receive(received)
        if reply.is_whole:
            self._reply = _OneReply()
            if outputs := reply.outputs():
                yield outputs

    def require_ended(self) -> None:
        """gRPC's own status says whether the stream was whole."""


class SingleCall(_OneReply):
    """A call whose inputs are inside its one message, `request`."""

    method = tensor_messages.ACCELERATOR + "Call"

    def __init__(self, request: bytes) -> None:
        super().__init__()
        self.request = request


class Transfer(_OneReply):
    """A call whose inputs follow it in chunks, once the server has accepted their sizes."""

    method = tensor_messages.ACCELERATOR + "Transfer"

    def __init__(self, work: Work) -> None:
        super().__init__()
        call, parts = tensor_messages.detached_call(work)
        self._opening: bytes | None = pb.TransferRequest(call=call).SerializeToString()
        self._chunks: Iterator[bytes] = chunks(parts)
        self._accepted = False

    def next_message(self) -> bytes | None:
        if not self._accepted:
            opening, self._opening = self._opening, None
            return opening
        chunk = next(self._chunks, None)
        self.ended = chunk is None
        return None if chunk is None else pb.TransferRequest(chunk=chunk).SerializeToString()

    def receive(self, message: bytes) -> None:
        if self._accepted:
            super().receive(message)
        else:
            self._accepted = True
            self.wake()
