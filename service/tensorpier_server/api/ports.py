"""The server's two ports. They are bound once, however many front ends serve them."""

import errno
import socket
from typing import NamedTuple, Self

from tensorpier.protocol.addresses import join_address
from tensorpier_server.settings import Settings, SettingsError

_BACKLOG = 4096


class Ports(NamedTuple):
    """The socket on which every front end accepts HTTP, and the one that reserves gRPC's port.

    grpcio takes no socket, so each front end binds that port itself. The reservation does not listen, and so lets it.
    """

    http: socket.socket
    grpc: socket.socket

    @classmethod
    def bind(cls, settings: Settings) -> Self:
        http = _bound("HTTP", settings.host, settings.http_port)
        http.setblocking(False)
        http.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
        http.listen(_BACKLOG)
        # It takes the address that HTTP got, as a name could resolve differently in gRPC.
        grpc = _bound("gRPC", http.getsockname()[0], settings.grpc_port)
        _lock(grpc)
        return cls(http, grpc)

    def addresses(self) -> tuple[str, str]:
        http, grpc = (join_address(*each.getsockname()[:2]) for each in self)
        return http, grpc


def _bound(protocol: str, host: str, port: int) -> socket.socket:
    """It fails if anything listens there, even a server that would share its port."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ":" in host:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    try:
        bound.bind((host, port))
    except OSError as failure:
        raise _cannot_listen(protocol, host, port, failure) from None
    return bound


def _lock(grpc: socket.socket) -> None:
    """Keep other servers off the port until this process ends, or two that start together would share it.

    The lock is the name of an abstract Unix socket, which has the same scope as a port.
    """
    host, port = grpc.getsockname()[:2]
    try:
        with socket.socket(socket.AF_UNIX) as lock:
            lock.bind(f"\0tensorpier-grpc-{host}-{port}")
            lock.detach()
    except OSError as failure:
        if failure.errno == errno.EADDRINUSE:  # any other comes from a sandbox that forbids such sockets
            raise _cannot_listen("gRPC", host, port, failure) from None


def _cannot_listen(protocol: str, host: str, port: int, failure: OSError) -> SettingsError:
    return SettingsError(
        f"cannot listen for {protocol} on {host} port {port} ({protocol.lower()}_port): {failure.strerror}"
    )
