"""The SDK recovers when the process that holds its connections is killed."""

import itertools
import re
from pathlib import Path

import psutil
import pytest

from tests.support import onnx_models
from tests.support.arrays import assert_same_bits, floats
from tests.support.server import Server, is_gone, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Server("--frontends=2") as running:
        yield running


@pytest.fixture(autouse=True)
def all_up(server, monkeypatch):
    def serving():
        up = re.findall(r"front end (\d+) is up", server.log())
        return [process for process in server.frontends() if str(process.pid) in up]

    wait_until(lambda: len(serving()) == 2)
    monkeypatch.setattr("tensorpier._retries._UNREACHABLE_SECONDS", 60)  # a busy machine starts processes slowly


def serving_this_process(server):
    """The front ends that hold a connection of ours. They share their ports with the engine and each other."""
    ours = {each.laddr.port for each in psutil.Process().connections("tcp")}
    return [
        process
        for process in server.frontends()
        if any(each.raddr and each.raddr.port in ours for each in process.connections("tcp"))
    ]


def kill(processes):
    assert processes
    for process in processes:
        process.kill()
    # A process is a zombie before its other threads have closed its sockets.
    wait_until(lambda: not any(process.is_running() for process in processes))


def test_a_map_goes_on_in_order_and_its_resident_input_stays(server, pier):
    resident, rows = pier.put(floats(4)), [floats(4) + number for number in range(600)]
    results = pier.map_op("relu", [[x] for x in [*rows, resident]], window=32)
    first = list(itertools.islice(results, 100))
    kill(serving_this_process(server))
    for [y], x in zip([*first, *results], [*rows, floats(4)], strict=True):
        assert_same_bits(y, x)


def test_an_upload_starts_over_if_its_load_is_cut_off(server, pier, tmp_path, threads):
    onnx_models.save(onnx_models.scale(3), path := tmp_path / "triple.onnx")
    uploading = threads.submit(pier.upload, path)
    [trial] = wait_until(lambda: sorted(server.children("worker.main"), key=psutil.Process.create_time)[1:])
    trial.suspend()
    kill(serving_this_process(server))
    wait_until(lambda: is_gone(trial))
    assert pier.infer(uploading.result(), {"x": [[2]]})["y"] == 6
    pier.unload("triple")


def test_idle_connections_cost_no_try_and_shared_memory_returns(server, door):
    def uses_shared_memory():
        assert_same_bits(pier.run_op("relu", [x := floats(2**17)])[0], x)
        return [each for each in server.frontends() if "tensorpier-local" in Path(f"/proc/{each.pid}/maps").read_text()]

    with server.client(door, retries=0) as pier:
        resident, sharing = pier.put(floats(4)), uses_shared_memory()
        kill(sharing)
        assert_same_bits(resident.numpy(), floats(4))
        assert uses_shared_memory()
