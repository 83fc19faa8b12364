"""An instance's connection to the engine, which any of the model's threads may use."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tensorpier_server.backends.python.tensors import Codec
from tensorpier_server.backends.python.threads import note_response_to, was_started_for
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.instance_messages import UNHEARD, CallReply, Failure, Respond

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array

_LENGTH = struct.Struct("<Q")
_PICKLE_PROTOCOL = 5
# A sender asks whether its reader is keeping up after this many responses, or this many bytes.
_UNASKED_RESPONSES, _UNASKED_BYTES = 16, 256 * 1024


def receive_all(descriptor: int) -> Iterator[Any]:
    with open(descriptor, "rb", closefd=False) as stream:
        while header := stream.read(_LENGTH.size):
            yield pickle.loads(stream.read(_LENGTH.unpack(header)[0]))


class Exchange:
    """The state of one request, from its batch to its last response."""

    __slots__ = ("cancelled", "closed", "failure", "id", "outputs", "proceed", "unasked")

    def __init__(self, request: messages.Request) -> None:
        self.id = request.id
        self.outputs = request.outputs
        self.cancelled = False
        self.closed = False  # its last response has been made
        self.failure: Failure | None = None
        self.unasked = 0.0  # the part of its window that it has used
        self.proceed: threading.Semaphore | None = None


class Link:
    """Sends responses and calls, and has a thread that hears what the engine says during a run."""

    codec: Codec
    model_dir = ""
    decoupled = False

    def __init__(self, work: int, control: int) -> None:
        self._socket = socket.socket(fileno=work)
        self._pid = os.getpid()
        self._sending = threading.RLock()  # a finalizer may send too
        self._opening = threading.Lock()
        self._open: dict[int, Exchange] = {}
        self._newest = UNHEARD
        self._cancelled_early: set[int] = set()
        self._replies: dict[int, Future[CallReply]] = {}
        self.call_numbers = itertools.count()
        threading.Thread(target=self._listen, args=(control,), daemon=True).start()

    def send(self, message: object) -> None:
        if os.getpid() != self._pid:  # a forked child would write into the middle of our messages
            raise RuntimeError("only the model's own process can reach the server")
        payload = pickle.dumps(message, _PICKLE_PROTOCOL)
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(payload)) + payload)

    def open(self, request: messages.Request) -> Exchange:
        exchange = Exchange(request)
        if request.id != UNHEARD:
            with self._opening:
                self._open[request.id], self._newest = exchange, request.id
                if request.id in self._cancelled_early:
                    self._cancelled_early.remove(request.id)
                    exchange.cancelled = True
        return exchange

    def close(self, exchange: Exchange) -> None:
        exchange.closed = True
        self._open.pop(exchange.id, None)

    def response(
        self, exchange: Exchange, outputs: dict[str, Array], failure: Failure | None, final: bool
    ) -> Respond | None:
        """The message for a response, or None if nobody is to hear of it."""
        if exchange.closed:
            return None
        packed = []
        if failure is None and not exchange.cancelled and exchange.id != UNHEARD:
            try:
                packed = self.codec.pack(
                    [(name, outputs[name]) for name in exchange.outputs or outputs if name in outputs]
                )
            except Exception as error:
                failure = Failure(getattr(error, "cause", "LIBRARY_FAILED"), str(error))
        if failure is not None:
            exchange.failure, exchange.cancelled, final = failure, True, True
        if final:
            self.close(exchange)
        if exchange.id == UNHEARD or (exchange.cancelled and not final):
            return None
        return Respond(exchange.id, packed, failure, final)

    def respond(self, exchange: Exchange, outputs: dict[str, Array], failure: Failure | None, final: bool) -> None:
        """Send a response now. It blocks while the reader is behind."""
        note_response_to(exchange.id)
        if (message := self.response(exchange, outputs, failure, final)) is None:
            return
        size = sum(map(_size_of, message.outputs))
        exchange.unasked += max(1 / _UNASKED_RESPONSES, size / _UNASKED_BYTES)
        if message.final or exchange.unasked < 1:
            self.send(message)
            return
        with self._opening:
            proceed = exchange.proceed = exchange.proceed or threading.Semaphore(0)
        exchange.unasked = 0.0
        self.send(message._replace(waits=True, on_own_thread=was_started_for(exchange.id)))
        while not (exchange.closed or exchange.cancelled or proceed.acquire(timeout=1)):  # another thread may close it
            pass

    def ask(self, message: messages.Call | messages.Next | messages.IsReady) -> Future[CallReply]:
        reply = self._replies[message.call] = Future()
        reply.set_running_or_notify_cancel()
        self.send(message)
        return reply

    def _listen(self, control: int) -> None:
        for message in receive_all(control):
            if isinstance(message, CallReply):
                self._replies.pop(message.call).set_result(message)
            elif isinstance(message, messages.Release):
                self.codec.release(message.offsets)
            else:
                with self._opening:
                    self._hear(message, self._open.get(message.request))
        os.killpg(self._pid, signal.SIGKILL)  # the server has gone

    def _hear(self, message: messages.Cancel | messages.Proceed, exchange: Exchange | None) -> None:
        if exchange is None:
            if message.request > self._newest:  # its batch is still in the other socket
                self._cancelled_early.add(message.request)
            return
        if isinstance(message, messages.Cancel):
            exchange.cancelled = True
            self._open.pop(exchange.id, None)
        if exchange.proceed is not None:
            exchange.proceed.release()


def _size_of(tensor: messages.Packed) -> int:
    """One in shared memory counts as a whole window."""
    if tensor.place is not None or tensor.laid_out is not None:
        return _UNASKED_BYTES
    return len(tensor.data) + sum(map(len, tensor.strings or ()))


# There is one in each instance. It is a global, as the functions of `triton_python_backend_utils` are.
current: Link
