"""The connection between a client and a server on one host: packets on a Unix socket, and one shared buffer.

The client sends the ticket of an offer, and the server answers with that offer's proof. Then they take turns:

    RESERVE   ->  ROOM, with a new buffer's descriptor, or FAILED    only if the call does not fit the buffer
    CALL      ->  REPLY, with a descriptor if it needed a new buffer, or FAILED

The buffer holds a mark, then a `TensorCall` or a `TensorsResponse`, then the bytes of its tensors.
"""

import hashlib
import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

# The server clears the mark before it takes a buffer's pages back, so a slow client can tell that it copied zeros.
MARK = b"tensorpier local, version 1".ljust(64)
MAX_MESSAGE_BYTES = 1024 * 1024  # of a call, without its tensors
MAX_PACKET_BYTES = 16 * 1024

_HEAD = struct.Struct("<B?QQ")


class Kind(IntEnum):
    """What a packet asks for or reports."""

    RESERVE = 1
    ROOM = 2
    CALL = 3
    REPLY = 4
    FAILED = 5


class Packet(NamedTuple):
    """One message on the socket. It gives the sizes of what lies in the shared buffer."""

    kind: int
    last: bool = False  # the client is to hang up once it has read this reply
    message_bytes: int = 0
    tensor_bytes: int = 0
    failure: bytes = b""  # a `Failure` message

    @property
    def size(self) -> int:
        return self.message_bytes + self.tensor_bytes

    def encode(self) -> bytes:
        return _HEAD.pack(*self[:-1]) + self.failure

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) < _HEAD.size:
            raise ConnectionResetError("the connection was closed")
        kind, last, message_bytes, tensor_bytes = _HEAD.unpack_from(data)
        return cls(kind, last, message_bytes, tensor_bytes, data[_HEAD.size :])


def socket_address(name: str) -> str:
    """In the abstract namespace, which needs no writable folder and no cleaning up."""
    return f"\0tensorpier-{name}"


def host_id() -> str:
    """Equal for processes that see the same abstract sockets: one kernel, one network namespace. Empty off Linux."""
    try:
        boot, network = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/net").readlink()
    except OSError:
        return ""
    return hashlib.sha256(f"{boot}{network}".encode()).hexdigest()
