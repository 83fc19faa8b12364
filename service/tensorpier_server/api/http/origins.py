"""Keeps web pages from calling the server with the trust that their visitor has.

A page on another site shows itself by `Origin`. A page whose own name has been pointed at loopback (DNS rebinding)
sends none with a GET, and shows itself only by `Host`.
"""

import functools
import ipaddress
from urllib.parse import SplitResult, urlsplit

from tensorpier.protocol.errors import Cause, quoted

_LONGEST_HOST = 260  # a DNS name and a port
_LOCAL_NAMES = ("localhost", "localhost.localdomain")
# A browser sends at least one of these, and a page cannot remove Accept-Language.
_BROWSERS_HEADERS = (b"accept-language", b"origin", b"referer", b"sec-fetch-site")


def require_own_origin(headers: dict[bytes, bytes], on_loopback: bool) -> None:
    """A page may call only the server that served it, and a server on loopback only by a local name."""
    origin = headers[b"origin"].decode("latin-1")
    page = _split(origin).netloc.lower()
    is_own = page and page == headers.get(b"host", b"").decode("latin-1").lower()
    if not is_own or (on_loopback and (len(page) > _LONGEST_HOST or _reach_of(page) != "fixed")):
        raise Cause.NOT_PERMITTED.error(f"a web page from {quoted(origin)} may not call this server")


def require_local_host(headers: dict[bytes, bytes]) -> None:
    """Refuse a `Host` that a stranger could have pointed at this machine."""
    host = headers.get(b"host", b"").decode("latin-1")
    reach = _reach_of(host) if len(host) <= _LONGEST_HOST else "public"
    if reach == "public" or (reach == "private" and any(name in headers for name in _BROWSERS_HEADERS)):
        raise Cause.NOT_PERMITTED.error(
            f"the header Host is {quoted(host)}, but a server on loopback without keys answers only to local names, "
            "so that no web page can reach it by DNS rebinding; call it as localhost or 127.0.0.1, or give it a key"
        )


@functools.lru_cache(64)
def _reach_of(host: str) -> str:
    """Who decides where a name leads: nobody ("fixed"), the local network ("private"), or anyone ("public")."""
    name = _split(f"//{host}").hostname or host
    if not host or name.removesuffix(".") in _LOCAL_NAMES or name.removesuffix(".").endswith(".localhost"):
        return "fixed"
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "private" if "." not in name or name.endswith(".internal") else "public"
    return "fixed"


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        return urlsplit("")
