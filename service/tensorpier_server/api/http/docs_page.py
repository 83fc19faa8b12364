"""The page `/docs`: Swagger UI, from the server's own files. Its links are relative, so it works under any prefix."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import RedirectResponse

from tensorpier_server.api.http.control.documents import Document

_PAGE, _SCRIPT, _STYLE = "/docs", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"
PATHS = _PAGE, _SCRIPT, _STYLE


def add_docs_page(app: FastAPI) -> None:
    html = get_swagger_ui_html(
        openapi_url="./openapi.json",
        title=f"{app.title} - Swagger UI",
        swagger_js_url=f".{_SCRIPT}",
        swagger_css_url=f".{_STYLE}",
        swagger_favicon_url="./page/icon.svg",
        swagger_ui_parameters={"tryItOutEnabled": True},
    )
    page = Document(bytes(html.body), "text/html")

    async def respond(request: Request) -> Response:
        if request.scope["raw_path"].endswith(b"/"):  # the links would lead into that folder
            return RedirectResponse(f"..{_PAGE}")
        return await page.respond(request)

    app.add_route(_PAGE, respond, include_in_schema=False)
    for path, media_type in (_SCRIPT, "text/javascript"), (_STYLE, "text/css"):
        content = files("fastapi_offline").joinpath("static", path.rpartition("/")[2]).read_bytes()
        app.add_route(path, Document(content, media_type).respond, include_in_schema=False)
