"""MiniLM on /v1/embeddings, beside sentence-transformers behind FastAPI and in-process."""

import itertools
import statistics
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import transformers
import uvloop
from sentence_transformers import SentenceTransformer

from benchmarks import openai_calls, prose, servers, shared_server
from benchmarks.measuring import in_turns, latencies, print_header, print_row, ratio
from benchmarks.openai_calls import Endpoint

_SENTENCES, _BATCH, _TOLERANCE = 4096, 32, 1e-4
_SECONDS_UNTIL_IDLE = 0.2  # threads spin on for a while, and would slow the next contender


class _Case(NamedTuple):
    callers: int
    rows: int


_CASES = [_Case(32, 1), _Case(1, 1), _Case(1, 32), _Case(1, 512)]


def _batches(rows):
    sentences = prose.sentences()
    return [prose.take(sentences, rows) for _ in range(_SENTENCES // rows)]


def _served(endpoint, case, seconds):
    requests = [openai_calls.embedding_request(endpoint, texts) for texts in _batches(case.rows)]
    time.sleep(_SECONDS_UNTIL_IDLE)
    return case.rows * uvloop.run(openai_calls.embedding_calls_per_second(endpoint, requests, case.callers, seconds))


def _in_process(model, case, seconds):
    """It gets what all the callers send at one time in one call."""
    rows = case.callers * case.rows
    batches = itertools.cycle(_batches(rows))
    time.sleep(_SECONDS_UNTIL_IDLE)
    taken = latencies(lambda: model.encode(next(batches), batch_size=_BATCH), seconds, warm_up=lambda: None)
    return rows / statistics.mean(taken)


def run(rounds, seconds):
    transformers.utils.logging.disable_progress_bar()
    model = SentenceTransformer(prose.EMBEDDER_REPO, device="cpu")
    with (
        shared_server.start({"caller": 1}, f"--model=minilm=hf://{prose.EMBEDDER_REPO}") as ours,
        servers.fastapi_embedder() as fastapi,
    ):
        endpoints = [Endpoint(server, "minilm", shared_server.key_of("caller")) for server in (ours, fastapi)]
        texts = prose.take(prose.sentences(), _SENTENCES)
        for endpoint in endpoints:
            answered = uvloop.run(openai_calls.embed(endpoint, texts[:_BATCH]))
            np.testing.assert_allclose(answered, model.encode(texts[:_BATCH]), atol=_TOLERANCE)
        lengths = [len(ids) for ids in model.tokenizer(texts)["input_ids"]]
        title = f"MiniLM in FP32, on sentences of {min(lengths)} to {max(lengths)} tokens. Sentences a second"
        print_header(title, "Callers", "Sentences a request", "tensorpier", "FastAPI", "Ratio", "`encode`", "Ratio")
        for case in _CASES:
            contenders = [*(partial(_served, each, case) for each in endpoints), partial(_in_process, model, case)]
            in_turns([partial(contender, seconds / 3) for contender in contenders], rounds=1)
            turn = seconds * (2 if case.callers > 1 else 1)
            own, *peers = in_turns([partial(contender, turn) for contender in contenders], rounds)
            cells = [str(case.callers), str(case.rows), f"{statistics.median(own):.0f}"]
            for rates in peers:
                cells += [f"{statistics.median(rates):.0f}", ratio(own, rates)]
            print_row(*cells)
