"""The metrics, the overview, and the page that draws it. The page's files hold no data, so they need no key."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.overview import Overview
from tensorpier_server.api.http.control.documents import Document, SharedDocuments
from tensorpier_server.api.http.control.requests import tenant_of
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine

METRICS = "/metrics"

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
(_INLINE_SCRIPT,) = re.findall(rb"<script>(.*?)</script>", (_FOLDER / "index.html").read_bytes())
_POLICY = (
    f"script-src 'self' 'sha256-{base64.b64encode(hashlib.sha256(_INLINE_SCRIPT).digest()).decode()}'",
    *("default-src 'none'", "style-src 'self'", "img-src 'self'", "connect-src 'self'"),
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
_NEEDS_KEY = "/page/needs-key"
PAGE_PATHS = {*FILES, _NEEDS_KEY}


def add_monitoring_routes(app: FastAPI, engine: Engine, admin: Admin) -> None:
    overviews, scrapes = SharedDocuments(), SharedDocuments(_METRICS_TYPE)

    @app.get("/v1/overview", tags=["server"], response_model=Overview)
    async def live_view(request: Request) -> Response:
        """Shares over time, queues, latency, memory, models and recent faults, as far as the key may see them."""
        return await overviews.respond(request, lambda: admin.overview(tenant_of(request)))

    @app.get(METRICS, tags=["server"], response_class=PlainTextResponse)
    async def prometheus_metrics(request: Request) -> Response:
        """In Prometheus's text format. A key that is not an admin's gets only its own tenant's."""
        return await scrapes.respond(request, lambda: admin.metrics(tenant_of(request)))

    @app.get(_NEEDS_KEY, include_in_schema=False)
    async def needs_key() -> bool:
        """The page asks this first, as finding out by a call without a key would count as a refusal."""
        try:
            engine.identify(b"")
        except OdlaError:
            return True
        return False

    for path, file in FILES.items():
        document = Document(file.read_bytes(), _MEDIA_TYPES[file.suffix], _HEADERS)
        app.add_route(path, document.respond, include_in_schema=False)
