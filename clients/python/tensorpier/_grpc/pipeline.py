"""The stream for many small calls. The more that are waiting, the less each costs.

One message holds all that wait. Calls of one shape are also stacked into a single request, where the server would batch
them anyway and running them is the least of their cost.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tensorpier._grpc import tensor_messages
from tensorpier._grpc.conversations import Conversation
from tensorpier._results import Outputs
from tensorpier._work import Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import CHUNK_BYTES
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import byte_size

# A stack stays small and brief, so that its members lose nothing by sharing a deadline and a turn.
_STACK_BYTES = 128 * 1024
_STACK_SECONDS = 0.005
_FORMS_REMEMBERED = 1024

# None asks for the call to be made alone.
Reply: TypeAlias = Outputs[Any] | OdlaError | None


class _HasWork(Protocol):
    work: Work


_Item = TypeVar("_Item", bound=_HasWork)


class _Sent(NamedTuple, Generic[_Item]):
    items: list[_Item]
    form: Hashable


class Pipeline(Conversation, Generic[_Item]):
    """The stream of one map. Its calls differ only in their inputs, so neighbours may be stacked."""

    method = tensor_messages.ACCELERATOR + "Pipeline"

    def __init__(
        self,
        unsent: deque[_Item],
        timeout: float | None,
        answered: Callable[[_Item, Reply], None],
        unstacked: Callable[[list[_Item], list[Outputs[Any]]], None],
    ) -> None:
        super().__init__()
        self.was_answered = False
        self._unsent = unsent
        self._sent: deque[_Sent[_Item]] = deque()
        self._timeout = timeout
        self._answered = answered
        self._unstacked = unstacked
        self._stackable: dict[Hashable, int] = {}  # by form
        self._parts: list[bytes] = []  # of the next reply
        self._lock = threading.Lock()

    def next_message(self) -> bytes | None:
        calls, size = [], 0
        with self._lock:
            while self._unsent and size < CHUNK_BYTES and not self.ended:
                sent = self._take()
                try:
                    calls.append(_encode([item.work for item in sent.items]))
                except (TypeError, ValueError):  # such as a name that is no text; its own call will raise this
                    for item in sent.items:
                        self._answered(item, None)
                    continue
                self._sent.append(sent)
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
            wire = b"".join([*self._parts, last_part])
            self._parts.clear()
            reply, (items, form) = pb.TensorReply.FromString(wire), self._sent[0]
            outcome: Outputs[Any] | OdlaError
            if reply.HasField("failure"):
                outcome = tensor_messages.error_in(reply.failure)
                self._stackable.pop(form, None)
            else:
                outcome = tensor_messages.read_tensors(reply.tensors)
                self._learn(form, items, outcome, reply.tensors.stackable)
            self._sent.popleft()
            if len(items) == 1:
                self._answered(items[0], outcome)
            elif not isinstance(outcome, OdlaError) and (results := _unstack(outcome, items)):
                self._unstacked(items, results)
            else:  # they try alone, so that only the one at fault fails
                for item in items:
                    self._answered(item, outcome if isinstance(outcome, OdlaError) and outcome.retryable else None)

    def end(self) -> list[_Item]:
        """Returns the calls that were sent and not answered."""
        with self._lock:
            self.ended = True
            return [item for sent in self._sent for item in sent.items]

    def _take(self) -> _Sent[_Item]:
        items = [self._unsent.popleft()]
        form = _form_of(items[0].work)
        most = self._stackable.get(form, 1)
        while len(items) < most and self._unsent and _form_of(self._unsent[0].work) == form:
            items.append(self._unsent.popleft())
        return _Sent(items, form)

    def _learn(self, form: Hashable, items: list[_Item], outputs: Outputs[Any], stackable: int) -> None:
        if form is None or stackable < 2:
            self._stackable.pop(form, None)
            return
        if len(self._stackable) >= _FORMS_REMEMBERED:
            self._stackable.clear()
        size = max(items[0].work.size, sum(map(byte_size, outputs.values())) // len(items), 1)
        seconds = max(outputs.device_seconds / len(items), 1e-9)
        self._stackable[form] = min(stackable, _STACK_BYTES // size, int(_STACK_SECONDS / seconds))


def _form_of(work: Work) -> Hashable:
    """The names, types and shapes of a call's inputs, or None if it cannot be stacked."""
    if work.kind != "infer" or work.keep:
        return None
    form = []
    for name, given in work.inputs:
        if isinstance(given, str) or given.dtype.hasobject:
            return None
        form.append((name, given.dtype, given.shape))
    return tuple(form)


def _encode(works: list[Work]) -> bytes:
    if len(works) == 1:
        return tensor_messages.inline_call(works[0])[0].SerializeToString()
    columns = zip(*[work.inputs for work in works], strict=True)
    inputs = [(column[0][0], np.concatenate([array for _, array in column])) for column in columns]
    call, request = tensor_messages.inline_call(works[0]._replace(inputs=inputs))
    request.stacked = len(works)
    return call.SerializeToString()


def _unstack(outcome: Outputs[Any], items: list[_Item]) -> list[Outputs[Any]]:
    """Split a stack's outputs into each item's rows. Empty if they do not divide so."""
    count, rows = len(items), len(items[0].work.inputs[0][1])
    if not outcome or any(array.shape[:1] != (rows * count,) for array in outcome.values()):
        return []
    results: list[Outputs[Any]] = [Outputs() for _ in items]
    for name, array in outcome.items():
        for own, part in zip(results, array.reshape(count, rows, *array.shape[1:]), strict=True):
            own[name] = part.copy()
    queue_seconds, device_seconds = outcome.queue_seconds, outcome.device_seconds / count
    for own in results:
        own.queue_seconds, own.device_seconds, own.request_id = queue_seconds, device_seconds, outcome.request_id
    return results
