"""What both ends of the link between the engine and a front end's process do: send messages, and lend tensors."""

import asyncio
import io
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec import Raw, Struct

from tensorpier.protocol.tensors import Array
from tensorpier_server.api.processes import messages
from tensorpier_server.common.lull import Lull
from tensorpier_server.ipc.arena import SharedMemory
from tensorpier_server.ipc.messages import Channel
from tensorpier_server.ipc.tensors import Borrowed, PackedTensor, SharedMemoryReader, borrow, pack
from tensorpier_server.spec.tensors import Strings

# For each type that is not pickled itself, what gives the key that stands for one of its objects.
References: TypeAlias = Mapping[type, Callable[[Any], object]]

_ENOUGH_MESSAGES = 32


class Link:
    """One end of the socket. The messages of a turn of the event loop leave together, and arrive in order.

    A tensor in shared memory is lent: its sender keeps it until the receiver has no view of it left.
    """

    def __init__(self, handlers: Mapping[type, Callable[[Any], None]]) -> None:
        self.channel = Channel(self._receive, messages.open_envelope)
        self._loop = asyncio.get_running_loop()
        self._handlers = {**handlers, messages.Release: self._take_back}
        self._outbox: list[Raw] = []
        self._is_due = False
        self._lull = Lull(time.perf_counter, self._flush)
        self._lent: dict[int, Array] = {}
        self._loans = 0

    def send(self, message: Struct) -> None:
        self._outbox.append(Raw(messages.encode(message)))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._flush)

    def send_with_others(self, message: Struct) -> None:
        """For one of many gRPC calls, which come in one by one. It leaves when they pause, or are enough.

        A wake-up costs the receiver as much as several requests do.
        """
        if len(self._outbox) + 1 >= _ENOUGH_MESSAGES:
            self.send(message)
        else:
            self._outbox.append(Raw(messages.encode(message)))
            self._lull.extend("grpc")

    def send_from_any_thread(self, message: Struct, *_kept_until_now: object) -> None:
        """For finalizers."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.send, message)

    def lend(self, tensors: Iterable[tuple[str, Array]], memory: SharedMemory) -> tuple[list[PackedTensor], int]:
        """The tensors for a message, and the number of the first loan among them."""
        in_use: list[Array] = []
        packed, first = pack(tensors, memory, in_use), self._loans
        if in_use:
            self._lent.update(enumerate(in_use, first))
            self._loans += len(in_use)
        return packed, first

    def borrow(self, tensors: Sequence[PackedTensor], loan: int, reader: SharedMemoryReader) -> Borrowed:
        """If they cannot be mapped, the sender gets all of them back."""
        lent: list[Array] = []
        try:
            borrowed = borrow(tensors, reader, lent.append)
        except OSError:
            shared = [part for tensor in tensors for part in tensor.laid_out or [tensor] if part.place is not None]
            for number in range(loan, loan + len(shared)):
                self.send(messages.Release(number))
            raise
        if lent:
            for number, array in enumerate(lent, loan):
                weakref.finalize(array, self.send_from_any_thread, messages.Release(number), reader).atexit = False
        return borrowed

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        self._is_due = False
        self._lull.cancel()
        if outbox:
            self.channel.send(messages.Envelope(outbox))

    def _receive(self, envelope: Any) -> None:
        handlers = self._handlers
        for message in envelope.messages:
            handlers[type(message)](message)

    def _take_back(self, release: messages.Release) -> None:
        del self._lent[release.loan]


def dumps(value: object, references: References) -> tuple[bytes, list[tuple[str, Array]]]:
    """A pickle of `value`, and the arrays in it, which travel beside the pickle."""
    arrays: list[tuple[str, Array]] = []

    def set_aside(array: Array) -> int:
        arrays.append(("", array))
        return len(arrays) - 1

    def reducer(kind: type, key_of: Callable[[Any], object]) -> Callable[[Any], Any]:
        return lambda each: (_resolve, (kind, key_of(each)))

    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    # Unlike `persistent_id`, a dispatch table costs the other objects no call.
    table = {kind: reducer(kind, of) for kind, of in references.items()}
    pickler.dispatch_table = table | dict.fromkeys((np.ndarray, Strings), reducer(np.ndarray, set_aside))
    pickler.dump(value)
    return file.getvalue(), arrays


def loads(pickled: bytes, arrays: Sequence[tuple[str, Array]], references: References) -> Any:
    """`references` gives, for each type, what finds the object for a key."""
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.references = {**references, np.ndarray: lambda at: arrays[at][1]}
    return unpickler.load()


def _resolve(kind: type, key: object) -> object:
    raise pickle.UnpicklingError(f"only `loads` can find the {kind.__name__} {key!r}")


class _Unpickler(pickle.Unpickler):
    references: References

    def find_class(self, module: str, name: str) -> Any:
        found, references = super().find_class(module, name), self.references
        return (lambda kind, key: references[kind](key)) if found is _resolve else found
