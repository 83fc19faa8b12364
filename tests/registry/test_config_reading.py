"""Configs as people write them, read and fitted to a model in this process."""

import json
import logging

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

from tensorpier import ElementType, OdlaError
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.model_config import read_model_config
from tensorpier_server.registry.sources import Sources
from tensorpier_server.spec.config_tensors import Reshape
from tensorpier_server.spec.signature import Signature, TensorSpec

FULL = """
name: "net" backend: "onnxruntime" runtime: "x" max_batch_size : 8  # instance_count [
input  # the image
[ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, -1 ]
    allow_ragged_batch: false is_shape_tensor: true } ]
output { name: 'y', data_type: TYPE_FP32, dims: 1; reshape: < shape: [ ] > }
instance_group  # two of them
[ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
optimization { execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt"
  parameters { key: "precision_mode" value: "FP16 } {" } } ] } }
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 priority_levels: 2
  default_queue_policy { default_timeout_microseconds: 2500 allow_timeout_override: true max_queue_size: 3 } }
parameters [ { key: "intra_op_thread_count" value { string_value: "2" } },
  { key: "CUDA_graphs" value { string_value: "off" } } ]
model_warmup { batch_size: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 3, 5 ] random_data: true } } }
response_cache { enable: true }
model_transaction_policy { decoupled: false }
version_policy: { latest: { num_versions: 2 } }
"""
IGNORED = {
    *("runtime", "input.is_shape_tensor", "optimization", "response_cache"),
    *("dynamic_batching.preferred_batch_size", "dynamic_batching.max_queue_delay_microseconds"),
    *("dynamic_batching.priority_levels", "dynamic_batching.default_queue_policy.max_queue_size"),
}


@pytest.fixture
def read(tmp_path):
    def declared(text):
        (tmp_path / "config.pbtxt").write_text(text)
        return read_model_config(tmp_path)

    return declared


def own(inputs, outputs):
    return Signature(
        *(
            {name: TensorSpec(name, ElementType.FP32, shape) for name, shape in each.items()}
            for each in (inputs, outputs)
        )
    )


def test_text_and_both_spellings_of_json_read_alike(read, tmp_path):
    declared = read(FULL)
    assert set(declared.ignored) == IGNORED
    assert (declared.max_batch_size, declared.latest_versions, declared.options.cuda_graphs) == (8, 2, False)
    assert declared.queue_limit == (0.0025, True)
    tritons = text_format.Parse(FULL, model_config_pb2.ModelConfig())
    for snake_case in (True, False):
        text = json_format.MessageToJson(tritons, preserving_proto_field_name=snake_case)
        from_json = read_model_config(tmp_path, parse_json(text))
        assert from_json._replace(ignored=()) == declared._replace(ignored=())
        assert {name.lower().replace("_", "") for name in from_json.ignored} == {n.replace("_", "") for n in IGNORED}


