"""Embedders, rerankers and classifiers with random weights, against sentence-transformers and transformers."""

import gc
import json
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensorpier import OdlaStatus
from tensorpier.protocol.text import Task
from tensorpier_server.spec.runners import Interrupt
from tensorpier_server.spec.text import NOT_POOLED
from tests.support.encoders import CPU, Encoder
from tests.support.keyed_server import refusal

pytestmark = pytest.mark.slow

ROTARY = {"local_attention": 8, "global_attn_every_n_layers": 2}
PACKED = {
    **{family: {} for family in ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra"]},
    "modernbert": ROTARY,
}
EMBEDDERS = [
    *((family, config, "packed") for family, config in PACKED.items()),
    *((family, {}, "packed") for family in ["albert", "nomic_bert", "eurobert", "llama", "qwen2", "qwen3"]),
    ("llama", {"is_causal": False}, "packed"),
    ("mistral", {"sliding_window": 6}, "packed"),
    ("gemma3_text", {"sliding_window": 6, "use_bidirectional_attention": True}, "packed"),
    ("mpnet", {"pad_token_id": 1}, "padded"),
    ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, "padded"),
    ("t5", {}, "padded"),
    # Its convolutions read the padding.
    ("convbert", {}, "one text at a time"),
]


@pytest.fixture(scope="module")
def tiny():
    """Imported here, so that a run of the quick tests does not wait for transformers."""
    from tests.support import text_models

    return text_models


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def texts(tiny):
    return [*tiny.SENTENCES, "a <pad> within", *tiny.SENTENCES[:2]]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def alone(model, texts, **options):
    return model.encode(texts, batch_size=1, **options)


@pytest.mark.parametrize(("family", "config", "batching"), EMBEDDERS)
def test_a_family_embeds_in_a_batch_as_it_does_alone(tiny, st, texts, tmp_path, family, config, batching):
    ours = Encoder(tiny.embedder(tmp_path, family, **config))
    due = alone(st.SentenceTransformer(str(tmp_path)), texts)
    assert (ours.batching, ours.text.max_tokens, ours.text.encoding[:2]) == (batching, 128, (32, True))
    assert_allclose(ours(texts), due, atol=1e-5)
    assert_allclose(ours(texts[:1]), due[:1], atol=1e-5)


def test_a_text_that_spells_the_end_token_shares_a_batch_of_barts_classifier(tiny, tmp_path):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    ours, texts = Encoder(tiny.encoder(tmp_path, "bart", labels=3, **sizes)), ["Boats", "<s>Boats</s>"]
    assert_allclose(ours(texts), np.concatenate([ours([text]) for text in texts]), atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_equals_sentence_transformers(tiny, st, texts, tmp_path, family, include_prompt):
    modes = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    tiny.embedder(tmp_path, family, prompts={"query": "Which way:"})
    edit(
        tmp_path / "1_Pooling/config.json", include_prompt=include_prompt, **{f"pooling_mode_{m}": True for m in modes}
    )
    ours = Encoder(tmp_path)
    rows = [ours.tokens(f"Which way:{text}") for text in texts]
    for row in rows:
        row[: len(ours.tokens("Which way:")) - 1] |= NOT_POOLED * (not include_prompt)
    assert (ours.text.encoding.pools_prompt, ours.text.encoding.width) == (include_prompt, 6 * 32)
    assert_allclose(ours.run(rows), alone(st.SentenceTransformer(str(tmp_path)), texts, prompt_name="query"), atol=1e-5)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_the_newer_format_is_read_with_its_further_modules(tiny, st, texts, tmp_path, safe_serialization):
    import torch
    from sentence_transformers.sentence_transformer import modules

    parts = [
        modules.Transformer(str(tiny.encoder(tmp_path / "bare")), max_seq_length=100),
        modules.Pooling(32, ("lasttoken", "mean")),
        modules.Dense(64, 24, use_residual=True),
        modules.LayerNorm(24),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    theirs = st.SentenceTransformer(modules=parts, prompts={"ask": "Q: "}, default_prompt_name="ask", truncate_dim=12)
    theirs.save(str(tmp_path / "saved"), create_model_card=False, safe_serialization=safe_serialization)
    ours = Encoder(tmp_path / "saved")
    encoding = ours.text.encoding
    assert (ours.text.max_tokens, encoding.width, encoding.normalizes, encoding.default_prompt) == (
        100,
        12,
        False,
        "Q: ",
    )
    assert_allclose(ours([f"Q: {text}" for text in texts]), alone(theirs, texts), atol=1e-5)


def test_a_bare_encoder_pools_by_the_mean_and_a_bare_decoder_by_its_last_token(tiny, st, texts, tmp_path):
    tiny.encoder(tmp_path / "bert")
    (tiny.decoder(tmp_path / "qwen3", "qwen3") / "chat_template.jinja").unlink()
    for name, options in {"bert": {}, "qwen3": {"task": Task.EMBEDDING}}.items():
        due = alone(st.SentenceTransformer(str(tmp_path / name)), texts)
        assert_allclose(Encoder(tmp_path / name, **options)(texts), due, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "config", "batching"),
    [
        *((family, config, "packed") for family, config in PACKED.items()),
        ("modernbert", {**ROTARY, "classifier_pooling": "mean"}, "packed"),
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "packed"),
        ("deberta-v2", {}, "padded"),
        ("qwen3", {}, "padded"),
        ("gpt2", {"pad_token_id": None}, "one text at a time"),
    ],
)
def test_a_reranker_scores_as_a_cross_encoder_does(tiny, st, texts, tmp_path, family, config, batching):
    ours, pairs = Encoder(tiny.encoder(tmp_path, family, labels=1, **config)), [(texts[3], text) for text in texts]
    assert (ours.text.task, ours.batching) == (Task.RERANK, batching)
    assert_allclose(ours(pairs)[:, 0], st.CrossEncoder(str(tmp_path)).predict(pairs, batch_size=1), atol=2e-5)


