"""Two replicas behind HAProxy, with the config as it is shipped."""

import json
import queue
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import psutil
import pytest
import tritonclient.grpc

from tensorpier import OdlaError, OdlaStatus
from tests.deploy.programs import DEPLOY, Program, new_host
from tests.deploy.traffic import DOORS, homes, load, replica_for
from tests.support.onnx_models import ENDLESS, ENDLESS_SPIN
from tests.support.server import COMMAND, is_gone, wait_until
from tests.support.stock_client import StockClient

pytestmark = pytest.mark.deploy

KEYS = [f"secret-{number}" for number in range(6)]
TENANTS = json.dumps({f"tenant-{number}": {"key": key} for number, key in enumerate(KEYS)})


def gateway_to(replicas):
    host = new_host()
    env = {"GATEWAY_HTTP": f"{host}:8000", "GATEWAY_GRPC": f"{host}:8001", "GATEWAY_HEALTH": f"{host}:8404"}
    for number, replica in enumerate(replicas):
        env |= {f"REPLICA_{number}_HTTP": f"{replica}:8000", f"REPLICA_{number}_GRPC": f"{replica}:8001"}
    return Program(["haproxy", "-W", "-f", DEPLOY / "gateway/haproxy.cfg"], host, env=env)


class WorkerPool(ExitStack):
    def __init__(self, models):
        super().__init__()
        self._flags = [f"--models={models}", f"--tenants={TENANTS}", "--allow-anonymous", "--no-short-lane"]
        self._hosts = {"replica-0": new_host(), "replica-1": new_host()}
        self.replicas = {}

    def open(self):
        for name in self._hosts:
            self.start(name)
        for replica in self.replicas.values():
            replica.wait_for()
        self.gateway = self.enter_context(gateway_to(self._hosts.values())).wait_for()
        self.homes = homes(self.gateway, KEYS)
        # A tenant of each replica.
        self.key_on = {name: key for key, name in self.homes.items()}
        assert self.key_on.keys() == self.replicas.keys()

    def start(self, name):
        command = [*COMMAND, f"--host={self._hosts[name]}", *self._flags]
        self.replicas[name] = self.enter_context(Program(command, self._hosts[name]))

    def bring_back(self, name):
        self.start(name)
        self.replicas[name].wait_for()
        wait_until(lambda: homes(self.gateway, KEYS) == self.homes)

    def queued(self, name):
        return self.replicas[name].http("GET", "/v1/status").json()["queued"]


@pytest.fixture(scope="module")
def pool(few_models):
    with WorkerPool(few_models) as running:
        running.open()
        yield running


def test_tenants_stay_put_under_load_and_their_handles_work_at_both_doors(pool):
    with load(pool.gateway, KEYS, retries=0):
        for key in KEYS:
            with pool.gateway.client("http", key=key) as one, pool.gateway.client("grpc", key=key, name="b") as other:
                for first, second in [(one, other), (other, one)] * 3:
                    with first.put(np.float32([1, 2])) as handle:
                        assert second.infer("identity", {"x": handle})["y"].tolist() == [1, 2]
    for key, home in pool.homes.items():
        for name, replica in pool.replicas.items():
            with replica.client("http", key=key) as direct:
                assert (direct.usage()[0]["requests"] > 0) == (name == home)


def test_a_key_is_one_tenant_however_its_header_is_written(pool, door):
    for key, home in pool.homes.items():
        for written in (f"Bearer {key}", f"bearer {key}", f"BEARER   {key}"):
            assert replica_for(pool.gateway, door, {"authorization": written, "tensorpier-client": written}) == home


def test_callers_without_a_key_go_by_their_name_or_else_their_address(pool):
    names = [{"tensorpier-client": f"user, {number}@host"} for number in range(40)]
    over_http, over_grpc = ([replica_for(pool.gateway, door, name) for name in names] for door in DOORS)
    assert over_http == over_grpc
    assert 10 <= over_http.count("replica-0") <= 30
    by_address = replica_for(pool.gateway, "http", {"tensorpier-client": "127.0.0.1"})
    assert {replica_for(pool.gateway, door, {}) for door in DOORS * 5} == {by_address}


