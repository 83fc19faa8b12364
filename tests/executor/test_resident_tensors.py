"""Tensors that stay on a real server: who may use them, what they count against, and when they go."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from tensorpier import ElementType, OdlaError, OdlaStatus, Residency
from tests.support import onnx_models
from tests.support.arrays import assert_same_bits, floats, random_bits
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal, usage
from tests.support.server import wait_until

MISSING, EVICTED, NO_ROOM = OdlaStatus.FILE_NOT_EXIST, OdlaStatus.PARTITION_RESET, OdlaStatus.MEM_ERROR


def mebibytes(count, value=1):
    return np.full(count * MIB, value, np.uint8)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its device holds four tensors of 8 MiB, or three and the model `heavy`."""
    folder = tmp_path_factory.mktemp("resident")
    heavy = onnx_models.lookup()
    heavy.graph.initializer[0].CopyFrom(onnx_models.numpy_helper.from_array(floats(MIB // 2, 4), "table"))
    models = {"heavy": heavy, "pair": onnx_models.add_and_subtract(), "double": onnx_models.scale(2)}
    for name, built in models.items():
        onnx_models.save(built, folder / f"models/{name}.onnx")
    tenants = {"alice": {}, "bob": {}, "small": {"memory": "4MiB", "weight": 3}, "root": {"admin": True}}
    with KeyedServer(folder, tenants, models=folder / "models", device_memory="38MiB") as running:
        yield running


@pytest.fixture
def connect(server):
    """Makes clients, and afterwards frees whatever they still hold."""
    clients = []

    def connected(tenant, door="grpc"):
        clients.append(server.tenant(tenant, door))
        return clients[-1]

    yield connected
    for client in clients:
        for tensor_id in list(client._leases._held):
            client._leases.drop(tensor_id)
        client.close()


@pytest.fixture
def alice(connect, door):
    return connect("alice", door)


def is_resident(tensor):
    """Reading it also makes it the last that was used."""
    try:
        tensor.numpy()
    except OdlaError as error:
        assert error.status is EVICTED
        return False
    return True


def heavy_is_loaded(pier):
    """An evicted model is still ready, and has a reason."""
    return [row["reason"] for row in pier.models() if row["name"] == "heavy"] == [""]


def test_every_type_and_size_comes_back_as_it_was_put(alice):
    arrays = [random_bits(element, (2, 3)) for element in ElementType]
    arrays += [np.array(np.float32(7)), floats(0, 3), floats(3, 4).T, random_bits(ElementType.FP32, (MIB + 1,))]
    for array in arrays:
        with alice.put(array) as tensor:
            assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
            assert_same_bits(tensor.numpy(), array)


@pytest.mark.parametrize("rows", [2, 100_000])
def test_kept_results_feed_models_and_ops(alice, rows):
    a, b = floats(rows, 3), floats(rows, 3, start=5)
    resident = alice.put(a)
    kept = alice.infer("pair", {"a": resident, "b": b}, keep=True)
    assert {name: tensor.shape for name, tensor in kept.items()} == {"sum": a.shape, "difference": a.shape}
    doubled = alice.infer("double", {"x": kept["sum"]}, keep="last_victim")["y"]
    values, indices = alice.run_op("topk", [doubled], {"k": 1}, keep=True)
    assert_same_bits(values.numpy(), 2 * (a + b)[:, 2:])
    assert (indices.dtype, indices.numpy()[0].tolist()) == (np.int32, [2])
    assert_same_bits(alice.infer("pair", {"a": resident, "b": resident})["sum"], a + a)
    assert_same_bits(resident.numpy(), a)


def test_requests_that_wait_together_each_keep_their_own_result(alice, threads):
    def doubled(start):
        with alice.put(floats(1, 4, start=start)) as x, alice.infer("double", {"x": x}, keep=True)["y"] as y:
            return y.numpy().tolist()

    assert list(threads.map(doubled, range(32))) == [(2 * floats(1, 4, start=start)).tolist() for start in range(32)]


def test_a_resident_input_is_checked_like_any_other(alice):
    assert "FP64" in refusal(OdlaStatus.UNSUPPORTED_DATATYPE, alice.infer, "double", {"x": alice.put(np.zeros((1, 2)))})
    assert "'x'" in refusal(OdlaStatus.INVALID_PARAM, alice.infer, "double", {"x": alice.put(floats(3))})


def test_any_client_of_the_tenant_may_use_it(connect):
    tensor = connect("alice", "http").put(floats(1, 2))
    assert connect("alice", "grpc").infer("double", {"x": tensor})["y"].tolist() == [[0, 2]]


def test_another_tenants_tensor_looks_just_like_a_freed_one(server, connect, alice, door):
    def answers(tenant):
        headers = {"authorization": f"Bearer {key_of(tenant)}"}
        replies = [
            server.http("POST", f"/v1/tensors/{tensor.id}/read", {}, headers),
            server.http("DELETE", f"/v1/tensors/{tensor.id}", None, headers),
        ]
        renewal = server.http("POST", "/v1/tensors/renew", {"ids": [tensor.id]}, headers).json()
        assert ([reply.code for reply in replies], renewal["gone"]) == ([404, 404], [tensor.id])
        used = refusal(MISSING, connect(tenant, door).run_op, "topk", [tensor], {"k": 1})
        return [used, *(reply.body for reply in replies)]

    tensor = alice.put(floats(3))
    to_others = [answers("bob"), answers("root")]
    assert_same_bits(tensor.numpy(), floats(3))
    tensor.free()
    assert to_others == [answers("alice"), answers("bob")]


def test_a_tensor_from_an_earlier_server_is_a_full_reset(tmp_path, connect):
    with KeyedServer(tmp_path, {"alice": {}}) as earlier, earlier.tenant("alice") as pier:
        tensor = pier.put(floats(3))
    for door in ("http", "grpc"):
        assert "restart" in refusal(OdlaStatus.FULL_RESET, connect("alice", door).run_op, "topk", [tensor], {"k": 1})


def test_puts_and_kept_results_count_against_the_quota(connect, door):
    pier = connect("small", door)
    held = pier.put(mebibytes(3))
    used = usage(pier)
    assert (used["tensors"], used["memory_quota"]) == (1, 4 * MIB)
    assert 3 * MIB <= used["memory_bytes"] < 3.1 * MIB
    assert str(4 * MIB) in refusal(NO_ROOM, pier.put, mebibytes(2))
    # Either output would fit alone.
    rows = floats(MIB // 16, 3)
    assert "memory" in refusal(NO_ROOM, pier.infer, "pair", {"a": rows, "b": rows}, keep=True)
    assert (usage(pier)["tensors"], usage(pier)["memory_bytes"]) == (1, used["memory_bytes"])
    assert connect("bob").put(mebibytes(5)).shape == (5 * MIB,)
    held.free()
    assert usage(pier)["memory_bytes"] == 0
    assert len(pier.infer("pair", {"a": rows, "b": rows}, keep=True)) == 2


def test_a_loop_that_drops_its_tensors_stays_within_its_quota(connect, door):
    pier = connect("small", door)
    assert [pier.put(mebibytes(1, value)).numpy()[0] for value in range(12)] == list(range(12))


def test_first_victims_go_then_idle_models_then_last_victims(connect):
    alice, bob = connect("alice"), connect("bob")
    ids = {"ids": np.array([1])}
    alice.infer("heavy", ids)
    used_lately, unused = (alice.put(mebibytes(8), residency=Residency.LAST_VICTIM) for _ in range(2))
    first = alice.put(mebibytes(8), residency=Residency.FIRST_VICTIM)
    assert_same_bits(used_lately.numpy(), mebibytes(8))

    firm = [bob.put(mebibytes(8))]
    assert (is_resident(first), heavy_is_loaded(alice)) == (False, True)
    firm.append(bob.put(mebibytes(8)))
    assert (usage(alice)["tensors"], heavy_is_loaded(alice)) == (2, False)
    firm.append(bob.put(mebibytes(8)))
    assert (is_resident(unused), is_resident(used_lately)) == (False, True)

    # Persistent tensors must leave room for the largest model.
    assert "device_memory" in refusal(NO_ROOM, bob.put, mebibytes(8))
    assert alice.infer("heavy", ids)["vectors"].tolist() == [[4, 5, 6, 7]]
    assert "evicted" in refusal(EVICTED, alice.run_op, "topk", [used_lately], {"k": 1})
    assert usage(alice)["memory_bytes"] == 0
    assert all(map(is_resident, firm))


def test_a_first_victim_displaces_only_first_victims(connect):
    pier = connect("alice")
    pier.infer("heavy", {"ids": np.array([1])})
    last = pier.put(mebibytes(16), residency="last_victim")
    older, newer = (pier.put(mebibytes(5), residency="first_victim") for _ in range(2))
    assert "device_memory" in refusal(NO_ROOM, pier.put, mebibytes(16), residency="first_victim")
    newest = pier.put(mebibytes(6), residency="first_victim")
    assert [is_resident(tensor) for tensor in (last, older, newer, newest)] == [True, False, True, True]
    assert heavy_is_loaded(pier)


def test_a_tensor_that_is_not_kept_serves_one_successful_call(alice):
    tensor = alice.put(floats(1, 3), residency="not_kept")
    refusal(OdlaStatus.INVALID_PARAM, alice.run_op, "topk", [tensor], {"k": -5})
    passed_on = alice.infer("pair", {"a": tensor, "b": tensor}, outputs=["sum"], keep="not_kept")["sum"]
    refusal(MISSING, tensor.numpy)
    assert passed_on.numpy().tolist() == [[0, 2, 4]]
    refusal(MISSING, passed_on.numpy)
    assert usage(alice)["tensors"] == 0


def test_tensors_survive_the_worker(server, connect):
    pier = connect("alice")
    small, large = floats(1, 4), floats(1, MIB)
    tensors = [pier.put(small), pier.put(large), pier.infer("double", {"x": large}, keep=True)["y"]]
    server.kill_worker()
    for tensor, array in zip(tensors, [small, large, 2 * large], strict=True):
        assert_same_bits(pier.infer("double", {"x": tensor})["y"], 2 * array)


def test_freed_memory_goes_back_to_the_system(server, connect):
    def shared_bytes():
        files = {}
        for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:" in str(descriptor.readlink()):
                    status = descriptor.stat()
                    files[status.st_ino] = status.st_blocks * 512
        return sum(files.values())

    pier = connect("alice")
    tensor = pier.put(floats(1, 4 * MIB))
    assert pier.run_op("gather", [tensor, [3]], {"axis": 1})[0].tolist() == [[3]]
    held = shared_bytes()
    tensor.free()
    wait_until(lambda: held - shared_bytes() >= 16 * MIB, seconds=5)


def test_a_tenant_reads_its_own_usage_and_an_admin_everyones(connect, door):
    pier = connect("small", door)
    before = usage(pier)
    answer = pier.infer("double", {"x": floats(1, 4)})
    refusal(OdlaStatus.INVALID_PARAM, pier.infer, "double", {"x": floats(4)})
    after = usage(pier)
    assert (after["tenant"], after["weight"], after["uploads"], after["quarantined"]) == ("small", 3, [], [])
    assert (after["requests"] - before["requests"], after["failures"] - before["failures"]) == (2, 1)
    assert after["device_seconds"] - before["device_seconds"] == pytest.approx(answer.device_seconds, abs=1e-5)
    everyone = {used["tenant"]: used for used in connect("root", door).usage()}
    assert everyone.keys() == {"alice", "bob", "small", "root"}
    assert (everyone["small"], everyone["bob"]["memory_quota"]) == (after, None)