def test_misspelled_and_idle_fields_are_named_once(read, caplog):
    declared = read("""name: "other" max_batchsize: 4 max-rows: 4
        input [{ name: "a" dim: [1] }, { name: "b" dim: 2 }]
        dynamic_batching { default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 5 } }
        model_warmup { inputs { key: "a" value { zeros: true } } }""")
    with caplog.at_level(logging.WARNING):
        declared.log_ignored("net")
    policy = "dynamic_batching.default_queue_policy"
    assert caplog.messages == [
        "model 'net': these fields of its config are ignored: 'max_batchsize', 'max-rows', 'input.dim', "
        f"'model_warmup.inputs.value.zeros', '{policy}.timeout_action', '{policy}.default_timeout_microseconds', "
        "'dynamic_batching', 'name'"
    ]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('platform: "tensorrt_plan"', "platform 'tensorrt_plan'"),
        ('backend: "openvino"', "backend 'openvino'"),
        ('backend: "onnxruntime" ensemble_scheduling { }', "disagree"),
        ("version_policy { specific { } }", "names no versions"),
        ('input [{ name: "x" }, { name: "x" }]', "listed twice"),
        ('input { name: "x" dims: [ -2 ] }', "negative"),
        ('input { name: "x" data_type: FP32 }', "FP32"),
        ('input { name: "x" data_type: 2147483648 }', "out of range"),
        pytest.param(f'name: "{"n" * 400}" input {{ data_type: FP32 }}', "1:4.*no value named FP32", id="one line"),
        ('input { name: "x" dims: [ 4 ] reshape { shape: [ 5 ] } }', r"\[4\], and cannot reshape to \[5\]"),
        ('input { name: "x" dims: [ -1 ] reshape { shape: [ -1, -1 ] } }', "cannot reshape"),
        ('output { name: "y" label_filename: "absent.txt" }', "'absent.txt' cannot be read"),
        ('output { name: "y" label_filename: "1/../../labels.txt" }', "outside"),
        ('output { name: "y" label_filename: "/labels.txt" }', "outside"),
        ('model_warmup { inputs { key: "x" value { input_data_file: "../../data" } } }', "outside"),
        ('model_warmup { inputs { key: "x" value { dims: -1 } } }', "real one"),
        ("max_batch_size: 2 model_warmup { batch_size: 3 }", "over the max_batch_size"),
        ("model_warmup { count: 4000000000 }", "the limit is 10000"),
    ],
)
def test_a_config_that_is_refused(read, text, phrase):
    with pytest.raises(OdlaError, match=phrase):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        *("max_batch_size: 4", "[]", '{"input": [3]}', r'{"\ud800": 1}', pytest.param("[" * 60_000, id="deep")),
        *(f'{{"input": [{{"dataType": {value}}}]}}' for value in ('"FP32"', r'"\ud800"', "Infinity", "1e999")),
    ],
)
def test_json_that_is_refused(text):
    with pytest.raises(OdlaError, match="must be a ModelConfig in JSON"):
        parse_json(text)


def test_a_comment_may_be_in_any_encoding(tmp_path):
    (tmp_path / "config.pbtxt").write_bytes("# 批量\r\nmax_batch_size: 8".encode("gbk"))
    assert read_model_config(tmp_path).max_batch_size == 8


@pytest.mark.parametrize(("folders", "served"), [(["1", "01", "003"], {"1": "1"}), (["007"], {"7": "007"})])
def test_a_leading_zero_sets_a_version_aside(tmp_path, folders, served):
    for name in folders:
        (tmp_path / "net" / name).mkdir(parents=True)
    files = Sources([tmp_path], {}).locate("net", False).files
    assert {version: file.parent.name for version, file in files.items()} == served


