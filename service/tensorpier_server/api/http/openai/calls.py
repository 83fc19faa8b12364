"""Runs a route's request on a model of the route's task, and writes a reply that may be long."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from tensorpier.protocol.errors import InvalidRequestError, OdlaError, quoted
from tensorpier.protocol.parameters import ParameterValue
from tensorpier.protocol.text import Task
from tensorpier_server.api.http.exchange import JSON, SUCCESS, Reply, Request, gather
from tensorpier_server.api.http.openai.errors import bad_field
from tensorpier_server.api.http.tensor_codec import in_turns
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, ModelInfo, ModelRequest, Response
from tensorpier_server.tenants.request_context import RequestExtras


class ModelCall(NamedTuple):
    """A request for a model of one task.

    A model of another task refuses the tensors, so the task is looked up only after a refusal. To ask first would cost
    each request a round trip to the engine's process.
    """

    engine: Engine
    request: Request
    task: Task
    decoded: ModelRequest

    @classmethod
    def of(
        cls,
        engine: Engine,
        request: Request,
        task: Task,
        inputs: Inputs,
        outputs: Sequence[str],
        parameters: Mapping[str, ParameterValue] | None = None,
    ) -> Self:
        context = request.context
        if parameters:
            context.extras = RequestExtras("", dict(parameters))
        return cls(engine, request, task, ModelRequest(context.model, "", inputs, outputs))

    async def infer(self) -> Response:
        try:
            response = await self.engine.infer(self.decoded, self.request.context)
        except InvalidRequestError:
            await self._explain_refusal()
            raise
        self._require_task(response.model)
        return response

    async def stream(self) -> AsyncGenerator[Response, None]:
        with self.engine.stream(self.decoded, self.request.context) as responses:
            try:
                first = await anext(responses)
            except InvalidRequestError:
                await self._explain_refusal()
                raise
            self._require_task(first.model)
            yield first
            async for response in responses:
                yield response

    async def _explain_refusal(self) -> None:
        model = None
        with contextlib.suppress(OdlaError):  # the refusal itself says why the model cannot be described
            model = await self.engine.describe(self.request.context.caller.tenant, self.decoded.model, "")
        self._require_task(model)

    def _require_task(self, model: ModelInfo | None) -> None:
        if model is not None and model.task is not self.task:
            found = f"is for {model.task}" if model.task else "is not a Hugging Face model"
            path = self.request.head.path
            raise bad_field("model", f"model {quoted(model.name)} {found}, but {path} needs a model for {self.task}")


async def list_reply(request: Request, head: msgspec.Struct, items: Iterable[object]) -> Reply:
    """The JSON of `head`, whose last field is an empty list, with the items in that list.

    Beyond what there is room to gather, the items are made only as the client reads them.
    """

    def pieces() -> Iterator[bytes]:
        yield msgspec.json.encode(head)[: -len(b"]}")]
        for position, item in enumerate(items):
            yield b"," + msgspec.json.encode(item) if position else msgspec.json.encode(item)
        yield b"]}"

    parts, is_whole = await gather(rest := in_turns(pieces()), request.context.reservation)
    if is_whole:
        return Reply(200, JSON + SUCCESS, parts, sum(map(len, parts)))
    return Reply(200, JSON + SUCCESS, parts, None, rest)
