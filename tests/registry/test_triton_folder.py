"""A folder that was written for Triton, on a real server and through the stock client."""

import json
import struct

import numpy as np
import pytest

from tensorpier import ElementType, OdlaError
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.onnx_models import TABLE, identity, lookup, save, scale
from tests.support.server import Server, wait_until
from tests.support.stock_client import StockClient

MERGING = "max_batch_size: 8 dynamic_batching { }\n"
SQUARES = """
input { name: "x" data_type: TYPE_FP32 dims: [ 2, 2 ] reshape { shape: [ 4 ] } }
output { name: "y" data_type: TYPE_FP32 dims: [ 4, 1 ] reshape { shape: [ 4 ] } }"""
QUEUE = "max_batch_size: 4 dynamic_batching {{ default_queue_policy {{ default_timeout_microseconds: 20000 {} }} }}"


def warm_up(name, fields, sample=""):
    return f'model_warmup {{ name: "first" {sample} inputs {{ key: "{name}" value {{ {fields} }} }} }}'


IDS = 'data_type: TYPE_INT64 dims: 1 input_data_file: "ids"'
LOOKUP = MERGING + 'input { name: "ids" data_type: TYPE_INT64 dims: 1 reshape: { shape: [ ] } }'
SERVED = {
    "dense": (
        identity(shape=[1, 3, 2]),
        """name: "dense" platform: "onnxruntime_onnx" max_batch_size : 0
        input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, 2 ] reshape { shape: [ 1, 3, 2 ] } } ]
        output [ { name: "y" data_type: TYPE_FP32 dims: [ 6 ] reshape { shape: [ 1, 3, 2 ] }
                   label_filename: "labels.txt" } ]
        instance_group [ { count: 2 } ] optimization { graph { level: 1 } } version_policy { latest { } }""",
    ),
    "lookup": (lookup(), LOOKUP + warm_up("ids", IDS, "batch_size: 3 count: 2")),
    "squares": (scale(2), MERGING + SQUARES + warm_up("x", "dims: [ 2, 2 ] random_data: true")),
    "pairs": (scale(2), 'input { name: "x" dims: -1 reshape { shape: [ -1, 2 ] } }'),
    "strings": (identity(ElementType.BYTES), MERGING + warm_up("x", 'dims: 2 input_data_file: "words"')),
    "column": (scale(2), 'input { name: "x" dims: [ 3, 1 ] reshape { shape: 3 } }'),
    "narrow": (scale(2), 'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: 3 }'),
    "impatient": (scale(2), QUEUE.format("")),
    "yielding": (scale(2), QUEUE.format("allow_timeout_override: true")),
    "spin": (onnx_models.spin(), ""),
    "scalars": (onnx_models.spin(), 'input { name: "steps" dims: 1 } output { name: "count" dims: [ 1, 1 ] }'),
    "unbatched": (scale(1), 'input { name: "x" dims: [ -1, 3 ] } output { name: "y" dims: [ -1, 3 ] }'),
    "hasty_spin": (onnx_models.spin(), QUEUE.format("").replace("max_batch_size: 4", "")),
}
ENSEMBLE = """platform: "ensemble" max_batch_size: 8 model_warmup { name: "idle" }
input { name: "image" data_type: TYPE_FP32 dims: [ 2, 2 ] }
output { name: "scores" data_type: TYPE_FP32 dims: [ 4, 1 ] label_filename: "labels.txt" }
ensemble_scheduling { step { model_name: "squares" model_version: -1
  input_map { key: "x" value: "image" } output_map { key: "y" value: "scores" } } }"""
