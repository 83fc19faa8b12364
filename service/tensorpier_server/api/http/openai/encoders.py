"""`/v1/embeddings` and `/v1/rerank`."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from tensorpier.protocol import text
from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import Task
from tensorpier_server.api.decoding import STRING_BYTES, reserve_decoded
from tensorpier_server.api.http.exchange import Reply, Request, json_reply
from tensorpier_server.api.http.openai.calls import ModelCall, list_reply
from tensorpier_server.api.http.openai.documents import (
    Embedding,
    EmbeddingList,
    PromptUsage,
    Ranking,
    RerankResult,
    TextDocument,
)
from tensorpier_server.api.http.openai.fields import read_fields
from tensorpier_server.api.http.openai.texts import text_inputs
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Response
from tensorpier_server.spec.tensors import string_array
from tensorpier_server.tenants.pacing import collect

_VALUES_AT_ONCE = 4096
_FORMAT = Literal["float", "base64"]
_EMBEDDING_PARAMETERS = {"dimensions": int, "prompt_name": str, "truncate": bool}
_DOCUMENTS = Annotated[list[str | TextDocument], Meta(min_length=1)]
_TOP_N = Annotated[int, Meta(ge=1)]
_RERANK_LACKS: dict[str, tuple[object, ...]] = {
    "rank_fields": (["text"], []),
    "max_chunks_per_doc": (1,),
    "max_tokens_per_doc": (),
}


async def embed(engine: Engine, request: Request) -> Reply:
    model, fields = await read_fields(request, bulk="input")
    given, is_base64 = fields.require_text("input"), fields.take("encoding_format", _FORMAT) == "base64"
    parameters = fields.take_parameters(_EMBEDDING_PARAMETERS)
    fields.refuse_the_rest()
    inputs = await text_inputs("input", given, request.context, engine.max_request)
    del given
    request.release_long_body()
    outputs = text.EMBEDDING, text.USAGE
    response = await ModelCall.of(engine, request, Task.EMBEDDING, inputs, outputs, parameters).infer()
    values = np.ascontiguousarray(response.outputs[text.EMBEDDING], "<f4")
    rows = _embeddings(values, is_base64)
    if values.size <= _VALUES_AT_ONCE:
        return json_reply(EmbeddingList(model, _usage(response), list(rows)))
    return await list_reply(request, EmbeddingList(model, _usage(response), []), rows)


async def rerank(engine: Engine, request: Request) -> Reply:
    model, fields = await read_fields(request)
    query, given = fields.require("query", str), fields.require("documents", _DOCUMENTS)
    top_n, with_documents = fields.take("top_n", _TOP_N), fields.take("return_documents", bool)
    parameters = fields.take_parameters({"truncate": bool})
    fields.refuse_unless_neutral(_RERANK_LACKS)
    fields.refuse_the_rest()
    reserve_decoded(request.context, len(given) * STRING_BYTES, engine.max_request)
    documents = string_array(await collect((each if isinstance(each, str) else each.text).encode() for each in given))
    del given
    inputs = [(text.QUERY, string_array([query.encode()])), (text.DOCUMENTS, documents)]
    response = await ModelCall.of(engine, request, Task.RERANK, inputs, (text.SCORES, text.USAGE), parameters).infer()
    scores = response.outputs[text.SCORES]
    results = (
        RerankResult(index, scores.item(index), TextDocument(documents[index].decode()) if with_documents else None)
        for index in np.argsort(-scores, kind="stable")[:top_n].tolist()
    )
    return await list_reply(request, Ranking(request.context.id, model, _usage(response), []), results)


def _embeddings(values: Array, is_base64: bool) -> Iterator[Embedding]:
    for index in range(len(values)):  # msgspec writes a buffer in base64
        yield Embedding(index, values[index].data if is_base64 else values[index].tolist())


def _usage(response: Response) -> PromptUsage:
    tokens = response.outputs[text.USAGE].item(0)
    return PromptUsage(tokens, tokens)
