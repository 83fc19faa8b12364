"""Hugging Face models' folders and settings: what is found, what a snapshot holds, and what clients may not do."""

import asyncio
import json

import pytest

from tensorpier import OdlaError, OdlaStatus
from tensorpier.protocol.text import Task
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.snapshots import DoesNotFitError, Original, Snapshots
from tensorpier_server.registry.sources import Sources
from tensorpier_server.spec.backends import TRANSFORMERS
from tensorpier_server.spec.model_settings import ModelTable
from tests.support.keyed_server import refusal

BARE = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}"}
PYTHON_MODEL = "class TritonPythonModel:\n    pass\n"
MODULES = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}])
NEEDED = {**BARE, "modules.json": MODULES, "1_Pooling/config.json": "{}", "vocab.txt": ""}
NEEDED |= {"2_Dense/config.json": "{}", "2_Dense/model.safetensors": "dense"}
UNNEEDED = ["pytorch_model.bin", "2_Dense/pytorch_model.bin", "tf_model.h5", "training_args.bin", "tokenizer_x.py"]
CLONE = NEEDED | dict.fromkeys([*UNNEEDED, "README.md", "data_config.json", "checkpoint-9/model.safetensors"], "x")


def write(folder, files, under=""):
    for name, text in files.items():
        (folder / under / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / under / name).write_text(text)
    return folder


def locate(source, config=None, **table):
    sources = Sources([], {"m": ModelTable(source=str(source), **table)})
    return sources.locate("m", False, config and parse_json(json.dumps(config)))


def snapshot(source, place, most_bytes=2**30, **table):
    original = Original(Snapshots([lambda: place]), "1", locate(source, **table), lambda: locate(source, **table))
    return asyncio.run(original.take_snapshot(most_bytes))


def contents(taken):
    root = taken.file.path.parent
    return {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}


@pytest.mark.parametrize("under", ["", "1", "m", "m/1", "fetched"])
@pytest.mark.parametrize("files", [BARE, CLONE, {"config.json": "{}", "pytorch_model.bin": ""}])
def test_a_checkpoint_is_found_wherever_a_model_may_be(tmp_path, under, files):
    located = locate(write(tmp_path, files, under))
    assert (located.files, located.config.backend) == ({"1": tmp_path / under / "config.json"}, TRANSFORMERS)


def test_checkpoints_in_a_folder_of_models_keep_their_names_and_versions(tmp_path):
    for under in ("flat", "versioned/1", "versioned/3"):
        write(tmp_path, CLONE, under)
    sources = Sources([tmp_path], {})
    assert {name: list(sources.locate(name, False).files) for name in sources.names()} == {
        "flat": ["1"],
        "versioned": ["1", "3"],
    }


@pytest.mark.parametrize("file", ["model.onnx", "model.py", "exported.onnx", "onnx/model.onnx"])
def test_a_model_file_beside_a_checkpoint_serves_unless_a_task_is_set(tmp_path, file, caplog):
    write(tmp_path, {**BARE, file: PYTHON_MODEL})
    assert locate(tmp_path).files == {"1": tmp_path / file}
    assert ("set `task`" in caplog.text) == (file != "model.py")
    assert locate(tmp_path, task="embedding").files == {"1": tmp_path / "config.json"}
    assert locate(tmp_path / "config.json").config.backend == TRANSFORMERS


def test_a_repositorys_own_model_py_is_no_python_model(tmp_path):
    assert locate(write(tmp_path, {**BARE, "model.py": "class Own: pass"})).files == {"1": tmp_path / "config.json"}


def test_a_snapshot_holds_copies_of_only_what_is_needed(tmp_path):
    folder = write(tmp_path / "m", CLONE)
    taken = snapshot(folder, tmp_path)
    (folder / "model.safetensors").write_text("changed")
    assert (contents(taken), taken.file.size) == (NEEDED, len("weights" + "dense"))
    assert "tokenizer_x.py" in contents(snapshot(folder, tmp_path, trust_remote_code=True))
    with pytest.raises(DoesNotFitError):
        snapshot(folder, tmp_path, most_bytes=11)


def sharded(*shards):
    return {"config.json": "{}", "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(shards))})}


def test_shards_are_those_that_the_index_names(tmp_path):
    files = {**sharded("a.safetensors", "b.safetensors", "a.safetensors"), "a.safetensors": "a", "b.safetensors": "b"}
    assert contents(snapshot(write(tmp_path / "m", {**files, "consolidated.safetensors": "ab"}), tmp_path)) == files


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (sharded("absent.safetensors"), "'absent.safetensors', which is not in its folder"),
        (sharded("../outside.safetensors"), "which is not in its folder"),
        (sharded(7), "malformed"),
        ({**BARE, "modules.json": "[{"}, "modules.json is malformed"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "PEFT adapter"),
        ({**BARE, "model.safetensors": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({**BARE, "config.pbtxt": "sequence_batching {}"}, "sequence_batching"),
        ({**BARE, "config.pbtxt": "model_transaction_policy { decoupled: true }"}, "decoupled"),
        ({**BARE, "config.pbtxt": 'parameters { key: "task" value { string_value: "poetry" } }'}, "task"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, files, words):
    (tmp_path / "outside.safetensors").touch()
    with pytest.raises(OdlaError, match=words):
        snapshot(write(tmp_path / "m", files), tmp_path)


def parameters(**given):
    return {"parameters": {key: {"string_value": text} for key, text in given.items()}}


def test_settings_come_from_a_config_and_the_table_wins(tmp_path):
    config = parameters(task="Sentence_Similarity", kv_cache_memory="1MiB")
    options = locate(write(tmp_path, BARE), config).config.options
    assert (options.task, options.kv_cache_memory, options.trust_remote_code) == (Task.EMBEDDING, 2**20, False)
    assert locate(tmp_path, config, task="text-ranking").config.options.task is Task.RERANK


def test_a_configs_tensors_and_warm_up_are_logged_as_ignored(tmp_path, caplog):
    tensors = {"input": [{"name": "INPUT0", "dims": [1]}], "model_warmup": [{"name": "a", "batch_size": 1}]}
    config = locate(write(tmp_path, BARE), tensors).config
    config.log_ignored("m")
    assert (config.listing.inputs, config.samples) == ((), ())
    assert "ignored: 'input', 'model_warmup'" in caplog.text


def test_a_python_model_keeps_its_own_parameter_named_task(tmp_path):
    assert locate(write(tmp_path, {"model.py": PYTHON_MODEL}), parameters(task="poetry")).config.options.task is None


def test_only_the_operator_may_trust_a_repositorys_code(tmp_path):
    trusting = parameters(TRUST_REMOTE_CODE="true")
    assert "trust_remote_code" in refusal(OdlaStatus.FAILURE, locate, write(tmp_path, BARE), trusting)
    assert locate(tmp_path, trusting, trust_remote_code=True).config.options.trust_remote_code
    assert not locate(tmp_path, trusting, trust_remote_code=False).config.options.trust_remote_code


@pytest.mark.parametrize("config", [{"backend": "transformers"}, {"default_model_filename": "config.json"}])
def test_a_client_cannot_select_the_backend(tmp_path, config):
    refusal(OdlaStatus.FAILURE, locate, write(tmp_path, {**BARE, "model.onnx": ""}), config)


def test_a_checkpoint_cannot_be_uploaded(tmp_path):
    with pytest.raises(OdlaError, match="exactly one"):
        upload_files.check_files([upload_files.File(name, 1) for name in BARE], has_config=False)
    with pytest.raises(OdlaError, match="only ONNX"):
        upload_files.read_config(tmp_path, '{"backend": "transformers"}')
