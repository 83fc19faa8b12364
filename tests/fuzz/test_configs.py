"""Mutated configs, as text and as a load's JSON, through every step of a load that needs no worker."""

import asyncio
import json
import re
import struct

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from tensorpier import ElementType, OdlaError
from tensorpier.protocol import inference_pb
from tensorpier_server.devices.driver import NumpyStream
from tensorpier_server.engine.computations import ensembles
from tensorpier_server.engine.computations.checking import Lookups, check
from tensorpier_server.engine.sequence_inputs import SequenceInputs
from tensorpier_server.registry import python_config
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig, read_model_config
from tensorpier_server.registry.python_model import PythonModel
from tensorpier_server.registry.sources import Sources
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import ENSEMBLE, ONNX_RUNTIME, PYTHON
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelSpec
from tensorpier_server.spec.signature import Signature, TensorSpec
from tensorpier_server.worker.loading import configure
from tests.fuzz.mutations import fuzz, mutate_bytes, mutate_text, mutate_value

DEVICE = Device("cpu", "cpu", threads=1, memory=2**30, run_memory=2**20)
SPECS = [
    TensorSpec("x", ElementType.FP32, (-1, -1)),
    TensorSpec("ids", ElementType.INT64, (-1,), optional=True),
    TensorSpec("words", ElementType.BYTES, None, optional=True),
]
SIGNATURE = Signature(
    {spec.name: spec for spec in SPECS},
    {"y": SPECS[0]._replace(name="y"), "total": TensorSpec("total", ElementType.FP32, ())},
)
FILES = {
    "1/model.onnx": b"",
    "2/model.onnx": b"",
    "1/model.py": b"",
    "initial_state/x": bytes(8),
    "labels.txt": b"cat\r\ndog\r\n",
    "warmup/ids": struct.pack("<q", 9),
    "warmup/words": b"\1\0\0\0a\0\0\0\0",
}
# Short ones, as the parser's time goes by the token, and a change is more likely to meet a check.
TEXTS = [
    """name: "net" platform: "onnxruntime_onnx" max_batch_size : 8  # rows [
    input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 2, 2 ] reshape { shape: 4 } } ]""",
    'max_batch_size: 2 input { name: "ids", dims: 1; reshape: < shape: [ ] > optional: true }',
    'output [ { name: "y" dims: [ -1, 1 ] reshape { shape: -1 } label_filename: "labels.txt" } ]',
    'input { name: "x" dims: -1 reshape { shape: [ -1, 2 ] } } output { name: "total" dims: 1 }',
    'backend: "onnxruntime" version_policy: { latest: { num_versions: 2 } } instance_group [ { gpus: [ 0 ] } ]',
    'default_model_filename: "model.onnx" version_policy { specific { versions: [ 1, 2 ] } }',
    """max_batch_size: 4 dynamic_batching { preferred_batch_size: [ 2 ]
    default_queue_policy { default_timeout_microseconds: 2500 allow_timeout_override: true } }""",
    'parameters { key: "pad_inputs" value { string_value: "x=1" } } model_transaction_policy { decoupled: false }',
    """max_batch_size: 4 model_warmup [ { name: "first" batch_size: 2 count: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 random_data: true } } } ]""",
    """model_warmup { inputs { key: "x" value { dims: 2 zero_data: true } }
    inputs { key: "ids" value { input_data_file: "ids" } }
    inputs { key: "words" value { dims: 2 input_data_file: "words" } } }""",
    """sequence_batching { max_sequence_idle_microseconds: 5000 oldest { max_candidate_sequences: 2 }
    control_input [ { name: "ids" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 } } ] }""",
    """sequence_batching { state { input_name: "x" output_name: "y" data_type: TYPE_FP32 dims: [ -1, 2 ]
    initial_state { data_type: TYPE_FP32 dims: [ 1, 2 ] data_file: "x" } } }""",
    """backend: "python" max_batch_size: 2 instance_group [ { name: "a" count: 2 kind: KIND_GPU gpus: [ 0 ] }, { } ]
    sequence_batching { direct { } state { input_name: "a" output_name: "b" data_type: TYPE_STRING dims: -1 }
    control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } } }""",
    """backend: "python" dynamic_batching { } model_transaction_policy { decoupled: true }
    parameters [ { key: "instance_memory" value { string_value: "1GiB" } },
    { key: "a" value { string_value: "b" } } ]""",
    """platform: "ensemble" max_batch_size: 8
    input { name: "image" data_type: TYPE_FP32 dims: [ 2, 2 ] reshape { shape: 4 } }
    output { name: "scores" data_type: TYPE_FP32 dims: -1 }
    ensemble_scheduling { step [
      { model_name: "one" model_version: -1 input_map { key: "x" value: "image" } output_map { key: "y" value: "a" } },
      { model_name: "two" input_map { key: "x" value: "a" } output_map { key: "y" value: "scores" } } ] }""",
]
TRITONS = [text_format.Parse(text, model_config_pb2.ModelConfig()) for text in TEXTS]
# protobuf quotes 64-bit numbers, which would then be mutated as strings.
SNAKE_CASE, CAMEL_CASE = (
    [
        json.loads(re.sub(r'"(-?\d+)"', r"\1", json_format.MessageToJson(each, preserving_proto_field_name=keep)))
        for each in TRITONS
    ]
    for keep in (True, False)
)


def field_names(message):
    inner = [name for field in message.fields if field.message_type for name in field_names(field.message_type)]
    return [*message.fields_by_name, *inner]


