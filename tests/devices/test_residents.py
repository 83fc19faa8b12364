"""Resident tensors in each backend's worker: what stays there, what it counts against, and what a restart costs."""

import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.attending import attend, put_caches, token
from tests.support.devices import DEVICES, require_onnx
from tests.support.keyed_server import MIB, KeyedServer, refusal, usage
from tests.support.server import is_gone, wait_until

LOST, NO_ROOM = OdlaStatus.PARTITION_RESET, OdlaStatus.MEM_ERROR
WINOGRAD = {"algorithm": "wt8x8"}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("residents")
    onnx_models.save(onnx_models.scale(2), folder / "models/double.onnx")
    tenants = {"alice": {}, "small": {"memory": "2MiB"}}
    settings = {"models": folder / "models", "device": device, "short_lane": False, "run_memory": "200MiB"}
    with KeyedServer(folder, tenants, **settings) as running:
        yield running


@pytest.fixture
def alice(server):
    with server.tenant("alice", "http") as client:
        yield client


@pytest.fixture
def small(server):
    with server.tenant("small", "http") as client:
        yield client
        for tensor_id in list(client._leases._held):
            client._leases.drop(tensor_id)
        wait_until(lambda: usage(client)["memory_bytes"] == 0)


def test_results_pass_between_device_ops_models_and_host_ops(server, device, door):
    require_onnx(device)
    with server.tenant("alice", door) as pier:
        (positive,) = pier.run_op("relu", [pier.put(floats(2, 4) - 3)], keep=True)
        doubled = pier.infer("double", {"x": positive}, keep=True)["y"]
        best, _ = pier.run_op("topk", [doubled], {"k": 2}, keep=True)
        assert (doubled.shape, doubled.dtype) == ((2, 4), np.float32)
        assert pier.run_op("relu", [best])[0].tolist() == [[0, 0], [8, 6]]
        assert positive.numpy().tolist() == [[0, 0, 0, 0], [1, 2, 3, 4]]


@pytest.mark.parametrize("length", [0, 1, 30_000, 5_000_001])
def test_tensors_of_every_size_cross_whole_and_can_be_used_again(alice, length):
    sent = floats(length)
    resident = alice.put(sent)
    for _ in range(2):
        alice.run_op("relu", [-sent])  # through the same shared memory
        (kept,) = alice.run_op("relu", [resident], keep=True)
        np.testing.assert_array_equal(kept.numpy(), sent)


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_change_in_place_lasts_and_every_reader_sees_it(alice, length):
    caches = put_caches(alice, length)
    (before,) = alice.run_op("relu", [caches[1]], keep=True)
    assert [attend(alice, caches, pos, value) for pos, value in enumerate([2, 4, 9])] == pytest.approx([2, 3, 5])
    assert caches[1].numpy()[0, :4, 0].tolist() == [2, 4, 9, 0]
    assert alice.run_op("topk", [caches[1]], {"k": 1})[0][0, :4, 0].tolist() == [2, 4, 9, 0]
    assert not before.numpy().any()


def test_a_result_may_be_larger_than_run_memory(server, alice):
    restarts = server.status()["worker_restarts"]
    (kept,) = alice.run_op("gemm", [np.ones((10_000, 1), np.float32), np.ones((1, 10_000), np.float32)], keep=True)
    assert alice.run_op("rearrange", [kept], {"shape": [2], "src_offset": 10**8 - 2})[0].tolist() == [1, 1]
    assert server.status()["worker_restarts"] == restarts


def test_one_tensor_cannot_be_both_caches(alice):
    cache, _ = put_caches(alice)
    assert "cannot also be" in refusal(OdlaStatus.INVALID_PARAM, attend, alice, [cache, cache], 0, 1)


def let_backups_be_made(device):
    if "cpu" not in device:
        time.sleep(1)


def abandon_a_change(pier, caches):
    """While the worker is suspended."""
    failures = usage(pier)["failures"]
    refusal(OdlaStatus.TIMEOUT, pier.run_op, "attention", [token(1)] * 3 + caches, {"pos": 1}, timeout=0.2)
    wait_until(lambda: usage(pier)["failures"] > failures)


def shared_files(server):
    """The arenas that the engine has open."""
    links = [each.readlink().name + str(each.stat().st_ino) for each in descriptors(server.process.pid)]
    return {link for link in links if link.startswith("memfd:tensorpier")}


def descriptors(pid):
    return [each for each in Path(f"/proc/{pid}/fd").iterdir() if each.exists()]


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_restart_loses_no_tensor(server, alice, device, length):
    require_onnx(device)
    plain, caches = alice.put(floats(length, 4)), put_caches(alice, length)
    (kept,) = alice.run_op("relu", [plain], keep=True)
    doubled = alice.infer("double", {"x": kept}, keep=True)["y"]
    with alice.computation(lambda graph: {"y": graph.run_op("relu", [doubled])[0]}) as computation:
        computed = computation.run({}, keep=True)["y"]
    attend(alice, caches, 0, 2)
    held = usage(alice)["memory_bytes"]
    for pos, value, mean in (1, 4, 3), (2, 9, 5):
        let_backups_be_made(device)
        server.kill_worker(device)
        np.testing.assert_array_equal(kept.numpy(), floats(length, 4))
        for each in doubled, computed:
            np.testing.assert_array_equal(alice.run_op("relu", [each])[0], 2 * floats(length, 4))
        assert attend(alice, caches, pos, value) == pytest.approx(mean)
    assert caches[1].numpy()[0, :4, 0].tolist() == [2, 4, 9, 0]
    assert usage(alice)["memory_bytes"] <= held


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_tensors_do_not_keep_dead_workers_arenas_open(server, alice):
    kept = alice.run_op("relu", [floats(100_000)], keep=True)
    before = len(shared_files(server))
    for _ in range(4):
        server.kill_worker()
        kept += alice.run_op("relu", [kept[-1]], keep=True)
    wait_until(lambda: len(shared_files(server)) <= before + 1, seconds=10)
    assert all((each.numpy() == floats(100_000)).all() for each in kept)