SERVED["ensemble"] = (scale(1), ENSEMBLE)
REFUSED = {
    "bad_index": (lookup(), LOOKUP + warm_up("ids", IDS.replace('"ids"', '"wild"')), "'first' failed"),
    "no_data": (lookup(), LOOKUP + warm_up("ids", IDS.replace('"ids"', '"absent"')), "warmup/absent cannot be read"),
    "short_data": (scale(1), warm_up("x", 'dims: [ 2, 2 ] input_data_file: "ids"'), "16 bytes, but 8 came"),
    "wrong_input": (scale(1), warm_up("z", "dims: [ 1, 1 ] zero_data: true"), "'z' is unknown"),
    "wrong_type": (scale(1), warm_up("x", "data_type: TYPE_FP64 dims: [ 1, 1 ] zero_data: true"), "must be FP32"),
    "vast": (scale(1), warm_up("x", "dims: [ 1000000, 1000000 ] zero_data: true"), "run_memory"),
    "contradicted": (lookup(), 'max_batch_size: 4 output { name: "vectors" dims: 5 }', "[-1, 5]"),
    "stateful": (
        scale(1),
        'sequence_batching { state { input_name: "s" output_name: "t" data_type: TYPE_FP32 } }',
        "'s'",
    ),
    "decoupled": (scale(1), "model_transaction_policy { decoupled: true }", "send one response"),
}
FOREIGN = {
    "engine/1/model.plan": ("", "tensorrt_plan"),
    "saved/1/model.savedmodel/saved_model.pb": ("", "tensorflow_savedmodel"),
    "named/1/net.engine": ('default_model_filename: "net.engine"', "TensorRT"),
    "declared/1/model.graphdef": ('platform: "tensorflow_graphdef"', "'tensorflow_graphdef'"),
}


def write(folder, built, config):
    save(built, folder / "1/model.onnx")
    (folder / "config.pbtxt").write_text(config)
    (folder / "labels.txt").write_text("a\nb\nc\nd\ne\nf\n", newline="\r\n")
    (folder / "warmup").mkdir(exist_ok=True)
    data = {"ids": struct.pack("<q", 9), "wild": struct.pack("<q", 2**62), "words": b"\1\0\0\0a\0\0\0\0"}
    for name, content in data.items():
        (folder / "warmup" / name).write_bytes(content)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("triton")
    for name, (built, config, *_) in (SERVED | REFUSED).items():
        write(path / name, built, config)
    for file, (config, _) in FOREIGN.items():
        (path / file).parent.mkdir(parents=True)
        (path / file).touch()
        if config:
            (path / file.partition("/")[0] / "config.pbtxt").write_text(config)
    return path


@pytest.fixture(scope="module")
def server(folder):
    with Server(f"--model-repository={folder}", "--no-short-lane") as running:
        yield running


def config_of(stock, name):
    document = stock.document("get_model_config", name)
    return document.get("config", document)


def test_what_cannot_be_served_is_refused_by_name_and_the_rest_serve(server):
    index = server.http("POST", "/v2/repository/index").json()
    assert {row["name"] for row in index if row["state"] == "READY"} == SERVED.keys()
    reasons = {row["name"]: row["reason"] for row in index}
    phrases = {file.partition("/")[0]: phrase for file, (_, phrase) in FOREIGN.items()}
    for name, phrase in (phrases | {name: phrase for name, (*_, phrase) in REFUSED.items()}).items():
        assert phrase in reasons[name]
        assert reasons[name] in server.log()


def test_clients_see_dims_and_the_model_its_own_shape(stock):
    assert stock.infer("dense", {"x": floats(3, 2)})["y"].tolist() == floats(6).tolist()
    with stock.refused(400, "[3, 2]", "[1, 3, 2] came"):
        stock.infer("dense", {"x": floats(1, 3, 2)})
    metadata = stock.document("get_model_metadata", "dense")
    assert [list(map(int, each["shape"])) for each in metadata["inputs"] + metadata["outputs"]] == [[3, 2], [6]]
    assert stock.infer("pairs", {"x": floats(6)})["y"].tolist() == (2 * floats(3, 2)).tolist()
    with stock.refused(400, "'x' has shape [5]", "[-1, 2]"):
        stock.infer("pairs", {"x": floats(5)})
    assert stock.infer("scalars", {"steps": np.array([3])})["count"].tolist() == [[3]]
    with stock.refused(400, "[-1, 3]"):
        stock.infer("narrow", {"x": floats(1, 4)})


