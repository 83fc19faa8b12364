"""`compile`, with the real compiler, and its cache. One compilation serves nearly all of these."""

import logging
import shutil
import tempfile
import threading

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.backends import background
from tensorpier_server.backends.cuda_graphs import RECURRENCES
from tensorpier_server.backends.torch import compile_cache, fast_paths
from tensorpier_server.backends.torch.compiled import CompiledProgram
from tests.support.fake_graphs import FakeRecorder
from tests.support.keyed_server import refusal
from tests.support.server import Server, is_gone, wait_until
from tests.support.torch_models import TORCH_CPU, Encoder, Function, Loaded, save, texts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")]  # within torch

OPTIONS = {"compile": True, "precision": "bf16"}
ROUNDING = {"atol": 0.05, "rtol": 0.05}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return Encoder().saved(tmp_path_factory.mktemp("encoder") / "model.pt2")


@pytest.fixture(scope="module")
def filled_cache(file):
    device = TORCH_CPU._replace(cache=file.parent / "cache")
    loaded = Loaded(file, device, **OPTIONS)
    torch.testing.assert_close(loaded(texts(2, 5)), Encoder()(**texts(2, 5)), **ROUNDING)
    assert loaded.forms.compiled is None
    wait_until(lambda: loaded.forms.compiled, 280)
    return device.cache


@pytest.fixture
def device(filled_cache, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorpier_server")
    return TORCH_CPU._replace(cache=shutil.copytree(filled_cache, tmp_path / "cache"))


@pytest.fixture
def compiler(filled_cache, monkeypatch):
    """Stands in for the process, with what it made before. Lists its jobs."""
    jobs, (package,) = [], filled_cache.iterdir()
    monkeypatch.setattr(compile_cache, "_compile", lambda job, to, _: (jobs.append(job), shutil.copy(package, to)))
    return jobs


@pytest.fixture
def compiled_runs(monkeypatch):
    runs, call = [], CompiledProgram.__call__
    monkeypatch.setattr(CompiledProgram, "__call__", lambda self, x: (runs.append(x["ids"].shape), call(self, x))[1])
    return runs


def once_compiled(file, device, **options):
    loaded = Loaded(file, device, **OPTIONS | options)
    wait_until(lambda: loaded.forms.compiled)
    background.wait()
    return loaded


def test_the_cached_code_serves_every_shape_in_both_lanes(file, device, compiler, compiled_runs, threads, caplog):
    loaded, module = once_compiled(shutil.copy(file, device.cache.parent / "renamed.pt2"), device), Encoder()
    assert not compiler
    assert "runs compiled (from the cache)" in caplog.text
    for entry in device.cache.iterdir():
        entry.write_bytes(b"")  # a loaded model is a snapshot
    compiled_runs.clear()
    batches = [texts(rows, length) for rows in (1, 2, 7, 33) for length in (1, 2, 17, 40)]
    for inputs, outputs in zip(batches, threads.map(loaded, batches), strict=True):
        torch.testing.assert_close(outputs, module(**inputs), **ROUNDING)
    assert sorted(compiled_runs) == sorted(each["ids"].shape for each in batches if each["ids"].shape[1] > 1)
    for word in (-1, Encoder.WORDS, 2**40):
        bad = texts(33, 40)
        bad["ids"][32, 39] = word
        assert "input 'ids' gives an index" in refusal(OdlaStatus.INVALID_PARAM, loaded, bad)


def test_a_run_that_could_reach_its_time_limit_stays_stoppable(file, device, compiled_runs):
    loaded = once_compiled(file, device, max_run_seconds=1e-9)
    compiled_runs.clear()
    loaded(texts(9, 9))
    assert not compiled_runs


def test_graphs_capture_the_compiled_form(file, device, compiled_runs, monkeypatch):
    monkeypatch.setitem(fast_paths.RECORDERS, "cpu", FakeRecorder)
    loaded = once_compiled(file, device, rows_declared=True, pad_inputs="ids, mask")
    for _ in range(RECURRENCES + 1):
        background.wait()
        torch.testing.assert_close(loaded(texts(5, 9)), Encoder()(**texts(5, 9)), **ROUNDING)
    assert compiled_runs[-1] == (6, 16)


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_entry_is_made_again(file, device, compiler, damage):
    (entry,) = device.cache.iterdir()
    whole = entry.read_bytes()
    at = whole.index(b"\x7fELF") + 20_000
    entry.write_bytes(whole[:at] + (b"" if damage == "cut short" else bytes([whole[at] ^ 1]) + whole[at + 1 :]))
    once_compiled(file, device)
    assert (len(compiler), entry.read_bytes() == whole) == (1, True)


def test_a_cache_that_cannot_be_written_costs_nothing_else(file, device, compiler, caplog):
    once_compiled(file, device._replace(cache=file / "under a file"))
    assert "cannot be cached" in caplog.text


def test_other_settings_have_their_own_entry_and_old_entries_go(file, device, compiler, monkeypatch):
    (old,) = device.cache.iterdir()
    once_compiled(file, device._replace(exact_fp32=True))
    assert (len(compiler), len(list(device.cache.iterdir()))) == (1, 2)
    monkeypatch.setattr(compile_cache, "MOST_CACHE_BYTES", 2 * old.stat().st_size)
    once_compiled(file, device._replace(threads=3))
    assert (len(compiler), len(list(device.cache.iterdir())), old.exists()) == (2, 2, False)


def test_code_that_computes_something_else_never_serves(device, compiler, caplog):
    module = Encoder(seed=1)
    loaded = Loaded(module.saved(device.cache.parent / "model.pt2"), device, **OPTIONS)
    wait_until(lambda: "is not compiled, since that failed the self-check" in caplog.text)
    torch.testing.assert_close(loaded(texts(2, 5)), module(**texts(2, 5)), **ROUNDING)


def test_a_convolutional_model_compiles_with_a_free_batch_size(tmp_path, caplog):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=2))
    module = Function(lambda x, layers: layers(x).mean((2, 3)).squeeze(), layers=layers).eval()
    loaded = Loaded(save(tmp_path / "model.pt2", module, torch.ones(2, 3, 9, 9)), TORCH_CPU, compile=True)
    wait_until(lambda: loaded.forms.compiled or "is not compiled" in caplog.text, 280)
    assert [loaded.forms.compiled.takes({"x": (rows, 3, 9, 9)}) for rows in (2, 21)] == [True, True]
    assert not loaded.forms.compiled.takes_one_row  # there the squeeze drops an axis, which the trace cannot know
    for x in (torch.randn(rows, 3, 9, 9) for rows in (1, 2, 21)):
        torch.testing.assert_close(loaded({"x": x})["output0"], module(x))


