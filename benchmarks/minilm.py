"""MiniLM at 32 tokens: through the server with the SDK, against ONNX Runtime in-process with its defaults."""

import contextlib
import statistics
import time
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import tensorpier
from benchmarks import servers
from benchmarks.measuring import calls_per_second, in_turns, print_header, print_row, ratio

_REPO, _FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
FLAG = f"--model=minilm=hf://{_REPO}/{_FILE}"
_TOKENS = 32
_DOORS = ("http", "grpc")


def download():
    return hf_hub_download(_REPO, _FILE)


def inputs(rows, tokens=_TOKENS, seed=0):
    ids = np.random.default_rng(seed).integers(0, 30_000, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _in_process(session, rows, seconds):
    rate = rows * calls_per_second([partial(session.run, None, inputs(rows))], seconds)
    time.sleep(0.3)  # its threads spin on for a while, and would slow the next contender
    return rate


def _served(url, clients, seconds):
    with contextlib.ExitStack() as stack:
        piers = [stack.enter_context(tensorpier.Client(url, name=f"client {index}")) for index in range(clients)]
        for pier in piers:
            pier.status()
        return calls_per_second([partial(pier.infer, "minilm", inputs(1)) for pier in piers], seconds)


def run(rounds, seconds):
    session = onnxruntime.InferenceSession(download())
    print_header("MiniLM, 32 tokens, rows a second", "Clients", "Protocol", "Served", "In-process", "Ratio")
    with servers.tensorpier(FLAG) as server:
        for clients in (1, 16):
            contenders = [partial(_in_process, session, clients)]
            contenders += [partial(_served, f"{door}://{server.addresses[door]}", clients) for door in _DOORS]
            in_turns([partial(contender, 0.5) for contender in contenders], rounds=1)
            direct, *served = in_turns(
                [partial(contender, seconds * (1 if clients == 1 else 3)) for contender in contenders], rounds
            )
            for door, rates in zip(_DOORS, served, strict=True):
                medians = [f"{statistics.median(figures):.0f}" for figures in (rates, direct)]
                print_row(str(clients), door, *medians, ratio(rates, direct))