def test_large_tensors_pass(pool, door):
    x = np.arange(20 * 2**20, dtype=np.float32)
    with pool.gateway.client(door, key=KEYS[0], retries=0) as pier:
        assert np.array_equal(pier.infer("identity", {"x": x})["y"], x)
    stock = StockClient(pool.gateway, door, f"Bearer {KEYS[0]}")
    assert np.array_equal(stock.infer("identity", {"x": x[:3_000_000]})["y"], x[:3_000_000])


def test_a_grpc_stream_is_answered_message_by_message(pool):
    replies, stock = queue.Queue(), StockClient(pool.gateway, "grpc")
    with tritonclient.grpc.InferenceServerClient(pool.gateway.address("grpc")) as client:
        client.start_stream(lambda result, error: replies.put(result), headers={"authorization": f"Bearer {KEYS[0]}"})
        for number in range(20):
            client.async_stream_infer("identity", [stock.tensor("x", np.float32([number]))])
            assert replies.get(timeout=60).as_numpy("y") == number


def test_errors_keep_their_status_and_the_log_holds_no_key(pool, door):
    for key, status in ((KEYS[0], OdlaStatus.FILE_NOT_EXIST), ("secret-wrong", OdlaStatus.FAILURE)):
        with pool.gateway.client(door, key=key) as pier, pytest.raises(OdlaError) as refused:
            pier.infer("absent", {"x": np.float32([1])})
        assert refused.value.status is status
    path = f"/v2/trace/setting/{door}"
    with socket.create_connection((pool.gateway.host, 8000)) as connection:
        head = f"POST {path}?key={KEYS[0]} HTTP/1.1\r\nAuthorization: Bearer {KEYS[0]}\r\nContent-Length: 9\r\n\r\n"
        connection.sendall(head.encode())
    wait_until(lambda: path in pool.gateway.log())
    assert "secret" not in pool.gateway.log()


def test_a_caller_that_hangs_up_has_its_work_dropped(pool, door):
    key, body = pool.key_on["replica-0"], json.dumps(ENDLESS_SPIN)
    head = f"POST /v2/models/spin/infer HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    with ExitStack() as callers:
        for _ in range(2):
            callers.enter_context(closing(socket.create_connection((pool.gateway.host, 8000)))).sendall(request)
        wait_until(lambda: pool.queued("replica-0") == 1)
        with pool.gateway.client(door, key=key) as pier, pytest.raises(OdlaError) as late:
            pier.infer("spin", {"steps": np.int64(ENDLESS)}, timeout=0.5)
        assert late.value.status is OdlaStatus.TIMEOUT
    with pool.gateway.client(door, key=key) as pier:
        # Well before max_run_seconds would have ended the runs.
        assert pier.infer("spin", {"steps": np.int64(3)}, timeout=30)["count"] == 3


def test_a_restart_of_a_worker_moves_nobody(pool):
    key, replica = pool.key_on["replica-0"], pool.replicas["replica-0"]

    def workers():
        children = psutil.Process(replica.process.pid).children()
        return [each for each in children if each.status() != "zombie" and "worker.main" in str(each.cmdline())]

    with pool.gateway.client("grpc", key=key) as pier, pier.put(np.float32([5])) as handle:
        (first,) = workers()
        first.kill()
        (second,) = wait_until(lambda: [each for each in workers() if each != first])
        second.suspend()
        try:
            with pytest.raises(OdlaError) as waited:  # for several of the gateway's checks
                pier.infer("identity", {"x": handle}, timeout=2.5)
            assert waited.value.status is OdlaStatus.TIMEOUT
            assert not replica.answers("/v2/health/ready")
            assert homes(pool.gateway, KEYS) == pool.homes
        finally:
            second.resume()
        assert pier.infer("identity", {"x": handle})["y"] == 5


