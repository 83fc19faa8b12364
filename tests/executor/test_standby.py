"""The spare worker, on real servers."""

import os
import signal

import numpy as np
import pytest
import torch

from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import Server, is_gone, python_path_with, wait_until
from tests.support.torch_models import Function, save

pytestmark = pytest.mark.slow

DEVICE = "torch-cpu"
WEIGHT_MEGABYTES = 64
# Notes each program that a worker reads, and crashes a standby that reads one whose name says so.
SPY = """
import os, sys, zipfile
if "tensorpier_server.worker.main" in sys.orig_argv:
    def is_zipfile(path, real=zipfile.is_zipfile):
        with open(os.path.join(os.path.dirname(__file__), "reads"), "a") as reads:
            print(os.getpid(), os.path.basename(path), file=reads)
        if os.path.basename(path) == "fatal.pt2" and os.nice(0) > os.getpriority(os.PRIO_PROCESS, os.getpid()):
            os.abort()
        return real(path)
    zipfile.is_zipfile = is_zipfile
"""


def save_adder(path, number, size=4):
    return save(path, Function(lambda x, w: x + w[:4], w=torch.full((size,), float(number))), torch.ones(2, 4))


def added(pier, model):
    return pier.infer(model, {"x": np.zeros((2, 4), np.float32)})["output0"][0, 0]


def maps(process, name):
    return any(name in mapping.path for mapping in process.memory_maps())


def megabytes(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def has_normal_priority(process):
    return {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()} == {os.nice(0)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standby")
    (folder / "sitecustomize.py").write_text(SPY)
    save_adder(folder / "models/one.pt2", 1)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models", folder / "models", "--device", DEVICE, env={"PYTHONPATH": python_path_with(folder)}) as it:
        yield it


@pytest.fixture
def pier(server):
    with server.client("http", retries=0, timeout=None) as client:
        yield client


def reads(folder, process):
    return [
        name for pid, name in map(str.split, (folder / "reads").read_text().splitlines()) if int(pid) == process.pid
    ]


def test_it_follows_loads_and_unloads_and_takes_over_without_reading_again(server, pier, folder):
    standby = server.standby(DEVICE)
    before = megabytes(standby)
    for number, name in enumerate(["large", "dropped"], 2):
        save_adder(folder / f"models/{name}.pt2", number, size=WEIGHT_MEGABYTES * 2**18)
        pier.load(name)
    wait_until(lambda: server.log().count(f"standby {standby.pid} is ready") > 1 and maps(standby, "dropped.pt2"))
    assert megabytes(standby) - before < WEIGHT_MEGABYTES / 2
    pier.unload("dropped")
    wait_until(lambda: not maps(standby, "dropped.pt2"))
    wait_until(lambda: has_normal_priority(standby))
    assert pier.status()["worker_restarts"] == 0

    server.kill_worker(DEVICE)
    assert [added(pier, "large"), added(pier, "one")] == [2, 1]
    assert server.worker(DEVICE).pid == standby.pid
    assert reads(folder, standby) == ["one.pt2", "large.pt2", "dropped.pt2"]
    assert pier.status()["worker_restarts"] == 1


def test_one_that_is_still_starting_takes_over(server, pier):
    known = set(server.children("worker.main"))
    [starting] = wait_until(lambda: set(server.children("worker.main")) - known)
    server.kill_worker(DEVICE)
    assert added(pier, "one") == 1
    assert server.worker(DEVICE).pid == starting.pid


def test_a_program_that_crashes_it_is_left_to_the_takeover(server, pier, folder):
    first, restarts = server.standby(DEVICE), pier.status()["worker_restarts"]
    save_adder(folder / "models/fatal.pt2", 5)
    pier.load("fatal")
    second = server.standby(DEVICE, unless=first)
    assert is_gone(first)
    assert "fatal.pt2" not in reads(folder, second)
    assert pier.status()["worker_restarts"] == restarts
    server.kill_worker(DEVICE)
    assert added(pier, "fatal") == 5
    assert server.worker(DEVICE).pid == second.pid


def test_a_plain_cpu_gets_one_with_its_first_program(tmp_path):
    onnx_models.save(onnx_models.softmax(1), tmp_path / "softmax.onnx")
    with Server("--models", tmp_path, "--device", "cpu") as server, server.client("http") as pier:
        save_adder(tmp_path / "one.pt2", 1)
        assert len(server.children("worker.main")) == 1
        pier.load("one")
        assert maps(server.standby("cpu"), "one.pt2")


def test_one_that_is_killed_or_stuck_is_replaced_and_the_last_dies_with_the_server():
    with Server("--example", "--device", "cpu", "--standby-worker") as server, server.client("http") as pier:
        killed = server.standby("cpu")
        killed.kill()
        stuck = server.standby("cpu", unless=killed)
        assert pier.status()["worker_restarts"] == 0
        stuck.suspend()
        server.kill_worker()
        assert pier.infer("colours", {"rgb": floats(1, 3)})["name"].shape == (1,)
        assert is_gone(stuck)
        assert pier.status()["worker_restarts"] == 1
        last = server.standby("cpu")
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: is_gone(last))
