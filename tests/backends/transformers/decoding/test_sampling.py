"""Sampling against transformers' logits processors and OpenAI's formula for penalties."""

import numpy as np
import pytest
from msgspec.structs import replace

from tensorpier_server.spec.text import (
    GRAMMAR_FAILED,
    LIKELY_LOGPROBS,
    LIKELY_TOKENS,
    NOT_FINITE,
    SAMPLED,
    Piece,
    Sampling,
)

pytestmark = pytest.mark.slow

WIDTH, PROMPT, GENERATED = 1500, [3, 3, 8], [5, 5, 5, 8, 11]
LOGITS = np.random.default_rng(0).normal(-4, 1, WIDTH).astype(np.float32)
LOGITS[:12] = np.linspace(4, -1, 12)
SETTINGS = [
    Sampling(),
    Sampling(temperature=0.5),
    Sampling(temperature=3, top_k=7),
    Sampling(top_p=0.8),
    Sampling(temperature=2, top_k=9, top_p=0.7),
    Sampling(temperature=1.5, top_k=1200, top_p=0.3),
    Sampling(top_k=10**9, top_p=1e-9),
    Sampling(repetition_penalty=3, top_k=12),
    Sampling(presence_penalty=-1.5, frequency_penalty=-0.5),
    Sampling(logit_bias={0: -100, 700: 8}, frequency_penalty=2),
]


def sample(logits, samplings, positions=None, allowed=None):
    import torch

    from tensorpier_server.backends.transformers.decoding import sampling

    history = np.array(PROMPT + GENERATED, np.int32).tobytes()
    pieces = [
        Piece(0, position, [0], b"", each, history if each.needs_history else b"", len(PROMPT))
        for each, position in zip(samplings, positions or [0] * len(samplings), strict=True)
    ]
    rows = torch.from_numpy(np.broadcast_to(logits, (len(pieces), WIDTH)).copy())
    return {name: each.numpy() for name, each in sampling.sample(rows, pieces, allowed or {}).items()}


def distribution(sampling):
    import torch
    import transformers

    scores, history = torch.tensor(LOGITS)[None], torch.tensor([PROMPT + GENERATED])
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(history, scores)
    for token in set(GENERATED):
        scores[0, token] -= sampling.presence_penalty + sampling.frequency_penalty * GENERATED.count(token)
    scores = transformers.TopKLogitsWarper(sampling.top_k or WIDTH)(history, scores / sampling.temperature)
    return transformers.TopPLogitsWarper(sampling.top_p)(history, scores)[0].double().softmax(0).numpy()


@pytest.mark.parametrize("sampling", SETTINGS)
def test_draws_follow_the_reference_distribution(sampling):
    draws, due = 4000, distribution(sampling)
    by_seed = sample(LOGITS, [replace(sampling, seed=seed) for seed in range(draws)])
    by_position = sample(LOGITS, [replace(sampling, seed=2**63 - 1)] * draws, list(range(draws)))
    for outputs in (by_seed, by_position):
        shares = np.bincount(outputs[SAMPLED], minlength=WIDTH) / draws
        assert not shares[due == 0].any()
        assert shares[due > 0.005].all()
        assert np.abs(shares.cumsum() - due.cumsum()).max() < 0.03  # Kolmogorov's bound, at p = 0.002
    assert sample(LOGITS, [replace(sampling, temperature=0)])[SAMPLED] == due.argmax()


def test_a_draw_does_not_depend_on_the_other_rows():
    random = np.random.default_rng(1)
    kinds = [*SETTINGS, Sampling(temperature=0), Sampling(logprobs=3)]
    samplings = [replace(kinds[at], seed=seed) for seed, at in enumerate(random.integers(len(kinds), size=80))]
    logits = random.normal(0, 2, (80, WIDTH)).astype(np.float32)
    alone = [sample(logits[at], [each], [at])[SAMPLED][0] for at, each in enumerate(samplings)]
    assert sample(logits, samplings, list(range(80)))[SAMPLED].tolist() == alone


@pytest.mark.parametrize(
    ("sampling", "due"),
    [
        (Sampling(temperature=1e-300), {0}),
        (Sampling(temperature=1e-40, top_p=0.5), {0}),
        (Sampling(temperature=1e300, top_k=2), {0, 1}),
        (Sampling(top_p=0), {0}),
        (Sampling(logit_bias={9: 1e308, 1: -1e308}, temperature=1e-9), {9}),
        (Sampling(logit_bias=dict.fromkeys(range(WIDTH), -100.0), top_k=2), {0, 1}),
        (Sampling(repetition_penalty=1e-300, logit_bias={3: 1e30}, temperature=0), {3}),
        (Sampling(repetition_penalty=1e300, temperature=0), {0}),
    ],
)
def test_extreme_settings_are_safe(sampling, due):
    assert set(sample(LOGITS, [replace(sampling, seed=seed) for seed in range(30)])[SAMPLED]) == due


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(logprobs=2), *SETTINGS[2:]])
def test_logits_that_are_not_finite_fail_their_own_row(sampling):
    logits = np.tile(LOGITS, (5, 1))
    logits[:, 1000] = -1e4
    logits[1, 5], logits[2, 5], logits[3], logits[4, 1000] = np.nan, np.inf, -np.inf, -np.inf
    (alone,) = sample(logits[0], [sampling])[SAMPLED]
    assert sample(logits, [sampling] * 5)[SAMPLED].tolist() == [alone, *[NOT_FINITE] * 3, alone]


def test_only_allowed_tokens_are_drawn():
    bits = np.packbits(np.isin(np.arange(WIDTH), [77, WIDTH - 1]), bitorder="little").tobytes()
    samplings = [Sampling(seed=seed, grammar="g", temperature=9, logit_bias={0: 100}) for seed in range(40)]
    allowed = {**dict.fromkeys(range(39), bits), 39: None}
    *followed, failed, free = sample(LOGITS, [*samplings, Sampling(temperature=0)], allowed=allowed)[SAMPLED]
    assert (set(followed), failed, free) == ({77, WIDTH - 1}, GRAMMAR_FAILED, 0)


def test_logprobs_are_the_models_own_with_the_sampled_token_first():
    outputs = sample(
        LOGITS, [Sampling(temperature=0.1, logit_bias={9: 100}, logprobs=0), Sampling(top_k=1, logprobs=2)]
    )
    assert outputs[LIKELY_TOKENS].tolist() == [[9, 0, 1], [0, 0, 1]]
    due = LOGITS - np.log(np.exp(LOGITS).sum())
    np.testing.assert_allclose(outputs[LIKELY_LOGPROBS], due[outputs[LIKELY_TOKENS]], atol=1e-5)
    assert set(sample(LOGITS, [Sampling()])) == {SAMPLED}
