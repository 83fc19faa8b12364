"""The `tensorpier` command against a real server."""

import json
import os
import subprocess

import numpy as np
import pytest

import tensorpier
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import BIN


@pytest.fixture
def run(server, tmp_path):
    def command(*arguments, fails=False):
        env = {**os.environ, "TENSORPIER_URL": server.url("grpc"), "COLUMNS": "200"}
        done = subprocess.run([BIN / "tensorpier", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == int(fails), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    return command


def test_status_models_and_ops(server, run):
    assert "is ready" in run("status", "--url", server.url("http"))
    assert server.url("http") in run("--url", server.url("http"), "status")
    assert run("--version") == f"{tensorpier.__version__}\n"
    assert json.loads(run("status", "--json"))["device"] == "cpu"
    models = run("models")
    assert "rgb FP32 [-1, 3]" in models
    assert "model 'corrupt' version 1 failed to load" in models
    assert "pytorch_roi_align" in run("ops")
    assert "values_used_only" in run("ops", "17")
    assert "reflection" in run("ops", "grid_sampler")
    assert "did you mean topk" in run("ops", "top_k", fails=True)


def test_infer_from_npz_named_or_ordered_files(run, tmp_path):
    a, b = floats(1, 3, start=10), floats(1, 3)
    np.savez(tmp_path / "both.npz", b=b, a=a)
    np.save(tmp_path / "first.npy", a)
    np.save(tmp_path / "second.npy", b)
    for files in (["both.npz"], ["first.npy", "second.npy"], ["b=second.npy", "first.npy"]):
        assert "difference: FP32 [1, 3]" in run("infer", "pair", *files, "-o", "out.npz")
        assert np.load(tmp_path / "out.npz")["difference"].tolist() == [[10, 10, 10]]


def test_strings_are_printed_and_saved(run, tmp_path):
    np.save(tmp_path / "rgb.npy", np.float32([[250, 150, 20]]))
    assert "orange" in run("infer", "colours", "rgb.npy")
    run("infer", "colours", "rgb.npy", "-o", "out.npz")
    assert np.load(tmp_path / "out.npz")["name"].tolist() == [b"orange"]


def test_run_op(run, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.0, 9.0, 3.0]))
    run("run-op", "topk", "x.npy", "-p", "k=2", "-p", "sorted=True", "-o", "top.npz")
    assert np.load(tmp_path / "top.npz")["indices"].tolist() == [1, 2]
    np.savez(tmp_path / "named.npz", indices=np.array([2, 0]), data=floats(3))
    run("run-op", "9", "named.npz", "-o", "picked.npy")
    assert np.load(tmp_path / "picked.npy").tolist() == [2, 0]


def test_upload_and_usage(server, run, tmp_path):
    onnx_models.save(onnx_models.scale(3), tmp_path / "triple.onnx")
    assert run("upload", "triple.onnx", "--name", "mine") == "mine\n"
    assert "upload: mine" in run("usage")
    with server.client("grpc") as pier:
        assert pier.infer("mine", {"x": [[1]]})["y"] == 3
        pier.unload("mine")


@pytest.mark.slow
def test_mistakes_get_one_clear_line(run, tmp_path):
    np.save(tmp_path / "x.npy", floats(3))
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    assert "ODLA_FILE_NOT_EXIST: Request for unknown model: 'nope'" in run("infer", "nope", "x.npy", fails=True)
    assert "absent.npy" in run("infer", "rows", "absent.npy", fails=True)
    assert "pickle.npy is not" in run("infer", "rows", "pickle.npy", fails=True)
    assert "2 arrays were given" in run("infer", "rows", "x.npy", "x.npy", fails=True)
    assert "must end in .npz" in run("run-op", "topk", "x.npy", "-o", "two.npy", fails=True)
