"""What every HTTP request passes through: the checks of key and origin, inflating, routing, and reporting failures."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httptools
from starlette.types import Message

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.headers import CLIENT, REQUEST_ID, TIMEOUT
from tensorpier_server.api.http import compression, control_routes, monitoring_routes, openapi, tensor_routes
from tensorpier_server.api.http.exchange import SUCCESS, Reply, Request, WrongMethodError, error_reply, header
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.settings import is_loopback
from tensorpier_server.tenants.request_context import RequestContext

_CLIENT = CLIENT.encode()
_TIMEOUT = TIMEOUT.encode()
_LONGEST_TIMEOUT_DIGITS = 15
_REQUEST_ID = REQUEST_ID.encode()


class Route(NamedTuple):
    """Where a URL leads. A connection keeps its last one, as most ask for the same again."""

    url: bytes
    path: str = ""
    tensor_route: re.Match[str] | None = None
    model: str = ""
    op: str = ""
    is_probe: bool = False
    has_inputs: bool = False  # its body carries tensors for a worker or for a put


NOWHERE = Route(b"")


def route_of(url: bytes) -> Route:
    path = unquote(httptools.parse_url(url).path or b"").rstrip("/") or "/"
    if (route := tensor_routes.ROUTE.fullmatch(path)) is None:
        return Route(url, path, is_probe=path in control_routes.PROBE_PATHS)
    has_inputs = bool(route["model"] or route["op"] or route["computation"]) or path == tensor_routes.PUT
    return Route(url, path, route, route["model"] or "", route["op"] or "", has_inputs=has_inputs)


class HttpHandler:
    """Admits requests and routes them: those with tensors to `TensorRoutes`, and the rest to FastAPI."""

    def __init__(self, engine: Engine, admin: Admin, regions: Regions, passes: LocalPasses) -> None:
        self._engine = engine
        self._tensor_routes = tensor_routes.TensorRoutes(engine, regions)
        self._control = control = control_routes.create_app(engine, admin, regions, passes)
        openapi.add_documentation_routes(control)

    def open_scope(self, route: Route, headers: dict[bytes, bytes]) -> RequestScope:
        given_id = headers.get(_REQUEST_ID, b"").decode("latin-1")
        scope = RequestScope(self._engine, "http", route.path, given_id, route.is_probe)
        scope.context.model, scope.context.op = route.model, route.op
        return scope

    def id_line(self, context: RequestContext, error: OdlaError | None) -> bytes:
        """The header with the request's id, if it has or needs one."""
        is_logged = self._engine.settings.access_log and not context.is_probe
        return header(REQUEST_ID, context.id) if error is not None or context.known_id or is_logged else b""

    def admit(self, scope: RequestScope, route: Route, headers: dict[bytes, bytes], peer: str, size: int) -> None:
        """Called once the headers are in, so that a refused request's body is never held."""
        if route.is_probe and not size and b"transfer-encoding" not in headers and self._is_open(route.path):
            return
        client = headers.get(_CLIENT, b"").decode("latin-1") or peer
        scope.admit(headers.get(b"authorization", b""), client, size, arrived=False)
        if (timeout := headers.get(_TIMEOUT)) is not None:
            if not timeout.isdigit() or len(timeout) > _LONGEST_TIMEOUT_DIGITS:
                raise Cause.BAD_REQUEST.error(
                    f"the header {TIMEOUT} is {quoted(timeout.decode('latin-1'))}, but must be a whole number of "
                    f"microseconds, of up to {_LONGEST_TIMEOUT_DIGITS} digits"
                )
            if microseconds := int(timeout):
                scope.context.set_timeout(microseconds / 1e6, scope.context.opened_at)

    def stage(self, route: Route, size: int) -> memoryview:
        """Shared memory for the binary part of a request's body."""
        return self._engine.allocate(size, route.path == tensor_routes.PUT).data

    async def respond(self, request: Request, route: Route) -> Reply:
        try:
            if b"origin" in request.headers and request.path not in monitoring_routes.FILES:
                self._refuse_other_origins(request.headers)
            if b"content-encoding" in request.headers and request.body:
                request = await compression.inflate(request, self._engine.settings.max_request)
            if route.tensor_route is None:
                return await self._ask_control_routes(request)
            if request.method != b"POST":
                raise WrongMethodError(request.path, request.method.decode(), "POST")
            return await self._tensor_routes.respond(route.tensor_route, request)
        except Exception as failure:
            return error_reply(to_client_error(failure))

    def _is_open(self, path: str) -> bool:
        return (
            self._engine.settings.open_metrics
            if path == monitoring_routes.METRICS
            else path in control_routes.OPEN_PATHS
        )

    def _refuse_other_origins(self, headers: dict[bytes, bytes]) -> None:
        """A web page may call only the server that served it, and a loopback server only by a loopback name."""
        origin = headers[b"origin"].decode("latin-1")
        try:
            page = urlsplit(origin)
        except ValueError:
            page = urlsplit("")
        rebound = self._engine.settings.on_loopback and not is_loopback(page.hostname or "")
        if rebound or page.netloc.lower() != headers.get(b"host", b"-").decode("latin-1").lower():
            raise Cause.NOT_PERMITTED.error(f"a web page from {quoted(origin)} may not call this server")

    async def _ask_control_routes(self, request: Request) -> Reply:
        """Run the request through FastAPI, as an ASGI server would."""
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
            "context": request.context,
        }
        await self._control(scope, receive, send)
        start, *body = sent
        headers = b"".join(b"%b: %b\r\n" % pair for pair in start["headers"] if pair[0] != b"content-length")
        return Reply(start["status"], headers + SUCCESS, [message["body"] for message in body])
