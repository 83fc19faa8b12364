"""tensorpier, with its tensor routes as a lean ASGI application on uvicorn's stock protocol.

It does not watch for a hang-up, which would take a second task for each request, and has no limits on connections.
"""

import functools

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from tensorpier_server.api.http.exchange import header_pairs
from tensorpier_server.api.http.server import HttpServer
from tensorpier_server.cli import main


async def application(handler, scope, receive, send):
    request = handler.open(handler.read_head(scope))

    async def respond():
        reply = await handler.respond(request)
        headers = [*header_pairs(reply.headers), (b"content-length", b"%d" % reply.size)]
        await send({"type": "http.response.start", "status": reply.code, "headers": headers})
        *first, last = [b"".join(reply.parts)] if reply.size < 64 * 1024 else reply.parts
        for part in first:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": last})
        request.scope.end()

    with request.scope:
        handler.admit(request)
        message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            request.feed(message.get("body", b""))
        request.finish()
        if not request.head.skips_asgi:
            await handler.app({**scope, "request": request}, receive, send)
            if request.refusal is not None:
                await send({"type": "http.response.start", "status": request.refusal.cause.http_code})
                await send({"type": "http.response.body"})
        else:
            await request.scope.run(respond())


@functools.cache
def _config(handler):
    options = {"ws": "none", "proxy_headers": False, "log_config": None, "access_log": False}
    return uvicorn.Config(functools.partial(application, handler), interface="asgi3", **options)


if __name__ == "__main__":
    HttpServer._protocol = lambda server: HttpToolsProtocol(_config(server._handler), ServerState(), {})
    main()
