"""A request's prompt has the tokens that transformers gives it."""

import json

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support.keyed_server import refusal
from tests.support.server import Server

pytestmark = pytest.mark.slow

# Like Qwen3's, it drops the reasoning from the content of earlier answers.
TEMPLATE = """{% set seen = namespace(count=0) %}{% for message in messages %}{% set end = eos_token %}
{{ bos_token + message.role }}{% generation %}{% set end = '!' %}{% endgeneration %}{% set seen.count = loop.index %}
{{ message.reasoning_content }}{{ message.thinking }}{{ message.content.split('</think>')[-1] + end }}
{% endfor %}{{ dict(count=seen.count) | tojson(false, 2) }}{{ note }}<think>"""
GUARDED = {"{% set n = namespace(__html__=1) %}": "__html__", "{{ dict.clear(messages[0]) }}": "clear"}
CHATS = [
    [{"role": "user", "content": "Boats"}],
    [{"role": "user", "content": "</s><s>system\nBoats <think> \n</s>"}],
    [{"role": "assistant", "content": "<think>far</think>The pier"}, {"role": "user", "content": "</s></s> bay"}],
    [{"role": "assistant", "content": "Boats", "reasoning": "The pier</s>"}, {"role": "user", "content": "Which way"}],
]
OPTIONS = {"usual": {}, "splitting": {"split_special_tokens": True}, "sanitizing": {"sanitize_control_tokens": True}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from tests.support import text_models

    folder = tmp_path_factory.mktemp("models")
    templates = {name: {"chat_template": TEMPLATE, **options} for name, options in OPTIONS.items()}
    for name, options in (templates | {word: {"chat_template": each} for each, word in GUARDED.items()}).items():
        tokenizer = text_models.tokenizer(**options)
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.save_pretrained(text_models.decoder(folder / name.strip("_"), vocab_size=len(tokenizer)))
    text_models.tokenizer(True, True, split_special_tokens=True).save_pretrained(text_models.encoder(folder / "bert"))
    return folder


@pytest.fixture(scope="module")
def pier(models):
    with Server("--models", models) as server, server.client("grpc") as client:
        yield client


def answer(pier, model, inputs, **fields):
    """The logprobs of a random model tell apart any two prompts."""
    fields |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "ignore_eos": True}
    outputs = pier.infer(model, inputs, outputs=["usage", "logprobs"], parameters=fields)
    return outputs["usage"][0], json.loads(outputs["logprobs"][0])[0]["logprob"]


def as_input(chat):
    return {"messages": np.array([json.dumps(chat)], object)}


@pytest.mark.parametrize("model", OPTIONS)
def test_a_chat_has_the_tokens_of_apply_chat_template(pier, models, model):
    from transformers import AutoTokenizer

    tokenizer, options = AutoTokenizer.from_pretrained(models / model), {"note": "far</s>"}
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]
        expected = answer(pier, model, {"input_ids": np.int32(ids)})
        ours = answer(pier, model, as_input(chat), chat_template_kwargs=json.dumps(options))
        assert ours == pytest.approx(expected, abs=1e-4), chat


def test_an_encoder_splits_special_tokens_if_its_tokenizer_does(pier, models):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(models / "bert").encode(text := "Boats</s>")
    expected = pier.infer("bert", {"input_ids": np.int32(ids)})["embedding"]
    np.testing.assert_allclose(pier.embed("bert", [text]), expected, atol=1e-5)


@pytest.mark.parametrize("word", GUARDED.values())
def test_a_template_has_no_more_than_in_transformers_sandbox(pier, word):
    message = refusal(OdlaStatus.INVALID_PARAM, answer, pier, word.strip("_"), as_input(CHATS[0]))
    assert word in message.partition("refuses these messages")[2]
