"""Tokens in usage and metrics, on a server with tiny Hugging Face models."""

import subprocess
from datetime import datetime

import pytest

from tests.support.keyed_server import key_of, usage
from tests.support.metrics import Growth
from tests.support.server import BIN
from tests.support.text_server import GREEDY, PROMPT, TEXTS

pytestmark = pytest.mark.slow


def test_the_tokens_of_replies_are_those_of_usage_metrics_and_the_command(text_server):
    with text_server.tenant("ada") as pier, text_server.openai() as client:
        before, grown = usage(pier), Growth(text_server)
        began = datetime.now()
        chat = client.completions.create(model="chat", prompt=PROMPT, **GREEDY).usage
        embedded = client.embeddings.create(model="embedder", input=TEXTS).usage
        after, (period,) = usage(pier), pier.usage(since=began)
    assert {each["model"]: (each["prompt_tokens"], each["generated_tokens"]) for each in period["models"]} == {
        "chat": (chat.prompt_tokens, chat.completion_tokens),
        "embedder": (embedded.prompt_tokens, 0),
    }
    assert after["prompt_tokens"] - before["prompt_tokens"] == chat.prompt_tokens + embedded.prompt_tokens
    assert after["generated_tokens"] - before["generated_tokens"] == chat.completion_tokens > 0
    assert grown("prompt_tokens_total", tenant="ada", target="chat") == chat.prompt_tokens
    assert grown("prompt_tokens_total", tenant="ada", target="embedder") == embedded.prompt_tokens
    assert grown("generated_tokens_total", tenant="ada") == chat.completion_tokens
    for door in ("http", "grpc"):
        command = [BIN / "tensorpier", "usage", "--url", text_server.url(door), "--key", key_of("ada")]
        table = subprocess.check_output(command, text=True)
        assert f"{after['prompt_tokens']} in" in table
        assert f"{after['generated_tokens']} out" in table