def test_a_saved_cross_encoder_keeps_its_activation(tiny, st, texts, tmp_path):
    import torch

    theirs = st.CrossEncoder(str(tiny.encoder(tmp_path / "bare", labels=1)), activation_fn=torch.nn.Tanh())
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [(texts[3], text) for text in texts]
    assert_allclose(Encoder(tmp_path / "saved")(pairs)[:, 0], theirs.predict(pairs, batch_size=1), atol=2e-5)


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification", "regression"])
def test_a_classifier_scores_as_the_pipeline_does(tiny, texts, tmp_path, problem_type):
    import transformers

    ours = Encoder(tiny.encoder(tmp_path, "distilbert", labels=3, problem_type=problem_type))
    labels = ours.description.labels["scores"]
    results = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(texts)
    due = [[{each["label"]: each["score"] for each in row}[label] for label in labels] for row in results]
    assert labels == ["class 0", "class 1", "class 2"]
    assert_allclose(ours(texts), due, atol=2e-5)


@pytest.mark.parametrize(("family", "config", "most"), [("bert", {}, 256), ("roberta", {}, 255), ("mpnet", {}, 254)])
def test_the_longest_text_fits_the_table_of_positions(tiny, tmp_path, family, config, most):
    edit(tiny.embedder(tmp_path, family, **config) / "sentence_bert_config.json", max_seq_length=9999)
    ours = Encoder(tmp_path)
    assert ours.text.max_tokens == most
    assert np.isfinite(ours.run([[7] * most])).all()
    assert f"{most + 1} tokens" in refusal(OdlaStatus.INVALID_PARAM, ours.run, [[7], [7] * (most + 1)])
    assert "vocabulary" in refusal(OdlaStatus.INVALID_PARAM, ours.run, [[tiny.VOCABULARY]])
    assert "no tokens" in refusal(OdlaStatus.INVALID_PARAM, ours.run, [[7], []])


@pytest.mark.parametrize(
    ("family", "config"), [("modernbert", ROTARY), ("mistral", {"sliding_window": 40}), ("mpnet", {})]
)
def test_random_batches_of_many_parts_give_what_the_plain_model_gives(tiny, tmp_path, family, config):
    import torch
    import transformers

    ours = Encoder(tiny.encoder(tmp_path, family, max_position_embeddings=700, **config), task=Task.EMBEDDING)
    plain, random = transformers.AutoModel.from_pretrained(tmp_path), np.random.default_rng(0)
    rows = [random.integers(4, tiny.VOCABULARY, length) for length in [600, 1, *random.integers(1, 150, 40)]]
    with torch.inference_mode():
        due = np.stack([plain(torch.tensor(row)[None])[0][0].mean(0).numpy() for row in rows])
    for count in (2, 7, len(rows), 3 * len(rows)):
        chosen = [*random.integers(len(rows), size=count), 0]
        assert_allclose(ours.run([rows[at] for at in chosen]), due[chosen], atol=5e-5)


