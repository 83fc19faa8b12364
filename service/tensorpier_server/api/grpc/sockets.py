"""The sockets of gRPC's connections, which the library keeps to itself but which are descriptors of this process.

The library may close one at any moment, and its number may then be reused. So each use is of a duplicate, whose inode
is checked first.
"""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from tensorpier_server.tenants.turns import next_turn

Peer: TypeAlias = tuple[str, int]

_DESCRIPTORS = "/proc/self/fd"
_DESCRIPTORS_IN_A_TURN = 128
# From Linux's struct tcp_info: the milliseconds since data last came, and the bytes received.
_TCP_INFO = struct.Struct("=52xI72xQ")


def peer_named(name: str) -> Peer:
    """The library names a peer ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    host, _, port = unquote(name.partition(":")[2]).rpartition(":")
    return _plain(host.strip("[]")), int(port) if port.isdecimal() else 0


def count_descriptors() -> int:
    """Linux gives the count as the folder's size since 6.2."""
    return os.stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS))  # noqa: PTH116, PTH208, as this is polled


class Traffic(NamedTuple):
    """What the kernel knows of a connection's incoming data."""

    quiet_seconds: float
    received_bytes: int


class LibrarySocket(NamedTuple):
    """The socket of one connection."""

    descriptor: int
    inode: int
    peer: Peer

    def traffic(self) -> Traffic | None:
        """None once it is closed."""
        with contextlib.suppress(OSError, struct.error), self._duplicate() as own:
            quiet, received = _TCP_INFO.unpack(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
            return Traffic(quiet / 1000, received)
        return None

    def shut_down(self) -> None:
        """The library sees the connection end, cancels its calls and closes its descriptor."""
        with contextlib.suppress(OSError), self._duplicate() as own:
            own.shutdown(socket.SHUT_RDWR)

    def _duplicate(self) -> contextlib.AbstractContextManager[socket.socket]:
        return _duplicate(self.descriptor, self.inode)


class SocketFinder:
    """Finds the connections to one TCP port among this process's descriptors."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._known: dict[int, LibrarySocket | None] = {}  # by inode, with None for other sockets

    async def find(self) -> list[LibrarySocket]:
        known: dict[int, LibrarySocket | None] = {}
        with os.scandir(_DESCRIPTORS) as entries:
            for count, entry in enumerate(entries, 1):
                with contextlib.suppress(OSError):  # it has been closed, or is not connected
                    status = os.fstat(descriptor := int(entry.name))
                    if stat.S_ISSOCK(status.st_mode):
                        inode = status.st_ino
                        known[inode] = self._known[inode] if inode in self._known else self._examine(descriptor, inode)
                if not count % _DESCRIPTORS_IN_A_TURN:
                    await next_turn()
        self._known = known
        return [found for found in known.values() if found is not None]

    def _examine(self, descriptor: int, inode: int) -> LibrarySocket | None:
        with _duplicate(descriptor, inode) as own:
            if own.family not in (socket.AF_INET, socket.AF_INET6) or own.getsockname()[1] != self._port:
                return None
            host, port, *_ = own.getpeername()
            return LibrarySocket(descriptor, inode, (_plain(host), port))


@contextlib.contextmanager
def _duplicate(descriptor: int, inode: int) -> Iterator[socket.socket]:
    # Also checked beforehand, since closing a duplicate of a file would drop this process's locks on it.
    if os.fstat(descriptor).st_ino != inode:
        raise ConnectionError
    duplicate = os.dup(descriptor)
    try:
        if os.fstat(duplicate).st_ino != inode:
            raise ConnectionError
        own = socket.socket(fileno=duplicate)
        try:
            yield own
        finally:
            own.detach()
    finally:
        os.close(duplicate)


def _plain(host: str) -> str:
    """An address without its IPv6 zone, and as IPv4 if it is that in IPv6 form."""
    host = host.partition("%")[0]
    return host.removeprefix("::ffff:") if "." in host else host