@pytest.mark.parametrize("length", [4, 100_000])
def test_changes_that_were_in_flight_or_waiting_at_a_death_are_made_after_it(server, alice, device, threads, length):
    fresh, used = put_caches(alice, length), put_caches(alice, length)
    attend(alice, used, 0, 1)
    let_backups_be_made(device)
    server.worker(device).suspend()
    calls = [threads.submit(attend, alice, used, 1, 5) for _ in range(2)]
    server.wait_for_queue(1)
    calls.append(threads.submit(attend, alice, fresh, 0, 5))
    server.wait_for_queue(2)
    server.kill_worker(device)
    assert [call.result() for call in calls] == pytest.approx([3, 3, 5])
    assert used[1].numpy()[0, :3, 0].tolist() == [1, 5, 0]
    assert usage(alice)["quarantined"] == []


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_tensor_whose_change_was_cut_off_and_is_not_rerun_is_lost(server, alice):
    caches = put_caches(alice, 100_000)
    attend(alice, caches, 0, 1)
    server.worker().suspend()
    abandon_a_change(alice, caches)
    server.kill_worker()
    assert "lost with its worker" in refusal(LOST, caches[0].numpy)


def test_results_that_are_refused_or_freed_leave_the_worker(server, small, alice, device):
    large = alice.put(floats(12 * MIB))
    alice.run_op("relu", [large], keep=True)[0].free()
    before = server.worker_megabytes(device)
    for _ in range(6):
        alice.run_op("relu", [large], keep=True)[0].free()
        refusal(NO_ROOM, small.run_op, "relu", [floats(12 * MIB)], keep=True)
    wait_until(lambda: server.worker_megabytes(device) < before + 100, seconds=10)
    assert usage(small)["memory_bytes"] == 0


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_cached_transforms_count_against_the_quota_and_give_way(small):
    x, weights = floats(1, 64, 8, 8) % 3, floats(64, 64, 3, 3) % 5
    resident = small.put(weights)
    due = small.run_op("conv2d", [x, weights], WINOGRAD)[0]
    assert usage(small)["memory_bytes"] == weights.nbytes
    for _ in range(2):
        np.testing.assert_array_equal(small.run_op("conv2d", [x, resident], WINOGRAD)[0], due)
        assert usage(small)["memory_bytes"] >= weights.nbytes + MIB
    filler = small.put(np.zeros(3 * MIB // 2, np.uint8))
    np.testing.assert_array_equal(small.run_op("conv2d", [x, resident], WINOGRAD)[0], due)
    assert usage(small)["memory_bytes"] == weights.nbytes + 3 * MIB // 2
    filler.free()
    small.run_op("conv2d", [x, resident], WINOGRAD)
    resident.free()
    assert usage(small)["memory_bytes"] == 0


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_steps_of_a_computation_share_one_cached_transform(small):
    x, weights = floats(1, 64, 8, 8) % 3, floats(64, 64, 3, 3) % 5

    def twice(pier, kernel):
        return {"y": pier.run_op("conv2d", [pier.run_op("conv2d", [x, kernel], WINOGRAD)[0], kernel], WINOGRAD)[0]}

    with small.put(weights) as resident, small.computation(lambda graph: twice(graph, resident)) as computation:
        got, held = computation.run({})["y"], usage(small)["memory_bytes"]
        assert held >= weights.nbytes + MIB
        np.testing.assert_array_equal(got, twice(small, resident)["y"])
        assert usage(small)["memory_bytes"] == held


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_cached_transforms_leave_the_worker_with_their_tensor(server, alice):
    x, fft = floats(1, 256, 8, 8), {"algorithm": "ft16x16"}
    alice.run_op("conv2d", [x, floats(1, 256, 3, 3)], fft)
    before = server.worker_megabytes()
    with alice.put(floats(256, 256, 3, 3)) as weights:
        alice.run_op("conv2d", [x, weights], fft)
        assert server.worker_megabytes() > before + 80
    wait_until(lambda: server.worker_megabytes() < before + 40, seconds=10)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_crashes_that_cannot_be_rerun_end_in_quarantine(server, small):
    """A crash does not count while other ops are still being loaded again, so it may take more than five."""
    crashes = 0
    while not usage(small)["quarantined"] and crashes < 20:
        crashes += 1
        caches = put_caches(small, 2000)
        attend(small, caches, 0, 1)
        worker = server.worker()
        worker.suspend()
        abandon_a_change(small, caches)
        worker.send_signal(signal.SIGABRT)
        worker.resume()
        wait_until(partial(is_gone, worker))
        small.run_op("relu", [floats(1)])
    assert usage(small)["quarantined"] == ["op attention"]
    assert crashes >= 5


def test_another_op_reads_a_changed_tensor_in_place(alice):
    caches = put_caches(alice)
    attend(alice, caches, 0, 1)
    assert alice.run_op("gemm", [token(1), caches[1]])[0].item(0) == 1
    attend(alice, caches, 1, 2)
    assert alice.run_op("gemm", [token(1), caches[1]])[0].item(0) == 3
