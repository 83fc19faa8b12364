"""The stream for many small calls. One message holds all that wait, so the more there are, the less each costs."""

import threading
from collections import deque
from typing import Generic

from tensorpier._grpc import tensor_messages
from tensorpier._grpc.conversations import Conversation
from tensorpier._stacks import ItemT, Stack, Stacker
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES


class Pipeline(Conversation, Generic[ItemT]):
    """The stream of one map."""

    method = tensor_messages.ACCELERATOR + "Pipeline"

    def __init__(self, unsent: deque[ItemT], timeout: float | None, stacker: Stacker[ItemT]) -> None:
        super().__init__()
        self.was_answered = False
        self._unsent = unsent
        self._sent: deque[Stack[ItemT]] = deque()
        self._timeout = timeout
        self._stacker = stacker
        self._parts: list[bytes] = []  # of the next reply
        self._lock = threading.Lock()

    def next_message(self) -> bytes | None:
        calls, size = [], 0
        with self._lock:
            while self._unsent and size < CHUNK_BYTES and not self.ended:
                stack = self._stacker.take(self._unsent)
                try:
                    calls.append(tensor_messages.inline_call(stack.work())[0].SerializeToString())
                except (TypeError, ValueError):  # such as a name that is no text; its own call will raise this
                    self._stacker.deliver(stack, None)
                    continue
                self._sent.append(stack)
                size += len(calls[-1])
        if not calls:
            return None
        return pb.PipelineRequest(calls=calls, timeout_seconds=self._timeout, split_replies=True).SerializeToString()

    def receive(self, message: bytes) -> None:
        self.was_answered = True
        response = pb.PipelineResponse.FromString(message)
        if part := response.part:
            self._parts.append(part)
        for last_part in response.replies:
            reply = pb.TensorReply.FromString(b"".join([*self._parts, last_part]))
            self._parts.clear()
            failed = reply.HasField("failure")
            outcome = tensor_messages.error_in(reply.failure) if failed else tensor_messages.read_tensors(reply.tensors)
            self._stacker.deliver(self._sent.popleft(), outcome)

    def end(self) -> list[ItemT]:
        """Returns the calls that were sent and not answered."""
        with self._lock:
            self.ended = True
            return [item for stack in self._sent for item in stack.items]
