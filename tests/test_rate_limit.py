"""A tenant's `rate_limit`, on a real server with three front ends."""

import random
import signal
import time

import grpc
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton

from tensorpier import UnavailableError
from tensorpier.protocol import inference_pb
from tensorpier_server.tenants.rate_limit import TokenBucket, burst_of
from tests.support.either_client import client_of
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.onnx_models import save, scale
from tests.support.server import wait_until

ONE = {"x": np.float32([[1]])}
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
TRICKLE = 0.001  # one request, and then none for as long as the tests take
TENANTS = {
    "free": {},
    "spent": {"rate_limit": TRICKLE},
    "shared": {"rate_limit": TRICKLE},
    "reloaded": {"rate_limit": 0.002},
    "paced": {"rate_limit": 40},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limited")


@pytest.fixture(scope="module")
def server(folder):
    save(scale(2), folder / "models/double.onnx")
    with KeyedServer(folder, TENANTS, "--frontends=3", models=folder / "models") as started:
        assert infer(started, "spent").code == 200
        yield started


def infer(server, tenant):
    return server.http("POST", "/v2/models/double/infer", BODY, key=key_of(tenant))


@pytest.mark.parametrize("rate", [0.3, 1, 2.5, 100])
def test_a_bucket_keeps_to_its_rate_and_its_wait_is_enough(rate):
    chance, bucket, now, admitted = random.Random(0), TokenBucket(), 5.0, []
    for _ in range(300):
        now += chance.choice([0, 0, chance.expovariate(rate), chance.expovariate(rate / 5)])
        if wait := bucket.take(1, rate, now):
            assert bucket.take(1, rate, now + wait / 2)
            now += wait + 1e-9
            assert not bucket.take(1, rate, now)
        admitted.append(now)
    for at, first in enumerate(admitted):
        assert all(
            count <= burst_of(rate) + rate * (last - first) + 1e-6 for count, last in enumerate(admitted[at:], 1)
        )


def test_all_front_ends_share_one_budget_and_others_are_not_limited(server, threads):
    replies = list(threads.map(lambda _: infer(server, "shared"), range(30)))
    assert sorted(reply.code for reply in replies) == [200] + [429] * 29
    refused = next(reply for reply in replies if reply.code == 429)
    assert 0 <= int(refused.headers["Retry-After"]) - int(refused.headers["retry-after-ms"]) / 1000 < 1
    assert 100 < int(refused.headers["Retry-After"]) <= 1000
    assert "(rate_limit)" in refused.json()["error"]
    assert [infer(server, "free").code for _ in range(3)] == [200] * 3
    assert server.http("GET", "/v1/usage", key=key_of("shared")).code == 200


def _computation(pier):
    built = pier.computation(lambda graph: graph.infer("double", {"x": graph.argument("x", "float32")}))
    return built.run(ONE)


CALLS = {
    "infer": lambda pier: pier.infer("double", ONE),
    "large": lambda pier: pier.infer("double", {"x": np.ones((1, 2**20), "float32")}),
    "op": lambda pier: pier.run_op("onnx.Neg", [np.float32([1])]),
    "computation": _computation,
    "stream": lambda pier: list(pier.stream("double", ONE)),
    "map": lambda pier: list(pier.map("double", [ONE] * 3)),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_sdks_error_carries_the_wait(server, door, call):
    with server.tenant("spent", door, retries=0) as pier, pytest.raises(UnavailableError, match="rate_limit") as raised:
        CALLS[call](pier)
    assert 100 < raised.value.retry_after <= 1000


def test_a_wait_beyond_the_timeout_fails_at_once(server, door):
    with server.tenant("spent", door, timeout=90) as pier:
        before = pier.usage()[0]["requests"]
        with pytest.raises(UnavailableError, match="rate_limit"):
            pier.infer("double", ONE)
        assert pier.usage()[0]["requests"] == before + 1


def test_stock_clients_see_the_refusal(server):
    with openai.OpenAI(base_url=f"{server.url('http')}/v1", api_key=key_of("spent"), max_retries=0) as client:
        for call in (
            lambda: client.embeddings.create(model="double", input="a"),
            lambda: client.completions.create(model="double", prompt="a", stream=True),
        ):
            with pytest.raises(openai.RateLimitError) as raised:
                call()
            assert int(raised.value.response.headers["retry-after"]) > 100
    request, key = inference_pb.ModelInferRequest(model_name="double"), f"Bearer {key_of('spent')}"
    with grpc.insecure_channel(server.address("grpc")) as channel:
        with pytest.raises(grpc.RpcError) as failed:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
                request.SerializeToString(), metadata=[("authorization", key)]
            )
        assert failed.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert int(dict(failed.value.trailing_metadata())["retry-after"]) > 100
        stream = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        (reply,) = stream(iter([request]), metadata=[("authorization", key)])
        assert reply.infer_response.parameters["retry_after_ms"].int64_param > 100_000


@pytest.mark.parametrize(("door", "kind"), [("grpc", "sync"), ("http", "async")])
def test_calls_and_maps_wait_their_turn(server, door, kind):
    with client_of(kind, server.url(door), key_of("paced")) as pier:
        before, began = pier.usage()[0], time.monotonic()
        mapped = [each["y"].item() for each in pier.map("double", [{"x": np.float32([[n]])} for n in range(80)])]
        assert mapped == list(range(0, 160, 2))
        assert [pier.infer("double", ONE)["y"].item() for _ in range(5)] == [2] * 5
        assert 40 + 40 * (time.monotonic() - began) >= 85
        assert pier.usage()[0]["failures"] - before["failures"] < 3 * 85


def test_a_reload_changes_the_limit_and_does_not_refill_the_budget(server, folder):
    def reload(old, new):
        before, config = len(server.log()), folder / "config.toml"
        config.write_text(config.read_text().replace(old, new))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in server.log()[before:])

    assert infer(server, "reloaded").code == 200
    reload("0.002", "0.0025")
    assert 100 < int(infer(server, "reloaded").headers["Retry-After"]) <= 400
    reload("0.0025", "0")
    assert "not reloaded, and the old one stays: tenants.reloaded.rate_limit" in server.log()
    reload("rate_limit = 0\n", "")
    assert [infer(server, "reloaded").code for _ in range(3)] == [200] * 3
