"""`/v1/chat/completions` and `/v1/completions`, whole and streamed."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Raw

from tensorpier.protocol import text
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.text import Task
from tensorpier_server.api.http.exchange import Reply, Request
from tensorpier_server.api.http.openai.calls import ModelCall, list_reply
from tensorpier_server.api.http.openai.choices import ChatChoices, Choices, TextChoices, rows_of
from tensorpier_server.api.http.openai.documents import CachedTokens, Completion, CompletionUsage, StreamOptions
from tensorpier_server.api.http.openai.errors import error_body
from tensorpier_server.api.http.openai.fields import Fields, read_fields, unknown
from tensorpier_server.api.http.openai.texts import text_inputs
from tensorpier_server.api.http.running_replies import EVENT, EVENT_STREAM, Item, running_reply
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, Response
from tensorpier_server.spec.tensors import string_array

# Each field that the server lacks, with the values that ask for nothing.
_LACKS: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "prediction": (),
    "reasoning_effort": ("none",),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_OUTPUTS = text.TEXT_OUTPUT, text.INDEX, text.FINISH_REASON, text.USAGE
_LIKELIEST = Annotated[int, Meta(ge=0)] | bool
_TRUE = Raw(b"true")
_DEFAULT_COMPLETION_TOKENS = Raw(b"16")  # OpenAI's
_DONE = EVENT % b"[DONE]"
_encode = msgspec.json.Encoder().encode


async def chat(engine: Engine, request: Request) -> Reply:
    _, fields = await read_fields(request)
    inputs = [(text.MESSAGES, string_array([bytes(fields.require_text("messages"))]))]
    if wants_logprobs := bool(fields.take("logprobs", bool)):
        fields.texts["logprobs"] = _TRUE
    return await _complete(engine, request, fields, inputs, wants_logprobs, ChatChoices())


async def complete(engine: Engine, request: Request) -> Reply:
    _, fields = await read_fields(request, bulk="prompt")
    inputs = await text_inputs("prompt", fields.require_text("prompt"), request.context, engine.max_request)
    if "top_logprobs" in fields.texts:
        raise unknown("top_logprobs")
    likeliest = fields.take("logprobs", _LIKELIEST)
    if wants_logprobs := likeliest is not None and likeliest is not False:
        fields.texts |= {"logprobs": _TRUE, "top_logprobs": Raw(b"%d" % likeliest)}
    if "max_tokens" not in fields.nulls and "max_completion_tokens" not in fields.texts:
        fields.texts.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    return await _complete(engine, request, fields, inputs, wants_logprobs, TextChoices())


async def _complete(
    engine: Engine, request: Request, fields: Fields, inputs: Inputs, wants_logprobs: bool, choices: Choices
) -> Reply:
    """The fields that are left are the engine's to check."""
    fields.refuse_unless_neutral(_LACKS)
    options = fields.take("stream_options", StreamOptions) or StreamOptions()
    if is_streamed := fields.take("stream", bool):
        fields.texts["stream"] = _TRUE
    inputs = [*inputs, (text.SAMPLING_PARAMETERS, string_array([_encode(fields.texts)]))]
    outputs = (*_OUTPUTS, text.LOGPROBS) if wants_logprobs else _OUTPUTS
    call = ModelCall.of(engine, request, Task.GENERATION, inputs, outputs)
    name = choices.chunk_object if is_streamed else choices.whole_object
    head = Completion(f"{choices.id_prefix}-{secrets.token_hex(12)}", name, int(time.time()), request.context.model)
    if is_streamed:
        return await running_reply(request, EVENT_STREAM, _events(call, head, choices, options), _failure_event)
    response = await call.infer()
    head.usage = _usage(response)
    return await list_reply(request, head, map(choices.whole, rows_of(response.outputs)))


async def _events(
    call: ModelCall, head: Completion, choices: Choices, options: StreamOptions
) -> AsyncGenerator[Item, None]:
    """The events of each response, as one item."""
    head.usage = None if options.include_usage else UNSET
    before, _, after = (EVENT % _encode(head)).rpartition(b"[]")  # only the choice differs between chunks
    before, after = before + b"[", b"]" + after
    async with aclosing(call.stream()) as responses:
        async for response in responses:
            parts: list[bytes] = []
            for row in rows_of(response.outputs):
                for choice in choices.chunks(row):
                    parts += before, _encode(choice), after
            if response.final:
                if options.include_usage:
                    head.usage = _usage(response)
                    parts.append(EVENT % _encode(head))
                parts.append(_DONE)
                call.request.scope.end()  # the client may hang up as soon as it has this
            if parts:
                yield parts


def _failure_event(error: OdlaError) -> Item:
    return [EVENT % _encode(error_body(error))]


def _usage(response: Response) -> CompletionUsage:
    prompt, generated, cached = response.outputs[text.USAGE].tolist()
    return CompletionUsage(prompt, generated, prompt + generated, CachedTokens(cached))
