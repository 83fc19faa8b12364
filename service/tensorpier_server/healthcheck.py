"""The image's health check. It reads the port as the server did: from its flags, its variables and its config file."""

import contextlib
import http.client
import os
import socket
import ssl
import sys
from pathlib import Path

from tensorpier_server.cli import parse_command_line
from tensorpier_server.settings import Settings, SettingsError, load_settings

_COMMAND = "tensorpier-server"
_SECONDS = 4
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _servers_flags() -> list[str]:
    """Those of the container's oldest process that runs the command."""
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with contextlib.suppress(OSError, ValueError):  # it has ended, or is something else
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")[:-1]
            return words[[Path(word).name for word in words].index(_COMMAND) + 1 :]
    raise SettingsError(f"no {_COMMAND} is running")


def why_unhealthy(settings: Settings) -> str:
    """Empty if the server is ready. One that requires a client certificate need only accept a connection."""
    address = _LOOPBACK_FOR.get(settings.host, settings.host), settings.http_port
    connection = http.client.HTTPConnection(*address, timeout=_SECONDS)
    if settings.tls_cert:
        # The certificate is for the name that clients use, and nothing secret is sent.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*address, timeout=_SECONDS, context=tls)
    try:
        if settings.tls_client_ca:
            socket.create_connection(address, _SECONDS).close()
            return ""
        with contextlib.closing(connection):
            connection.request("GET", "/v2/health/ready")
            reply = connection.getresponse()
            return "" if reply.status == 200 else f"HTTP {reply.status}: {reply.read().decode(errors='replace')}"
    except (OSError, http.client.HTTPException) as failure:
        return f"port {settings.http_port} does not answer: {failure}"


def main() -> None:
    try:
        _, flags, _ = parse_command_line(_servers_flags())
        sys.exit(why_unhealthy(load_settings(flags)) or 0)
    except SettingsError as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
