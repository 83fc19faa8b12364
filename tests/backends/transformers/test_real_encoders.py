"""Pretrained encoders from the hub on a real server, against sentence-transformers and transformers."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensorpier import OdlaStatus
from tests.support.keyed_server import refusal
from tests.support.server import Server

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MOOD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SOURCES = {"minilm": MINILM, "ranker": RANKER, "mood": MOOD}
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "What a lovely day!",
    "",
    "  Grüße aus Köln, 你好 🌊 [SEP] and [PAD]  ",
    "The food was cold and the waiter was rude. " * 20,
    "Berlin is well known for its museums.",
]
TOO_LONG = "A harbour full of boats. " * 120


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.support import text_models

    folder = tmp_path_factory.mktemp("encoders")
    text_models.embedder(folder / "prompted" / "1", "roberta", prompts={"query": "Which way:"})
    (folder / "prompted/1/1_Pooling/config.json").write_text('{"embedding_dimension": 32, "include_prompt": false}')
    (folder / "prompted/1/sentence_bert_config.json").write_text('{"max_seq_length": 250, "do_lower_case": true}')
    text_models.embedder(folder / "vanishing", "mpnet")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    sources = [f"--model={name}=hf://{each}" for name, each in SOURCES.items()]
    with Server("--models", folder, *sources) as running:
        yield running


@pytest.fixture
def pier(server, door):
    with server.client(door) as client:
        yield client


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def minilm(st):
    return st.SentenceTransformer(MINILM, device="cpu")


def test_embeddings_equal_sentence_transformers(pier, minilm):
    assert_allclose(pier.embed("minilm", TEXTS), minilm.encode(TEXTS), atol=2e-6)
    assert_allclose(pier.embed("minilm", [TOO_LONG], truncate=True), minilm.encode([TOO_LONG]), atol=2e-6)
    assert "256" in refusal(OdlaStatus.INVALID_PARAM, pier.embed, "minilm", [TOO_LONG])


def test_callers_that_share_batches_get_what_they_would_alone(server, minilm, threads):
    texts = [f"{TEXTS[at % len(TEXTS)][: 5 * at]} {at}" for at in range(64)]
    before = server.statistics("minilm")["execution_count"]
    with server.client("grpc") as pier:
        got = np.concatenate(list(threads.map(lambda text: pier.embed("minilm", [text]), texts)))
    assert_allclose(got, minilm.encode(texts), atol=2e-6)
    assert server.statistics("minilm")["execution_count"] - before < len(texts)


def test_scores_equal_the_cross_encoders(pier, st):
    query, documents = "How many people live in Berlin?", [*filter(None, TEXTS), TOO_LONG]
    due = st.CrossEncoder(RANKER, device="cpu").predict([(query, each) for each in documents])
    assert_allclose(pier.rerank("ranker", query, documents, truncate=True), due, atol=1e-4)


def test_labels_and_scores_equal_the_pipelines(pier):
    import transformers

    due = transformers.pipeline("text-classification", MOOD, device="cpu")(TEXTS)
    got = pier.infer("mood", {"text_input": np.array(TEXTS, object)})
    assert [label.decode() for label in got["label"]] == [each["label"] for each in due]
    assert_allclose(got["scores"].max(1), [each["score"] for each in due], atol=1e-5)


def test_a_prompt_is_lowered_and_left_out_of_the_pooling(pier, st, folder):
    texts, theirs = TEXTS[:3], st.SentenceTransformer(str(folder / "prompted/1"), device="cpu")
    for name in ("query", "document", None):
        assert_allclose(
            pier.embed("prompted", texts, prompt_name=name), theirs.encode(texts, prompt_name=name), atol=1e-5
        )


def test_a_model_outlives_its_folder_and_its_worker(server, folder):
    with server.client("http") as pier:
        due = pier.embed("vanishing", TEXTS[:2])
        shutil.rmtree(folder / "vanishing")
        server.kill_worker()
        assert_allclose(pier.embed("vanishing", TEXTS[:2]), due, atol=1e-6)
    assert "LOAD REPORT" not in server.log() and "Loading weights" not in server.log()