def test_a_batch_stops_between_its_parts(tiny, tmp_path):
    ours, interrupt, runs = Encoder(tiny.embedder(tmp_path)), Interrupt(), []
    ours.runner._network.model.register_forward_hook(lambda *_: runs.append(interrupt.request()))
    refusal(OdlaStatus.TIMEOUT, ours.run, [[7] * 100] * 100, interrupt)
    assert len(runs) == 1


def test_bf16_stays_close_and_gives_fp32(tiny, texts, tmp_path):
    due, got = (Encoder(tiny.embedder(tmp_path), precision=each)(texts) for each in (None, "bf16"))
    assert got.dtype == np.float32
    assert 1e-4 < np.abs(got - due).max() < 0.03


def test_a_loaded_model_needs_none_of_its_files_and_is_freed_without_the_collector(tiny, texts, tmp_path):
    ours = Encoder(tiny.embedder(tmp_path))
    due = ours(texts)
    weights = tmp_path / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert_allclose(ours(texts), due)
    gc.collect()
    gc.disable()
    try:
        model = weakref.ref(ours.runner._network.model)
        del ours
        assert model() is None
    finally:
        gc.enable()


OWN_CODE = """
from transformers import BertConfig, BertModel

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertModel):
    config_class = OwnConfig

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        return (FACTOR * super().forward(input_ids, attention_mask, token_type_ids)[0],)
"""


def test_trusted_code_runs_and_each_model_has_its_own(tiny, texts, tmp_path, monkeypatch):
    import transformers.dynamic_module_utils

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    due, loaded = Encoder(tiny.encoder(tmp_path / "plain"))(texts), {}
    for factor in (2, 3):
        folder = tiny.encoder(tmp_path / str(factor) / "model")  # every snapshot's folder has this name
        (folder / "own.py").write_text(f"{OWN_CODE}\nFACTOR = {factor}\n")
        auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
        edit(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=auto_map)
        loaded[factor] = Encoder(folder, task=Task.EMBEDDING, trust_remote_code=True)
    for factor, ours in loaded.items():
        assert ours.batching == "padded"
        assert_allclose(ours(texts), factor * due, atol=5e-5)


def test_untrusted_code_gives_way_to_transformers_own_for_that_architecture(tiny, texts, tmp_path, caplog):
    due = Encoder(tiny.encoder(tmp_path))(texts)
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit(tmp_path / "config.json", auto_map={"AutoModel": "own.OwnModel"})
    assert_allclose(Encoder(tmp_path)(texts), due)
    assert "trust_remote_code" in caplog.text


class TestSelfChecks:
    def test_attention_that_crosses_texts_is_not_used(self, tiny, texts, tmp_path, monkeypatch, caplog):
        from tensorpier_server.backends.transformers.encoding import attention, packed

        due = Encoder(tiny.embedder(tmp_path))(texts)
        monkeypatch.setattr(packed, "ByLength", lambda lengths, spare: attention.ByLength(lengths.sum()[None], spare))
        ours = Encoder(tmp_path)
        assert ours.batching == "padded"
        assert "does without packing" in caplog.text
        assert_allclose(ours(texts), due, atol=1e-5)

    def test_wrong_prepacked_weights_are_undone(self, tiny, texts, tmp_path, monkeypatch, caplog):
        from tensorpier_server.backends.transformers import linears

        due = Encoder(tiny.embedder(tmp_path))(texts)
        monkeypatch.setattr(linears, "_FOLLOWED_BY", {"dense": "nothing"})
        monkeypatch.setattr(linears.PrepackedLinears, "_fuse", lambda *_: True)
        assert_allclose(Encoder(tmp_path)(texts), due, atol=1e-5)
        assert "does without prepacked weights" in caplog.text