def test_the_reported_config_holds_what_is_honoured(server, stock):
    dense = config_of(stock, "dense")
    (given,), (result,) = dense["input"], dense["output"]
    assert (given["format"], list(map(int, given["reshape"]["shape"]))) == ("FORMAT_NCHW", [1, 3, 2])
    assert (result["label_filename"], list(dense["version_policy"])) == ("labels.txt", ["latest"])
    assert not dense.keys() & {"instance_group", "dynamic_batching", "sequence_batching", "model_transaction_policy"}
    assert config_of(stock, "lookup")["model_warmup"][0]["inputs"]["ids"]["input_data_file"] == "ids"
    policy = config_of(stock, "yielding")["dynamic_batching"]["default_queue_policy"]
    assert policy["default_timeout_microseconds"] == (20000 if stock.door == "http" else "20000")
    assert b"null" not in server.http("GET", "/v2/models/lookup/config").body


def test_a_reported_config_can_be_loaded_again(stock):
    for name in ("lookup", "yielding", "squares", "column"):
        reported = stock.document("get_model_config", name)
        stock.call("load_model", name, config=json.dumps(reported))
        assert stock.document("get_model_config", name) == reported


def test_labels_name_the_classes(stock):
    asked = [stock.output("y", class_count=2)]
    best = stock.call("infer", "dense", [stock.tensor("x", floats(3, 2))], outputs=asked).as_numpy("y")
    assert [text.split(b":")[1:] for text in best] == [[b"5", b"f"], [b"4", b"e"]]


def test_whole_shapes_without_a_max_batch_size_are_classified_as_a_whole(stock):
    asked = [stock.output("y", class_count=1)]
    result = stock.call("infer", "unbatched", [stock.tensor("x", floats(2, 3))], outputs=asked)
    assert result.as_numpy("y").tolist() == [b"5.000000:5"]


@pytest.mark.parametrize(
    ("name", "request_of", "answer_of", "runs"),
    [
        ("lookup", lambda n: {"ids": np.arange(n, 2 * n)[:, None]}, lambda n: TABLE[n : 2 * n], 1),
        ("squares", lambda n: {"x": floats(n, 2, 2, start=n)}, lambda n: 2 * floats(n, 4, 1, start=n), 1),
        ("pairs", lambda n: {"x": floats(2 * n)}, lambda n: 2 * floats(n, 2), 3),
    ],
)
def test_reshaped_requests_merge_only_where_rows_stay_rows(server, threads, name, request_of, answer_of, runs):
    stock = StockClient(server, "grpc")
    for _ in range(3):  # a first run is slow, and would be predicted to be
        stock.infer(name, request_of(3))
    before = server.statistics(name)["execution_count"]
    with server.device_held():
        asked = {rows: threads.submit(stock.infer, name, request_of(rows)) for rows in (1, 3, 2)}
        server.wait_for_queue(3)
    for rows, reply in asked.items():
        (answer,) = reply.result().values()
        assert answer.tolist() == answer_of(rows).tolist()
    assert server.statistics(name)["execution_count"] - before == runs


def test_an_ensemble_of_a_reshaped_model(server, stock):
    assert stock.infer("ensemble", {"image": floats(3, 2, 2)})["scores"].tolist() == (2 * floats(3, 4, 1)).tolist()
    config = config_of(stock, "ensemble")
    (step,) = config["ensemble_scheduling"]["step"]
    assert (step["model_name"], int(step["model_version"]), step["input_map"]) == ("squares", -1, {"x": "image"})
    assert "model_warmup" not in config
    assert "model 'ensemble': these fields of its config are ignored: 'model_warmup'" in server.log()


def test_ignored_fields_are_logged_once_for_each_load(server):
    line = "model 'dense': these fields of its config are ignored: 'optimization', 'instance_group'"
    assert server.log().count(line) == 1
    StockClient(server, "http").call("load_model", "dense")
    assert server.log().count(line) == 2


