"""From a URL to the dialect and transport that speak to it. Each library is imported only when it is used."""

import getpass
import os
import socket
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from tensorpier._calls import AsyncTransport, Dialect, Endpoint, Transport
from tensorpier._tls import File, tls_for
from tensorpier.protocol import headers

DEFAULT_URL = "grpc://localhost:8001"
DEFAULT_TIMEOUT = 60.0
_DEFAULT_PORTS = {"grpc": 8001, "grpcs": 443, "http": 80, "https": 443}


class Wire(NamedTuple):
    """The dialect for a URL, and the makers of its blocking and asyncio transports."""

    dialect: Dialect
    transport: Callable[[], Transport]
    async_transport: Callable[[], AsyncTransport]


def wire_for(url: str, key: str | None, name: str | None, ca_file: File, cert_file: File, key_file: File) -> Wire:
    parts = urlsplit(url.strip())
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError(f"{url!r} must start with grpc://, grpcs://, http:// or https://, and name a host")
    if key is not None and not (key.isascii() and key.strip().isprintable()):
        raise ValueError("the key must be printable ASCII")
    sent = {headers.CLIENT: headers.encode_client(name or _user_at_host())}
    if key:
        sent["authorization"] = f"Bearer {key.strip()}"
    port = parts.port or _DEFAULT_PORTS[parts.scheme]
    tls = tls_for(parts.scheme, ca_file, cert_file, key_file)
    endpoint = Endpoint(parts.hostname, port, quote(parts.path.rstrip("/"), safe="/%"), tls, sent)

    if parts.scheme.startswith("grpc"):
        from tensorpier._grpc.dialect import GrpcDialect
        from tensorpier._grpc.transports import AsyncGrpcTransport, GrpcTransport

        return Wire(GrpcDialect(), lambda: GrpcTransport(endpoint), lambda: AsyncGrpcTransport(endpoint))

    from tensorpier._http.dialect import HttpDialect
    from tensorpier._http.messages import Link
    from tensorpier._http.transports import AsyncHttpTransport, HttpTransport

    link = Link(endpoint)
    return Wire(HttpDialect(), lambda: HttpTransport(link), lambda: AsyncHttpTransport(link))


def _user_at_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # containers often run as a user without a name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
