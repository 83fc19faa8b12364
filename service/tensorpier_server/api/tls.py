"""The certificates of both front ends. A reload changes them for the connections that come after it."""

import ssl
from typing import Any, NamedTuple

import grpc

from tensorpier_server.settings import Settings, SettingsError


class Certificates(NamedTuple):
    """One reading of the certificate files, in the form that each front end needs."""

    for_http: ssl.SSLContext
    for_grpc: Any
    verify_clients: bool


def read_certificates(settings: Settings) -> Certificates | None:
    chain, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if chain is None or key is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A resumed session would outlast the authority that a reload removed.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    try:
        context.load_cert_chain(chain, key, password=b"")  # or OpenSSL would ask on the terminal
    except OSError as failure:
        raise SettingsError(f"tls_cert and tls_key must be a matching PEM pair, with no password: {failure}") from None
    if client_ca is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca)
        except OSError as failure:
            raise SettingsError(f"tls_client_ca must hold PEM certificates: {failure}") from None
    pairs = [(key.read_bytes(), chain.read_bytes())]
    for_grpc = grpc.ssl_server_certificate_configuration(pairs, client_ca.read_bytes() if client_ca else None)
    return Certificates(context, for_grpc, client_ca is not None)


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

        return grpc.dynamic_ssl_server_credentials(self.current.for_grpc, changed, self.current.verify_clients)
