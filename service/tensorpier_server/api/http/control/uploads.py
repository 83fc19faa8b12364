"""Uploading a model in chunks."""

from fastapi import FastAPI, Request

from tensorpier.protocol.documents import UploadTicket
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.requests import Done, body_of, bytes_of, tenant_of
from tensorpier_server.engine.admin import Admin
from tensorpier_server.registry.upload_files import File

_LONGEST_NUMBER = 19


def add_upload_routes(app: FastAPI, admin: Admin) -> None:
    @app.post("/v1/uploads", tags=["uploads"])
    async def begin_upload(request: Request) -> UploadTicket:
        """The files' sizes count against the tenant's quota from here on."""
        body = await body_of(request, bodies.UploadRequest)
        return await admin.begin_upload(tenant_of(request), body.name, [File(f.path, f.size) for f in body.files])

    @app.put("/v1/uploads/{upload}/files/{position}/{offset}", tags=["uploads"])
    async def write_upload(upload: str, position: str, offset: str, request: Request) -> Done:
        """A chunk of the file at this position in the list. Chunks go in order; sending one again is harmless."""
        route = _number("position", position), _number("offset", offset)
        await admin.write_upload(tenant_of(request), upload, *route, bytes_of(request))
        return {}

    @app.post("/v1/uploads/{upload}/finish", tags=["uploads"])
    async def finish_upload(upload: str, request: Request) -> Done:
        """Returns once the model is usable."""
        await admin.finish_upload(tenant_of(request), upload)
        return {}

    @app.delete("/v1/uploads/{upload}", tags=["uploads"])
    async def cancel_upload(upload: str, request: Request) -> Done:
        await admin.cancel_upload(tenant_of(request), upload)
        return {}


def _number(name: str, text: str) -> int:
    if not text.isdecimal() or len(text) > _LONGEST_NUMBER:
        raise Cause.BAD_REQUEST.error(f"the {name} must be a number, but is {quoted(text)}")
    return int(text)
