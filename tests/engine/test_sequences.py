"""Sequences whose state the server holds, on an ONNX model and through stock clients."""

import random
import time

import numpy as np
import pytest
from onnx import TensorProto

from tensorpier import OdlaError
from tensorpier_server.registry.model_config import read_model_config
from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of, usage
from tests.support.onnx_models import FLOAT, model, node, save, value
from tests.support.server import wait_until
from tests.support.stock_client import StockClient
from tests.support.stock_stream import StockStream

START = "must specify the START flag"
SUMS = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output [{ name: "sum" data_type: TYPE_FP32 dims: 1 }, { name: "flags" data_type: TYPE_FP32 dims: 4 }]
sequence_batching {
  max_sequence_idle_microseconds: IDLE
  control_input [
    { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
    { name: "end" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 7] } },
    { name: "ready" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }]
  state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
          initial_state { data_type: TYPE_FP32 dims: 1 data_file: "first" } }
}"""
GROWS = """max_batch_size: 0 sequence_batching { max_sequence_idle_microseconds: 600000000
  state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: -1
          initial_state { dims: 0 zero_data: true } } }"""
ENSEMBLE = """platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }
ensemble_scheduling { step [
  { model_name: "double" input_map { key: "x" value: "x" } output_map { key: "y" value: "twice" } },
  { model_name: "sums" input_map { key: "x" value: "twice" } output_map { key: "sum" value: "y" } }] }"""


def sums():
    """Adds its inputs up, and also returns its control inputs."""
    kinds = {"start": FLOAT, "end": TensorProto.INT32, "ready": TensorProto.BOOL, "id": TensorProto.INT32}
    nodes = [node("Add", ["x", "before"], ["after"]), node("Identity", ["after"], ["sum"])]
    nodes += [node("Cast", [name], [f"{name}_"], to=FLOAT) for name in kinds]
    nodes += [node("Concat", [f"{name}_" for name in kinds], ["flags"], axis=1)]
    inputs = [value(name, kind, ["batch", 1]) for name, kind in ({"x": FLOAT, "before": FLOAT} | kinds).items()]
    outputs = [value(name, FLOAT, ["batch", size]) for name, size in (("sum", 1), ("after", 1), ("flags", 4))]
    return model(nodes, inputs, outputs)


def grows():
    nodes = [node("Concat", ["before", "x"], ["after"], axis=0), node("Size", ["after"], ["size"])]
    outputs = [value("after", FLOAT, ["m"]), value("size", TensorProto.INT64, [])]
    return model(nodes, [value("x", FLOAT, ["n"]), value("before", FLOAT, ["k"])], outputs)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    configs = {"sums": SUMS.replace("IDLE", "600000000"), "hasty": SUMS.replace("IDLE", "200000"), "grows": GROWS}
    for name, config in (configs | {"both": ENSEMBLE}).items():
        (home := folder / "models" / name / "initial_state").mkdir(parents=True)
        (home / "first").write_bytes(np.float32(100).tobytes())
        home.with_name("config.pbtxt").write_text(config)
        if name in configs:
            save(grows() if name == "grows" else sums(), home.with_name("1") / "model.onnx")
    save(onnx_models.scale(2), folder / "models/double.onnx")
    save(onnx_models.spin(), folder / "models/spin.onnx")
    tenants = {"a": {"admin": True}, "b": {}, "small": {"memory": 1000}}
    with KeyedServer(folder, tenants, models=folder / "models", short_lane=False) as running:
        yield running


@pytest.fixture
def stock(server, door):
    return StockClient(server, door, f"Bearer {key_of('a')}")


def add(stock, sequence, number, start=False, end=False, model="sums", output="sum"):
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return stock.infer(model, {"x": np.float32([[number]])}, **flags)[output].ravel().tolist()


def test_the_model_gets_its_controls_and_its_state_and_clients_see_neither(stock):
    assert add(stock, 12, 1, start=True, output="flags") == [1, 5, 1, 12]
    assert add(stock, 12, 2) == [103]
    assert add(stock, 12, 3, end=True, output="flags") == [0, 7, 1, 12]
    with stock.refused(400, START):
        add(stock, 12, 4)
    assert add(stock, 12, 5, start=True) == add(stock, 12, 5, start=True, end=True) == [105]
    metadata, config = (stock.document(f"get_model_{what}", "sums") for what in ("metadata", "config"))
    assert [[each["name"] for each in metadata[side]] for side in ("inputs", "outputs")] == [["x"], ["sum", "flags"]]
    assert len(config.get("config", config)["sequence_batching"]["control_input"]) == 4


def test_a_wrong_request_leaves_its_sequence_as_it_was(stock):
    one, flags = np.float32([[1]]), {"sequence_id": 13, "sequence_start": True}
    add(stock, 13, 1, start=True)
    for inputs, options, phrase in [
        ({"x": one}, {}, "correlation ID"),
        ({"x": np.float32([[1], [2]])}, flags, "one row"),
        ({"x": one, "before": one}, flags, "'before' is unknown"),
        ({"x": one}, flags | {"outputs": ["after"]}, "'after' is unknown"),
        ({"x": one}, flags | {"sequence_id": "text"}, "a number up to"),
        ({"x": one}, flags | {"sequence_id": 2**31}, "a number up to"),
    ]:
        with stock.refused(400, phrase):
            stock.infer("sums", inputs, **options)
    assert add(stock, 13, 1, end=True) == [102]


def test_a_sequence_is_private_to_its_tenant(server, stock, door):
    other = StockClient(server, door, f"Bearer {key_of('b')}")
    add(stock, 14, 1, start=True)
    with other.refused(400, START):
        add(other, 14, 50)
    assert add(other, 14, 50, start=True, end=True) == [150]
    assert add(stock, 14, 1, end=True) == [102]


@pytest.mark.parametrize(("name", "output", "factor"), [("sums", "sum", 1), ("both", "y", 2)])
def test_interleaved_sequences_run_in_order_and_share_batches(server, name, output, factor):
    chance, totals, expected = random.Random(0), {}, {}
    before = server.statistics("sums")["execution_count"]
    with StockStream(server, authorization=f"Bearer {key_of('a')}") as stream:
        stream.send("double", {"x": np.float32([[1]])})  # a stream reads ahead once it has seen a reply's size
        stream.reply()
        with server.device_held():
            for at in range(200):
                sequence, number = chance.randrange(1, 9), chance.randrange(100)
                start, end = sequence not in totals or chance.random() < 0.05, chance.random() < 0.1
                expected[str(at)] = totals[sequence] = (100 if start else totals[sequence]) + factor * number
                flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
                stream.send(name, {"x": np.float32([[number]])}, request_id=str(at), **flags)
                if end:
                    del totals[sequence]
            server.wait_for_queue(8)
        replies = [stream.reply() for _ in expected]
    assert {reply.get_response().id: reply.as_numpy(output).item() for reply in replies} == expected
    assert server.statistics("sums")["execution_count"] - before < len(expected)


def test_a_sequence_outlasts_the_worker_but_not_a_reload_or_its_idle_time(server):
    stock = StockClient(server, "http", f"Bearer {key_of('a')}")
    add(stock, 15, 1, start=True)
    server.kill_worker()
    assert add(stock, 15, 1) == [102]
    stock.call("load_model", "sums")
    with stock.refused(410, "loaded again", START):
        add(stock, 15, 1)

    with server.tenant("b") as pier:
        before, other = usage(pier)["memory_bytes"], StockClient(server, "http", f"Bearer {key_of('b')}")
        add(other, 15, 1, start=True, model="hasty")
        wait_until(lambda: usage(pier)["memory_bytes"] == before)
    with other.refused(410, "idle for 0.2 s", START):
        add(other, 15, 1, model="hasty")


def test_a_sequence_does_not_expire_while_its_request_waits(server):
    with StockStream(server, authorization=f"Bearer {key_of('a')}") as stream:
        stream.send("double", {"x": np.float32([[1]])})
        stream.reply()
        with server.device_held():
            for start in (True, False):
                stream.send("hasty", {"x": np.float32([[1]])}, sequence_id=16, sequence_start=start)
            time.sleep(0.5)
        assert [stream.reply().as_numpy("sum").item() for _ in range(2)] == [101, 102]


def test_state_counts_against_its_tenants_quota_until_the_sequence_is_closed(server):
    stock = StockClient(server, "http", f"Bearer {key_of('small')}")

    def grow(count, **flags):
        return stock.infer("grows", {"x": np.ones(count, np.float32)}, sequence_id="log", **flags)["size"].item()

    assert grow(200, sequence_start=True) == 200
    with stock.refused(413, "quota"):
        grow(100)
    assert grow(10) == 210
    with server.tenant("small") as pier:
        assert usage(pier)["memory_bytes"] == 840
        close = {"inputs": [], "parameters": {"sequence_id": "log", "sequence_end": True}}
        assert server.http("POST", "/v2/models/grows/infer", close, key=key_of("small")).code == 200
        assert usage(pier)["memory_bytes"] == 0


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('control_input { name: "a" }', "exactly one control"),
        ('control_input { name: "a" control { int32_false_true: 1 } }', "two values"),
        ('control_input { name: "a" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32 } }', "an integer"),
        ('control_input { name: "a" control { fp32_false_true: [0, 1] } }' * 2, "of one kind"),
        ('state { input_name: "a" output_name: "b" }', "needs a data_type"),
        ('state { input_name: "a" data_type: TYPE_FP32 }', "names of its own"),
        ('state { input_name: "a" data_type: TYPE_FP32 dims: 2 initial_state { dims: 3 } }', "fit its dims"),
        ('state { input_name: "a" data_type: TYPE_FP32 dims: 100000000 }', "over the limit"),
        ('state { input_name: "a" data_type: TYPE_FP32 initial_state { data_file: "../../x" } }', "outside"),
        ('state { input_name: "a" data_type: TYPE_FP32 initial_state { data_file: "x" } }', "cannot be read"),
    ],
)
def test_a_config_that_is_refused(tmp_path, text, phrase):
    (tmp_path / "config.pbtxt").write_text(f"sequence_batching {{ {text} }}")
    with pytest.raises(OdlaError, match=phrase):
        read_model_config(tmp_path)
