"""Keys, rights, usage and reloading, on real servers."""

import http.client
import json
import signal
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorpier
from tensorpier import OdlaError, OdlaStatus
from tensorpier.protocol import accelerator_pb, inference_pb
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import Server, wait_until
from tests.support.stock_client import StockClient

ROW = {"x": floats(1, 4)}
KEYS = {name: f"secret-of-{name}" for name in ("boss", "search", "narrow", "from-env", "from-file")}
CONFIG = f"""
short_lane = false
[tenants.boss]
key = "{KEYS["boss"]}"
admin = true
[tenants.search]
key = "{KEYS["search"]}"
weight = 3
max_queue = 2
[tenants.narrow]
key = "{KEYS["narrow"]}"
models = ["rows", "softmax_*"]
[tenants.from-env]
key_env = "SOME_KEY"
[tenants.from-file]
key_file = "key.txt"
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("tenants") / "server.toml"
    path.write_text(CONFIG)
    path.with_name("key.txt").write_text(KEYS["from-file"] + "\r\n")
    return path


@pytest.fixture(scope="module")
def server(config, model_folder):
    with Server("--config", config, "--models", model_folder, env={"SOME_KEY": KEYS["from-env"]}) as running:
        running.key = KEYS["boss"]
        yield running
        assert "secret-of" not in running.log()


@pytest.fixture
def reload(server, config):
    def rewrite(text):
        """Returns what the server logs of it."""
        before = len(server.log())
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in server.log()[before:])
        return server.log()[before:]

    yield rewrite
    rewrite(CONFIG)


def refusal(call, *arguments):
    with pytest.raises(OdlaError) as caught:
        call(*arguments)
    return caught.value


@pytest.mark.parametrize("tenant", KEYS)
def test_each_key_is_its_tenants(server, door, tenant):
    def own_usage():
        return next(row for row in pier.usage() if row["tenant"] == tenant)

    with server.client(door, key=KEYS[tenant]) as pier:
        before = own_usage()
        answer = pier.infer("rows", ROW)
        refusal(pier.infer, "rows", {"x": floats(3)})
        after = own_usage()
        assert {row["tenant"] for row in pier.usage()} == (set(KEYS) if tenant == "boss" else {tenant})
    assert (after["requests"] - before["requests"], after["failures"] - before["failures"]) == (2, 1)
    assert after["device_seconds"] - before["device_seconds"] == pytest.approx(answer.device_seconds, abs=1e-6)
    assert after["queue_seconds"] - before["queue_seconds"] == pytest.approx(answer.queue_seconds, abs=1e-6)


@pytest.mark.parametrize("sent", [None, "Bearer", "Bearer secret-of-bos", "Bearer secret-of-boss2", KEYS["boss"]])
def test_a_missing_or_wrong_key_is_refused(server, door, sent):
    stock = StockClient(server, door, authorization=sent)
    with stock.refused(401, "key") as caught:
        stock.infer("rows", ROW)
    assert "secret" not in caught.value.message()


def test_the_scheme_may_be_in_any_case(server, door):
    assert StockClient(server, door, authorization=f"bearer  {KEYS['search']}").infer("rows", ROW)["y"].size == 4


def test_only_health_and_the_description_of_the_api_need_no_key(server):
    open_to_all = []
    for path, operations in server.http("GET", "/openapi.json", key=None).json()["paths"].items():
        for method, operation in operations.items():
            reply = server.http(method.upper(), path.replace("{", "").replace("}", ""), key=None)
            assert (reply.code == 401) == ("security" in operation), path
            if reply.code == 401:
                assert (reply.headers["odla-status"], reply.headers["www-authenticate"]) == ("ODLA_FAILURE", "Bearer")
            else:
                open_to_all.append(path)
    with grpc.insecure_channel(server.address("grpc")) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        for file in (inference_pb.DESCRIPTOR, accelerator_pb.DESCRIPTOR):
            (service,) = file.services_by_name.values()
            for method in service.methods:
                call = channel.unary_unary(f"/{service.full_name}/{method.name}").future(b"")
                if call.code() is not grpc.StatusCode.UNAUTHENTICATED:
                    open_to_all.append(method.name)
    assert open_to_all == ["/v2/health/live", "/v2/health/ready", "ServerLive", "ServerReady"]


def test_a_strangers_request_is_refused_before_its_body_comes(server):
    with socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=30) as connection:
        connection.sendall(b"POST /v2/models/rows/infer HTTP/1.1\r\nContent-Length: 100000000\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 401")


def test_a_tenant_sees_and_calls_only_the_models_it_is_permitted(server, door):
    with server.client(door, key=KEYS["narrow"]) as pier:
        assert {row["name"] for row in pier.models()} == {"rows", "softmax_within", "softmax_across"}
        assert pier.infer("softmax_within", ROW)["y"].sum() == pytest.approx(1)
        for name in ("pair", "no such model"):
            assert refusal(pier.infer, name, ROW).status is OdlaStatus.FAILURE
            assert refusal(pier.model_metadata, name).status is OdlaStatus.FAILURE
        assert "pair" not in str(refusal(pier.infer, "softmax_other", ROW))
    stock = StockClient(server, door, authorization=f"Bearer {KEYS['narrow']}")
    assert len(stock.document("get_inference_statistics")["model_stats"]) == 3
    assert not stock.call("is_model_ready", "pair")
    for method in ("get_model_config", "get_inference_statistics"):
        with stock.refused(403, "'pair'"):
            stock.call(method, "pair")


def test_only_an_admin_loads_and_unloads(server, door):
    with server.client(door, key=KEYS["search"]) as pier, server.client(door, key=KEYS["boss"]) as boss:
        for change in (pier.load, pier.unload):
            assert "(admin)" in str(refusal(change, "pair"))
        boss.unload("pair")
        assert refusal(pier.model_metadata, "pair").status is OdlaStatus.FILE_NOT_EXIST
        boss.load("pair")
        assert pier.model_metadata("pair")["name"] == "pair"


def test_a_tenants_queue_bound_holds_whatever_names_it_sends(server, door, threads):
    search, other = (StockClient(server, door, authorization=f"Bearer {KEYS[name]}") for name in ("search", "narrow"))
    with server.device_held():
        waiting = [threads.submit(search.infer, "rows", ROW, client=name) for name in "ab"]
        server.wait_for_queue(2)
        with search.refused(429, "tenant 'search'", "2 waiting", "max_queue"):
            search.infer("rows", ROW, client="c")
        waiting.append(threads.submit(other.infer, "rows", ROW))
        server.wait_for_queue(3)
        assert [row["queued"] for row in server.http("GET", "/v1/usage").json()] == [0, 2, 1, 0, 0]
    assert all(done.result()["y"].size == 4 for done in waiting)


def test_a_reply_says_how_long_it_waited_and_ran(server, door, threads):
    stock = StockClient(server, door, authorization=f"Bearer {KEYS['search']}")

    def figures(steps):
        response = stock.call("infer", "spin", [stock.tensor("steps", np.array(steps))]).get_response()
        if door == "http":
            return response["parameters"]
        return {name: value.int64_param for name, value in response.parameters.items()}

    with server.device_held():
        held_up = threads.submit(figures, 1)
        server.wait_for_queue(1)
        figures_meanwhile = [server.status() for _ in range(20)]
    assert figures_meanwhile[-1]["queued"] == 1
    long = figures(100_000)
    assert held_up.result()["queue_time_us"] > held_up.result()["device_time_us"] > 0
    assert long["device_time_us"] > max(long["queue_time_us"], held_up.result()["device_time_us"])


def test_a_reload_changes_keys_and_rights_on_open_connections(server, reload, door):
    with server.client(door, key=KEYS["narrow"]) as narrow, server.client(door, key=KEYS["search"]) as search:
        kept, requests = search.put(floats(1, 4)), search.usage()[0]["requests"]
        assert refusal(narrow.model_metadata, "pair").status is OdlaStatus.FAILURE
        changed = CONFIG.replace("softmax_*", "pair").replace(KEYS["search"], "secret-of-rotation")
        assert "max_request needs a restart" in reload(f"max_request = 99\n{changed.replace('= 3', '= 5')}")
        assert narrow.model_metadata("pair")["name"] == "pair"
        assert refusal(search.status).status is OdlaStatus.FAILURE
        with server.client(door, key="secret-of-rotation") as rotated:
            assert rotated.infer("rows", {"x": kept})["y"].tolist() == [[0, 1, 2, 3]]
            assert [(row["weight"], row["requests"]) for row in rotated.usage()] == [(5, requests + 1)]


def test_a_removed_tenant_leaves_nothing_to_one_that_takes_its_name(server, reload):
    with server.client("http", key=KEYS["narrow"]) as pier:
        kept = pier.put(floats(1, 4))
        reload(CONFIG.replace("tenants.narrow", "tenants.renamed"))
        reload(CONFIG)
        assert refusal(kept.numpy).status is OdlaStatus.FILE_NOT_EXIST


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("weight = 3", "weight = 0", "tenants.search.weight"),
        ("weight = 3", "wieght = 3", "tenants.search.wieght"),
        (KEYS["search"], KEYS["boss"], "tenants.search.key is the same as tenants.boss.key"),
        ('secret-of-search"', "secret-of-search", "line 7"),
        (CONFIG, "", "would admit anyone"),
        ("key.txt", "absent.txt", "tenants.from-file: key_file"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_config_is_named_and_the_old_one_stays(server, reload, old, new, named):
    logged = reload(CONFIG.replace(old, new).replace(KEYS["narrow"], "secret-of-another"))
    assert "the old one stays" in logged
    assert named in logged
    assert server.http("GET", "/v1/usage", key=KEYS["narrow"]).code == 200


def test_anonymous_callers_beside_keys_are_a_tenant_without_admin_rights(server, reload, door):
    reload(f'allow_anonymous = true\n{CONFIG}\n[tenants.anonymous]\nmodels = "rows, pair"')
    with server.client(door) as pier, server.client(door, key="wrong") as mistaken:
        assert pier.infer("rows", ROW)["y"].size == 4
        assert [row["tenant"] for row in pier.usage()] == ["anonymous"]
        for error in (refusal(pier.unload, "rows"), refusal(pier.model_metadata, "spin"), refusal(mistaken.status)):
            assert error.status is OdlaStatus.FAILURE


@pytest.mark.slow
def test_one_variable_sets_an_admin_key_and_no_reload_opens_a_public_server(tmp_path):
    # This spelling binds to loopback, yet does not count as a loopback name.
    with Server("--example", "--host=127.1", env={"TENSORPIER_KEY": "secret-of-admin"}) as server:
        assert server.http("GET", "/v1/status").code == 401
        assert server.http("POST", "/v2/repository/models/colours/unload", key="secret-of-admin").code == 200
        assert "secret-of" not in server.log()
    config = tmp_path / "server.toml"
    config.write_text('host = "127.1"\nkey = "k"')
    with Server("--config", config) as server:
        config.write_text("")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "the old one stays: host 127.1 is not loopback" in server.log())
        assert server.http("GET", "/v1/status").code == 401


def test_bytes_in_flight_are_bounded_and_one_tenant_cannot_take_them_all(server, reload):
    def started(size):
        connection = http.client.HTTPConnection(server.address("http"), timeout=30)
        connection.putrequest("POST", "/v2/models/identity_fp32/infer")
        connection.putheader("Authorization", f"Bearer {KEYS['search']}")
        connection.putheader("Content-Length", size)
        connection.endheaders()
        server.status()
        return connection

    def greedy_is_served(door):
        with server.client(door, key=KEYS["search"], retries=0) as pier:
            try:
                return pier.infer("identity_fp32", {"x": floats(1_500_000)})["y"].size
            except tensorpier.UnavailableError as error:
                assert "max_bytes_in_flight" in str(error)

    reload(f'max_bytes_in_flight = "40MB"\n{CONFIG}')
    arriving = started(19_000_000)
    refused = started(19_000_000).getresponse()
    assert (refused.status, "40000000 (max_bytes_in_flight)" in json.load(refused)["error"]) == (429, True)
    assert not greedy_is_served("grpc")
    assert server.http("GET", "/v1/usage", key=KEYS["search"]).code == 200
    assert started(10**9).getresponse().status == 413
    with server.client("grpc", key=KEYS["boss"], retries=0) as other:
        assert other.infer("identity_fp32", {"x": floats(1_000_000)})["y"].size == 1_000_000
    arriving.close()
    wait_until(lambda: greedy_is_served("grpc"))

    # A reply that is not read is in flight too.
    body = {**onnx_models.fill_request(8_000_000), "parameters": {"binary_data_output": True}}
    with server.send_and_leave_open("fill", body, key=KEYS["search"]) as unread:
        unread.recv(1)
        assert not greedy_is_served("http")
    wait_until(lambda: greedy_is_served("http"))
    assert all(greedy_is_served(door) for door in ("http", "grpc") * 5)
