"""Two devices in one real server."""

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.attending import attend, put_caches
from tests.support.keyed_server import MIB, KeyedServer, refusal
from tests.support.server import wait_until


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


def test_changed_tensors_are_fetched_from_another_device_but_not_changed_from_one(connect):
    one, other = connect("alice", name="one"), connect("alice", name="other")
    ours, theirs = put_caches(one, 1000), put_caches(other, 1000)
    attend(one, ours, 0, 2)
    attend(other, theirs, 0, 50)
    assert one.run_op("swiglu", [ours[1], theirs[1]])[0][0, :2, 0].tolist() == pytest.approx([100, 0])
    assert "different devices" in refusal(OdlaStatus.INVALID_PARAM, attend, one, [ours[0], theirs[1]], 1, 1)


def test_the_death_of_one_worker_costs_only_what_it_alone_held(server, connect, names):
    piers = [connect("alice"), connect("bob")]
    caches = [put_caches(pier, 1000) for pier in piers]
    for pier, own in zip(piers, caches, strict=True):
        attend(pier, own, 0, 2)
    server.kill_worker(names[0])
    assert server.status()["ready"]
    assert piers[0].infer("spin", {"steps": 3})["count"] == 3
    assert attend(piers[1], caches[1], 1, 4) == pytest.approx(3)
    refusal(OdlaStatus.PARTITION_RESET, attend, piers[0], caches[0], 1, 4)
    wait_until(lambda: all(each(server, "ready")))
    assert each(server, "worker_restarts").tolist() == [1, 0]
