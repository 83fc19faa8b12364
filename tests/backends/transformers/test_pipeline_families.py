"""Tiny random models of the families whose real ones are too large to test with."""

import json

import numpy as np
import pytest

from tests.support import media
from tests.support.pipelines import Pipeline, refusal

pytestmark = pytest.mark.slow

TEXTS = ["The pier reaches far.", "Boats", "The bay is far"]
SIZES = {
    **{"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_position_embeddings": 64, "init_std": 1.0},
}


@pytest.mark.parametrize("family", ["bert", "roberta", "convbert", "deberta-v2", "xlm-roberta", "distilbert"])
def test_a_texts_labels_do_not_depend_on_its_batch(tmp_path, family):
    import transformers

    from tests.support import text_models

    config = text_models.tiny_config(family, num_labels=3, initializer_range=0.5, max_position_embeddings=64)
    config.embedding_size = config.hidden_size
    auto = transformers.AutoModelForTokenClassification
    pipeline = Pipeline(text_models.save(tmp_path, auto, config, text_models.tokenizer(for_encoder=True)))
    reference = transformers.pipeline("token-classification", str(tmp_path), device="cpu")
    for text, found in zip(TEXTS, pipeline.results(TEXTS), strict=True):
        assert [each["score"] for each in found] == pytest.approx([each["score"] for each in reference(text)], abs=1e-4)
    (longest,) = pipeline.results(["x " * 200], truncate=True)
    assert len(longest) == (61 if "roberta" in family else 62)


def translator(folder, family, tokenizer, **config):
    import transformers

    from tests.support import text_models

    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZES, **tokens, **config)
    text_models.save(folder, transformers.AutoModelForSeq2SeqLM, config, tokenizer)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)

    def generate(text, **arguments):
        inputs = tokenizer(text, return_tensors="pt")
        (ids,) = model.generate(**inputs, max_new_tokens=8, forced_eos_token_id=None, **arguments)
        return tokenizer.decode(ids, skip_special_tokens=True)

    return Pipeline(folder), generate


def test_language_tokens_are_forced(tmp_path):
    import transformers

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *sorted(set("".join(TEXTS)) - {" "})]
    tokenizer = transformers.NllbTokenizer(
        {piece: at for at, piece in enumerate(pieces)}, [], extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"]
    )
    pipeline, generate = translator(tmp_path, "m2m_100", tokenizer)
    seen = set()
    for source, target in [("eng_Latn", "fra_Latn"), ("eng_Latn", "deu_Latn"), ("fra_Latn", "deu_Latn")]:
        tokenizer.src_lang = source
        expected = [generate(text, forced_bos_token_id=tokenizer.convert_tokens_to_ids(target)) for text in TEXTS]
        assert pipeline(TEXTS, source_language=source, target_language=target, max_tokens=8, truncate=True) == expected
        seen.add(tuple(expected))
    assert len(seen) > 1
    assert "source_language is needed" in refusal(pipeline, TEXTS, target_language="fra_Latn")
    assert "cannot be 'fr'; the model has fra_Latn" in refusal(pipeline, TEXTS, source_language="fr")


@pytest.mark.parametrize("marks", [[], [">>fr<<", ">>es<<"]])
@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_takes_its_own_languages_and_its_forced_end_hides_no_cut(tmp_path, marks):
    import sentencepiece
    import transformers

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "spm", model_type="char", minloglevel=2
    )
    pieces = ["</s>", "<unk>", "▁", *sorted(set("".join(TEXTS)) - {" "}), *marks, "<pad>"]
    (tmp_path / "pieces.json").write_text(json.dumps({piece: at for at, piece in enumerate(pieces)}))
    files = (str(tmp_path / name) for name in ("spm.model", "spm.model", "pieces.json"))
    tokenizer = transformers.MarianTokenizer(*files, source_lang="en", target_lang="roa" if marks else "fr")
    pipeline, generate = translator(
        tmp_path / "model", "marian", tokenizer, decoder_start_token_id=tokenizer.pad_token_id, forced_eos_token_id=0
    )
    expected = [generate(">>fr<< " * bool(marks) + text) for text in TEXTS]
    assert pipeline(TEXTS, source_language="en", target_language="fr", max_tokens=8, truncate=True) == expected
    assert "cannot be 'de'" in refusal(pipeline, TEXTS, target_language="de")
    assert "more than 2 tokens" in refusal(pipeline, TEXTS, target_language="fr", max_tokens=2)


def test_another_encoder_decoder_transcribes_in_chunks_and_hides_no_cut(tmp_path):
    import torch
    import transformers

    from tests.support import text_models

    sizes = {"hidden_size": 32, "intermediate_size": 32, "encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "moonshine", vocab_size=text_models.VOCABULARY, max_position_embeddings=16, **sizes
    )
    text_models.save(tmp_path, transformers.AutoModelForSpeechSeq2Seq, config, text_models.tokenizer())
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    clip, long = (np.resize(media.speech(), seconds * media.RATE) for seconds in (1, 35))
    files = [media.audio_file(samples, "wav", "pcm_f32le") for samples in (clip, long)]
    assert "limit of 16 tokens" in refusal(Pipeline(tmp_path), files[:1], num_beams=1)

    ends_soon = transformers.GenerationConfig.from_pretrained(tmp_path)
    ends_soon.exponential_decay_length_penalty = (3, 10.0)
    ends_soon.save_pretrained(tmp_path)
    reference = transformers.pipeline("automatic-speech-recognition", str(tmp_path), device="cpu", dtype=torch.float32)
    expected = [reference(clip)["text"], reference(long, chunk_length_s=30, ignore_warning=True)["text"]]
    assert all(expected)
    assert Pipeline(tmp_path)(files) == expected
