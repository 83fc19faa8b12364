"""Which models load, at the start and later, on real servers."""

import shutil
import threading

import pytest

from tests.support.onnx_models import save, scale
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow
ENSEMBLE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }
ensemble_scheduling { step { model_name: "step" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }
"""


def factor(server, name):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    reply = server.http("POST", f"/v2/models/{name}/infer", body).json()
    return reply["outputs"][0]["data"][0] if "outputs" in reply else reply["error"]


def ready(server):
    return [row["name"] for row in server.http("POST", "/v2/repository/index", {"ready": True}).json()]


def change(server, name, verb):
    return server.http("POST", f"/v2/repository/models/{name}/{verb}", {})


def test_explicit_mode_loads_what_is_named_and_keeps_an_admins_choices(tmp_path):
    folder = tmp_path / "models"
    for name in ("named", "other", "idle", "step"):
        save(scale(2), folder / f"{name}.onnx")
    (folder / "chain").mkdir()
    (folder / "chain/config.pbtxt").write_text(ENSEMBLE)
    flags = [f"--model-store={folder}", f"--state-dir={tmp_path}/state", "--model-control-mode=explicit"]
    flags += ["--load-model=named", "--load-model=chain"]
    with Server(*flags) as server:
        assert ready(server) == ["chain", "named", "step"]
        assert factor(server, "other").startswith("Request for unknown model: 'other' has no available versions")
        assert factor(server, "named/versions/3").startswith("Request for unknown model: 'named' version 3 is not")
        assert factor(server, "absent").startswith("Request for unknown model: 'absent' is not found")
        assert "failed to load" in change(server, "absent", "load").json()["error"]
        for name, verb in [("other", "load"), ("named", "unload"), ("idle", "load"), ("idle", "unload")]:
            assert change(server, name, verb).code == 200
    with Server(*flags) as server:
        assert ready(server) == ["chain", "other", "step"]


def test_poll_mode_follows_the_folder(tmp_path):
    for name in ("net", "retired"):
        save(scale(2), tmp_path / name / "1/model.onnx")
    flags = ["--model-control-mode=poll", "--repository-poll-secs=0.1", "--strict-readiness=true"]
    with Server(f"--models={tmp_path}", *flags) as server:
        change(server, "retired", "unload")
        save(scale(3), tmp_path / "retired/2/model.onnx")
        save(scale(3), tmp_path / "net/2/model.onnx")
        save(scale(4), tmp_path / "added.onnx")
        wait_until(lambda: (factor(server, "net"), factor(server, "added")) == (3, 4))
        (tmp_path / "added.onnx").write_text("not a model")
        wait_until(lambda: server.http("GET", "/v2/health/ready").code != 200)
        assert factor(server, "added") == 4
        (tmp_path / "added.onnx").unlink()
        shutil.rmtree(tmp_path / "net")
        wait_until(lambda: not ready(server))
        assert server.http("GET", "/v2/health/ready").code == 200
        save(scale(5), tmp_path / "net/1/model.onnx")
        wait_until(lambda: factor(server, "net") == 5)


def test_links_that_appear_after_the_start_are_waited_for(tmp_path):
    save(scale(2), tmp_path / "image/net/1/model.onnx")
    target = f"/proc/self/root{tmp_path}/image"
    late = threading.Timer(3, lambda: [(tmp_path / name).symlink_to(target) for name in ("all", "one")])
    late.start()
    flags = [f"--models={tmp_path}/all", f"--model=car={tmp_path}/one", "--require-named-models"]
    with Server(*flags, env={"MODEL_INIT_MODE": "async"}) as server:
        assert (factor(server, "net"), factor(server, "car")) == (2, 2)


def test_git_lfs_pointers_are_named(tmp_path):
    save(scale(2), tmp_path / "labelled/1/model.onnx")
    (tmp_path / "labelled/config.pbtxt").write_text('output { name: "y" label_filename: "labels.txt" }')
    heavy = scale(2)
    weights = heavy.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = weights.EXTERNAL
    weights.external_data.add(key="location", value="weights.bin")
    (tmp_path / "heavy.onnx").write_bytes(heavy.SerializeToString())
    pointers = {"labelled": "labelled/labels.txt", "heavy": "weights.bin", "set": "set/config.pbtxt"}
    pointers |= {"flat": "flat.onnx", "program": "program.pt2", "script": "script/1/model.pt"}
    for file in pointers.values():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with Server(f"--models={tmp_path}") as server:
        for name, file in pointers.items():
            assert f"{file.rpartition('/')[2]} is a Git LFS pointer" in factor(server, name)
