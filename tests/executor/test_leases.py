"""What a request that waits keeps, and leases across a freeze, on a real server whose leases are short."""

import time

import numpy as np
import psutil
import pytest

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import MIB, KeyedServer, refusal, usage
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

LEASE_SECONDS = 1


def with_ballast(built, megabytes):
    built.graph.initializer.append(onnx_models.numpy_helper.from_array(floats(megabytes * MIB // 4), "unused"))
    return built


def start(folder, **settings):
    """Its device holds `spin` or `double`, and 5 MiB more."""
    onnx_models.save(with_ballast(onnx_models.spin(), 10), folder / "models/spin.onnx")
    onnx_models.save(with_ballast(onnx_models.scale(2), 10), folder / "models/double.onnx")
    settings |= {"models": folder / "models", "device_memory": "15MiB", "lease_seconds": LEASE_SECONDS}
    return KeyedServer(folder, {"alice": {}, "bob": {}}, short_lane=False, **settings)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("leases")) as running:
        yield running


@pytest.fixture
def alice(server):
    with server.tenant("alice", "http") as client:
        yield client
        wait_until(lambda: usage(client)["memory_bytes"] == 0)


def unrenewed(pier, *handles):
    pier._leases._held.difference_update(handle.id for handle in handles)


@pytest.mark.parametrize("residency", ["persistent", "first_victim"])
@pytest.mark.parametrize("freed", [False, True])
def test_a_request_that_waits_for_its_model_keeps_its_tensor(server, alice, threads, residency, freed):
    with server.device_held(), server.tenant("bob") as bob:
        x = alice.put(floats(MIB // 8, 4), residency=residency)
        unrenewed(alice, x)
        call = threads.submit(alice.infer, "double", {"x": x})
        time.sleep(LEASE_SECONDS * (0.5 if freed else 1.5))
        if freed:
            server.http("DELETE", f"/v1/tensors/{x.id}")
            refusal(OdlaStatus.FILE_NOT_EXIST, x.numpy)
        refusal(OdlaStatus.MEM_ERROR, bob.put, floats(MIB), residency="first_victim")
    np.testing.assert_array_equal(call.result()["y"], 2 * floats(MIB // 8, 4))


def test_a_load_that_needs_the_room_of_its_own_input_does_not_wait_for_ever(alice):
    alice.infer("spin", {"steps": 1})
    with alice.put(floats(MIB // 2, 4), residency="last_victim") as x:
        assert "evicted" in refusal(OdlaStatus.PARTITION_RESET, alice.infer, "double", {"x": x}, timeout=30)


@pytest.mark.parametrize("freed", [False, True])
def test_a_computation_keeps_what_its_later_steps_need(server, alice, threads, freed):
    def outer(graph):
        count = graph.infer("spin", {"steps": 3})["count"]
        return {"count": count, **graph.infer(inner.id, {"x": graph.argument("x", np.float32)})}

    alice.infer("spin", {"steps": 1})
    x, weights = (alice.put(array, residency="last_victim") for array in (floats(1, 4), np.eye(4, dtype=np.float32)))
    inner = alice.computation(
        lambda graph: {"y": graph.run_op("fully_connected", [graph.argument("x", np.float32), weights])[0]}
    )
    handles = [x, weights, inner, computation := alice.computation(outer)]
    with server.device_held():
        call = threads.submit(computation.run, {"x": x})
        server.wait_for_queue(1)
        unrenewed(alice, *handles)
        if freed:
            for handle in handles:
                handle.free()
        else:
            time.sleep(LEASE_SECONDS * 1.5)
    assert call.result()["y"].tolist() == [[0, 1, 2, 3]]


def test_a_frozen_worker_ends_no_lease(server, alice):
    unrenewed(alice, x := alice.put(floats(3)))
    (worker := server.worker()).suspend()
    time.sleep(2 * LEASE_SECONDS)
    worker.resume()
    assert x.numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("frontends", [1, 3])
def test_a_freeze_ends_no_lease_and_renewals_go_on_after_it(tmp_path, frontends):
    with start(tmp_path, frontends=frontends) as server, server.tenant("alice") as pier:
        computation = pier.computation(lambda graph: {"y": graph.run_op("relu", [graph.argument("x", np.float32)])[0]})
        renewed, left = pier.put(floats(3)), pier.put(floats(3))
        processes = [engine := psutil.Process(server.process.pid), *engine.children(recursive=True)]
        unrenewed(pier, left)
        left.numpy()
        for process in processes:
            process.suspend()
        time.sleep(2 * LEASE_SECONDS)
        for process in processes:
            process.resume()
        time.sleep(LEASE_SECONDS / 5)
        assert left.numpy().tolist() == [0, 1, 2]
        time.sleep(2 * LEASE_SECONDS)
        refusal(OdlaStatus.FILE_NOT_EXIST, left.numpy)
        assert computation.run({"x": renewed})["y"].tolist() == [0, 1, 2]
