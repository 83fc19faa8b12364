"""The page at /. Its files hold no data, so they need no key."""

from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'", "connect-src 'self'"),
    *("base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'"),
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _MEDIA_TYPES
}


def add_page_routes(app: FastAPI) -> None:
    for path, file in FILES.items():
        app.add_route(path, partial(_serve, file.read_bytes(), _MEDIA_TYPES[file.suffix]), include_in_schema=False)


async def _serve(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)
