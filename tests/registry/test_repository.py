"""Finding, loading and unloading models, on real servers."""

import time
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorpier
from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.onnx_models import FLOAT, model, node, save, scale, value
from tests.support.server import Server, wait_until

ONE = {"x": floats(1, 1, start=1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("changing")
    save(onnx_models.spin(), path / "spin.onnx")
    return path


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models", folder, "--device-memory", "1MiB", "--no-short-lane") as running:
        yield running


@pytest.fixture
def name(request, door):
    """A model name that no other test uses."""
    return f"{request.node.originalname}_{door}"


def states(stock, name):
    index = stock.document("get_model_repository_index")
    listed = index["models"] if stock.door == "grpc" else index
    return [(row.get("version", ""), row["state"], row.get("reason", "")) for row in listed if row["name"] == name]


def test_load_reload_and_unload(folder, stock, name):
    save(scale(2), folder / f"{name}.onnx")
    assert states(stock, name) == [("", "UNAVAILABLE", "unloaded")]
    stock.call("load_model", name)
    assert states(stock, name) == [("1", "READY", "")]
    assert stock.infer(name, ONE)["y"] == 2

    save(scale(3), folder / f"{name}.onnx")
    stock.call("load_model", name)
    assert stock.infer(name, ONE)["y"] == 3
    assert int(stock.document("get_inference_statistics", name)["model_stats"][0]["inference_count"]) == 2

    stock.call("unload_model", name)
    assert states(stock, name) == [("1", "UNAVAILABLE", "unloaded")]
    assert not stock.call("is_model_ready", name)
    with stock.refused(404, "not loaded"):
        stock.infer(name, ONE)


def test_a_failed_reload_leaves_the_old_model_serving(folder, stock, name):
    save(scale(2), folder / f"{name}.onnx")
    stock.call("load_model", name)
    (folder / f"{name}.onnx").write_bytes(scale(3).SerializeToString()[:-9])
    with stock.refused(400, name, "failed to load"):
        stock.call("load_model", name)
    assert stock.infer(name, ONE)["y"] == 2


def test_a_corrupt_version_spares_the_others(folder, stock, name):
    save(scale(1), folder / name / "1/model.onnx")
    save(onnx_models.unloadable(), folder / name / "2/model.onnx")
    with stock.refused(400, "version 2", "NoSuchOp"):
        stock.call("load_model", name)
    assert [row[:2] for row in states(stock, name)] == [("1", "READY"), ("2", "UNAVAILABLE")]
    assert stock.infer(name, ONE)["y"] == 1
    with stock.refused(503, name, "NoSuchOp"):
        stock.infer(name, ONE, model_version="2")


def test_accepted_requests_outlast_an_unload(server, folder, stock, name, threads):
    save(scale(2), folder / f"{name}.onnx")
    stock.call("load_model", name)
    with server.device_held():
        waiting = threads.submit(stock.infer, name, ONE)
        server.wait_for_queue(1)
        stock.call("unload_model", name)
    assert waiting.result()["y"] == 2


@pytest.mark.slow
def test_a_slow_load_stalls_nothing_else(folder, stock, name, threads):
    save(onnx_models.slow_to_load(120), folder / f"{name}.onnx")
    save(scale(2), folder / f"{name}_quick.onnx")
    loading = threads.submit(stock.call, "load_model", name)
    wait_until(lambda: states(stock, name)[0][2] == "loading")
    early = threads.submit(stock.infer, name, {"x": floats(1)})
    stock.call("load_model", f"{name}_quick")
    answered = [time.monotonic()]
    while not loading.done():
        assert stock.call("is_server_ready")
        assert stock.infer("spin", {"steps": 1})["count"] == 1
        answered.append(time.monotonic())
    # A stall would show as one wait that spans most of the load.
    assert max(after - before for before, after in pairwise(answered)) < (answered[-1] - answered[0]) / 3
    assert early.result()["y"].tolist() == [0]


def test_a_model_that_can_never_fit_states_both_sizes(folder, stock, name):
    large = model(
        [node("Add", ["x", "w"], ["y"])], [value("x", FLOAT, [1])], [value("y", FLOAT, None)], w=floats(500_000)
    )
    onnx.save(large, folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.weights")
    with stock.refused(413, name, "are 2000", "1048576", "device_memory"):
        stock.call("load_model", name)


def test_names_cannot_leave_the_folder(folder, pier):
    save(scale(2), folder.parent / "outside.onnx")
    for path in ("../outside", str(folder.parent / "outside"), ".."):
        with pytest.raises(tensorpier.NotFoundError):
            pier.load(path)


def test_a_real_triton_config_saved_on_windows(folder, pier, name):
    save(scale(2), folder / name / "7/net.onnx")
    config = """\ufeff# exported
        name: "anything" platform: "onnxruntime_onnx" default_model_filename: "net.onnx"
        max_batch_size: 2
        input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ -1 ] reshape { shape: [ ] } } ]
        instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
        dynamic_batching { preferred_batch_size: [ 1, 2 ] max_queue_delay_microseconds: 100 }
        parameters: { key: "intra_op_thread_count" value: { string_value: "2" } }
    """
    (folder / name / "config.pbtxt").write_text(config, newline="\r\n")
    pier.load(name)
    assert pier.infer(name, ONE, version=7)["y"] == 2
    with pytest.raises(tensorpier.InvalidRequestError, match="at most 2 rows"):
        pier.infer(name, {"x": floats(3, 1)})


GOOD = scale(1).SerializeToString()
UNUSABLE = {
    "empty": ({"empty.onnx": b""}, "empty.onnx"),
    "pointer": ({"pointer.onnx": b"version https://git-lfs.github.com/spec/v1\n"}, "pointer.onnx"),
    "torch": ({"torch.pt2": b"PK"}, "torch.export.save"),
    "hollow": ({"hollow/notes.txt": b""}, "VERSION/model.onnx"),
    "twice": ({"twice.onnx": GOOD, "twice/1/model.onnx": GOOD}, "rename one"),
    "python": ({"python/1/model.py": b"", "python/config.pbtxt": b'backend: "python"'}, "'python'"),
    "typo": (
        {"typo/1/model.onnx": GOOD, "typo/config.pbtxt": b"\nmax_batch_size: eight"},
        "config.pbtxt cannot be read: 2:",
    ),
    "scalar": (
        {"scalar/1/model.onnx": onnx_models.spin().SerializeToString(), "scalar/config.pbtxt": b"max_batch_size: 2"},
        "'steps'",
    ),
}


@pytest.mark.slow
def test_unusable_models_are_reported_by_name_while_the_rest_serve(tmp_path):
    for files, _ in UNUSABLE.values():
        for path, content in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(content)
    (tmp_path / "not text \udcff.onnx").write_bytes(GOOD)
    save(scale(2), tmp_path / "Shouting.ONNX")
    save(scale(3), tmp_path / ".hidden/elsewhere.onnx")
    by_path = [f"--model=by path={tmp_path}/.hidden/elsewhere.onnx", f"--model=missing={tmp_path}/missing.onnx"]
    phrases = {"missing": "No such file", **{name: phrase for name, (_, phrase) in UNUSABLE.items()}}
    with Server("--models", tmp_path, *by_path) as server, server.client("http") as pier:
        assert pier.status()["ready"]
        assert [pier.infer(name, ONE)["y"].item() for name in ("Shouting", "by path")] == [2, 3]
        assert [row["name"] for row in server.http("POST", "/v2/repository/index", {"ready": True}).json()] == [
            "Shouting",
            "by path",
        ]
        reasons = {row["name"]: row["reason"] for row in pier.models() if row["state"] == "UNAVAILABLE"}
        assert reasons.keys() == phrases.keys()
        for name, phrase in phrases.items():
            assert phrase in reasons[name]
            assert f"ERROR model {name!r}" in server.log()
            with pytest.raises(tensorpier.OdlaError, match=name) as caught:
                pier.infer(name, ONE)
            assert caught.value.status is OdlaStatus.UNRECOVERABLE_ERR


def test_a_type_beyond_the_open_protocol_points_to_v1(folder, stock, pier, name):
    fp8 = onnx.TensorProto.FLOAT8E4M3FN
    save(
        model([node("Cast", ["x"], ["y"], to=fp8)], [value("x", FLOAT, None)], [value("y", fp8, None)]),
        folder / f"{name}.onnx",
    )
    pier.load(name)
    assert pier.infer(name, ONE)["y"].astype(np.float32) == 1
    with stock.refused(400, "FP8E4M3", "/v1"):
        stock.infer(name, ONE)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("specific { versions: [1, 2] }", ["1", "2"]),
        ("latest { num_versions: 1 }", ["10"]),
        ("all { }", ["1", "2", "10"]),
    ],
)
def test_a_version_policy(folder, pier, name, policy, versions):
    for version in (1, 2, 10):
        save(scale(version), folder / name / f"{version}/model.onnx/model.onnx")
    (folder / name / "config.pbtxt").write_text(f"version_policy: {{ {policy} }}")
    pier.load(name)
    assert pier.model_metadata(name)["versions"] == versions
    assert pier.infer(name, ONE)["y"] == int(versions[-1])


def test_a_models_own_string_that_is_not_utf8(folder, stock, name):
    text = helper.make_tensor("text", onnx.TensorProto.STRING, [1], [b"\xff"])
    save(
        model([node("Constant", [], ["y"], value=text)], [value("x", FLOAT, None)], [value("y", text.data_type, [1])]),
        folder / f"{name}.onnx",
    )
    stock.call("load_model", name)
    with stock.refused(400, "not UTF-8"):
        stock.infer(name, ONE)