def test_labels_keep_their_line_numbers(read, tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\n\r\nsea lion: caf\xc3\xa9\x0c\r\nlast")
    labels = read('output [{ name: "y" label_filename: "./labels.txt" }, { name: "z" }]').labels
    assert labels == {"y": ("cat", "", "sea lion: café\f", "last")}
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (tmp_path / "labels.txt").write_bytes(("cat" if "le" in encoding else "café").encode(encoding))
        with pytest.raises(OdlaError, match=r"labels\.txt' is not UTF-8"):
            read_model_config(tmp_path)
    for content, limit in [(b"x" * (4 * 2**20 + 1), 4194304), (b"x\n" * (2**18 + 1), 262144)]:
        (tmp_path / "labels.txt").write_bytes(content)
        with pytest.raises(OdlaError, match=f"the limit is {limit}"):
            read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("text", "shape", "seen"),
    [
        ('max_batch_size: 4 input { name: "x" dims: 3 }', (-1, -1), (-1, 3)),
        ('max_batch_size: 4 input { name: "x" dims: -1 }', (-1, 3), (-1, 3)),
        ('max_batch_size: 4 input { name: "x" dims: [ 2, 3 ] }', None, (-1, 2, 3)),
        ('max_batch_size: 4 input { name: "x" dims: 1 reshape { } }', (-1,), (-1, 1)),
        ('max_batch_size: 0 input { name: "x" dims: 3 reshape { shape: [ 1, 3 ] } }', (-1, 3), (3,)),
        ('input { name: "x" dims: 3 }', (-1, -1), (-1, 3)),
        ('input { name: "x" }', (2, 3), (2, 3)),
        ('max_batch_size: 0 input { name: "x" dims: 1 }', (), (1,)),
        ('input { name: "x" dims: 2 }', (), r"\[2\], but in the model it has \[\]"),
        ('max_batch_size: 0 input { name: "x" dims: 3 }', (-1, 3), "leaves out the batch"),
        ('max_batch_size: 4 input { name: "x" dims: [ -1, 3 ] }', (-1, 3), "leaves out the batch"),
        ('max_batch_size: 4 input { name: "x" dims: 4 }', (-1, 3), r"\[-1, 4\], but in the model it has \[-1, 3\]"),
        ('input { name: "x" data_type: TYPE_INT32 }', None, "INT32, but in the model it is FP32"),
        ('input { name: "input__0" }', None, "has the inputs 'x'"),
        ('output { name: "x" }', None, "has the outputs 'y'"),
    ],
)
def test_listed_tensors_narrow_the_model_or_contradict_it(read, text, shape, seen):
    listing, signature = read(text).listing, own({"x": shape}, {"y": None})
    if isinstance(seen, str):
        with pytest.raises(OdlaError, match=seen):
            listing.fit(signature, by_position=False)
    else:
        assert listing.fit(signature, by_position=False)[0].inputs["x"].shape == seen


def test_a_list_of_outputs_hides_the_others(read):
    signature = own({"x": None}, {"y": None, "z": None})
    lists = ['input { name: "x" }', 'output { name: "z" }']
    assert [list(read(text).listing.fit(signature, False)[0].outputs) for text in lists] == [["y", "z"], ["z"]]


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.booleans()), max_size=4), st.integers(1, 3))
def test_a_reshape_and_its_reverse(axes, rows):
    """Each axis is free or fixed, and may gain an axis of 1 behind it."""
    axes = [(size if free else size + 1, free, gains) for size, free, gains in axes]
    source = tuple(-1 if free else size for size, free, _ in axes)
    target = sum(((dim, *[1] * gains) for dim, (_, _, gains) in zip(source, axes, strict=True)), ())
    array = np.empty((rows, *(size for size, _, _ in axes)))
    expected = array[(slice(None), *sum(((slice(None), *[None] * gains) for _, _, gains in axes), ()))].shape
    assert Reshape(source, target, True).of("x", array.shape) == expected
    assert Reshape(target, source, True).of("x", expected) == array.shape


def test_a_clients_config_names_nothing_outside_the_models_folder(tmp_path):
    (tmp_path / "net/1").mkdir(parents=True)
    for file in ("lone.onnx", "labels.txt", "net/1/model.onnx"):
        (tmp_path / file).touch()
    for name, config, phrase in [
        ("net", {"default_model_filename": "../../lone.onnx"}, "outside"),
        ("net", {"default_model_filename": str(tmp_path / "lone.onnx")}, "outside"),
        ("net", {"output": [{"name": "y", "label_filename": "../labels.txt"}]}, "outside"),
        ("net", {"default_model_filename": "n" * 300}, "over 255 bytes"),
        ("lone", {"output": [{"name": "y", "label_filename": "labels.txt"}]}, "no folder"),
    ]:
        with pytest.raises(OdlaError, match=phrase):
            Sources([tmp_path], {}).locate(name, False, parse_json(json.dumps(config)))


def test_a_path_that_cannot_be_looked_at_is_named(tmp_path):
    (tmp_path / "net/1").mkdir(parents=True)
    (tmp_path / "net/config.pbtxt").write_text(f'default_model_filename: "{"n" * 300}"')
    with pytest.raises(OdlaError, match=r"cannot read .*net/1/nnn.*too long"):
        Sources([tmp_path], {}).locate("net", False)
