"""The engine's end of a lane: a socket to a thread of the worker, which runs batches in the order that they came."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.ipc import messages, strings
from tensorpier_server.ipc.arena import SHARED_BYTES, Arena, ArenaReader
from tensorpier_server.ipc.bindings import Backup, BindingReport, BindingSpec
from tensorpier_server.ipc.messages import BatchReply, RunBatch, State, Submit, pickled, unpickled
from tensorpier_server.ipc.tensors import PackedTensor, borrow, pack, unpack
from tensorpier_server.spec.jobs import Timing
from tensorpier_server.spec.tensors import Tensors


class BatchCall(Struct):
    """What one batch asks of a runner. The worker joins its members' inputs, unless they are tiny."""

    key: str
    members: list[Tensors]
    outputs: tuple[str, ...]
    params: object = None
    tensor_bytes: int = 0  # of its inputs once joined, and of its results where their size is known
    pad_values: dict[str, int | float] | None = None
    bindings: BindingSpec | None = None


class BatchResult(Struct):
    """A `BatchReply`, opened."""

    state: State
    outputs: Tensors | OdlaError
    timing: Timing
    device_seconds: float
    overlapped: bool
    bindings: BindingReport | None = None
    unread: Sequence[strings.Steps[None]] = ()  # its large tensors of strings have no values until these have run


class _InFlight(Struct):
    tensor_bytes: int
    inputs: list[Array]  # the worker reads these in place, even if their requests are cancelled


class Lane:
    """Sends batches to one lane of a worker, and passes each reply to `on_result`, in order, until the worker dies."""

    on_result: Callable[[BatchResult], None]

    def __init__(self, number: int, control: messages.Channel, inputs: Arena, results: ArenaReader) -> None:
        self.channel = messages.Channel(self._receive, messages.decode_reply)
        self.serial = 0  # of the batch that is to answer next
        self._number = number
        self._control = control
        self._inputs = inputs
        self._results = results
        self._in_flight: deque[_InFlight] = deque()
        self._result_numbers = itertools.count()
        self._released: deque[int] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def tensor_bytes(self) -> int:
        return sum(batch.tensor_bytes for batch in self._in_flight)

    def submit(self, calls: Sequence[BatchCall]) -> None:
        """All of them, or none if it raises."""
        batches, in_flight = [], []
        for serial, call in enumerate(calls, self.serial + len(self._in_flight)):
            in_use: list[Array] = []
            members = [pack(inputs.items(), self._inputs, in_use) for inputs in _members_to_send(call)]
            params, bindings = pickled(call.params), pickled(call.bindings)
            batches.append(RunBatch(serial, call.key, members, call.outputs, call.pad_values, params, bindings))
            in_flight.append(_InFlight(call.tensor_bytes, in_use))
        released = []
        while self._released:
            released.append(self._released.popleft())
        self.channel.send(Submit(batches, released))
        self._in_flight += in_flight

    def interrupt(self) -> None:
        """Stop the batch that is to answer next."""
        self._control.send(messages.Stop(self._number, self.serial))

    def release_results(self) -> None:
        """Results' memory goes back with the next batch, which on an idle lane may be long in coming."""
        if self._released and not self._in_flight:
            self.submit([])

    def opened(self, backup: Backup) -> Backup:
        if not isinstance(backup.data, PackedTensor):
            return backup
        return Backup(backup.key, backup.version, unpack(backup.data, self._results))

    def _receive(self, reply: BatchReply) -> None:
        if reply.state is not State.PARTIAL:
            self.serial += 1
            self._in_flight.popleft()
        outputs, unread = borrow(reply.outputs, self._results, self._release_once_freed)
        answer = unpickled(reply.error) or dict(outputs)
        timing, report = Timing(*reply.timing), unpickled(reply.bindings)
        if report is not None and report.backups:
            report = report._replace(backups=list(map(self.opened, report.backups)))
        self.on_result(BatchResult(reply.state, answer, timing, reply.device_seconds, reply.overlapped, report, unread))

    def _release_once_freed(self, array: Array) -> None:
        weakref.finalize(array, self._released.append, next(self._result_numbers)).atexit = False


def _members_to_send(call: BatchCall) -> list[Tensors]:
    """Joining tiny inputs here costs less than describing each of them."""
    members = call.members
    if len(members) == 1 or call.tensor_bytes >= SHARED_BYTES or call.pad_values is not None:
        return members
    return [{name: np.concatenate([inputs[name] for inputs in members]) for name in members[0]}]
