"""Drives a decoder's runner in this process, as the engine would."""

from functools import cache

import numpy as np
import torch
import transformers

from tensorpier.protocol.text import Task
from tensorpier_server.backends.transformers import decoder
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.text import LIKELY_LOGPROBS, LIKELY_TOKENS, PAGE_TOKENS, SAMPLED, Piece, Sampling
from tests.support.text_models import VOCABULARY

EVERY_LOGPROB = Sampling(temperature=0, logprobs=VOCABULARY)


def device_named(name: str) -> Device:
    kind, _, index = name.partition(":")
    torch_device = {"cpu": None, "torch-cpu": "cpu", "nvidia": f"cuda:{index or 0}"}[kind]
    return Device(name, kind, 1, 2**33, 2**30, torch_device)


def load(folder, device="cpu", **options):
    options.setdefault("kv_cache_memory", 2**21)
    return decoder.load(Checkpoint(folder, ModelOptions(**options), device_named(device)), Task.GENERATION)


def run(loaded, pieces):
    scope = Scope(Interrupt(), np.empty, PrepackCache())
    outputs = loaded.runner.run({}, (), pieces, scope)
    return {name: each.cpu().numpy() if loaded.runner.on_device else each for name, each in outputs.items()}


def int32(values) -> bytes:
    return np.array(values, np.int32).tobytes()


@cache
def _plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def plain_logprobs(folder, tokens):
    with torch.inference_mode():
        return _plain_model(folder)(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1).numpy()


def logprobs_of(outputs):
    """In the vocabulary's order, from pieces with `EVERY_LOGPROB`."""
    logprobs = np.empty((len(outputs[SAMPLED]), VOCABULARY), np.float32)
    np.put_along_axis(logprobs, outputs[LIKELY_TOKENS][:, 1:], outputs[LIKELY_LOGPROBS][:, 1:], 1)
    return logprobs


def fill_pool_with_nan(loaded):
    owner = loaded.runner.logits.__self__
    for layer in getattr(owner, "_packed", owner).layers:
        layer.module.pooled_keys.fill_(torch.nan)
        layer.module.pooled_values.fill_(torch.nan)


def error_of_mixed_steps(loaded, folder, lengths=(75, 40, 19, 9, 6), seed=0) -> float:
    """The largest error of a log-probability, when sequences go in chunks and then in decodes, on shuffled pages."""
    random = np.random.default_rng(seed)
    fill_pool_with_nan(loaded)
    free = iter(random.permutation(loaded.text.decoding.pages).tolist())
    sequences = [random.integers(VOCABULARY, size=length).tolist() for length in lengths]
    tables = [int32([next(free) for _ in range(length // PAGE_TOKENS + 1)]) for length in lengths]
    plain = [plain_logprobs(folder, tokens) for tokens in sequences]
    done, got, due = [0] * len(lengths), [], []
    while unfinished := [at for at in random.permutation(len(lengths)).tolist() if done[at] < lengths[at]]:
        pieces = []
        for at in unfinished:
            start = done[at]
            done[at] = max(start + 1, min(start + int(random.integers(1, 40)), lengths[at] - 5))
            sampling = EVERY_LOGPROB if random.random() < 0.8 else None
            pieces.append(Piece(at, start, sequences[at][start : done[at]], tables[at], sampling))
            due += [plain[at][done[at] - 1]] * (sampling is not None)
        if len((outputs := run(loaded, pieces))[SAMPLED]):
            got.extend(logprobs_of(outputs))
    return float(np.abs(np.stack(got) - np.stack(due)).max())
