"""Tenants' own models, uploaded to a real server. Each load costs a process, so tests share them."""

import asyncio
import shutil

import numpy as np
import onnx
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal, usage
from tests.support.onnx_models import FLOAT, model, node, save, scale, value
from tests.support.server import wait_until

INVALID, MISSING, NO_ROOM = OdlaStatus.INVALID_PARAM, OdlaStatus.FILE_NOT_EXIST, OdlaStatus.MEM_ERROR
ONE = {"x": np.float32([[1]])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploads")
    save(scale(100), folder / "models/shared.onnx")
    (folder / "uploads").mkdir()
    may = {"upload": True}
    tenants = {"alice": may, "bob": may, "small": may | {"memory": "2MiB"}, "guest": {}, "root": {"admin": True}}
    settings = {"models": folder / "models", "upload_dir": folder / "uploads", "max_request": "1MiB"}
    with KeyedServer(folder, tenants, **settings, lease_seconds=1, max_run_seconds=3, run_memory="256MiB") as running:
        running.upload_dir = folder / "uploads"
        yield running
    assert not list(running.upload_dir.iterdir())


@pytest.fixture
def connect(server):
    """Makes clients, and afterwards deletes what they uploaded."""
    clients = []

    def connected(tenant, door="grpc"):
        clients.append(server.tenant(tenant, door))
        return clients[-1]

    yield connected
    for client in clients:
        with client:
            for name in client.usage()[0]["uploads"]:
                client.unload(name)


def saved(built, path):
    save(built, path)
    return path


def save_table(path, rows, location):
    """A lookup whose table, of 16 bytes a row, lies in a file of its own."""
    built = onnx_models.lookup()
    built.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(floats(rows, 4), "table"))
    onnx.save(built, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def folding(operation, *shape):
    """While it loads, it applies `operation`, from `zeros` to `folded`, to a constant of this shape."""
    nodes = [node("ConstantOfShape", ["shape"], ["zeros"]), operation, node("Add", ["x", "folded"], ["y"])]
    return model(nodes, [value("x", FLOAT, [1])], [value("y", FLOAT, None)], shape=np.array(shape))


def holds_nothing(pier):
    return (usage(pier)["uploads"], usage(pier)["memory_bytes"]) == ([], 0)


def call(server, tenant, method, path, body=None):
    return server.http(method, path, body, {"authorization": f"Bearer {key_of(tenant)}"})


def begin(server, tenant, files, name="begun"):
    files = [{"path": path, "size": size} for path, size in files.items()]
    return call(server, tenant, "POST", "/v1/uploads", {"name": name, "files": files})


@pytest.mark.parametrize(("door", "weights"), [("http", "table.onnx_data"), ("grpc", "table.onnx.data")])
def test_a_model_of_many_chunks_serves_until_it_is_unloaded(server, connect, tmp_path, door, weights):
    pier, rows = connect("alice", door), 200_000
    assert pier.upload(save_table(tmp_path / "table.onnx", rows, weights)) == "table"
    ids = np.arange(0, rows, 997)
    assert pier.infer("table", {"ids": ids})["vectors"].tolist() == floats(rows, 4)[ids].tolist()
    assert usage(pier)["uploads"] == ["table"]
    assert usage(pier)["memory_bytes"] >= 16 * rows
    pier.unload("table")
    refusal(MISSING, pier.infer, "table", {"ids": ids})
    assert holds_nothing(pier)
    wait_until(lambda: not list(server.upload_dir.rglob("*.onnx*")), seconds=5)


def test_a_folder_with_a_version_config_and_labels(server, connect, tmp_path):
    folder = tmp_path / "ranker"
    save(scale(2), folder / "2/model.onnx")
    (folder / "config.pbtxt").write_text("max_batch_size: 2")
    (folder / "labels.txt").touch()
    save(scale(3), folder / ".hidden/model.onnx")

    async def upload():
        async with server.tenant("alice", "http", tensorpier.AsyncClient) as pier:
            return await pier.upload(folder)

    pier = connect("alice")
    assert asyncio.run(upload()) == "ranker"
    shutil.rmtree(folder)
    assert pier.infer("ranker", ONE, version=2)["y"] == 2
    assert "2" in refusal(INVALID, pier.infer, "ranker", {"x": floats(3, 1)})


def test_an_upload_is_private_and_outlives_the_worker(server, connect, tmp_path):
    def seen_by(pier):
        calls = [(pier.infer, "secret", ONE), (pier.model_metadata, "secret")]
        return [refusal(MISSING, *asked) for asked in calls], [row["name"] for row in pier.models()]

    alice, others = connect("alice"), [connect("bob", "http"), connect("bob"), connect("root")]
    before = [seen_by(other) for other in others]
    alice.upload(saved(scale(2), tmp_path / "double.onnx"), name="secret")
    assert [seen_by(other) for other in others] == before
    assert "secret" in [row["name"] for row in alice.models()]
    with pytest.raises(tensorpier.OdlaError):
        others[0].unload("secret")
    server.kill_worker()
    assert alice.infer("secret", ONE)["y"] == 2


def test_an_upload_shadows_replaces_and_survives_a_failed_replacement(connect, tmp_path):
    alice, bob = connect("alice"), connect("bob")
    for factor in (2, 3):
        alice.upload(saved(scale(factor), tmp_path / "shared.onnx"))
        assert [pier.infer("shared", ONE)["y"].item() for pier in (alice, bob)] == [factor, 100]
    held = usage(alice)["memory_bytes"]
    (tmp_path / "shared.onnx").write_bytes(b"this is not a model")
    assert "model.onnx" in refusal(INVALID, alice.upload, tmp_path / "shared.onnx")
    assert (alice.infer("shared", ONE)["y"].item(), usage(alice)["memory_bytes"]) == (3, held)
    alice.unload("shared")
    assert alice.infer("shared", ONE)["y"] == 100


def test_uploading_is_a_right(connect, tmp_path, door):
    path = saved(scale(2), tmp_path / "double.onnx")
    assert "upload" in refusal(OdlaStatus.FAILURE, connect("guest", door).upload, path)


def test_an_upload_counts_from_its_start_and_expires_if_abandoned(server, connect, tmp_path):
    pier = connect("small")
    assert "memory" in refusal(NO_ROOM, pier.upload, save_table(tmp_path / "big.onnx", 200_000, "big.onnx_data"))
    ticket = begin(server, "small", {"model.onnx": 3 * MIB // 2}).json()
    assert begin(server, "small", {"model.onnx": MIB}, name="second").code == 429
    assert "memory" in refusal(NO_ROOM, pier.put, np.zeros(3 * MIB // 4, np.uint8))
    wait_until(lambda: holds_nothing(pier), seconds=10)
    assert call(server, "small", "PUT", f"/v1/uploads/{ticket['id']}/files/0/0", b"late").code == 404


def test_chunks_go_in_order_and_only_from_their_owner(server):
    def answer(tenant, method, route, body=None):
        return call(server, tenant, method, f"/v1/uploads/{ticket['id']}{route}", body).code

    ticket = begin(server, "alice", {"model.onnx": 8}).json()
    assert [answer("alice", "PUT", "/files/0/0", b"1234") for _ in range(2)] == [200, 200]
    wrong = [("/files/0/6", b"78"), ("/files/0/4", b"56789"), ("/files/1/0", b"1")]
    assert [answer("alice", "PUT", *chunk) for chunk in wrong] == [400] * 3
    theirs = [("PUT", "/files/0/4", b"5678"), ("POST", "/finish"), ("DELETE", "")]
    assert [answer("bob", *asked) for asked in theirs] == [404] * 3
    assert answer("alice", "POST", "/finish") == 400
    answer("alice", "DELETE", "")
    assert answer("alice", "PUT", "/files/0/4", b"5678") == 404


@pytest.mark.parametrize("path", ["../model.onnx", "/model.onnx", "1/../../model.onnx", ""])
def test_a_file_cannot_lie_outside_the_upload(server, path):
    assert begin(server, "alice", {"model.onnx": 1, path: 1}).json()["odla_status"] == INVALID.wire_name


@pytest.mark.parametrize("name", ["", "a/b"])
def test_a_name_must_be_one_that_a_route_can_hold(connect, tmp_path, name):
    assert "name" in refusal(INVALID, connect("alice").upload, saved(scale(2), tmp_path / "m.onnx"), name=name)


def test_only_what_belongs_to_an_onnx_model_is_taken(connect, tmp_path):
    pier = connect("alice")
    save(scale(2), tmp_path / "model.onnx")
    (tmp_path / "model.py").write_text("print('hello')")
    assert "model.py" in refusal(INVALID, pier.upload, tmp_path)
    (tmp_path / "model.py").rename(tmp_path / "unnamed.bin")
    assert "unnamed.bin" in refusal(INVALID, pier.upload, tmp_path)
    (tmp_path / "unnamed.bin").rename(tmp_path / "second.onnx")
    assert "one .onnx file" in refusal(INVALID, pier.upload, tmp_path)
    assert holds_nothing(pier)


@pytest.mark.parametrize("way", ["absolute", "relative", "config"])
def test_a_model_cannot_name_data_outside_itself(connect, tmp_path, way):
    pier, folder = connect("alice"), tmp_path / "upload"
    built = onnx.load(save_table(tmp_path / "outside.onnx", 10, "outside.bin"), load_external_data=False)
    if way == "config":
        save(scale(2), folder / "model.onnx")
        (folder / "config.pbtxt").write_text(f'default_model_filename: "{tmp_path}/outside.onnx"')
    else:
        location = next(entry for entry in built.graph.initializer[0].external_data if entry.key == "location")
        location.value = str(tmp_path / "outside.bin") if way == "absolute" else "../outside.bin"
        save(built, folder / "model.onnx")
    assert "outside" in refusal(INVALID, pier.upload, folder)
    assert holds_nothing(pier)


def test_a_load_past_its_time_or_memory_fails_alone(connect, tmp_path, threads):
    greedy = folding(node("Cos", ["zeros"], ["folded"]), 200 * MIB)
    slow = folding(node("MaxPool", ["zeros"], ["folded"], kernel_shape=[1024, 1024]), 1, 1, 2048, 2048)
    alice, bob = connect("alice"), connect("bob")
    restarts = bob.status()["worker_restarts"]
    loading = threads.submit(refusal, OdlaStatus.TIMEOUT, alice.upload, saved(slow, tmp_path / "slow.onnx"))
    assert "run_memory" in refusal(NO_ROOM, bob.upload, saved(greedy, tmp_path / "greedy.onnx"))
    assert bob.infer("shared", ONE)["y"] == 100
    assert "max_run_seconds" in loading.result()
    assert (holds_nothing(alice), holds_nothing(bob)) == (True, True)
    assert bob.status()["worker_restarts"] == restarts
