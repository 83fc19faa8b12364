"""The benchmarks' callers of OpenAI's routes, against a real server and the `openai` client."""

import numpy as np
import openai
import pytest
import uvloop

from benchmarks import openai_calls, prose, servers
from benchmarks.openai_calls import Endpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from benchmarks.gpu import random_text_models

    models = tmp_path_factory.mktemp("models")
    random_text_models.llama(models / "chat", tiny=True)
    random_text_models.bert(models / "embedder", tiny=True)
    with servers.tensorpier("--models", models) as running:
        yield running


@pytest.fixture
def stock(server):
    with openai.OpenAI(base_url=f"http://{server.addresses['http']}/v1", api_key="none") as client:
        yield client


def test_a_turn_has_the_servers_texts_and_counts_and_refuses_cached_prompts(server, stock):
    endpoint, chats = Endpoint(server, "chat", fields={"ignore_eos": True}), prose.take(prose.chats(words=30), 3)
    turn = openai_calls.chat_at_once(endpoint, chats, tokens=6)
    options = {"model": "chat", "max_tokens": 6, "temperature": 0, "extra_body": endpoint.fields}
    replies = [stock.chat.completions.create(messages=messages, **options) for messages in chats]
    assert turn.texts == [reply.choices[0].message.content for reply in replies]
    assert turn.output_tokens == 18
    assert turn.prompt_tokens == pytest.approx(np.mean([reply.usage.prompt_tokens for reply in replies]))
    with pytest.raises(RuntimeError, match="prefix cache"):
        openai_calls.chat_at_once(endpoint, chats, tokens=6)


def test_embeddings_are_the_servers_and_an_error_is_never_counted(server, stock):
    texts = prose.take(prose.sentences(), 3)
    expected = [row.embedding for row in stock.embeddings.create(model="embedder", input=texts).data]
    np.testing.assert_allclose(uvloop.run(openai_calls.embed(Endpoint(server, "embedder"), texts)), expected, atol=1e-5)
    absent = Endpoint(server, "absent")
    with pytest.raises(RuntimeError, match="404"):
        uvloop.run(
            openai_calls.embedding_calls_per_second(absent, [openai_calls.embedding_request(absent, texts)], 2, 5)
        )
