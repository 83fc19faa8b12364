"""The ASGI application that every HTTP request passes through: it reads the body, routes, and reports failures."""

import asyncio
import functools
from urllib.parse import urlsplit

from starlette.types import Message, Receive, Scope, Send

from tensorpier.protocol import headers as header_names
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api import rules
from tensorpier_server.api.http import compression, control_routes, openapi, tensor_routes
from tensorpier_server.api.http.connection import STATE_KEY, Connection
from tensorpier_server.api.http.exchange import SUCCESS, Reply, Request, error_reply
from tensorpier_server.core import Core
from tensorpier_server.diagnostics import explain
from tensorpier_server.settings import is_loopback

_CLIENT = header_names.CLIENT.encode()


class Gate:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._limit = core.settings.max_request
        self._control = control = control_routes.create_app(core)
        control.openapi = functools.cache(lambda: openapi.describe(control))  # type: ignore[method-assign]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"][STATE_KEY]
        try:
            request = await self._read(scope, receive)
            route = tensor_routes.ROUTE.fullmatch(scope["path"])
            if route is None:
                reply = await self._ask_control_routes(scope, receive, request)
            elif scope["method"] != "POST":
                raise Cause.BAD_METHOD.error(f"{quoted(scope['path'])} takes POST, not {scope['method']}")
            else:
                connection.cancel_on_hang_up()
                reply = await tensor_routes.answer(self._core, route, request)
        except asyncio.CancelledError:
            reply = error_reply(Cause.UNAVAILABLE.error("the request was cancelled"))
        except Exception as failure:
            reply = error_reply(explain(failure))
        connection.serving = None

        code, headers, parts = reply
        size = sum(map(len, parts))
        headers.append((b"content-length", b"%d" % size))
        await send({"type": "http.response.start", "status": code, "headers": headers})
        if size > rules.LOOP_BYTES:  # too large to be worth joining
            for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            parts = []
        await send({"type": "http.response.body", "body": b"".join(parts)})

    async def _read(self, scope: Scope, receive: Receive) -> Request:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if b"origin" in headers:
            self._refuse_other_origins(headers)
        stated = int(headers.get(b"content-length", 0))
        if stated > self._limit:
            raise rules.request_too_large(str(stated), self._limit)
        chunks = []
        size = 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            chunks.append(message["body"])
            size += len(message["body"])
            if size > self._limit:
                raise rules.request_too_large(f"at least {size}", self._limit)
            if not message["more_body"]:
                break
        body = b"".join(chunks)
        if b"content-encoding" in headers:
            body = await asyncio.to_thread(compression.inflate, body, headers[b"content-encoding"], self._limit)
        peer = scope["client"][0] if scope["client"] else ""
        return Request(headers, body, rules.caller(headers.get(_CLIENT, b"").decode("latin-1"), peer))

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

    async def _ask_control_routes(self, scope: Scope, receive: Receive, request: Request) -> Reply:
        """FastAPI's answer, collected so that a failure can replace it."""
        messages: list[Message] = []

        async def collect(message: Message) -> None:
            messages.append(message)

        path = scope["path"].rstrip("/") or "/"
        await self._control({**scope, "path": path, control_routes.BODY_KEY: request.body}, receive, collect)
        start, *body = messages
        headers = [header for header in start["headers"] if header[0] != b"content-length"]
        return Reply(start["status"], [*headers, SUCCESS], [message["body"] for message in body])
