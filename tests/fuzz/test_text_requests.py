"""Bodies for `generate`, sampling fields and chats, from their bytes to a tiny decoder's first token."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.text import Task
from tensorpier_server.api.http import generate
from tensorpier_server.api.http.exchange import Head, Request
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.api.staging import on_heap
from tensorpier_server.engine.messages import ModelInfo
from tensorpier_server.engine.text.grammars import grammar_for
from tensorpier_server.engine.text.prompts import read_prompts
from tensorpier_server.engine.text.sampling import SamplingFields, read_fields, sampling_for
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.spec.backends import TRANSFORMERS
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.text import PAGE_TOKENS, SAMPLED, Piece, signature_of
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras
from tensorpier_server.tenants.tenant import NOBODY
from tests.fuzz.mutations import fuzz, mutate_value, mutated_json
from tests.support import decoders, text_models
from tests.support.http_codec import finish, in_pieces_of

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 9}, "b": {"enum": ["x", 1.5]}}}
FIELDS = [
    {"max_tokens": 4, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 3, "n": 2},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.5, "temperature": 1.0},
    {"logit_bias": {"7": -5.0}, "stop": ["a", "bc"], "logprobs": True, "top_logprobs": 2, "truncate": True},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
CHAT = [
    {"role": "system", "content": "Be brief.", "name": "pier"},
    {"role": "user", "content": [{"type": "text", "text": "Grüße 🌊"}], "tool_calls": []},
]
BODIES = [
    {"id": "a", "text_input": "Boats", "parameters": FIELDS[0], "return_finish_reason": True, "timeout": 10**7},
    {"text_input": ["Boats", "The pier"], "sampling_parameters": json.dumps(FIELDS[1]), "stream": False},
    {"messages": CHAT, "sampling_parameters": FIELDS[2], "priority": 1},
    {"input_ids": [5, 6, 7], "input_lengths": [1, 2], "exclude_input_in_output": True, **FIELDS[1]},
]
WORDS = sorted({*SamplingFields.__struct_fields__, *SCHEMA, "$ref", "#", "pattern", "developer"}.union(*BODIES, *CHAT))


@pytest.fixture(scope="module")
def first_token(tmp_path_factory):
    """A function of a request's inputs and parameters, with the model as its attribute."""
    loaded = decoders.load(text_models.decoder(tmp_path_factory.mktemp("decoder")))
    description = Description(signature_of(loaded.text), RowVerdict.INDEPENDENT, "", TRANSFORMERS, {}, text=loaded.text)
    model = TextModel("writer", "1", description, ModelConfig(), Counters(), 2**20)
    pages = decoders.int32(range(loaded.text.max_tokens // PAGE_TOKENS))

    def sample(given, parameters=None):
        inputs, context = model.job(given, ()).inputs, RequestContext(NOBODY, 0.0)
        context.extras = RequestExtras("", parameters or {})
        fields = read_fields(model, inputs, context)
        ids = read_prompts(model, inputs, fields)[0].tolist()
        assert 0 < len(ids) <= loaded.text.max_tokens - (fields.max_tokens or 1)
        sampling = sampling_for(model, fields, "" if fields.schema is None else grammar_for("", fields.schema), 0)
        [token] = decoders.run(loaded, [Piece(0, 0, ids, pages, sampling, decoders.int32(ids), len(ids))])[SAMPLED]
        assert 0 <= token < text_models.VOCABULARY or sampling.grammar

    sample.model = model
    return sample


def strings(**texts):
    return [(name, np.array([text], object)) for name, text in texts.items()]


@pytest.mark.parametrize("piece_bytes", [40, 4096])
def test_the_bodies_of_generate(first_token, piece_bytes):
    async def describe(*_):
        return ModelInfo("writer", "1", first_token.model.signature, {}, False, 2, True, Task.GENERATION)

    def check(body):
        engine = SimpleNamespace(max_request=2**28, describe=describe, is_traced=False)
        engine.allocate, engine.settings = lambda *size, to_keep: on_heap(*size), SimpleNamespace(access_log=False)
        request = Request(Head("POST", "/", {}), RequestScope(engine, "http", "/"), engine.max_request)
        request.body = body
        first_token(finish(generate._decode(engine, "writer", "", request, can_stream=True))[0].inputs)

    with in_pieces_of(piece_bytes):
        fuzz(lambda random: mutated_json(random, random.choice(BODIES), WORDS), check, inputs=150)


def test_sampling_fields_as_an_input(first_token):
    def check(fields):
        first_token(strings(text_input=b"Boats", sampling_parameters=fields))

    fuzz(lambda random: mutated_json(random, random.choice(FIELDS), WORDS), check, inputs=200)


def test_sampling_fields_as_parameters(first_token):
    def check(fields):
        if not isinstance(fields, dict):
            raise Cause.BAD_REQUEST.error("no front end passes this on")
        plain = {name: json.dumps(each) if isinstance(each, list | dict) else each for name, each in fields.items()}
        # What UTF-8 cannot hold does not get past a front end.
        first_token(
            strings(text_input=b"Boats"), json.loads(json.dumps(plain, ensure_ascii=False).encode(errors="ignore"))
        )

    fuzz(lambda random: mutate_value(random, random.choice(FIELDS), WORDS), check, inputs=150)


def test_messages(first_token):
    fuzz(lambda random: mutated_json(random, CHAT, WORDS), lambda chat: first_token(strings(messages=chat)), inputs=200)
