"""The server's two ports. They are bound once, however many front ends serve them."""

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
        return cls(http, _bound("gRPC", http.getsockname()[0], settings.grpc_port))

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
        raise SettingsError(
            f"cannot listen for {protocol} on {host} port {port} ({protocol.lower()}_port): {failure.strerror}"
        ) from None
    return bound