def by_starts(query, key, value, starts, longest, reach):
    """As a GPU's kernel does, it leaves the rows of spare tokens unwritten."""
    import torch

    from tensorpier_server.backends.transformers.encoding.attention import ByLength

    lengths, tokens = np.diff(starts.numpy()), int(starts[-1])
    assert starts.dtype == torch.int32 and lengths.min() >= 0 and lengths.max() <= longest
    result = torch.full_like(query, torch.nan)
    given = (each.transpose(0, 1)[None] for each in (query, key, value))
    result[:tokens] = ByLength(lengths[lengths > 0], 0).attend(*given, reach)[0]
    return result


@pytest.mark.parametrize(("family", "labels"), [("roberta", 0), ("bert", 3)])
def test_graphs_serve_the_buckets_that_recur(tiny, tmp_path, monkeypatch, caplog, family, labels):
    from tensorpier_server.backends import background
    from tensorpier_server.backends.torch.fast_paths import RECORDERS
    from tensorpier_server.backends.transformers.encoding.attention import KERNELS
    from tests.support.fake_graphs import FakeRecorder

    plain, random = Encoder(tiny.encoder(tmp_path, family, labels=labels)), np.random.default_rng(0)
    monkeypatch.setitem(KERNELS, "cpu", by_starts)
    monkeypatch.setitem(RECORDERS, "cpu", FakeRecorder)
    caplog.set_level("INFO")
    ours = Encoder(tmp_path, CPU._replace(torch_device="cpu"))
    for lengths in [[5], [1] * 33, [9, 30, 12, 12], [60, 150, 41], [100] * 13] * 5:
        rows = [random.integers(4, tiny.VOCABULARY, length) for length in lengths]
        assert_allclose(ours.run(rows), plain.run(rows), atol=2e-5)
        background.wait()
    assert ours.batching == "packed"
    assert caplog.text.count("a CUDA graph runs") == 6
    assert "no CUDA graph" not in caplog.text


class TestRefusals:
    @pytest.mark.parametrize(
        ("file", "changes", "words"),
        [
            ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantised (gptq)"),
            ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trust_remote_code"),
            ("config.json", {"model_type": "unheard_of"}, "unheard_of"),
            ("config.json", {"num_hidden_layers": 3}, "would be random"),
            ("config.json", {"intermediate_size": 64}, "its weights cannot be read"),
            ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
            ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
            ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
            ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
            ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "'absent'"),
        ],
    )
    def test_a_config_that_is_not_served(self, tiny, tmp_path, file, changes, words):
        edit(tiny.embedder(tmp_path) / file, **changes)
        self.refused(tmp_path, words)

    @pytest.mark.parametrize("at", [0, 1, 2])
    def test_an_unknown_module(self, tiny, tmp_path, at):
        modules = json.loads((tiny.embedder(tmp_path) / "modules.json").read_text())
        modules[at]["type"] = "custom_st.Transformer"
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        self.refused(tmp_path, "'custom_st.Transformer'")

    def test_a_task_that_the_weights_are_not_for(self, tiny, tmp_path):
        self.refused(tiny.encoder(tmp_path / "bare"), "would be random", task=Task.TEXT_CLASSIFICATION)
        self.refused(tiny.encoder(tmp_path / "three", labels=3), "3 labels", task=Task.RERANK)
        self.refused(tiny.decoder(tmp_path / "llama"), "next token", task=Task.RERANK)

    def test_files_that_tell_no_task(self, tiny, tmp_path):
        edit(tiny.encoder(tmp_path) / "config.json", architectures=["BertForMaskedLM"])
        self.refused(tmp_path, "set `task`")
        assert Encoder(tmp_path, task=Task.EMBEDDING).text.encoding.width == 32

    def test_missing_or_broken_files(self, tiny, tmp_path):
        (tiny.encoder(tmp_path / "cut") / "model.safetensors").write_bytes(b"\x08" * 20)
        self.refused(tmp_path / "cut", "its weights cannot be read")
        for file in tiny.encoder(tmp_path / "mute").glob("tokenizer*"):
            file.unlink()
        self.refused(tmp_path / "mute", "tokenizer")

    @staticmethod
    def refused(folder, words, **options):
        from tensorpier import OdlaError

        with pytest.raises(OdlaError) as raised:
            Encoder(folder, **options)
        assert words in str(raised.value)
