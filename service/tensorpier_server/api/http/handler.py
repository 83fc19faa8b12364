"""What every HTTP request passes through: admission, inflating, routing, and the status on its reply."""

import functools
from collections.abc import Awaitable

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.headers import CLIENT, REQUEST_ID, TIMEOUT, TRACEPARENT, TRACESTATE, decode_client
from tensorpier_server.api.http import (
    compression,
    control_routes,
    exchange,
    monitoring_routes,
    openapi,
    origins,
    tensor_codec,
)
from tensorpier_server.api.http.exchange import SUCCESS, Head, Reply, Request, WrongMethodError, header_pairs
from tensorpier_server.api.http.openai import errors as openai_errors
from tensorpier_server.api.http.openai.routes import OpenAiRoutes, is_openai_path
from tensorpier_server.api.http.tensor_routes import PUT, ROUTE, TensorRoutes
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.ipc.arena import SHARED_BYTES

_CLIENT = CLIENT.encode()
_TIMEOUT = TIMEOUT.encode()
_LONGEST_TIMEOUT_DIGITS = 15
_REQUEST_ID = REQUEST_ID.encode()
_TRACE_CONTEXT = TRACEPARENT, TRACESTATE


class HttpHandler:
    """Admits requests, and answers the tensor routes and OpenAI's. `app`, which is FastAPI, answers the rest."""

    def __init__(self, engine: Engine, admin: Admin, regions: Regions, passes: LocalPasses) -> None:
        self.engine = engine
        self._tensor_routes = TensorRoutes(engine, regions)
        self._openai_routes = OpenAiRoutes(engine, admin)
        self._on_loopback = engine.settings.on_loopback
        # With TLS, a browser checks the name against the certificate.
        self._can_be_rebound = self._on_loopback and engine.settings.tls_cert is None
        self.app = app = control_routes.create_app(engine, admin, regions, passes)
        self._templates = [(compile_path(path)[0], path) for path in openapi.add_documentation_routes(app)]
        app.add_middleware(lambda app: functools.partial(self._around_control_routes, app))

    def read_head(self, scope: Scope) -> Head:
        headers, path = dict(scope["headers"]), scope["path"].rstrip("/") or "/"
        client = decode_client(headers.get(_CLIENT, b"")) or (scope["client"] or ("",))[0]
        size = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)  # the parser bounds it, but not its zeros
        request_id = headers.get(_REQUEST_ID, b"").decode("latin-1")
        if _is_preflight(scope["method"], headers):
            return Head(scope["method"], path, headers, size, client, request_id, is_probe=True)
        is_openai = is_openai_path(scope["raw_path"])
        route = None if is_openai else ROUTE.fullmatch(path)
        head = Head(scope["method"], path, headers, size, client, request_id, route, is_openai)
        head.is_http_1_0 = scope["http_version"] != "1.1"
        if route is None:
            head.is_probe = path in control_routes.PROBE_PATHS
            return head
        head.model, head.op = route["model"] or "", route["op"] or ""
        if (
            size >= SHARED_BYTES
            and b"content-encoding" not in headers
            and not (route["tensor"] or path == route["create"] or (route["action"] or "").startswith("generate"))
        ):
            length = tensor_codec.json_length(headers.get(tensor_codec.JSON_LENGTH, b""), size)
            if length is not None and size - length >= SHARED_BYTES:
                head.json_bytes, head.stage = length, lambda size: self.engine.allocate(size, path == PUT).data
        return head

    def open(self, head: Head) -> Request:
        scope = RequestScope(self.engine, "http", head.path, head.request_id, head.is_probe)
        scope.context.model, scope.context.op = head.model, head.op
        if self.engine.is_traced:
            fields = {name: head.headers.get(name.encode(), b"").decode("latin-1") for name in _TRACE_CONTEXT}
            scope.join_trace(self._operation_of(head), fields)
        return Request(head, scope, self.engine.max_request)

    def admit(self, request: Request) -> None:
        """Called once the headers are in, so that a refused request's body is never held."""
        head, headers, context = request.head, request.head.headers, request.context
        try:
            if self._can_be_rebound and not self.engine.has_keys:
                origins.require_local_host(headers)
            if not (head.is_probe and self._is_open(head)):
                request.scope.admit(headers.get(b"authorization", b""), head.client, head.size, arrived=False)
            if b"origin" in headers and head.path not in monitoring_routes.FILES:
                origins.require_allowed(headers, self.engine.settings.allowed_origins, self._on_loopback)
            if _TIMEOUT in headers and (seconds := _seconds_in(headers[_TIMEOUT])):
                context.set_timeout(seconds, context.opened_at)
        except OdlaError as refusal:
            request.refuse(refusal)

    def respond(self, request: Request) -> Awaitable[Reply]:
        """The reply to a request whose route `skips_asgi`."""
        head = request.head
        routes = self._openai_routes if head.is_openai else self._tensor_routes
        if head.method != "POST" and not head.is_openai:
            raise WrongMethodError(head.path, head.method, "POST")
        if b"content-encoding" in head.headers:
            return self._respond_to_compressed(routes, request)
        return routes.respond(request)

    def common_headers(self, request: Request) -> bytes:
        """The lines that every reply has: the request's id and, with `allowed_origins`, those of CORS."""
        lines = b"%b: %b\r\n" % (_REQUEST_ID, request.context.id.encode())
        if allowed := self.engine.settings.allowed_origins:
            return lines + origins.cors_lines(request.head.headers, allowed)
        return lines

    async def _respond_to_compressed(self, routes: TensorRoutes | OpenAiRoutes, request: Request) -> Reply:
        await compression.inflate(request, self.engine.max_request)
        return await routes.respond(request)

    def _operation_of(self, head: Head) -> str:
        """The method and the route's template, as a span's name must not vary with what a client sends."""
        template = next((path for pattern, path in self._templates if pattern.match(head.path)), "")
        return f"{head.method or 'HTTP'} {template}".rstrip()

    def _is_open(self, head: Head) -> bool:
        if head.size or b"transfer-encoding" in head.headers:
            return False
        if _is_preflight(head.method, head.headers):  # a browser sends no key with it
            return True
        if head.path == monitoring_routes.METRICS:
            return self.engine.settings.open_metrics
        return head.path in control_routes.OPEN_PATHS

    async def _around_control_routes(self, routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """ASGI middleware. A failure becomes the request's refusal, which its connection sends."""
        request: Request = scope["request"]
        has_read = False

        async def receive_body() -> Message:
            nonlocal has_read
            if has_read:
                return await receive()
            has_read = True
            return {"type": "http.request", "body": request.body}

        async def send_with_status(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [*message["headers"], *header_pairs(SUCCESS + self.common_headers(request))]
                if any(name == b"content-length" for name, _ in message["headers"]):
                    request.scope.end()  # whoever has the id must find it in the log; a stream may yet fail
            await send(message)

        try:
            await compression.inflate(request, self.engine.max_request)
            method = "GET" if request.head.method == "HEAD" else request.head.method
            scope.update(method=method, path=request.head.path, context=request.context)
            if _is_preflight(method, request.head.headers):
                routes = origins.preflight_reply(request.head.headers)
            await routes(scope, receive_body, send_with_status)
        except Exception as failure:
            request.refuse(failure)


def error_reply(head: Head, error: OdlaError) -> Reply:
    return openai_errors.error_reply(error) if head.is_openai else exchange.error_reply(error)


def _is_preflight(method: str, headers: dict[bytes, bytes]) -> bool:
    return method == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers


def _seconds_in(timeout: bytes) -> float:
    if not timeout.isdigit() or len(timeout) > _LONGEST_TIMEOUT_DIGITS:
        raise Cause.BAD_REQUEST.error(
            f"the header {TIMEOUT} is {quoted(timeout.decode('latin-1'))}, but must be a whole number of "
            f"microseconds, of up to {_LONGEST_TIMEOUT_DIGITS} digits"
        )
    return int(timeout) / 1e6
