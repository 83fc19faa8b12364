"""A computation among other tenants: turns, memory, leases and faults."""

import asyncio
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tensorpier import OdlaError, OdlaStatus
from tensorpier.protocol.errors import Cause
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.submitter import JobSubmitter
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy
from tests.support import onnx_models
from tests.support.attending import put_caches, token
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal, usage
from tests.support.server import wait_until

ONE = np.ones((1, 4), np.float32)
SQUARE = np.eye(512, dtype=np.float32)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    onnx_models.save(onnx_models.spin(), folder / "models/spin.onnx")
    onnx_models.save(onnx_models.fragile(), folder / "models/fragile.onnx")
    onnx_models.save(onnx_models.scale(2), folder / "models/double.onnx")
    tenants = {"a": {"memory": "4MiB", "max_queue": 2}, "b": {}, "c": {}}
    settings = {"short_lane": False, "run_memory": "128MiB", "lease_seconds": 1.5, "max_run_seconds": 8}
    with KeyedServer(folder, tenants, models=folder / "models", **settings) as server:
        yield server


@pytest.fixture
def a(shared):
    with shared.tenant("a") as pier:
        yield pier


@pytest.fixture
def b(shared):
    with shared.tenant("b", "http") as pier:
        yield pier


def repeated(op, count, *constants):
    def build(graph):
        x, others = graph.argument("x", np.float32), [graph.constant(each) for each in constants]
        for _ in range(count):
            (x,) = graph.run_op(op, [x, *others])
        return {"y": x}

    return build


def test_others_get_turns_between_the_steps(a, b, threads):
    b.run_op("relu", [ONE])
    with a.computation(repeated("fully_connected", 200, SQUARE)) as long:
        long.run({"x": SQUARE[:1]})
        spent = usage(a)["device_seconds"]
        running = threads.submit(long.run, {"x": 3 * SQUARE})
        wait_until(lambda: usage(a)["device_seconds"] > spent)
        seen = set()
        while not running.done():
            b.run_op("relu", [ONE])
            seen.add(usage(a)["device_seconds"])
        np.testing.assert_array_equal(running.result()["y"], 3 * SQUARE)
    assert len(seen) > 5  # there is one lane, so each of these ran between two steps


