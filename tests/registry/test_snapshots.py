"""A loaded model stays as it was, and one that failed is tried again when its files change."""

import os
import shutil

import numpy as np
import onnx
import pytest

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.keyed_server import refusal
from tests.support.onnx_models import save, weighty
from tests.support.server import Server, wait_until

MEGABYTES = 4
ENDS = {"ids": np.array([0, MEGABYTES * 2**18 - 1])}
LABELLED = 'output [{ name: "y" label_filename: "labels.txt" }]'


def write_table(folder, answer):
    """Gives the file of its weights."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    onnx.save(weighty(MEGABYTES, answer), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "weights"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Has room for one table."""
    root = tmp_path_factory.mktemp("snapshots")
    write_table(root / "models/a/1", 0)
    write_table(root / "models/lazy/1", 1)
    (root / "models/lazy/config.pbtxt").write_text(LABELLED)
    (root / "models/lazy/labels.txt").write_text("old\nold\n")
    with Server("--models", root / "models", "--device-memory=6MiB", "--state-dir", root / "state") as running:
        running.models, running.snapshots = root / "models", root / "state/snapshots"
        yield running
    assert not list(running.snapshots.iterdir())


@pytest.fixture
def pier(server):
    with server.client("http", retries=0) as client:
        yield client


@pytest.fixture
def folder(server, request):
    return server.models / "".join(filter(str.isalnum, request.node.name))[-40:]


def answer(pier, name, **options):
    return pier.infer(name, ENDS, **options)["y"].tolist()


def is_ready(server, name, version=""):
    return server.http("GET", f"/v2/models/{name}{version and '/versions/' + version}/ready").code == 200


