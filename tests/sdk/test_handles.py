"""Handles to resident tensors, and the leases that their client keeps."""

import asyncio
import copy
import gc
import pickle
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus, _leases
from tensorpier._calls import Call
from tensorpier._http import transports
from tensorpier.protocol.errors import Cause
from tests.support.arrays import assert_same_bits, floats
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.onnx_models import ENDLESS, save, spin
from tests.support.server import wait_until

LEASE_SECONDS = 1.2
MISSING = OdlaStatus.FILE_NOT_EXIST


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """A server with short leases, and a tenant for each test."""
    folder = tmp_path_factory.mktemp("leases")
    save(spin(), folder / "models/spin.onnx")
    tenants = {name: {} for name in ("renewed", "closed", "failing")}
    with KeyedServer(folder, tenants, models=folder / "models", lease_seconds=LEASE_SECONDS) as running:
        yield running


def exists(server, tensor_id):
    return server.http("POST", f"/v1/tensors/{tensor_id}/read", {}).code == 200


def test_a_handle_frees_once_and_then_the_server_refuses_it(pier):
    with pier.put([[1.0, 2.0]]) as tensor:
        assert isinstance(tensor, tensorpier.ResidentTensor)
        assert repr(tensor) == "<ResidentTensor FP32 [1, 2] [[1., 2.]]>"
    tensor.free()
    assert refusal(MISSING, tensor.numpy) == refusal(MISSING, pier.infer, "scale", {"x": tensor})


def test_freeing_what_is_already_gone_is_no_error(server, pier):
    with pier.put(floats(2), residency="not_kept") as tensor:
        tensor.numpy()
        assert not exists(server, tensor.id)


def test_a_handle_mixes_with_python_lists(pier):
    assert pier.infer("pair", {"a": pier.put(floats(1, 3)), "b": [[1, 1, 1]]})["sum"].tolist() == [[1, 2, 3]]


def test_a_handle_is_never_taken_for_its_values(pier):
    tensor = pier.put(floats(2))
    for misuse in (np.asarray, np.sum, floats(2).__iadd__):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            misuse(tensor)
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match="copied or pickled"):
            duplicate(tensor)
    assert ".numpy()" in refusal(OdlaStatus.INVALID_PARAM, pier.put, tensor)
    assert ".numpy()" in refusal(OdlaStatus.INVALID_PARAM, pier.run_op, "topk", [[tensor, tensor]])
    tensor.free()


@pytest.mark.parametrize("wrong", ["forever", 2])
def test_a_wrong_residency_is_answered_with_the_choices(pier, wrong):
    assert "first_victim" in refusal(OdlaStatus.INVALID_PARAM, pier.put, floats(2), residency=wrong)
    assert "first_victim" in refusal(OdlaStatus.INVALID_PARAM, pier.run_op, "topk", [floats(2)], keep=wrong)


def test_a_live_handle_keeps_its_client_and_a_dropped_one_is_freed(server, door):
    pier = server.client(door)
    tensor, client = pier.put(floats(3)), weakref.ref(pier)
    tensor_id = tensor.id
    del pier
    gc.collect()
    assert_same_bits(tensor.numpy(), floats(3))
    del tensor
    wait_until(lambda: not exists(server, tensor_id), seconds=10)
    wait_until(lambda: client() is None, seconds=10)


def test_closing_frees_only_what_was_dropped(server, door):
    with server.client(door) as pier:
        live = pier.put(floats(3))
        dropped = pier.put(floats(3)).id
    assert (exists(server, live.id), exists(server, dropped)) == (True, False)
    assert "closed" in refusal(OdlaStatus.INVALID_PARAM, live.numpy)
    assert server.http("DELETE", f"/v1/tensors/{live.id}").code == 200


def test_async_handles(server, door):
    async def scenario():
        async with tensorpier.AsyncClient(server.url(door)) as pier:
            async with await pier.put(floats(1, 3), residency="last_victim") as tensor:
                scaled = (await pier.infer("scale", {"x": tensor}, keep=True))["y"]
            await tensor.free()
            values, indices = await pier.run_op("topk", [scaled], {"k": 1}, keep=True)
            assert isinstance(values, tensorpier.AsyncResidentTensor)
            assert (await values.numpy()).tolist() == [[20]]
            with pytest.raises(tensorpier.NotFoundError):
                await tensor.numpy()
            assert (await pier.usage())[0]["tensors"] >= 3
            dropped = indices.id
            del indices
            await asyncio.to_thread(wait_until, lambda: not exists(server, dropped), seconds=10)
            await values.free()
            await scaled.free()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(scenario())


def test_a_forked_child_leaves_its_parents_tensors_alone(server):
    program = f"""
import os, tensorpier
pier = tensorpier.Client({server.url("http")!r}, timeout=20)
tensor = pier.put([7])
if not os.fork():
    del tensor
    pier.put([8]).free()
    pier.close()
    os._exit(0)
assert os.wait()[1] == 0
with tensor:
    print(tensor.numpy())
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True).stdout == "[7]\n"


def test_leases_are_renewed_until_the_client_closes(brief, monkeypatch):
    monkeypatch.setattr(transports, "_ASYNC_CONNECTIONS", 1)

    async def scenario():
        with brief.tenant("closed") as closed:
            closed.run_op("topk", [floats(3)], {"k": 1})  # its first use would hold up the loop for longer than a lease
            expiring, in_use = closed.put(floats(3)), closed.put(floats(3))
        blocking = [brief.tenant("renewed", door) for door in ("grpc", "http")]
        awaiting = [brief.tenant("renewed", door, tensorpier.AsyncClient) for door in ("grpc", "http")]
        held = [pier.put(floats(3)) for pier in blocking] + [await pier.put(floats(3)) for pier in awaiting]
        # It takes every connection that calls may use.
        endless = asyncio.create_task(awaiting[1].infer("spin", {"steps": np.array(ENDLESS)}))
        with brief.tenant("closed") as user:
            until = time.monotonic() + 2 * LEASE_SECONDS
            while time.monotonic() < until:
                user.run_op("topk", [in_use], {"k": 1})
                await asyncio.sleep(0.1)
            assert usage(user)["tensors"] == 1
            refusal(MISSING, user.run_op, "topk", [expiring], {"k": 1})
        endless.cancel()
        assert [blocking[0].run_op("topk", [tensor], {"k": 1})[0].tolist() for tensor in held] == [[2]] * 4
        for plain, awaited in zip(blocking, awaiting, strict=True):
            plain.close()
            await awaited.close()

    asyncio.run(scenario())


def test_renewal_goes_in_batches_outlives_a_failure_and_drops_what_is_gone(brief, monkeypatch):
    def renew(ids):
        calls.append(ids)
        call = real(ids)
        return Call(call.request, fail) if len(calls) == 1 else call

    def fail(_):
        raise Cause.INTERNAL.error("the first renewal fails")

    monkeypatch.setattr(_leases, "MAX_RENEWALS", 2)
    with brief.tenant("failing") as pier:
        calls, real = [], pier._dialect.renew_tensors
        monkeypatch.setattr(pier._dialect, "renew_tensors", renew)
        spent, *live = (pier.put(floats(1), residency="not_kept") for _ in range(4))
        spent.numpy()
        wait_until(lambda: len(calls) >= 5, seconds=10)
    assert [len(ids) for ids in calls[:5]] == [2, 2, 2, 2, 1]
    assert spent.id in calls[1] + calls[2]
    assert {*calls[3], *calls[4]} == {tensor.id for tensor in live}