def test_without_a_cpp_compiler_the_model_runs_uncompiled(file, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "/nowhere/g++")
    loaded = Loaded(file, TORCH_CPU, compile=True)
    wait_until(lambda: "is not compiled" in caplog.text, 200)
    assert "C++ compiler" in caplog.text
    torch.testing.assert_close(loaded(texts(2, 5)), Encoder()(**texts(2, 5)))


def test_unloading_stops_the_compiler_and_leaves_no_files(file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, threads = set(psutil.Process().children()), threading.active_count()
    loaded = Loaded(file, TORCH_CPU, compile=True)
    (process,) = wait_until(lambda: set(psutil.Process().children()) - before)
    wait_until(lambda: process.nice() > psutil.Process().nice() or process.nice() == 19)
    del loaded
    wait_until(lambda: is_gone(process) and not any(tmp_path.iterdir()) and threading.active_count() <= threads + 1)


def test_a_restarted_worker_finds_its_model_compiled(file, tmp_path, threads):
    config = tmp_path / "server.toml"
    config.write_text(f'kernel_cache = "{tmp_path}"\n[model.text]\nsource = "{file}"\ncompile = true\n')
    inputs = [{name: each.numpy() for name, each in texts(1, 9, seed).items()} for seed in range(4)]
    due = [Encoder()(**texts(1, 9, seed))["mean"].detach() for seed in range(4)]
    inputs[1]["ids"][0, 3] = Encoder.WORDS
    with Server("--config", config, "--device", "torch-cpu") as server, server.client("grpc") as pier:

        def send_all():
            calls = [threads.submit(pier.infer, "text", each) for each in inputs]
            with pytest.raises(OdlaError, match="input 'ids' gives an index out of range"):
                calls[1].result()
            for at in (0, 2, 3):
                np.testing.assert_allclose(calls[at].result()["mean"], due[at], atol=1e-4)

        (first_compiler,) = wait_until(lambda: server.worker("torch-cpu").children())
        server.kill_worker("torch-cpu")
        wait_until(lambda: is_gone(first_compiler))
        send_all()
        wait_until(lambda: "runs compiled (made in" in server.log(), 250)
        send_all()
        assert server.status()["worker_restarts"] == 1
        server.kill_worker("torch-cpu")
        wait_until(lambda: "runs compiled (from the cache)" in server.log())
        send_all()
