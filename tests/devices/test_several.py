"""Two devices in one real server."""

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.attending import attend, put_caches
from tests.support.keyed_server import MIB, KeyedServer, refusal
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[("cpu:0", "cpu:1"), ("torch-cpu:0", "cpu:1")], ids="+".join)
def names(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("several")
    onnx_models.save(onnx_models.spin(), folder / "models/spin.onnx")
    tenants = {"root": {"admin": True}, "alice": {}, "bob": {}}
    settings = {"models": folder / "models", "device": names, "device_memory": "10MiB", "short_lane": False}
    with KeyedServer(folder, tenants, **settings) as running:
        yield running


@pytest.fixture
def connect(server):
    clients = []

    def connected(tenant, **options):
        clients.append(server.tenant(tenant, "http", **options))
        return clients[-1]

    wait_until(lambda: all(each(server, "ready")))
    yield connected
    for client in clients:
        for tensor_id in list(client._leases._held):
            client._leases.drop(tensor_id)
        client.close()
    wait_until(lambda: max(each(server, "memory_used")) < 10_000)


def each(server, figure):
    return np.array([one[figure] for one in server.http("GET", "/v1/devices").json()["in_use"] if not one["host"]])


def test_one_device_serves_while_the_other_is_held(server, connect):
    alice = connect("alice")
    with server.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN):
        assert [alice.infer("spin", {"steps": steps})["count"] for steps in range(5)] == list(range(5))
        with server.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN):
            server.status()
            refusal(OdlaStatus.TIMEOUT, alice.infer, "spin", {"steps": 1}, timeout=0.2)


def test_a_clients_tensors_stay_together_and_its_runs_go_there(server, connect):
    alice, bob = connect("alice"), connect("bob")
    tensors = {pier: [pier.put(floats(MIB // 4)) for _ in range(2)] for pier in (alice, bob)}
    assert (each(server, "memory_used") // MIB).tolist() == [2, 2]
    homes = []
    for pier, held in tensors.items():
        before = each(server, "device_seconds")
        for _ in range(4):
            pier.run_op("swiglu", held)
        homes += np.flatnonzero(each(server, "device_seconds") > before).tolist()
    assert sorted(homes) == [0, 1]


def test_each_device_has_its_own_budget_and_a_run_may_use_tensors_of_both(server, connect):
    alice = connect("alice")
    first, second = (alice.put(np.full(3 * MIB // 2, value, np.float32)) for value in (2, 50))
    assert (each(server, "memory_used") // MIB).tolist() == [6, 6]
    refusal(OdlaStatus.MEM_ERROR, alice.put, np.zeros(6 * MIB, np.uint8))
    np.testing.assert_allclose(alice.run_op("swiglu", [first, second])[0], 100, rtol=1e-6)


def test_changed_tensors_are_fetched_from_another_device_and_move_to_be_changed_together(server, connect):
    one, other = connect("alice", name="one"), connect("alice", name="other")
    ours, theirs = put_caches(one, 1000), put_caches(other, 1000)
    attend(one, ours, 0, 2)
    attend(other, theirs, 0, 50)
    assert one.run_op("swiglu", [ours[1], theirs[1]])[0][0, :2, 0].tolist() == pytest.approx([100, 0])
    before = each(server, "memory_used")
    assert [attend(one, [ours[0], theirs[1]], pos, value) for pos, value in ((1, 10), (2, 0))] == pytest.approx(
        [30, 20]
    )
    assert theirs[1].numpy()[0, :4, 0].tolist() == [50, 10, 0, 0]
    assert sorted(each(server, "memory_used") - before) == [-16_000, 16_000]


def test_what_can_be_evicted_counts_as_room_and_results_are_kept_where_there_is_some(server, connect):
    alice, bob = connect("alice"), connect("bob")
    held = [alice.put(np.zeros(9 * MIB, np.uint8)), bob.put(np.zeros(9 * MIB, np.uint8), residency="first_victim")]
    held.append(alice.put(np.zeros(2 * MIB, np.uint8)))
    held += [connect("root").run_op("relu", [floats(MIB // 3)], keep=True) for _ in range(4)]
    assert sorted(each(server, "memory_used") // MIB) == [7, 9]


def test_a_stuck_worker_does_not_keep_an_op_from_loading_on_the_other(server, connect, names):
    bob = connect("bob")
    _on_the_first, resident = connect("alice").put(floats(1000)), bob.put(floats(1, 1))
    server.worker(names[0]).suspend()
    try:
        assert bob.run_op("softmax", [resident], timeout=30)[0].tolist() == [[1]]
    finally:
        server.worker(names[0]).resume()


def test_the_death_of_one_worker_costs_no_tensor(server, connect, names):
    piers = [connect("alice"), connect("bob")]
    caches = [put_caches(pier, 1000) for pier in piers]
    for pier, own in zip(piers, caches, strict=True):
        attend(pier, own, 0, 2)
    server.kill_worker(names[0])
    assert server.status()["ready"]
    assert piers[0].infer("spin", {"steps": 3})["count"] == 3
    assert attend(piers[1], caches[1], 1, 4) == pytest.approx(3)
    assert attend(piers[0], caches[0], 1, 4) == pytest.approx(3)
    wait_until(lambda: all(each(server, "ready")))
    assert each(server, "worker_restarts").tolist() == [1, 0]


def test_a_computation_finds_its_constants_and_values_on_either_device(server, connect):
    pier, doubling = connect("alice"), 2 * np.eye(4, dtype=np.float32)

    def build(graph):
        x, weights = graph.argument("x", np.float32), graph.constant(doubling)
        counted = []
        for _ in range(3):
            (x,) = graph.run_op("fully_connected", [x, weights])
            counted += graph.infer("spin", {"steps": 3}).values()
        return {"y": graph.run_op("topk", [x], {"k": 1})[0], **dict(zip("abc", counted, strict=True))}

    before = each(server, "device_seconds")
    with pier.computation(build) as computation, pier.put(floats(2, 4)) as resident:
        for x in [floats(2, 4), resident] * 3:
            assert computation.run({"x": x})["y"].tolist() == [[24], [56]]
    assert all(after > earlier for earlier, after in zip(before, each(server, "device_seconds"), strict=True))
