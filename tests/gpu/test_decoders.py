"""Decoders in this process on each torch device. On a GPU, every fast path must have passed its self-check."""

import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tensorpier_server.spec.text import SAMPLED, Piece, Sampling
from tests.support.devices import TORCH_DEVICES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", TORCH_DEVICES)]

WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LENGTHS = (250, 130, 70, *range(6, 26))


@pytest.fixture(scope="module")
def decoders():
    from tests.support import decoders

    return decoders


@pytest.fixture
def make(tmp_path):
    from tests.support import text_models

    return lambda family, **config: text_models.decoder(tmp_path, family, **config)


@pytest.mark.parametrize(
    ("family", "config", "options", "limit"),
    [
        ("llama", {}, {}, 1e-3),
        ("llama", {}, {"compile": True}, 1e-3),
        ("llama", {"head_dim": 128}, {"precision": "fp16"}, 0.1),
        ("llama", {"head_dim": 128}, {"precision": "bf16"}, 0.8),
        ("gemma2", {**WINDOWED, "attn_logit_softcapping": 1.0, "head_dim": 256}, {}, 1e-3),
        ("gpt_oss", WINDOWED, {}, 1e-3),
        ("gpt2", {}, {}, 1e-3),
    ],
)
def test_steps_give_each_sequence_its_own_logits(decoders, make, device, family, config, options, limit, monkeypatch):
    if "compile" in options:  # so that a CPU compiles too
        monkeypatch.setattr("tensorpier_server.backends.transformers.decoding.fast_paths.PREPACKING_DEVICES", set())
    folder = make(family, **config)
    loaded = decoders.load(folder, device, kv_cache_memory=2**25, **options)
    passed = loaded.parameters.get("fast_paths", "")
    assert ("compiled layers" in passed) == ("compile" in options)
    if device.startswith("nvidia"):
        assert "the attention kernel" in passed
        assert "CUDA graphs" in passed or family == "gpt_oss"  # its experts may wait for the device
    assert decoders.error_of_mixed_steps(loaded, folder, LENGTHS) < limit


def test_it_draws_what_the_cpu_draws(decoders, make, device):
    folder, prompt = make("llama"), [9, 8, 7]
    kinds = [
        Sampling(temperature=0),
        Sampling(top_p=0.8, logprobs=2),
        Sampling(top_k=5, repetition_penalty=2, logit_bias={30: 3}),
        Sampling(grammar=LLMatcher.grammar_from_json_schema({"type": "integer"})),
    ]
    pieces = [
        Piece(at, 0, prompt, decoders.int32([at]), replace(kinds[at % 4], seed=at), decoders.int32(prompt), 3)
        for at in range(40)
    ]
    ours, theirs = (decoders.run(decoders.load(folder, each), pieces)[SAMPLED] for each in (device, "cpu"))
    assert len(set(theirs)) > 10
    assert np.count_nonzero(ours != theirs) <= 1  # rounding may move a draw across a boundary
