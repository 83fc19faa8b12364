"""What the engine and a worker say to each other, and how it is framed.

Batches and their results travel on the lanes' sockets, as MessagePack. Loads and interrupts travel on the control
socket, as pickles, so that they neither wait for a batch nor hold one up. Only our own processes see either.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple, cast

from msgspec import Struct, msgpack

from tensorpier_server.ipc.tensors import PackedTensor
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import LoadSpec

MAIN, SHORT = LANES = (0, 1)
_LENGTH = struct.Struct("<Q")


class RunBatch(Struct, array_like=True, gc=False):
    """One call of a runner. The worker joins the members' inputs along their rows as it copies them to the device."""

    serial: int
    key: str
    members: list[list[PackedTensor]]  # each has the same names, in the same order
    outputs: tuple[str, ...]
    pad_values: dict[str, int | float] | None  # for the inputs whose axis 1 may differ among the members
    params: bytes  # pickled; empty for None
    bindings: bytes  # a `BindingSpec`, likewise


class Submit(Struct, array_like=True, gc=False):
    """Batches to run in order, after any that the lane already has."""

    batches: list[RunBatch]
    released: list[int]  # results in shared memory that the server has finished with, numbered as they were sent


class State(IntEnum):
    """What a reply says of the oldest batch in its lane."""

    FINISHED = 0
    PARTIAL = 1  # these outputs come ahead of its last ones
    UNSTARTED = 2  # it is handed back, as the batches before it took far longer than was predicted


class BatchReply(Struct, array_like=True, gc=False):
    """A worker's answer to a `RunBatch`. Any number of partial ones may come before the last."""

    state: State
    outputs: list[PackedTensor] = []
    error: bytes = b""  # a pickled OdlaError
    timing: tuple[float, float, float] = (0.0, 0.0, 0.0)
    device_seconds: float = 0.0  # less half of the time that it shared with a batch in the other lane
    overlapped: bool = False
    bindings: bytes = b""  # a pickled `BindingReport`


class Setup(NamedTuple):
    """The first message on the control socket. The worker echoes it once it is up."""

    device: Device
    max_result_bytes: int
    runs_models: bool = True
    pins_memory: bool = False  # the first segment of each arena, for copies to and from a GPU
    standby: bool = False  # it imports its libraries at a low priority


class TakeOver(NamedTuple):
    """A standby is to be the worker. It echoes this."""


class Prepare(NamedTuple):
    """Do ahead, at a low priority, the part of this key's `Load` that takes none of the device's memory."""

    key: str
    spec: LoadSpec


class Prepared(NamedTuple):
    """The answer to a `Prepare`. If that failed, the `Load` does it all."""

    key: str


class Load(NamedTuple):
    """Load a runner, and keep it under this key."""

    key: str
    spec: LoadSpec


class Loaded(NamedTuple):
    """The answer to a `Load`."""

    key: str
    description: object  # or the OdlaError that stopped the load


class Unload(NamedTuple):
    """Free the runner of this key, or what was prepared for it."""

    key: str


class Stop(NamedTuple):
    """Interrupt the batch with this serial number."""

    lane: int
    serial: int


_encode = msgpack.Encoder().encode
decode_submit = msgpack.Decoder(Submit).decode
decode_reply = msgpack.Decoder(BatchReply).decode


def pickled(value: object) -> bytes:
    return b"" if value is None else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def unpickled(data: bytes) -> Any:
    return pickle.loads(data) if data else None


def frame(message: object) -> bytes:
    payload = _encode(message) if isinstance(message, Struct) else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def receive_all(connection: socket.socket, decode: Callable[[bytes], Any] = pickle.loads) -> Iterator[Any]:
    """The messages on a blocking socket, until the other side closes it."""
    with open(connection.fileno(), "rb", closefd=False) as stream:  # `makefile` would read through Python code
        while header := stream.read(_LENGTH.size):
            yield decode(stream.read(_LENGTH.unpack(header)[0]))


class Channel(asyncio.Protocol):
    """The event loop's end of a socket."""

    def __init__(self, on_message: Callable[[Any], None], decode: Callable[[Any], Any] = pickle.loads) -> None:
        self._decode = decode
        self._on_message = on_message
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    async def attach(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        del self._on_message  # it refers back to the owner, and would keep its shared memory alive

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = self._decode(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)

    def abort(self) -> None:
        self._transport.abort()

    def close(self) -> None:
        self._transport.close()

    def send(self, message: object) -> None:
        # A closed socket means a dead process, which its supervisor is about to hear of.
        if not self._transport.is_closing():
            self._transport.write(frame(message))