def test_a_rolling_restart_loses_no_stateless_call(pool):
    with load(pool.gateway, KEYS) as goes_on:
        for name in list(pool.replicas):
            assert pool.replicas[name].stop() == 0
            goes_on()
            pool.bring_back(name)
            goes_on()


def test_a_reload_of_the_gateway_loses_no_call_and_moves_nobody(pool):
    with load(pool.gateway, KEYS) as goes_on:
        (old,) = psutil.Process(pool.gateway.process.pid).children()
        pool.gateway.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: is_gone(old), seconds=120)
        goes_on()
    assert homes(pool.gateway, KEYS) == pool.homes


def test_a_client_on_the_replicas_host_follows_its_tenant_home(pool, door):
    """Shared memory would lead its large calls past the gateway, to the replica that stood in."""
    large = np.ones(100_000, np.float32)
    with pool.gateway.client(door, key=pool.key_on["replica-0"]) as pier:
        pool.replicas["replica-0"].stop()
        pool.start("replica-0")
        wait_until(lambda: pier.infer("identity", {"x": large}) and homes(pool.gateway, KEYS) == pool.homes)
        with pier.put(large) as handle:
            assert pier.run_op("topk", [handle], {"k": 1})[0] == 1


def test_a_killed_replica_costs_its_own_tenants_their_handles_and_nobody_a_stateless_call(pool):
    with ExitStack() as stack, load(pool.gateway, KEYS) as goes_on:
        held = []
        for name, key in pool.key_on.items():
            for door in DOORS:
                pier = stack.enter_context(pool.gateway.client(door, key=key))
                computation = pier.computation(lambda graph: graph.infer("identity", {"x": graph.argument("x", "f4")}))
                held.append((name, partial(computation.run, {"x": np.float32([7])})))
                held.append((name, partial(pier.infer, "identity", {"x": pier.put(np.float32([7]))})))

        def check_handles():
            for name, use in held:
                if name == "replica-1":
                    assert use()["y"] == 7
                    continue
                with pytest.raises(OdlaError) as lost:
                    use()
                assert lost.value.status is OdlaStatus.FULL_RESET

        pool.replicas["replica-0"].process.kill()
        check_handles()
        goes_on()
        pool.bring_back("replica-0")
        check_handles()


def test_a_call_that_was_waiting_on_a_killed_replica_is_answered_by_the_other(pool, threads):
    key, body = pool.key_on["replica-1"], json.dumps(ENDLESS_SPIN)
    head = f"POST /v2/models/spin/infer HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\n"
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.create_connection((pool.gateway.host, 8000))) for _ in range(2)]
        for holder in holders:
            holder.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: pool.queued("replica-1") == 1)
        clients = [stack.enter_context(pool.gateway.client(door, key=key)) for door in DOORS]
        calls = [threads.submit(pier.infer, "spin", {"steps": np.int64(3)}) for pier in clients]
        wait_until(lambda: pool.queued("replica-1") == 3)
        pool.replicas["replica-1"].process.kill()
        assert [call.result()["count"] for call in calls] == [3, 3]
        assert b"odla-status: ODLA_RECOVERABLE_ERR" in holders[0].recv(1000)
    pool.bring_back("replica-1")


def test_with_no_replica_the_gateway_answers_as_a_server_would(door):
    with gateway_to([new_host(), new_host()]) as gateway:
        wait_until(lambda: "backend 'http' has no server available" in gateway.log())
        with gateway.client(door, retries=0) as pier, pytest.raises(OdlaError) as refused:
            pier.status()
        body = gateway.http("GET", "/v2").json()
    assert refused.value.status is OdlaStatus.RECOVERABLE_ERR
    assert (body["odla_code"], body["infini_status"]) == (refused.value.status, refused.value.infini_status.wire_name)
