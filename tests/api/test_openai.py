"""OpenAI's and Cohere's own clients, and LangChain, against tiny models."""

import asyncio
import json
import re
import socket
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.support.metrics import Growth
from tests.support.server import Server, wait_until
from tests.support.text_server import CHAT, GREEDY, LONGEST, PROMPT, TEXTS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # of OpenAI's plain completions

ENDLESS = {"model": "chat", "max_tokens": LONGEST, "extra_body": {"ignore_eos": True}}


class Verdict(pydantic.BaseModel):
    way: Literal["left", "right"]
    sure: bool


@pytest.fixture(scope="module")
def openai():
    return pytest.importorskip("openai")


@pytest.fixture(scope="module")
def client(text_server):
    with text_server.openai() as stock:
        yield stock


@pytest.fixture(scope="module")
def tokenizer(text_server):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(text_server.models / "chat")


@pytest.fixture(scope="module")
def greedy(text_server, tokenizer):
    """What transformers itself generates for a chat or a prompt."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(text_server.models / "chat")

    def generate(given):
        if not isinstance(given, str):
            given = tokenizer.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(given, return_tensors="pt")
        made = model.generate(**ids, max_new_tokens=GREEDY["max_tokens"], do_sample=False)
        return tokenizer.decode(made[0, ids.input_ids.shape[1] :], skip_special_tokens=True)

    return generate


@pytest.fixture(scope="module")
def embedder(text_server):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(str(text_server.models / "embedder"))


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


def test_a_tenant_sees_and_calls_only_its_models(text_server, client, openai):
    assert [model.id for model in client.models.list()] == ["chat", "embedder", "ranker", "scale"]
    assert client.models.retrieve("chat").object == "model"
    with pytest.raises(openai.NotFoundError, match="a/b"):
        client.models.retrieve("a/b")
    searcher = text_server.openai(tenant="searcher")
    assert [model.id for model in searcher.models.list()] == ["embedder", "ranker"]
    for call in lambda: searcher.models.retrieve("chat"), lambda: searcher.completions.create(model="chat", prompt="a"):
        with pytest.raises(openai.PermissionDeniedError, match="may not use model 'chat'"):
            call()
    with pytest.raises(openai.AuthenticationError) as raised:
        text_server.openai(tenant="nobody").models.list()
    assert (raised.value.code, raised.value.type) == ("ODLA_FAILURE", "authentication_error")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_equal_sentence_transformers(text_server, client, embedder, options):
    growth = Growth(text_server)
    many = [f"{count} {text}" for count in range(1000) for text in TEXTS]  # too long to parse or encode in one step
    for texts in TEXTS[0], TEXTS, many:
        reply = client.embeddings.create(model="embedder", input=texts, user="someone", **options)
        np.testing.assert_allclose(vectors(reply), np.atleast_2d(embedder.encode(texts, batch_size=1000)), atol=1e-5)
    ids = embedder.tokenizer(TEXTS).input_ids
    reply = client.embeddings.create(model="embedder", input=ids, **options)
    np.testing.assert_allclose(vectors(reply), embedder.encode(TEXTS), atol=1e-5)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    lone = client.embeddings.create(model="embedder", input=ids[0], **options)
    np.testing.assert_allclose(vectors(lone), vectors(reply)[:1], atol=1e-5)
    assert growth(target="embedder", tenant="ada", status="ODLA_SUCCESS") == 5
    wait_until(lambda: re.search(r"'/v1/embeddings' from .*ada.*: ODLA_SUCCESS", text_server.log()))


def test_embedding_options_reach_the_model(client, embedder, openai):
    reply = client.embeddings.create(model="embedder", input=TEXTS, dimensions=8, extra_body={"prompt_name": "query"})
    due = embedder.encode(TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(reply), due, atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="128"):
        client.embeddings.create(model="embedder", input="Boats " * 200)
    cut = client.embeddings.create(model="embedder", input="Boats " * 200, extra_body={"truncate": True})
    assert cut.usage.prompt_tokens == 128


def test_cohere_reranks_as_sentence_transformers_does(text_server):
    import cohere
    import sentence_transformers

    due = sentence_transformers.CrossEncoder(str(text_server.models / "ranker")).predict([(PROMPT, t) for t in TEXTS])
    order, options = list(np.argsort(-due)), {"api_key": text_server.key, "base_url": text_server.url("http")}
    results = cohere.ClientV2(**options).rerank(model="ranker", query=PROMPT, documents=TEXTS).results
    assert [each.index for each in results] == order
    np.testing.assert_allclose([each.relevance_score for each in results], due[order], atol=1e-5)
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    best = cohere.Client(**options).rerank(
        model="ranker", query=PROMPT, documents=documents, top_n=2, return_documents=True
    )
    assert [each.document.text for each in best.results] == [TEXTS[index] for index in order[:2]]


def test_a_model_of_another_task_is_refused_naming_both(client, openai):
    with pytest.raises(openai.BadRequestError, match=r"'chat' is for text-generation, .* model for embedding"):
        client.embeddings.create(model="chat", input="a")
    with pytest.raises(openai.BadRequestError, match=r"'embedder' is for embedding, .* model for text-generation"):
        client.completions.create(model="embedder", prompt="a", stream=True)


def test_a_chat_is_the_same_whole_and_streamed(client, greedy):
    whole = client.chat.completions.create(model="chat", messages=CHAT, **GREEDY)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", greedy(CHAT), "length")
    assert (whole.object, whole.model, whole.usage.completion_tokens) == ("chat.completion", "chat", 12)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 12
    first, *texts, reason, usage = chunks = list(
        client.chat.completions.create(
            model="chat", messages=CHAT, stream=True, stream_options={"include_usage": True}, **GREEDY
        )
    )
    assert len({(chunk.id, chunk.object, chunk.created) for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in texts) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in (first, *texts, reason)] == [None] * (len(texts) + 1) + [
        "length"
    ]
    assert (usage.choices, usage.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_several_choices_with_logprobs(client):
    asked = {"model": "chat", "messages": CHAT, "n": 3, "seed": 7, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in whole.choices}) == 3
    with client.chat.completions.stream(**asked) as stream:
        joined = stream.until_done().current_completion_snapshot
    for ours, streamed in zip(whole.choices, joined.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (streamed.message.content, streamed.finish_reason)
        assert [each.bytes for each in ours.logprobs.content] == [each.bytes for each in streamed.logprobs.content]
        assert {len(each.top_logprobs) for each in ours.logprobs.content} == {2}


def test_completions_of_texts_and_ids(client, greedy, tokenizer):
    for prompts in TEXTS, tokenizer(TEXTS).input_ids:
        reply = client.completions.create(model="chat", prompt=prompts, n=2, **GREEDY)
        assert [choice.text for choice in reply.choices] == [greedy(text) for text in TEXTS for _ in range(2)]
    endless = {"model": "chat", "prompt": PROMPT, "extra_body": {"ignore_eos": True}}
    assert client.completions.create(**endless).usage.completion_tokens == 16


def test_a_completions_logprobs_have_their_own_shape(client, tokenizer):
    (word,) = tokenizer(" the").input_ids
    asked = {"model": "chat", "prompt": PROMPT, "logit_bias": {word: 100}, "max_tokens": 3, "logprobs": 1}
    (choice,) = client.completions.create(**asked).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (" the" * 3, [" the"] * 3, [0, 4, 8])
    assert [likely[" the"] for likely in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
    pieces = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == [0, 4, 8]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_parse_gives_a_pydantic_model(client):
    reply = client.chat.completions.parse(model="chat", messages=CHAT, response_format=Verdict, seed=1, max_tokens=500)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_the_async_client_streams_many_chats_at_once(text_server, openai, greedy):
    chats = [[{"role": "user", "content": text}] for text in TEXTS * 3]

    async def answer(client, chat):
        stream = await client.chat.completions.create(model="chat", messages=chat, stream=True, **GREEDY)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def answers():
        async with text_server.openai(openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(answer(client, chat) for chat in chats))

    assert asyncio.run(answers()) == list(map(greedy, chats))


def test_an_early_failure_is_an_http_error_and_a_late_one_an_event(text_server, client, openai):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(model="chat", messages=CHAT, stream=True, temperature=-1)
    with pytest.raises(openai.BadRequestError, match="top_a"):
        client.chat.completions.create(model="chat", messages=CHAT, extra_body={"top_a": 1})
    in_time = {"messages": CHAT, "extra_headers": {"tensorpier-timeout": "1500000"}, **ENDLESS}
    stream = client.chat.completions.create(stream=True, **in_time)
    with pytest.raises(openai.APIError, match="timeout") as raised:
        list(stream)
    assert raised.value.code == "ODLA_TIMEOUT"
    growth = Growth(text_server)
    with pytest.raises(openai.InternalServerError, match="timeout"):
        client.chat.completions.create(**in_time | {"extra_headers": {"tensorpier-timeout": "100000"}})
    assert growth(status="ODLA_TIMEOUT") == 1  # the client did not try again


def test_a_hang_up_cancels_a_request(text_server, client):
    before = text_server.cancellations()
    with client.completions.create(prompt=PROMPT, stream=True, **ENDLESS) as stream:
        next(stream)
    text_server.wait_for_cancellation(before)
    runs = text_server.statistics("chat")["execution_count"]
    body = json.dumps({"model": "chat", "prompt": PROMPT, "max_tokens": LONGEST, "ignore_eos": True})
    head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {text_server.key}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", text_server.ports["http"])) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: text_server.statistics("chat")["execution_count"] > runs)
    text_server.wait_for_cancellation(before + 1)


def test_langchain(text_server, greedy, embedder, openai):
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

    options = {"base_url": f"{text_server.url('http')}/v1", "api_key": text_server.key}
    chat, question = ChatOpenAI(model="chat", **GREEDY, **options), CHAT[0]["content"]
    assert (answer := chat.invoke(question)).content == greedy(CHAT)
    assert answer.usage_metadata["output_tokens"] == 12
    assert "".join(chunk.content for chunk in chat.stream(question)) == answer.content
    structured = ChatOpenAI(model="chat", seed=1, max_tokens=500, **options).with_structured_output(Verdict)
    assert isinstance(structured.invoke(question), Verdict)
    plain = OpenAI(model="chat", **GREEDY, **options)
    assert plain.invoke(PROMPT) == "".join(plain.stream(PROMPT)) == greedy(PROMPT)
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **options)
    np.testing.assert_allclose(embeddings.embed_documents(TEXTS), embedder.encode(TEXTS), atol=1e-5)
    # By default it sends the ids of OpenAI's tokenizer, whose tables it would download.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.client.create(model="embedder", input=[[64, 293, 272]])


def test_speech_is_transcribed(openai):
    from tests.support import media

    clip = {"model": "ears", "file": ("speech.flac", media.audio_file(media.speech(), "flac", "flac"))}
    with Server("--model", "ears=hf://openai/whisper-tiny") as server:
        transcriptions = openai.OpenAI(base_url=f"{server.url('http')}/v1", api_key="any").audio.transcriptions
        spoken = transcriptions.create(**clip).text
        assert "walk to the" in spoken.lower()
        assert transcriptions.create(**clip, response_format="text", language="en", temperature=0) == spoken
        for words, options in [
            ("klingon", {"language": "klingon"}),
            ("timestamp_granularities", {"timestamp_granularities": ["word", "segment"]}),
            ("'keywords' is not supported", {"keywords": ["pier"]}),
            ("'languages' is not supported", {"languages": ["en"]}),
            ("audio", {"file": b"not a sound"}),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                transcriptions.create(**clip | options)


def test_the_openapi_examples_answer_as_described(text_server):
    document = text_server.http("GET", "/openapi.json").json()

    def schema_of(described):
        return {**described["content"]["application/json"]["schema"], "components": document["components"]}

    operations = [(path, *each) for path, methods in document["paths"].items() for each in methods.items()]
    ours = [each for each in operations if each[2]["tags"] == ["OpenAI"] and "audio" not in each[0]]
    assert len(ours) == 7
    for path, method, operation in ours:
        body = None
        if "requestBody" in operation:
            schema = schema_of(operation["requestBody"])
            (body,) = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["examples"]
            jsonschema.validate(body, schema)
        for key, outcome in (..., "200"), ("wrong", "default"):
            reply = text_server.http(method.upper(), path.format(name="chat"), body, key=key)
            jsonschema.validate(reply.json(), schema_of(operation["responses"][outcome]))