def label(server, name):
    inputs = [{"name": "ids", "datatype": "INT64", "shape": [1], "data": [0]}]
    body = {"inputs": inputs, "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    (text,) = server.http("POST", f"/v2/models/{name}/infer", body).json()["outputs"][0]["data"]
    score, _, word = text.split(":")
    return float(score), word


def test_a_model_that_loads_on_first_use_takes_its_labels_with_its_weights(server, pier):
    index = {row["name"]: row["reason"] for row in server.http("POST", "/v2/repository/index").json()}
    write_table(server.models / "lazy/1", 2)
    (server.models / "lazy/labels.txt").write_text("new\nnew\n")
    assert label(server, "lazy") == ((2, "new") if index["lazy"] else (1, "old"))


@pytest.mark.parametrize("between", ["nothing", "eviction", "restart"])
@pytest.mark.parametrize("change", ["half overwritten", "cut short", "replaced", "deleted"])
def test_a_loaded_model_outlasts_its_files(server, pier, folder, tmp_path, change, between):
    weights, new = write_table(folder / "2", 2), write_table(tmp_path / "new", 3).read_bytes()
    write_table(folder / "1", 1)
    (folder / "config.pbtxt").write_text(LABELLED)
    (folder / "labels.txt").write_text("old\nold\n")
    pier.load(folder.name)
    restarts = server.status()["worker_restarts"]

    (folder / "labels.txt").write_text("new\nnew\n")
    if change == "half overwritten":
        with weights.open("r+b") as file:
            file.write(new[: len(new) // 2])
    elif change == "cut short":
        weights.write_bytes(new[:100])
    elif change == "replaced":
        save(onnx_models.scale(2), folder / "2/model.onnx")
    else:
        shutil.rmtree(folder)
    if between == "eviction":
        answer(pier, "a")
    elif between == "restart":
        server.kill_worker()

    assert answer(pier, folder.name) == [2, 2]
    assert label(server, folder.name) == (2, "old")
    assert server.status()["worker_restarts"] == restarts + (between == "restart")
    pier.unload(folder.name)
    wait_until(lambda: len(list(server.snapshots.iterdir())) <= 2)


@pytest.mark.parametrize("lacking", ["model.onnx", "weights", "half of the weights", "labels.txt"])
def test_a_version_that_was_caught_half_copied_serves_once_it_is_whole(server, pier, folder, lacking):
    write_table(folder / "1", 1)
    pier.load(folder.name)
    write_table(folder / "2", 2)
    (folder / "config.pbtxt").write_text(LABELLED)
    (folder / "labels.txt").write_text("a\nb\n")
    late = next(folder.glob("labels.txt" if lacking == "labels.txt" else f"2/{lacking.split()[-1]}"))
    whole = late.read_bytes()
    if "half" in lacking:
        os.truncate(late, len(whole) // 2)
    else:
        late.unlink()
    assert server.http("POST", f"/v2/repository/models/{folder.name}/load").code != 200
    assert answer(pier, folder.name) == [1, 1]

    late.write_bytes(whole)
    wait_until(lambda: is_ready(server, folder.name, "2"))
    assert answer(pier, folder.name) == [2, 2]
    pier.unload(folder.name)


@pytest.mark.slow
@pytest.mark.parametrize("writing", ["weights", ".weights.Xa12"])
def test_weights_that_are_being_written_are_not_loaded(server, pier, folder, tmp_path, writing):
    weights, new = write_table(folder / "1", 1), write_table(tmp_path / "new", 2).read_bytes()
    pier.load(folder.name)
    weights.with_name(writing).touch()
    with weights.with_name(writing).open("r+b", buffering=0) as file:
        file.write(new[: len(new) // 2])
        assert f"{writing} is still being written" in refusal(OdlaStatus.RECOVERABLE_ERR, pier.load, folder.name)
        assert answer(pier, folder.name) == [1, 1]
        file.write(new[len(new) // 2 :])
    weights.with_name(writing).rename(weights)
    wait_until(lambda: answer(pier, folder.name) != [1, 1])
    assert answer(pier, folder.name) == [2, 2]
    pier.unload(folder.name)


def test_a_retry_that_caught_the_new_graph_with_the_old_weights_follows_the_weights_too(server, pier, folder, tmp_path):
    weights, graph = write_table(folder / "1", 1), (folder / "1/model.onnx").read_bytes()
    (folder / "1/model.onnx").write_bytes(graph[:20])
    assert server.http("POST", f"/v2/repository/models/{folder.name}/load").code != 200
    (folder / "1/model.onnx").write_bytes(graph)
    wait_until(lambda: is_ready(server, folder.name))
    write_table(tmp_path / "new", 2).rename(weights)
    wait_until(lambda: answer(pier, folder.name) == [2, 2])
    pier.unload(folder.name)


def test_a_failed_model_that_is_removed_and_copied_in_again_serves(server, pier, folder):
    write_table(folder / "1", 1).unlink()
    assert server.http("POST", f"/v2/repository/models/{folder.name}/load").code != 200
    shutil.rmtree(folder)
    wait_until(lambda: f"model '{folder.name}' failed to load" in server.log())
    assert folder.name not in server.http("POST", "/v2/repository/index").body.decode()
    write_table(folder / "1", 2)
    wait_until(lambda: is_ready(server, folder.name))
    pier.unload(folder.name)


def test_a_rollback_that_failed_is_retried_as_a_rollback(server, pier, folder):
    weights = write_table(folder / "1", 1)
    write_table(folder / "2", 2)
    pier.load(folder.name)
    pier.unload(folder.name)
    weights.rename(folder / "aside")
    body = {"parameters": {"config": '{"version_policy": {"specific": {"versions": [1]}}}'}}
    assert server.http("POST", f"/v2/repository/models/{folder.name}/load", body).code != 200
    (folder / "aside").rename(weights)
    wait_until(lambda: is_ready(server, folder.name))
    assert answer(pier, folder.name) == [1, 1]
    pier.unload(folder.name)


def test_a_cleaner_that_removes_the_copy_costs_only_a_new_one(server, pier, folder):
    write_table(folder / "1", 1)
    pier.load(folder.name)
    answer(pier, "a")
    shutil.rmtree(server.snapshots)
    assert answer(pier, folder.name) == [1, 1]
    pier.unload(folder.name)


@pytest.mark.parametrize("linked", [["weights"], ["weights", "model.onnx"]])
def test_links_are_followed(pier, folder, tmp_path, linked):
    write_table(folder / "1", 5)
    for name in linked:
        (folder / "1" / name).symlink_to((folder / "1" / name).rename(tmp_path / f"blob of {name}"))
    pier.load(folder.name)
    assert answer(pier, folder.name) == [5, 5]
    pier.unload(folder.name)


def test_weights_outside_the_models_folder_are_refused(pier, folder):
    write_table(folder / "1", 1).rename(folder / "weights")
    built = onnx.load(folder / "1/model.onnx", load_external_data=False)
    built.graph.initializer[0].external_data[0].value = "../weights"
    save(built, folder / "1/model.onnx")
    assert "outside its folder" in refusal(OdlaStatus.INVALID_PARAM, pier.load, folder.name)


def test_an_ensemble_is_ready_only_while_its_steps_are(server, pier, folder):
    def ensemble(name, step):
        (server.models / name).mkdir()
        (server.models / name / "config.pbtxt").write_text(f"""
            input [{{ name: "ids" data_type: TYPE_INT64 dims: [-1] }}]
            output [{{ name: "y" data_type: TYPE_FP32 dims: [-1] }}]
            ensemble_scheduling {{ step [{{ model_name: "{step}" model_version: -1
                input_map {{ key: "ids" value: "ids" }} output_map {{ key: "y" value: "y" }} }}] }}""")

    def states():
        index = {row["name"]: row["state"] for row in server.http("POST", "/v2/repository/index").json()}
        return {(is_ready(server, name), index[name]) for name in ("inner", "outer")}

    whole = write_table(folder / "1", 1).read_bytes()
    (folder / "1/weights").unlink()
    ensemble("inner", folder.name)
    ensemble("outer", "inner")
    assert server.http("POST", "/v2/repository/models/outer/load").code != 200
    (folder / "1/weights").write_bytes(whole)
    wait_until(lambda: states() == {(True, "READY")})
    assert answer(pier, "outer") == [1, 1]

    pier.unload(folder.name)
    assert states() == {(False, "UNAVAILABLE")}
    assert folder.name in server.http("GET", "/v2/models/outer/ready").body.decode()
    pier.load(folder.name)
    assert states() == {(True, "READY")}

    save(onnx_models.scale(2), folder / "1/model.onnx")
    pier.load(folder.name)
    assert states() == {(False, "UNAVAILABLE")}