NAMES = [*SIGNATURE.inputs, *SIGNATURE.outputs, "image", "a", "scores", "labels.txt", "warmup", "ensemble", "pytorch"]
WORDS = sorted({*field_names(inference_pb.ModelConfig.DESCRIPTOR), *inference_pb.DataType.keys(), *NAMES})


class Doubler:
    """Stands in for a model's runner."""

    on_device = False
    description = Description(SIGNATURE, RowVerdict.INDEPENDENT, "", ONNX_RUNTIME, {})

    def run(self, inputs, outputs, params, scope):
        SIGNATURE.check_inputs("the model", list(inputs.items()))
        results = {"y": inputs["x"] * 2, "total": np.zeros((), np.float32)}
        return {name: results[name] for name in outputs}

    def trim(self):
        pass


def model_of(description, declared):
    return Model("net", "1", description, declared, Counters(), 2**20)


async def any_member(name, version):
    return model_of(Doubler.description, ModelConfig())


async def ensemble_of(declared):
    lookups = Lookups(None, any_member, None, 2**20, asyncio.Lock())
    graph, _ = await check(ensembles.describe(declared), {}, lookups, is_ensemble=True)
    return Description(ensembles.as_declared(graph, declared)[1], RowVerdict.MIXED, "", ENSEMBLE, {})


def load(folder, config=None):
    files, declared, *_ = Sources([folder.parent], {}).locate(folder.name, False, config)
    assert files
    if config is not None:
        assert all(path.is_relative_to(folder) for path in [*files.values(), *declared.named_files(folder)])
    if declared.backend == PYTHON:
        assert 0 < len(python_config.placements("net", declared, [DEVICE])) <= python_config.MAX_INSTANCES
        assert (
            json.loads(python_config.as_triton_json("net", folder / "1/model.py", declared, [DEVICE]))["name"] == "net"
        )
        model = PythonModel("net", "1", declared, Counters(), 2**20, 1)
    elif declared.backend == ENSEMBLE:
        declared = declared.for_a_computation()
        model = model_of(description := asyncio.run(ensemble_of(declared)), declared)
    else:
        few_runs = [sample._replace(runs=min(sample.runs, 2)) for sample in declared.samples]
        spec = ModelSpec("net", None, None, declared.listing, few_runs, 60)
        _, description = configure(spec, Doubler(), Doubler.description, DEVICE, NumpyStream())
        model = model_of(description, declared)
    assert model.classifies_by_rows(2) or not declared.max_batch_size
    if model.sequences is not None:
        inputs = SequenceInputs(model)
        assert inputs.supplied(1, True, False, inputs.initial).keys() == {each.name for each in model.sequences.inputs}
    reported = model.config()
    inference_pb.ModelConfigResponse(config=reported)
    linked = None if declared.backend == PYTHON else description.links
    links = [*linked.inputs.values(), *linked.outputs.values()] if linked else []
    # What is reported must read back, unless its batch dimension is a second free size in a reshape such as numpy's.
    if declared.max_batch_size is not None or all(link.reshape.is_in_order for link in links):
        again = read_model_config(folder, parse_json(json.dumps(reported)))
        assert (again.labels, again.queue_limit) == (declared.labels, declared.queue_limit)
        assert list(again.samples) == list(declared.samples)
    return declared


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "net" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "net" / name).write_bytes(content)
    return tmp_path / "net"


def mutated_text(random):
    """Mostly with its syntax intact, as few changes to its tokens get past the parser."""
    text, kind = random.choice(TEXTS), random.random()
    if kind < 0.05:
        return mutate_bytes(random, text.encode())
    if kind < 0.35:
        return mutate_text(random, text, WORDS).encode(errors="surrogatepass")
    fields = mutate_value(random, random.choice(SNAKE_CASE), WORDS)
    return as_text(fields).removeprefix("{").removesuffix("}").encode(errors="replace")


def as_text(value, name=""):
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, dict) and name in ("parameters", "inputs", "input_map", "output_map"):
        return as_text([{"key": key, "value": item} for key, item in value.items()])
    if isinstance(value, dict):
        return "{" + "\n".join(f"{key}: {as_text(item, key)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) and value.isupper() else json.dumps(value, ensure_ascii=False)


def mutated_load(random):
    document = random.choice(SNAKE_CASE + CAMEL_CASE)
    if random.random() < 0.15:
        return mutate_text(random, json.dumps(document), WORDS)
    return json.dumps(mutate_value(random, document, WORDS))


def test_the_examples_load_alike_in_both_forms(folder):
    for text, document in zip(TEXTS, CAMEL_CASE, strict=True):
        (folder / "config.pbtxt").write_text(text)
        assert load(folder).message == load(folder, parse_json(json.dumps(document))).message


def test_the_longest_idle_time_of_a_sequence_is_reported_exactly(folder):
    (folder / "config.pbtxt").write_text(f"sequence_batching {{ max_sequence_idle_microseconds: {2**64 - 1} }}")
    assert load(folder).sequences.idle_microseconds == 2**64 - 1


def test_a_long_setting_is_not_repeated_whole(folder):
    config = json.dumps({"parameters": {"instance_memory": {"string_value": "a" * 5000}}, "backend": "python"})
    with pytest.raises(OdlaError, match=r"^the parameter instance_memory .{,400}$"):
        load(folder, parse_json(config))


def test_config_files(folder):
    def write_and_load(content):
        (folder / "config.pbtxt").write_bytes(content)
        load(folder)

    fuzz(mutated_text, write_and_load, inputs=600)


def test_the_config_of_a_load(folder):
    fuzz(mutated_load, lambda text: load(folder, parse_json(text)), inputs=800)
