"""What every HTTP request passes through: the checks of key and origin, inflating, routing, and reporting failures."""

import functools
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httptools
from starlette.types import Message

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.headers import CLIENT, REQUEST_ID
from tensorpier_server.api import rules
from tensorpier_server.api.http import compression, control_routes, monitoring_routes, openapi, tensor_routes
from tensorpier_server.api.http.exchange import SUCCESS, Reply, Request, WrongMethodError, error_reply, header
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.tracing import Trace
from tensorpier_server.engine.core import Core
from tensorpier_server.settings import is_loopback
from tensorpier_server.tenants.in_flight import ByteReservation

_CLIENT = CLIENT.encode()
_REQUEST_ID = REQUEST_ID.encode()


class Route(NamedTuple):
    """Where a URL leads. A connection keeps its last one, as most ask for the same again."""

    url: bytes
    path: str = ""
    tensor_route: re.Match[str] | None = None
    model: str = ""
    op: str = ""
    is_probe: bool = False


NOWHERE = Route(b"")


def route_of(url: bytes) -> Route:
    path = unquote(httptools.parse_url(url).path or b"").rstrip("/") or "/"
    if (route := tensor_routes.ROUTE.fullmatch(path)) is None:
        return Route(url, path, is_probe=path in control_routes.WATCHING_PATHS)
    return Route(url, path, route, route["model"] or "", route["op"] or "")


class HttpHandler:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.end = core.monitor.end
        self._control = control = control_routes.create_app(core)
        control.openapi = functools.cache(lambda: openapi.describe(control))  # type: ignore[method-assign]

    def begin(self, route: Route, headers: dict[bytes, bytes]) -> Trace:
        """Each request that is begun must be ended."""
        given_id = headers.get(_REQUEST_ID, b"").decode("latin-1")
        trace = Trace("http", route.path, given_id, route.is_probe)
        trace.model, trace.op = route.model, route.op
        return trace

    def id_line(self, trace: Trace, error: OdlaError | None) -> bytes:
        """The header with the request's id, if it has or needs one."""
        is_logged = self._core.monitor.access_log and not trace.is_probe
        return header(REQUEST_ID, trace.id) if error is not None or trace.known_id or is_logged else b""

    def admit(self, route: Route, headers: dict[bytes, bytes], peer: str, size: int) -> ByteReservation:
        """Called once the headers are in, so that a refused request's body is never held."""
        if route.is_probe and not size and b"transfer-encoding" not in headers and self._is_open(route.path):
            return rules.admit_anyone()
        client = headers.get(_CLIENT, b"").decode("latin-1") or peer
        return rules.admit(self._core, headers.get(b"authorization", b""), client, size, arrived=False)

    async def answer(self, request: Request, route: Route) -> Reply:
        try:
            if b"origin" in request.headers and request.path not in monitoring_routes.FILES:
                self._refuse_other_origins(request.headers)
            if b"content-encoding" in request.headers and request.body:
                request = await compression.inflate(request, self._core.settings.max_request)
            if route.tensor_route is None:
                return await self._ask_control_routes(request)
            if request.method != b"POST":
                raise WrongMethodError(request.path, request.method.decode(), "POST")
            return await tensor_routes.answer(self._core, route.tensor_route, request)
        except Exception as failure:
            return error_reply(to_client_error(failure))

    def _is_open(self, path: str) -> bool:
        return (
            self._core.settings.open_metrics if path == monitoring_routes.METRICS else path in control_routes.OPEN_PATHS
        )

    def _refuse_other_origins(self, headers: dict[bytes, bytes]) -> None:
        """A web page may call only the server that served it, and a loopback server only by a loopback name."""
        origin = headers[b"origin"].decode("latin-1")
        try:
            page = urlsplit(origin)
        except ValueError:
            page = urlsplit("")
        rebound = self._core.settings.on_loopback and not is_loopback(page.hostname or "")
        if rebound or page.netloc.lower() != headers.get(b"host", b"-").decode("latin-1").lower():
            raise Cause.NOT_PERMITTED.error(f"a web page from {quoted(origin)} may not call this server")

    async def _ask_control_routes(self, request: Request) -> Reply:
        """FastAPI's answer, through ASGI."""
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": request.body}

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": "GET" if request.method == b"HEAD" else request.method.decode(),
            "path": request.path,
            "query_string": b"",
            "headers": list(request.headers.items()),
            "caller": request.reservation.caller,
        }
        await self._control(scope, receive, send)
        start, *body = sent
        headers = b"".join(b"%b: %b\r\n" % pair for pair in start["headers"] if pair[0] != b"content-length")
        return Reply(start["status"], headers + SUCCESS, [message["body"] for message in body])
