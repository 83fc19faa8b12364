"""The forward proxy, if any, that the environment names for a server."""

import base64
import contextlib
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from tensorpier._calls import Endpoint
from tensorpier.protocol.addresses import join_address


@dataclass(frozen=True)
class Proxy:
    """An HTTP forward proxy's address, and the headers that are meant for it alone."""

    host: str
    port: int
    headers: dict[str, str] = field(repr=False)  # they hold its password

    def __str__(self) -> str:
        return f"the proxy at {join_address(self.host, self.port)}"


def proxy_for(endpoint: Endpoint) -> Proxy | None:
    """Raises ValueError for a proxy that cannot be used. The text leaves out its URL, which may hold a password."""
    if endpoint.is_this_host:  # the proxy would take the address for its own
        return None
    from urllib.request import getproxies, proxy_bypass  # a slow import, which a local client is spared

    proxies, scheme = getproxies(), "http" if endpoint.tls is None else "https"
    chosen = scheme if scheme in proxies else "all"
    if chosen not in proxies or proxy_bypass(endpoint.address) or proxy_bypass(endpoint.host):
        return None
    if _is_in_a_range(endpoint.host, proxies.get("no", "")):
        return None
    url, variable = proxies[chosen].strip(), f"{chosen.upper()}_PROXY"
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port or 80
    except ValueError:
        host = None
    if not host:
        raise ValueError(f"{variable} must be of the form http://[USER:PASSWORD@]HOST[:PORT], percent-encoded")
    if parts.scheme != "http":
        raise ValueError(
            f"{variable} names a {parts.scheme}:// proxy, but only http:// proxies are supported; "
            f"name one, or add {endpoint.host} to NO_PROXY"
        )
    if parts.username is None:
        return Proxy(host, port, {})
    credentials = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
    return Proxy(host, port, {"proxy-authorization": f"Basic {credentials.decode()}"})


def _is_in_a_range(host: str, no_proxy: str) -> bool:
    """urllib leaves out entries such as 10.0.0.0/8, which curl, requests and gRPC honour."""
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
