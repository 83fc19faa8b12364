"""What the server and its worker say to each other, and how it is framed.

Runs travel on the lanes' sockets, one batch at a time on each. Loads and interrupts travel on the control socket,
so that they neither wait for a run nor hold one up. Only our own two processes see these pickles.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec
from tensorpier_server.ipc.shared_memory import Block, Packed
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import LoadSpec

MAIN, SHORT = LANES = (0, 1)
_LENGTH = struct.Struct("<Q")

# The lane is the hot path, and plain tuples pickle several times faster than classes.
# A run: the fields of a `Run`.
PackedRun: TypeAlias = tuple[str, Packed, tuple[str, ...], object, BindingSpec | None]
# A batch: the serial number of its first run, its runs, and the result blocks that the server has finished with.
Batch: TypeAlias = tuple[int, list[PackedRun], list[Block]]
# What came of a run: the fields of an `BatchResult`.
PackedOutcome: TypeAlias = tuple[
    Packed | OdlaError, tuple[float, float, float], float, bool, bool, BindingReport | None
]


class Setup(NamedTuple):
    """The first message on the control socket. The worker echoes it once it is up."""

    device: Device
    max_result_bytes: int
    runs_models: bool = True


class Load(NamedTuple):
    key: str
    spec: LoadSpec


class Loaded(NamedTuple):
    key: str
    description: object  # or the OdlaError that stopped the load


class Unload(NamedTuple):
    key: str


class Stop(NamedTuple):
    """Interrupt the run with this serial number."""

    lane: int
    run: int


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def receive_all(connection: socket.socket) -> Iterator[Any]:
    """The messages on a blocking socket, until the other side closes it."""
    with open(connection.fileno(), "rb", closefd=False) as stream:  # `makefile` would read through Python code
        while header := stream.read(_LENGTH.size):
            yield pickle.loads(stream.read(_LENGTH.unpack(header)[0]))


class Channel(asyncio.Protocol):
    """The event loop's end of a socket."""

    def __init__(self, on_message: Callable[[Any], None]) -> None:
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
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)

    def send(self, message: object) -> None:
        # A closed socket means a dead worker, which the supervisor is about to hear of.
        if not self._transport.is_closing():
            self._transport.write(frame(message))
