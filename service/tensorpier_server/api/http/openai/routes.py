"""Tells OpenAI's paths from the others, and answers them. Like the tensor routes, they bypass FastAPI."""

import re
from collections.abc import Awaitable, Callable

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.http.exchange import Reply, Request, WrongMethodError, json_reply
from tensorpier_server.api.http.openai import completions, encoders, transcriptions
from tensorpier_server.api.http.openai.calls import list_reply
from tensorpier_server.api.http.openai.documents import ModelCard, ModelList
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine

MODELS = "/v1/models"
POSTS: dict[str, Callable[[Engine, Request], Awaitable[Reply]]] = {
    "/v1/embeddings": encoders.embed,
    "/v1/rerank": encoders.rerank,
    "/v2/rerank": encoders.rerank,
    "/v1/chat/completions": completions.chat,
    "/v1/completions": completions.complete,
    "/v1/audio/transcriptions": transcriptions.transcribe,
}
# For a path as it was sent, since a model's name may hold `%2F`. It also takes the routes of OpenAI's that the server
# lacks, and a base URL without `/v1`, so that the client shows why there is no such route.
_PATH = re.compile(
    rb"(/v1)?/(models(/[^/]+)?/*|(embeddings|completions|chat|audio|responses|images|moderations|files|batches)(/.*)?)"
    rb"|(/v[12])?/rerank/*"
)


def is_openai_path(raw_path: bytes) -> bool:
    return _PATH.fullmatch(raw_path) is not None


class OpenAiRoutes:
    """Answers the requests whose path `is_openai_path`."""

    def __init__(self, engine: Engine, admin: Admin) -> None:
        self._engine, self._admin = engine, admin

    def respond(self, request: Request) -> Awaitable[Reply]:
        method, path = request.head.method, request.head.path
        if (post := POSTS.get(path)) is not None:
            if method != "POST":
                raise WrongMethodError(path, method, "POST")
            return post(self._engine, request)
        if path != MODELS and not path.startswith(f"{MODELS}/"):
            raise Cause.NOT_FOUND.error(
                f"there is no route {quoted(path)}; of OpenAI's kind, there are {', '.join([MODELS, *POSTS])}"
            )
        if method not in ("GET", "HEAD"):
            raise WrongMethodError(path, method, "GET")
        return self._models(request, path[len(MODELS) + 1 :])

    async def _models(self, request: Request, name: str) -> Reply:
        names, since = await self._admin.callable_models(request.context.caller.tenant, name)
        cards = (ModelCard(id=each, created=since) for each in names)
        return json_reply(next(cards)) if name else await list_reply(request, ModelList([]), cards)
