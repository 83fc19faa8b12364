"""Decoders, loaded and stepped in this process, against transformers' own run of each sequence alone."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.spec.text import NOT_FINITE, PAGE_TOKENS, SAMPLED, Piece, Sampling

pytestmark = pytest.mark.slow

ROUNDING = 2e-4
WINDOW = {"sliding_window": 12}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": WINDOW,
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {},
    "mixtral": WINDOW,
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": ALTERNATING,
    "phi3": WINDOW,
    "olmo2": {},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt_oss": ALTERNATING,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"init_std": 0.2},
    # Its keys are wider than its values.
    "deepseek_v3": {
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 6},
        "num_key_value_heads": 4,
    },
}


@pytest.fixture(scope="module")
def decoders():
    from tests.support import decoders

    return decoders


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    from tests.support import text_models

    return lambda family="llama", **config: text_models.decoder(tmp_path_factory.mktemp(family), family, **config)


@pytest.fixture(scope="module")
def folder(make):
    return make()


@pytest.fixture(scope="module")
def llama(decoders, folder):
    return decoders.load(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_that_share_steps_get_their_own_logits(decoders, make, family, monkeypatch):
    folder = make(family, **FAMILIES[family])
    loaded = decoders.load(folder)
    assert loaded.text.max_tokens == 256
    assert decoders.error_of_mixed_steps(loaded, folder) < ROUNDING
    monkeypatch.setattr("tensorpier_server.backends.transformers.decoding.plain_plan._MOST_SPARSE", 0)
    assert decoders.error_of_mixed_steps(loaded, folder, seed=1) < ROUNDING  # gathered, as on other devices
    assert loaded.parameters == {"fast_paths": "prepacked weights"}


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, "layers of type linear_attention"),
        ("bloom", {}, "AttentionInterface"),
        ("mpt", {}, "AttentionInterface"),
        ("diffllama", {}, "attends more than once"),
        ("blenderbot-small", {"decoder_layers": 1, "decoder_attention_heads": 4}, "no position_ids"),
    ],
)
def test_a_model_that_cannot_be_packed_is_refused_by_name(decoders, make, family, config, reason):
    with pytest.raises(OdlaError, match=f"{family} model: .*{reason}") as refused:
        decoders.load(make(family, **config))
    assert refused.value.cause is Cause.NOT_OFFERED


def test_the_probe_finds_state_that_the_config_does_not_tell_of(decoders, make, monkeypatch):
    from tensorpier_server.backends.transformers.decoding import architecture

    monkeypatch.setattr(architecture, "check_config", lambda config: None)
    monkeypatch.setattr(architecture, "check_layers", lambda model, layers: None)
    with pytest.raises(OdlaError, match=r"lfm2 model: it fails the self-check.*differs"):
        decoders.load(make("lfm2", layer_types=["conv", "full_attention"]))


@pytest.mark.parametrize(
    ("family", "config", "limit"),
    [
        ("llama", {"max_position_embeddings": 80, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 80),
        (
            "phi3",
            {
                "original_max_position_embeddings": 64,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
            },
            64,
        ),
        ("phimoe", {"sliding_window": 50}, 50),  # only its mask is told of the window
    ],
)
def test_the_context_ends_where_a_packed_answer_would_differ(decoders, make, family, config, limit):
    folder = make(family, **config)
    loaded = decoders.load(folder)
    assert loaded.text.max_tokens == limit
    assert decoders.error_of_mixed_steps(loaded, folder, (limit, 9)) < ROUNDING


def test_groups_of_every_kind_agree(decoders, folder, llama, monkeypatch):
    from tensorpier_server.backends.transformers.decoding import plain_plan

    monkeypatch.setattr(plain_plan, "_GROUP_SLOTS", 100)
    monkeypatch.setattr(plain_plan, "_GROUP_PADDING", 10)
    monkeypatch.setattr(plain_plan, "_MOST_PAIRS", 500)
    for seed, most_sparse in enumerate([0, 400, 2**20]):
        monkeypatch.setattr(plain_plan, "_MOST_SPARSE", most_sparse)
        assert decoders.error_of_mixed_steps(llama, folder, (200, 7, 30, 33, 8, 120, 31, 6), seed) < ROUNDING


def test_a_cpus_steps_have_few_sizes(decoders, folder, llama, monkeypatch):
    """oneDNN keeps kernels for each size, which came to 600 MB over the sizes of a step."""
    sizes, logits = set(), llama.runner.logits
    monkeypatch.setattr(llama.runner, "logits", lambda step: sizes.add(len(step.tokens)) or logits(step))
    due = decoders.plain_logprobs(folder, tokens := [at % 50 for at in range(256)])
    for length in range(1, 257):
        piece = Piece(0, 0, tokens[:length], decoders.int32(range(16)), decoders.EVERY_LOGPROB)
        np.testing.assert_allclose(
            decoders.logprobs_of(decoders.run(llama, [piece]))[0], due[length - 1], atol=ROUNDING
        )
    assert len(sizes) == 48


def test_pieces_may_share_pages_and_a_step_may_be_repeated(decoders, folder, llama):
    decoders.fill_pool_with_nan(llama)
    prefix, every = list(range(10, 10 + PAGE_TOKENS)), decoders.EVERY_LOGPROB
    pieces = [Piece(at, 0, [*prefix, 40 + at, 7], decoders.int32([5, at]), every) for at in range(2)]
    pieces.append(Piece(2, PAGE_TOKENS, [42, 7], decoders.int32([5, 2]), every))
    due = [decoders.plain_logprobs(folder, [*prefix, 40 + at, 7])[-1] for at in range(3)]
    for part in (slice(3), slice(3), slice(1), slice(1, 3)):
        np.testing.assert_allclose(decoders.logprobs_of(decoders.run(llama, pieces[part])), due[part], atol=ROUNDING)


def test_many_sequences_may_read_the_same_pages_of_a_small_pool(decoders, folder, llama):
    small, tokens = decoders.load(folder, kv_cache_memory=3 * llama.text.decoding.page_bytes), list(range(10, 42))
    decoders.run(small, [Piece(0, 0, tokens, decoders.int32([1, 0]))])
    pieces = [Piece(at, at, [tokens[at]], decoders.int32([1, 0]), decoders.EVERY_LOGPROB) for at in range(32)]
    due = decoders.plain_logprobs(folder, tokens)
    np.testing.assert_allclose(decoders.logprobs_of(decoders.run(small, pieces)), due, atol=ROUNDING)


def test_a_sequence_with_nan_in_its_pages_fails_alone(decoders, folder, llama):
    decoders.fill_pool_with_nan(llama)
    assert not len(decoders.run(llama, [Piece(0, 0, [5, 6, 7], decoders.int32([1]))])[SAMPLED])
    pieces = [Piece(at, 3, [8], decoders.int32([1 + at]), Sampling(temperature=0)) for at in range(2)]
    due = decoders.plain_logprobs(folder, [5, 6, 7, 8])[-1].argmax()
    assert decoders.run(llama, pieces)[SAMPLED].tolist() == [due, NOT_FINITE]


@pytest.mark.parametrize(
    ("position", "token", "pages", "reason"),
    [(0, 384, [0], "token"), (256, 1, [0] * 17, "position"), (0, 1, [10**6], "page"), (16, 1, [0], "too few pages")],
)
def test_an_index_out_of_range_never_reaches_the_device(decoders, llama, position, token, pages, reason):
    with pytest.raises(ValueError, match=reason):
        decoders.run(llama, [Piece(0, position, [token], decoders.int32(pages))])


def test_the_pool_fits_its_memory_and_bounds_the_context(decoders, folder, llama):
    page_bytes = llama.text.decoding.page_bytes
    assert page_bytes == PAGE_TOKENS * 2 * 2 * 2 * 8 * 4
    small = decoders.load(folder, kv_cache_memory=4 * page_bytes + 1)
    assert (small.text.decoding.pages, small.text.max_tokens) == (3, 3 * PAGE_TOKENS)
    assert llama.size - small.size == (llama.text.decoding.pages - 3) * page_bytes
    assert decoders.error_of_mixed_steps(small, folder, (47,)) < ROUNDING
    assert decoders.load(folder, kv_cache_memory=0).text.decoding.pages == 256 * 256 // PAGE_TOKENS
    with pytest.raises(OdlaError, match="kv_cache_memory"):
        decoders.load(folder, kv_cache_memory=page_bytes)


@pytest.mark.parametrize("do_sample", [True, False])
def test_defaults_and_end_tokens_come_from_its_files(decoders, make, do_sample):
    folder, stated = make(), {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
    generation = {**stated, "do_sample": do_sample, "repetition_penalty": 1.1, "eos_token_id": [7, 9]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    decoding = decoders.load(folder).text.decoding
    assert decoding.defaults == Sampling(repetition_penalty=1.1, **stated if do_sample else {})
    assert decoding.end_tokens == {2, 7, 9}
    assert "add_generation_prompt" in decoding.chat_template
    assert decoding.special_tokens["bos_token"] == "<s>"


def test_a_model_that_samples_keeps_as_many_tokens_as_generate_does(decoders, make):
    import torch
    from transformers import AutoModelForCausalLM

    ((folder := make()) / "generation_config.json").write_text('{"do_sample": true}')
    generated = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([[5]]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    assert decoders.load(folder).text.decoding.defaults.top_k == generated.scores[0].isfinite().sum()


def test_forbidden_tokens_come_from_its_files_and_other_settings_are_reported(decoders, make, caplog):
    folder, forbidding = make(), {"suppress_tokens": [7], "bad_words_ids": [[2], [8], [9, 10]], "eos_token_id": 2}
    others = {"no_repeat_ngram_size": 3, "num_beams": 1, "do_sample": True, "min_p": 0.1, "typical_p": 1.0}
    others["forced_eos_token_id"] = 0
    (folder / "generation_config.json").write_text(json.dumps(forbidding | others))
    loaded = decoders.load(folder)
    lacked = "no_repeat_ngram_size, min_p, forced_eos_token_id, bad_words_ids of several tokens"
    assert loaded.text.decoding.defaults.logit_bias == {7: -np.inf, 8: -np.inf}
    assert loaded.parameters["generation_config_not_applied"] == lacked
    assert lacked in caplog.text


def test_prepacked_weights_that_fail_the_self_check_are_taken_back(decoders, folder, monkeypatch, caplog):
    monkeypatch.setattr("torch.ops.mkldnn._linear_pointwise.default", lambda x, weight, *_: x @ -weight.to_dense().T)
    loaded = decoders.load(folder)
    assert loaded.parameters == {}
    assert "runs without prepacked weights" in caplog.text
    assert decoders.error_of_mixed_steps(loaded, folder) < ROUNDING


def test_an_unloaded_model_frees_its_pool_at_once(decoders, folder):
    loaded = decoders.load(folder)
    pool = weakref.ref(loaded.runner.logits.__self__.layers[0].module.pooled_keys)
    gc.disable()
    try:
        del loaded
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss", "gpt2", "deepseek_v3"])
def test_a_16_bit_load_leaves_other_threads_their_default_type(decoders, make, family):
    import torch
    import transformers

    def types_of(model):
        return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    def note_another_threads_types(*_):
        seen.update(other.submit(lambda: [(torch.arange(2) / 3).dtype, torch.get_default_dtype()]).result())

    folder, seen, auto = make(family, **FAMILIES[family]), set(), transformers.AutoModelForCausalLM
    checkpoint = decoders.Checkpoint(folder, decoders.ModelOptions(precision="bf16"), decoders.device_named("cpu"))
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with ThreadPoolExecutor(1) as other, hook(note_another_threads_types):
        model = checkpoint.model(auto)
    assert seen == {torch.float32}
    assert types_of(model) == types_of(auto.from_pretrained(folder, dtype=torch.bfloat16))