def test_a_default_timeout_bounds_only_the_wait(server, stock, threads):
    row = {"x": floats(1, 1)}
    with server.device_held():
        patient = threads.submit(stock.infer, "yielding", row, timeout=50_000_000)
        server.wait_for_queue(1)
        for name, options in [("impatient", {}), ("impatient", {"timeout": 50_000_000}), ("yielding", {})]:
            with stock.refused(504, "20000 microseconds", "default_timeout_microseconds"):
                stock.infer(name, row, **options)
    assert patient.result()["y"] == 0


def test_a_run_may_outlast_the_default_timeout(server):
    stock = StockClient(server, "http")
    stock.infer("spin", {"steps": 1})  # after this, the device is free
    with stock.refused(504, "timeout of 200000 microseconds"):
        stock.infer("hasty_spin", {"steps": onnx_models.ENDLESS}, timeout=200_000)


def test_warm_up_runs_in_every_worker_and_counts_as_no_request(server):
    def warm_ups():
        return server.log().count("model 'strings' version 1 is warmed up")

    assert (warm_ups(), server.statistics("strings")["execution_count"]) == (1, 0)
    server.kill_worker()
    wait_until(lambda: warm_ups() == 2)


@pytest.mark.slow
def test_an_endless_warm_up_is_stopped(tmp_path):
    write(tmp_path / "spin", onnx_models.spin(), warm_up("steps", 'input_data_file: "wild"'))
    with Server("--models", tmp_path, "--max-run-seconds=0.3") as server:
        assert "max_run_seconds" in server.http("POST", "/v2/repository/index").json()[0]["reason"]
        assert server.status()["worker_restarts"] == 0


@pytest.mark.slow
def test_a_warm_up_that_kills_the_worker_fails_only_its_model(tmp_path):
    write(tmp_path / "fragile", onnx_models.fragile(), warm_up("x", "dims: [ 0, 1, 1 ] zero_data: true"))
    write(tmp_path / "squares", *SERVED["squares"])
    with Server("--models", tmp_path) as server:
        fragile, squares = server.http("POST", "/v2/repository/index").json()
        assert ("kills the worker" in fragile["reason"], squares["state"]) == (True, "READY")


@pytest.mark.slow
def test_reshapes_warm_up_and_positional_names_on_the_torch_backend(tmp_path):
    import torch

    from tests.support import torch_models

    write(tmp_path / "onnx", *SERVED["squares"])
    torch_models.save(tmp_path / "program/1/model.pt2", torch_models.Function(lambda x: x * 2), torch.ones(2, 4))
    config = SERVED["squares"][1].replace('"x"', '"INPUT__0"').replace('"y"', '"logits"')
    (tmp_path / "program/config.pbtxt").write_text(f'platform: "pytorch_libtorch" {config}')
    with Server("--models", tmp_path, "--device", "torch-cpu") as server, server.client("grpc") as pier:
        assert server.log().count("is warmed up on torch-cpu") == 2
        for name, given, result in [("onnx", "x", "y"), ("program", "INPUT__0", "logits")]:
            kept = pier.infer(name, {given: pier.put(floats(3, 2, 2))}, keep=True)
            assert kept[result].numpy().tolist() == (2 * floats(3, 4, 1)).tolist()
        with pytest.raises(OdlaError, match="INPUT__0"):
            pier.infer("program", {"x": floats(3, 2, 2)})


@pytest.mark.slow
def test_a_reshaped_request_is_sliced_by_rows(tmp_path):
    config = """max_batch_size: 1000 input { name: "m0" dims: [ -1, 16, 16 ] reshape { shape: [ -1, 256 ] } }
        output { name: "y" dims: [ 16, 16 ] reshape { shape: 256 } }"""
    write(tmp_path / "slow", onnx_models.slow_rows(96), config)
    x = np.random.default_rng(0).random((256, 128, 16, 16), np.float32)
    with Server("--models", tmp_path, "--threads=1") as server, server.client("grpc") as pier:
        for rows in (4, 4, 256):
            turned = np.roll(x[:rows].max(1), -6, axis=1)  # 96 places of 256
            np.testing.assert_array_equal(pier.infer("slow", {"m0": x[:rows]})["y"], turned)
        assert server.statistics("slow")["execution_count"] > 3
