"""With one of its JSON files spoiled, a Hugging Face model is refused with a reason, or loads and can run."""

import json

import msgspec
import pytest

from tensorpier import OdlaError
from tensorpier.protocol.text import Task
from tensorpier_server.backends.transformers import decoder, encoder
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.tasks import task_of
from tensorpier_server.registry import checkpoints
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.text import SAMPLED, Piece, TextDescription
from tests.fuzz.mutations import fuzz, mutated_json
from tests.support import decoders, text_models

GENERATION = {
    **{"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1},
    **{"eos_token_id": [2, 3], "bad_words_ids": [[5], [6, 7]], "suppress_tokens": [8], "min_p": 0.1},
}
SAVED = {
    "prompts": {"query": "q: "},
    "default_prompt_name": "query",
    "truncate_dim": 8,
    "model_type": "SentenceTransformer",
}
WORDS = [
    "pooling_mode",
    "include_prompt",
    "cls",
    "max",
    "modality_config",
    "text",
    "Dense",
    "1_Pooling",
    "activation_fn",
]


def fuzz_files(folder, documents, check, inputs):
    def write(files):
        for name, content in files.items():
            (folder / name).write_bytes(content)

    def spoiled(random):
        name = random.choice(list(documents))
        return name, mutated_json(random, documents[name], WORDS)

    def load(given):
        write({name: json.dumps(document).encode() for name, document in documents.items()} | dict([given]))
        checkpoints.needed_files(checkpoints.files_in(folder), folder.joinpath, with_code=False)
        checkpoint = Checkpoint(folder, ModelOptions(kv_cache_memory=2**16), decoders.device_named("cpu"))
        loaded = check(checkpoint, task_of(checkpoint))
        # As it goes to the engine's process.
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(loaded.text), type=TextDescription).max_tokens > 0

    fuzz(spoiled, load, inputs)


def test_the_files_of_sentence_transformers(tmp_path):
    text_models.embedder(tmp_path, num_hidden_layers=1)
    names = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"
    documents = {name: json.loads((tmp_path / name).read_text()) for name in names}

    def check(checkpoint, task):
        loaded = encoder.load(checkpoint, task)
        assert loaded.text.encoding.width > 0
        return loaded

    fuzz_files(tmp_path, documents | {"config_sentence_transformers.json": SAVED}, check, inputs=30)


@pytest.mark.filterwarnings("ignore")
def test_a_generation_config(tmp_path):
    def check(checkpoint, _):
        loaded, ids = decoder.load(checkpoint, Task.GENERATION), [5, 6]
        piece = Piece(0, 0, ids, decoders.int32([0]), loaded.text.decoding.defaults, decoders.int32(ids), len(ids))
        assert 0 <= decoders.run(loaded, [piece])[SAMPLED][0] < text_models.VOCABULARY
        return loaded

    text_models.decoder(tmp_path, num_hidden_layers=1)
    fuzz_files(tmp_path, {"generation_config.json": GENERATION}, check, inputs=15)


@pytest.mark.parametrize(
    ("write", "name", "content"),
    [
        (text_models.embedder, "sentence_bert_config.json", "255"),
        (text_models.embedder, "1_Pooling/config.json", '{"pooling_mode": 1}'),
        (text_models.decoder, "generation_config.json", '{"suppress_tokens": [0.0]}'),
    ],
)
def test_a_file_of_another_form_is_named_at_the_load(tmp_path, write, name, content):
    (write(tmp_path) / name).write_text(content)
    checkpoint = Checkpoint(tmp_path, ModelOptions(), decoders.device_named("cpu"))
    with pytest.raises(OdlaError, match=f"its {name} cannot be read: Expected"):
        (decoder if write is text_models.decoder else encoder).load(checkpoint, task_of(checkpoint))
