"""Responses whose bytes are made ahead, or once for many callers. They skip FastAPI's validation, which is costly."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Hashable, Mapping

from fastapi import Request, Response

from tensorpier_server.api.http.compression import accepts_gzip
from tensorpier_server.api.http.control.requests import tenant_of
from tensorpier_server.common.shared_calls import SharedCalls

JSON = "application/json"

_SMALLEST_GZIPPED_BYTES = 16 * 1024
_FASTEST = 1
_GZIP_WINDOW_BITS = 31


class Document:
    """A response's body, with its gzip form once a caller has accepted that."""

    def __init__(self, body: bytes, media_type: str = JSON, headers: Mapping[str, str] | None = None) -> None:
        self._body, self._media_type, self._headers = body, media_type, headers or {}
        self._gzipped: asyncio.Future[bytes] | None = None

    async def respond(self, request: Request) -> Response:
        body, headers = self._body, dict(self._headers)
        if len(body) >= _SMALLEST_GZIPPED_BYTES:
            headers["vary"] = "accept-encoding"
            if accepts_gzip(request.headers.get("accept-encoding", "").encode("latin-1")):
                body, headers["content-encoding"] = await self._gzip(), "gzip"
        return Response(body, headers=headers, media_type=self._media_type)

    def _gzip(self) -> Awaitable[bytes]:
        if self._gzipped is None:  # zlib releases the GIL
            loop = asyncio.get_running_loop()
            self._gzipped = loop.run_in_executor(None, zlib.compress, self._body, _FASTEST, _GZIP_WINDOW_BITS)
        return asyncio.shield(self._gzipped)


class SharedDocuments:
    """One route's documents, which are built anew when asked for. A tenant's concurrent requests share a build."""

    def __init__(self, media_type: str = JSON) -> None:
        self._media_type = media_type
        self._builds = SharedCalls[Document]()

    async def respond(self, request: Request, build: Callable[[], Awaitable[bytes]], *options: Hashable) -> Response:
        """`options` are what the document depends on, other than the tenant."""

        async def document() -> Document:
            return Document(await build(), self._media_type)

        return await (await self._builds.call((tenant_of(request), *options), document)).respond(request)


def json_response(body: bytes) -> Response:
    return Response(body, media_type=JSON)
