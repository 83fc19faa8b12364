"""The certificates of both ports. A reload changes them for the connections that come after it."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import grpc

from tensorpier_server.common.memory_files import create_memory_file
from tensorpier_server.settings import Settings, SettingsError


class Pem(NamedTuple):
    """One reading of the certificate files. Every front end serves it, whatever becomes of the files."""

    chain: bytes
    key: bytes
    client_ca: bytes | None


class Certificates(NamedTuple):
    """A `Pem` in the form that HTTP and gRPC each need."""

    pem: Pem
    for_http: ssl.SSLContext
    for_grpc: Any

    @classmethod
    def of(cls, pem: Pem) -> Self:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # A resumed session would outlast the authority that a reload removed.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        try:
            with _as_file(pem.chain) as chain, _as_file(pem.key) as key:
                context.load_cert_chain(chain, key, password=b"")  # or OpenSSL would ask on the terminal
        except OSError as failure:
            raise SettingsError(
                f"tls_cert and tls_key must be a matching PEM pair, with no password: {failure}"
            ) from None
        if pem.client_ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                with _as_file(pem.client_ca) as client_ca:
                    context.load_verify_locations(client_ca)
            except OSError as failure:
                raise SettingsError(f"tls_client_ca must hold PEM certificates: {failure}") from None
        return cls(pem, context, grpc.ssl_server_certificate_configuration([(pem.key, pem.chain)], pem.client_ca))


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """The ssl module takes a key only by its path. This one is in memory."""
    with os.fdopen(create_memory_file("tensorpier-pem"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"


def read_certificates(settings: Settings) -> Certificates | None:
    chain, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if chain is None or key is None:
        return None
    try:
        pem = Pem(chain.read_bytes(), key.read_bytes(), client_ca.read_bytes() if client_ca else None)
    except OSError as failure:
        raise SettingsError(f"tls_cert, tls_key or tls_client_ca cannot be read: {failure}") from None
    return Certificates.of(pem)


class Tls:
    """Gives each new connection the `current` certificates, which a reload replaces."""

    def __init__(self, certificates: Certificates) -> None:
        self.current = self._known_to_grpc = certificates

    def http_context(self) -> ssl.SSLContext:
        def use_current(connection: Any, *_: object) -> None:
            connection.context = self.current.for_http

        self.current.for_http.sni_callback = use_current  # called for every handshake, with a name or without
        return self.current.for_http

    def grpc_credentials(self) -> grpc.ServerCredentials:
        def changed() -> Any:
            if self._known_to_grpc is self.current:
                return None
            self._known_to_grpc = self.current
            return self._known_to_grpc.for_grpc

        verify_clients = self.current.pem.client_ca is not None
        return grpc.dynamic_ssl_server_credentials(self.current.for_grpc, changed, verify_clients)
