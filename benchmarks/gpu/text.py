"""A Llama of 8B and BERT-base with random weights, on OpenAI's routes."""

import contextlib
import json
import statistics
import tempfile
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import openai_calls, prose, repositories, servers
from benchmarks.measuring import print_header, print_row
from benchmarks.openai_calls import Endpoint

_MODEL, _ROUNDS = "model", 3
_TOKENS_A_SECOND = {1: 130, 128: 10_000}  # the targets, by streams
_WORDS, _TOKENS, _TINY_TOKENS = 16, 256, 16
_SENTENCES_A_SECOND, _CALLERS, _ROWS, _REQUESTS = 20_000, 32, 32, 128
_TOLERANCE = 0.02  # of FP16 in batches of other sizes


def run(report, device, seconds):
    if not find_spec("transformers"):
        report.skip("text models", "transformers")
        return
    from benchmarks.gpu import random_text_models

    title = f"Hugging Face models with random weights on {device}{'' if report.on_gpu else ', at a tiny size'}"
    print_header(title, "Model", "Load", "tensorpier", "Target", "Fast paths")
    with (
        report.attempt("the Llama"),
        _serving(random_text_models.llama, report, device, precision="bf16", compile="true") as server,
    ):
        _generate(report, Endpoint(server, _MODEL, fields={"ignore_eos": True}))
    with report.attempt("BERT-base"), _serving(random_text_models.bert, report, device, precision="fp16") as server:
        _embed(report, Endpoint(server, _MODEL), seconds)


@contextlib.contextmanager
def _serving(write, report, device, **settings):
    with tempfile.TemporaryDirectory() as models:
        (version := Path(models, _MODEL, "1")).mkdir(parents=True)
        write(version, tiny=not report.on_gpu)
        (version.parent / "config.pbtxt").write_text(repositories.parameters(**settings))
        with servers.tensorpier("--models", models, "--device", device) as server:
            yield server


def _fast_paths(server):
    with urllib.request.urlopen(f"http://{server.addresses['http']}/v2/models/{_MODEL}/config", timeout=60) as response:
        return json.load(response)["parameters"].get("fast_paths", {}).get("string_value", "")


def _generate(report, endpoint):
    chats, tokens = prose.chats(_WORDS), _TOKENS if report.on_gpu else _TINY_TOKENS
    for count, target in _TOKENS_A_SECOND.items():
        _, *turns = [openai_calls.chat_at_once(endpoint, prose.take(chats, count), tokens) for _ in range(1 + _ROUNDS)]
        if any(turn.output_tokens != count * tokens for turn in turns):
            raise RuntimeError(f"a stream ended before its {tokens} tokens")
        rate = statistics.median(turn.tokens_per_second for turn in turns)
        load = f"streams: {count}, with {turns[0].prompt_tokens:.0f} tokens in and {tokens} out"
        verdict = report.verdict(f"{target}/s", rate >= target)
        print_row("Llama 8B, BF16, compiled", load, f"{rate:.0f} tokens/s", verdict, _fast_paths(endpoint.server))


def _embed(report, endpoint, seconds):
    sentences = prose.sentences()
    batches = [prose.take(sentences, _ROWS) for _ in range(_REQUESTS)]
    together = uvloop.run(openai_calls.embed(endpoint, batches[0]))
    alone = np.concatenate([uvloop.run(openai_calls.embed(endpoint, [text])) for text in batches[0]])
    if not (error := np.linalg.norm(together - alone) / np.linalg.norm(alone)) <= _TOLERANCE:
        raise RuntimeError(f"sentences in one request are off by {error:.2g} from the same ones alone")
    requests = [openai_calls.embedding_request(endpoint, texts) for texts in batches]
    _, *rates = [
        _ROWS * uvloop.run(openai_calls.embedding_calls_per_second(endpoint, requests, _CALLERS, seconds))
        for _ in range(1 + _ROUNDS)
    ]
    rate, load = statistics.median(rates), f"{_CALLERS} callers of {_ROWS} sentences"
    verdict = report.verdict(f"{_SENTENCES_A_SECOND}/s", rate >= _SENTENCES_A_SECOND)
    print_row("BERT-base, FP16", load, f"{rate:.0f} sentences/s", verdict, _fast_paths(endpoint.server))