def test_values_are_freed_early_and_count_against_no_quota(shared, a):
    x = np.ones(4 * MIB, np.float32)
    with a.computation(repeated("relu", 40)) as chain:  # 640 MiB in all
        np.testing.assert_array_equal(chain.run({"x": x})["y"], x)

    def wide(graph):
        x = graph.argument("x", np.float32)
        return {str(number): graph.run_op("relu", [x])[0] for number in range(9)}

    with a.computation(wide) as hoard:
        assert "at once; the limit is 134217728 (run_memory)" in refusal(OdlaStatus.MEM_ERROR, hoard.run, {"x": x})
        assert "its quota is" in refusal(OdlaStatus.MEM_ERROR, hoard.run, {"x": x[: MIB // 4]}, keep=True)
    assert (usage(a)["memory_bytes"], usage(a)["tensors"]) == (0, 0)
    wait_until(lambda: shared.worker_megabytes() < 250)


def test_constants_count_and_resident_weights_are_not_sent(shared, a, b):
    with a.computation(repeated("fully_connected", 2, SQUARE)) as held:
        assert usage(a)["memory_bytes"] == SQUARE.nbytes
        assert "its quota is" in refusal(OdlaStatus.MEM_ERROR, a.computation, repeated("relu", 0, np.zeros(MIB // 2)))
        assert "unknown computation" in refusal(OdlaStatus.FILE_NOT_EXIST, b.infer, held.id, {"x": ONE})
    weights = a.put(SQUARE)
    with a.computation(repeated("fully_connected", 2, weights)) as lean:
        assert usage(a)["memory_bytes"] == SQUARE.nbytes
        np.testing.assert_array_equal(lean.run({"x": SQUARE[:2]})["y"], SQUARE[:2])
        weights.free()
        assert "unknown tensor" in refusal(OdlaStatus.FILE_NOT_EXIST, lean.run, {"x": SQUARE[:2]})
    assert usage(a)["memory_bytes"] == 0


def test_the_request_that_brought_the_constants_is_not_kept(shared, b):
    def private_megabytes():
        memory = psutil.Process(shared.process.pid).memory_info()
        return (memory.rss - memory.shared) / MIB

    before, build = private_megabytes(), repeated("relu", 0, np.ones(40 * MIB, np.uint8))
    with b.computation(build), b.computation(build), b.computation(build):
        wait_until(lambda: private_megabytes() < before + 80, seconds=10)


@pytest.mark.parametrize("keep", [False, True])
def test_a_value_under_many_names_counts_for_each(b, keep):
    def build(graph):
        return dict.fromkeys(map(str, range(1024)), graph.run_op("relu", [graph.argument("x", np.float32)])[0])

    with b.computation(build) as echo:
        assert "max_response" in refusal(OdlaStatus.MEM_ERROR, echo.run, {"x": np.ones(MIB, np.float32)}, keep=keep)


def test_strings_count_at_their_size(a, b):
    assert "its quota is" in refusal(OdlaStatus.MEM_ERROR, a.computation, repeated("relu", 0, np.full(MIB // 4, b"")))

    def build(graph):
        (copies,) = graph.run_op("gather", [graph.argument("x", "BYTES"), np.zeros(100, np.int32)], {"axis": 0})
        return dict.fromkeys(map(str, range(1024)), copies)

    with b.computation(build) as echo:
        assert "max_response" in refusal(OdlaStatus.MEM_ERROR, echo.run, {"x": [b"a" * 100_000]}, keep=True)


@pytest.mark.slow
def test_constants_without_data_count_as_json(shared):
    constants = [{"name": f"{at:256}", "datatype": "FP32", "shape": [0], "data": []} for at in range(1024)]
    body = {"computation": {"steps": [], "outputs": {"y": constants[0]["name"]}}, "constants": constants}
    ids, key = [], key_of("c")
    while len(ids) < 110 and (reply := shared.http("POST", "/v1/computations", body, key=key)).code == 200:
        ids.append(reply.json()["id"])
        shared.http("POST", "/v1/tensors/renew", {"ids": ids}, key=key)
    for each in ids:
        shared.http("DELETE", f"/v1/computations/{each}", key=key)
    assert b"bytes of JSON in all its computations" in reply.body


def test_a_lease_is_renewed_while_the_handle_lives(shared, a):
    kept = a.computation(repeated("relu", 1))
    with shared.tenant("a") as gone:
        abandoned = gone.computation(repeated("fully_connected", 1, SQUARE))
    wait_until(lambda: usage(a)["memory_bytes"] == 0)
    assert refusal(OdlaStatus.FILE_NOT_EXIST, a.infer, abandoned.id, {"x": ONE})
    assert kept.run({"x": ONE})["y"].tolist() == ONE.tolist()
    earlier = f"computation-{'0' * 8}-{'0' * 32}"
    assert "before the server restarted" in refusal(OdlaStatus.FULL_RESET, a.infer, earlier, {"x": ONE})


def test_work_under_way_is_not_refused_by_its_own_full_queue(shared, threads):
    def build(graph):
        x = graph.argument("x", np.float32)
        for _ in range(8):
            x = graph.infer("double", {"x": graph.run_op("relu", [x])[0]})["y"]
        return {"y": x}

    def call(computation):
        try:
            return computation.run({"x": ONE})["y"].tolist()
        except OdlaError as error:
            return str(error)

    with shared.tenant("a", retries=0) as pier, pier.computation(build) as computation:
        computation.run({"x": ONE})
        answers = list(threads.map(call, [computation] * 200))
    assert (256 * ONE).tolist() in answers
    assert all(answer == (256 * ONE).tolist() or answer.startswith("the queue of") for answer in answers)


def test_nor_is_it_refused_while_it_waits_for_a_load():
    async def load_for_three(under_way):
        submitter = JobSubmitter(None, None, SimpleNamespace(clock=lambda: 0.0), DrainTracker())
        context = RequestContext(Caller(Tenant("a", TenantPolicy(2, MIB)), ""), 0.0)
        context.under_way = under_way
        op = SimpleNamespace(load=lambda _: asyncio.sleep(0))
        loads = [submitter.load_op(op, context) for _ in range(3)]
        return [end and end.cause for end in await asyncio.gather(*loads, return_exceptions=True)]

    assert asyncio.run(load_for_three(False)) == [None, None, Cause.QUEUE_FULL]
    assert asyncio.run(load_for_three(True)) == [None] * 3


def around(model, name):
    """A value stays in the worker while the model runs."""

    def build(graph):
        (early,) = graph.run_op("relu", [graph.argument("x", np.float32)])
        dtype = np.int64 if model == "spin" else np.float32
        (middle,) = graph.infer(model, {name: graph.argument(name + "_in", dtype)}, name="middle").values()
        return {"middle": middle, "late": graph.run_op("relu", [early])[0]}

    return build


def test_a_timeout_covers_the_whole(b):
    with b.computation(around("spin", "steps")) as computation:
        refusal(OdlaStatus.TIMEOUT, computation.run, {"x": ONE, "steps_in": onnx_models.ENDLESS}, timeout=0.2)
        assert computation.run({"x": ONE, "steps_in": 3})["middle"] == 3


@pytest.mark.slow
def test_the_steps_together_are_held_to_max_run_seconds(b):
    with b.computation(repeated("fully_connected", 1000, np.eye(1500, dtype=np.float32))) as endless:
        assert "max_run_seconds" in refusal(OdlaStatus.TIMEOUT, endless.run, {"x": np.ones((1500, 1500), np.float32)})


def test_it_outlasts_a_worker_that_dies_with_its_values(shared, b, threads):
    with b.computation(around("spin", "steps")) as computation:
        computation.run({"x": ONE, "steps_in": 1})
        spent = usage(b)["device_seconds"]
        running = threads.submit(computation.run, {"x": ONE, "steps_in": 150_000})
        wait_until(lambda: usage(b)["device_seconds"] > spent)
        shared.kill_worker()
        assert not running.done()
        assert {name: array.tolist() for name, array in running.result().items()} == {
            "middle": 150_000,
            "late": ONE.tolist(),
        }


@pytest.mark.slow
def test_it_goes_on_after_a_death_once_it_has_written(tmp_path, threads):
    """A second start would read the cache already changed."""

    def build(graph):
        (early,) = graph.run_op("relu", [x])
        pause = graph.infer("spin", {"steps": 1})["count"]
        (before,) = graph.run_op("rearrange", [caches[0]])
        graph.run_op("attention", [token(1), token(1), token(1), *caches])
        count = graph.infer("spin", {"steps": 150_000})["count"]
        return {"pause": pause, "before": before, "count": count, "late": graph.run_op("relu", [early])[0]}

    onnx_models.save(onnx_models.spin(), tmp_path / "models/spin.onnx")
    with (
        KeyedServer(tmp_path, {"a": {}}, models=tmp_path / "models", device=["cpu:0", "cpu:1"]) as server,
        server.tenant("a", name="one") as one,
        server.tenant("a", name="other") as other,
    ):
        x, caches = one.put(SQUARE), put_caches(other)
        with one.computation(build) as computation:
            running = threads.submit(computation.run, {}, timeout=None)
            wait_until(lambda: other.run_op("relu", [caches[0]])[0].any())
            server.kill_worker("cpu:0")
            assert not running.result()["before"].any()
            np.testing.assert_array_equal(running.result()["late"], np.maximum(SQUARE, 0))
        assert caches[0].numpy().any()


@pytest.mark.slow
def test_a_step_that_crashes_is_named_and_is_not_rerun_for_ever(shared):
    with shared.tenant("c") as pier, pier.computation(around("fragile", "x")) as computation:
        text = refusal(OdlaStatus.PARTITION_RESET, computation.run, {"x": ONE, "x_in": np.ones((0, 1, 1), np.float32)})
        assert text.startswith("step 'middle': ")
        assert computation.run({"x": ONE, "x_in": np.ones((1, 1, 1), np.float32)})["late"].tolist() == ONE.tolist()
