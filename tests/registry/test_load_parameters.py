"""Loading with `config` and `file:` parameters, through the stock client. Each upload's trial costs a process."""

import base64
import json
import struct

import numpy as np
import onnx
import pytest

from tensorpier_server.api import load_parameters
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.http_codec import finish
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.onnx_models import TABLE, save, scale
from tests.support.server import wait_until
from tests.support.stock_client import StockClient

ONE = {"x": floats(1, 1, start=1)}
THREE_ROWS = {"x": floats(3, 1)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loads")
    for version in (1, 2):
        save(scale(version), folder / f"models/shared/{version}/model.onnx")
    (folder / "models/shared/config.pbtxt").write_text("max_batch_size: 4")
    save(scale(5), folder / "models/lone.onnx")
    (folder / "uploads").mkdir()
    tenants = {"alice": {"upload": True}, "guest": {}, "root": {"admin": True}}
    with KeyedServer(folder, tenants, models=folder / "models", upload_dir=folder / "uploads") as running:
        running.upload_dir = folder / "uploads"
        yield running


@pytest.fixture
def stock_of(server, door):
    return lambda tenant: StockClient(server, door, f"Bearer {key_of(tenant)}")


@pytest.fixture
def alice(server, stock_of):
    """Afterwards, nothing of her uploads may be left."""
    stock = stock_of("alice")
    yield stock
    for name in server.http("GET", "/v1/usage").json()[0]["uploads"]:
        stock.call("unload_model", name)
    assert server.http("GET", "/v1/usage").json()[0]["memory_bytes"] == 0
    wait_until(lambda: not list(server.upload_dir.glob("*/*")))


def model_file(factor, version=1):
    return {f"file:{version}/model.onnx": scale(factor).SerializeToString()}


def versions(stock, name):
    return stock.document("get_model_metadata", name)["versions"]


def test_files_without_a_config_or_with_a_corrupt_model_leave_the_earlier_version_serving(alice, stock_of):
    alice.call("load_model", "own", config='{"backend": "onnxruntime"}', files=model_file(3))
    with alice.refused(400, "needs the parameter config"):
        alice.call("load_model", "own", files=model_file(4, version=2))
    with alice.refused(400, "'own' failed to load", "model.onnx"):
        alice.call("load_model", "own", config="{}", files={"file:2/model.onnx": b"this is not a model"})
    assert (alice.infer("own", ONE)["y"], versions(alice, "own")) == (3, ["1"])
    with stock_of("root").refused(404, "unknown model"):
        stock_of("root").infer("own", ONE)


def test_a_config_alone_lasts_until_the_next_plain_load(stock_of):
    root, guest = stock_of("root"), stock_of("guest")
    root.call("load_model", "shared", config='{"maxBatchSize": "2", "versionPolicy": {"specific": {"versions": [1]}}}')
    assert (guest.infer("shared", ONE)["y"], versions(guest, "shared")) == (1, ["1"])
    with root.refused(400, "has the inputs 'x'"):
        root.call("load_model", "shared", config='{"input": [{"name": "z"}]}')
    with guest.refused(400, "at most 2 rows"):
        guest.infer("shared", THREE_ROWS)
    root.call("load_model", "shared")
    assert (guest.infer("shared", THREE_ROWS)["y"].shape, versions(guest, "shared")) == ((3, 1), ["1", "2"])

    root.call("load_model", "lone", config='{"max_batch_size": 2}')
    with guest.refused(400, "at most 2 rows"):
        guest.infer("lone", THREE_ROWS)


def test_each_kind_of_load_needs_its_right(alice, stock_of):
    with alice.refused(403, "admin"):
        alice.call("load_model", "shared", config="{}")
    with alice.refused(403, "upload"):
        stock_of("guest").call("load_model", "own", config="{}", files=model_file(2))


@pytest.mark.parametrize(
    ("config", "files", "code", "phrase"),
    [
        ("max_batch_size: 2", {}, 400, "JSON"),
        (json.dumps({"name": "n" * 70_000}), {}, 413, "65536"),
        ('{"backend": "python"}', {}, 501, "'python'"),
        ('{"backend": "pytorch"}', {}, 501, "only ONNX"),
        ('{"output": [{"name": "y", "label_filename": "../labels.txt"}]}', {}, 400, "outside"),
        ('{"version_policy": {"specific": {"versions": [7]}}}', {}, 400, "version 7"),
        ("{}", {"file:../model.txt": b""}, 400, "inside the upload"),
        ("{}", {"file:1/model.py": b""}, 400, "cannot be uploaded"),
        ("{}", {"file:notes.bin": b""}, 400, "'notes.bin'"),
        ("{}", {"file:1/other.onnx": b""}, 400, "one .onnx file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_upload_that_is_refused_before_its_trial(alice, config, files, code, phrase):
    with alice.refused(code, phrase):
        alice.call("load_model", "own", config=config, files=model_file(2) | files)


@pytest.mark.parametrize("content", ["not base64!", "é", "QUJDR", 123456, None])
def test_a_file_that_is_not_base64(server, content):
    body = {"parameters": {"config": "{}", "file:1/model.onnx": content}}
    reply = server.http("POST", "/v2/repository/models/own/load", body)
    assert (reply.code, "base64" in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_a_long_file_is_decoded_however_its_json_is_escaped(encode):
    content = np.random.default_rng(0).bytes(1_000_001)
    body = json.dumps({"parameters": {"file:w": encode(content).decode()}})
    for written in (body, body.replace("/", r"\/").replace("+", r"\u002b").replace("=", r"\u003d")):
        assert finish(load_parameters.from_http(written.encode(), UNCOUNTED)) == (None, {"w": content})


@pytest.mark.slow
@pytest.mark.parametrize("door", ["http"])
def test_a_body_written_by_hand(server, alice):
    wrapped = base64.encodebytes(scale(2).SerializeToString()).decode()
    body = {"parameters": {"config": {"max_batch_size": 2}, "file:model.onnx": wrapped}}
    assert server.http("POST", "/v2/repository/models/own/load", body).code == 200
    assert alice.document("get_model_config", "own")["max_batch_size"] == 2


@pytest.mark.slow
def test_an_upload_with_weights_labels_and_warm_up_data(alice, tmp_path):
    onnx.save(onnx_models.lookup(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    files = {
        "file:1/model.onnx": (tmp_path / "m.onnx").read_bytes(),
        "file:1/w.bin": (tmp_path / "w.bin").read_bytes(),
        "file:1/classes.csv": b"a\r\nb\r\nc\r\nd",
        "file:warmup/ids": struct.pack("<q", 9),
    }
    config = {
        "max_batch_size": 4,
        "output": [{"name": "vectors", "label_filename": "1/classes.csv"}],
        "model_warmup": [{"batch_size": 2, "inputs": {"ids": {"data_type": "TYPE_INT64", "input_data_file": "ids"}}}],
    }
    alice.call("load_model", "own", config=json.dumps(config), files=files)
    ids, asked = [alice.tensor("ids", np.array([1]))], [alice.output("vectors", class_count=1)]
    assert alice.call("infer", "own", ids, outputs=asked).as_numpy("vectors").item().endswith(b":3:d")
    with alice.refused(400, "model_warmup 0 failed"):
        alice.call("load_model", "own", config=json.dumps(config), files=files | {"file:warmup/ids": b"\x7f" * 8})
    vast = {"model_warmup": [{"inputs": {"ids": {"dims": [2**40], "zero_data": True}}}]}
    with alice.refused(413, "run_memory"):
        alice.call("load_model", "own", config=json.dumps(vast))
    assert alice.infer("own", {"ids": [2]})["vectors"].tolist() == TABLE[[2]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("door", ["grpc"])
def test_an_upload_of_two_versions_under_another_config_and_back(alice):
    alice.call("load_model", "own", config="{}", files=model_file(3) | model_file(4, version=10))
    assert [alice.infer("own", ONE, model_version=version)["y"] for version in ("1", "10", "")] == [3, 4, 4]
    alice.call("load_model", "own", config='{"max_batch_size": 2, "version_policy": {"latest": {"num_versions": 1}}}')
    assert versions(alice, "own") == ["10"]
    with alice.refused(400, "at most 2 rows"):
        alice.infer("own", THREE_ROWS)
    alice.call("load_model", "own")
    assert (versions(alice, "own"), alice.infer("own", THREE_ROWS)["y"].shape) == (["1", "10"], (3, 1))


@pytest.mark.slow
@pytest.mark.parametrize("door", ["grpc"])
def test_an_unload_during_a_reload_leaves_nothing(server, alice, threads):
    alice.call("load_model", "own", config="{}", files=model_file(3))
    reloading = threads.submit(alice.call, "load_model", "own", config='{"a_marker": 1}')
    wait_until(lambda: "a_marker" in server.log())
    alice.call("unload_model", "own")
    reloading.exception()  # it may have won the race
    with alice.refused(404, "unknown model"):
        alice.infer("own", ONE)
