"""Keeps web pages from calling the server with the trust that their visitor has, unless `allowed_origins` has them.

A page on another site shows itself by `Origin`. A page whose own name has been pointed at loopback (DNS rebinding)
sends none with a GET, and shows itself only by `Host`.
"""

import functools
import ipaddress
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from starlette.responses import Response

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.headers import (
    INFINI_STATUS,
    JSON_LENGTH,
    ODLA_STATUS,
    REQUEST_ID,
    RETRY_AFTER,
    RETRY_AFTER_MS,
    SHOULD_RETRY,
)

_LONGEST_HOST = 260  # a DNS name and a port
_LOCAL_NAMES = ("localhost", "localhost.localdomain")
# A browser sends at least one of these, and a page cannot remove Accept-Language.
_BROWSERS_HEADERS = (b"accept-language", b"origin", b"referer", b"sec-fetch-site")
_VARY = b"vary: origin\r\n"
_OWN_HEADERS = ODLA_STATUS, INFINI_STATUS, REQUEST_ID, JSON_LENGTH, RETRY_AFTER, RETRY_AFTER_MS, SHOULD_RETRY
_EXPOSED = f"access-control-expose-headers: {', '.join(_OWN_HEADERS)}\r\n".encode()
_PREFLIGHT = {
    "access-control-allow-methods": "GET, POST, PUT, DELETE",
    "access-control-allow-private-network": "true",
    "access-control-max-age": "600",
}


def require_allowed(headers: dict[bytes, bytes], allowed: Sequence[str], on_loopback: bool) -> None:
    origin = headers[b"origin"].decode("latin-1")
    if not (origin in allowed or "*" in allowed or _is_own(origin, headers, on_loopback)):
        raise Cause.NOT_PERMITTED.error(f"a web page from {quoted(origin)} may not call this server (allowed_origins)")


def cors_lines(headers: dict[bytes, bytes], allowed: Sequence[str]) -> bytes:
    """The headers that let a browser show a reply to the page, if that is of an allowed origin."""
    origin = b"*" if "*" in allowed else headers.get(b"origin", b"")
    if origin.decode("latin-1") not in allowed:
        return _VARY
    return b"access-control-allow-origin: %b\r\n%b%b" % (origin, _EXPOSED, _VARY)


def preflight_reply(headers: dict[bytes, bytes]) -> Response:
    """An allowed page may send any header, as OpenAI's client and OpenTelemetry add their own."""
    asked = headers.get(b"access-control-request-headers", b"").decode("latin-1").strip()
    return Response(headers=_PREFLIGHT | {"access-control-allow-headers": asked})


def _is_own(origin: str, headers: dict[bytes, bytes], on_loopback: bool) -> bool:
    """Whether this server served the page. On loopback, the page's name must be one that cannot have been rebound."""
    page = _split(origin).netloc.lower()
    is_local = 0 < len(page) <= _LONGEST_HOST and _reach_of(page) == "fixed"
    if headers.get(b"sec-fetch-site") == b"same-origin" and (is_local or origin.startswith("https://")):
        return True  # the browser's own word, which holds where a gateway has changed `Host`
    return bool(page) and page == headers.get(b"host", b"").decode("latin-1").lower() and (is_local or not on_loopback)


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
