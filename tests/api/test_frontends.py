"""Front ends in processes of their own: they act as one, and the death of one costs only its own connections."""

import http.client
import inspect
import json
import resource
import select
import signal
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc

from tensorpier import OdlaStatus
from tensorpier_server.api.ports import Ports
from tensorpier_server.api.processes.pool import MODULE, count_frontends
from tensorpier_server.api.processes.proxies import EngineProxy
from tensorpier_server.api.regions import Regions
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.settings import Settings, SettingsError
from tests.api.test_tls import is_served
from tests.support import onnx_models
from tests.support.arrays import assert_same_bits, floats
from tests.support.certificates import Authority
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal, usage
from tests.support.metrics import Growth, Metrics
from tests.support.server import COMMAND, FREE_PORTS, USERS_ENVIRONMENT, Server, is_gone, wait_until
from tests.support.shared_objects import SharedObject

GIB = 1024 * MIB
TENANTS = {"root": {"admin": True}, "a": {}, "b": {}}
ONE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}


def start(folder, **settings):
    for name, build in {"echo": onnx_models.identity, "spin": onnx_models.spin, "fill": onnx_models.fill}.items():
        onnx_models.save(build(), folder / f"models/{name}.onnx")
    usual = {"models": "models", "short_lane": False, "system_shared_memory": True, "max_bytes_in_flight": "64MiB"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(USERS_ENVIRONMENT, "TENSORPIER_FRONTENDS")
        server = KeyedServer(folder, TENANTS, frontends=3, **usual | settings)
    assert len(server.frontends()) == 3
    return server


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    with start(tmp_path_factory.mktemp("frontends")) as running:
        yield running


def clients_of(frontend, port):
    """The ports of the clients that are connected to this process."""
    return {each.raddr.port for each in frontend.connections() if each.raddr and each.laddr.port == port}


class Pinned(http.client.HTTPConnection):
    """An HTTP connection to one front end."""

    def __init__(self, server, frontend):
        super().__init__(server.address("http"), timeout=60)
        others = [each for each in server.frontends() if each != frontend]
        with ExitStack() as stopped:
            for other in others:
                other.suspend()
                stopped.callback(other.resume)
            wait_until(lambda: all(other.status() == psutil.STATUS_STOPPED for other in others))
            assert self.call("GET", "/v2/health/live")[0] == 200

    def begin(self, method, path, body=None, tenant="a"):
        self.request(method, path, body and json.dumps(body), {"authorization": f"Bearer {key_of(tenant)}"})

    def finish(self):
        response = self.getresponse()
        return response.status, json.loads(response.read())

    def call(self, *request, **options):
        self.begin(*request, **options)
        return self.finish()


def pin_all(server, stack):
    return [stack.enter_context(closing(Pinned(server, frontend))) for frontend in server.frontends()]


@pytest.fixture
def pinned(trio):
    with ExitStack() as stack:
        yield pin_all(trio, stack)


def wait_until_replaced(server, *dead):
    wait_until(lambda: all(map(is_gone, dead)))
    wait_until(lambda: sum(f"front end {each.pid} is up" in server.log() for each in server.frontends()) == 3)


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def arena_bytes(server):
    files = [file for file in Path(f"/proc/{server.process.pid}/fd").iterdir() if file.exists()]
    return max(file.stat().st_blocks * 512 for file in files if "memfd:tensorpier " in str(file.readlink()))


def test_the_proxies_can_forward_every_method_that_they_lack():
    engine_side = {"expire", "drain"}
    for service, own in ((Engine, vars(EngineProxy)), (Admin, ()), (Regions, ())):
        methods = dict(inspect.getmembers(service, inspect.isfunction))
        forwarded = {name for name in methods if not name.startswith("_")} - {*own} - engine_side
        assert forwarded
        assert {name for name in forwarded if not inspect.iscoroutinefunction(methods[name])} == set()


@pytest.mark.parametrize(
    ("setting", "cores", "memory", "count"),
    [("auto", 4, 64, 1), ("auto", 8, 64, 4), ("auto", 96, 512, 8), ("auto", 96, 1, 1), (3, 1, 1, 3)],
)
def test_how_many_there_are(setting, cores, memory, count):
    assert count_frontends(setting, cores, memory * GIB) == count


@pytest.mark.parametrize("count", ["0", "65", "many", "1.5"])
def test_a_wrong_count_stops_the_start(count):
    ended = subprocess.run([*COMMAND, "--frontends", count], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert f"frontends: it must be auto or a number from 1 to 64, but it is '{count}'" in ended.stderr


def test_each_serves_both_ports(trio):
    with ExitStack() as stack:
        for _ in range(48):
            connection = stack.enter_context(closing(http.client.HTTPConnection(trio.address("http"))))
            connection.request("GET", "/v2/health/ready")
            assert connection.getresponse().status == 200
            options = [("grpc.use_local_subchannel_pool", 1)]
            client = tritonclient.grpc.InferenceServerClient(trio.address("grpc"), channel_args=options)
            assert stack.enter_context(client).is_server_ready()
        assert all(clients_of(frontend, port) for frontend in trio.frontends() for port in trio.ports.values())


def test_a_second_server_cannot_join_the_grpc_port(trio):
    ports = ["--http-port", "0", "--grpc-port", str(trio.ports["grpc"])]
    ended = subprocess.run([*COMMAND, "--frontends", "2", *ports], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "(grpc_port): Address already in use" in ended.stderr) == (1, True)


def test_nor_can_one_that_starts_before_any_front_end_listens():
    first = Ports.bind(Settings(http_port=0, grpc_port=0))
    with first.http, first.grpc, pytest.raises(SettingsError, match=r"\(grpc_port\): Address already in use"):
        Ports.bind(Settings(http_port=0, grpc_port=first.grpc.getsockname()[1]))


def test_the_server_is_not_live_while_its_engine_hangs(trio, pinned):
    engine = psutil.Process(trio.process.pid)
    with tritonclient.grpc.InferenceServerClient(trio.address("grpc")) as client:
        assert client.is_server_live()
        engine.suspend()
        try:
            wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
            pinned[0].begin("GET", "/v2/health/live")
            with pytest.raises(tritonclient.grpc.InferenceServerException, match="DEADLINE_EXCEEDED"):
                client.is_server_live(client_timeout=0.2)
            assert not select.select([pinned[0].sock], [], [], 0)[0]
        finally:
            engine.resume()
    assert pinned[0].finish() == (200, {"live": True})


def test_accounts_and_metrics_count_what_any_has_answered(trio, pinned):
    growth, before = Growth(trio), usage(trio.tenant("a"))["requests"]
    for count, connection in enumerate(pinned * 3, 1):
        assert connection.call("POST", "/v2/models/echo/infer", ONE)[0] == 200
        assert growth(tenant="a", target="echo") == count
    assert usage(trio.tenant("a"))["requests"] == before + 9


def test_a_resident_tensor_is_the_same_in_all(pinned):
    first, second, third = pinned
    resident = first.call("POST", "/v1/tensors", ONE)[1]["outputs"][0]["resident"]
    assert second.call("POST", f"/v1/tensors/{resident}/read")[1]["outputs"][0]["data"] == [1]
    assert second.call("POST", f"/v1/tensors/{resident}/read", tenant="b")[0] == 404
    assert third.call("DELETE", f"/v1/tensors/{resident}")[0] == 200
    assert first.call("POST", f"/v1/tensors/{resident}/read")[0] == 404


def test_a_region_is_the_same_in_all(pinned):
    def codes_and_data():
        replies = [connection.call("POST", "/v2/models/echo/infer", request) for connection in pinned]
        return [body["outputs"][0]["data"] if code == 200 else code for code, body in replies]

    window = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "parameters": window}]}
    for value, connection in enumerate(pinned):
        with SharedObject(4) as memory:
            memory.write(np.float32([value]))
            path = "/v2/systemsharedmemory/region/r"
            assert connection.call("POST", f"{path}/register", {"key": memory.key, "byte_size": 4})[0] == 200
        assert codes_and_data() == [[value]] * 3  # though the object has lost its name
        assert connection.call("POST", f"{path}/unregister")[0] == 200
        assert codes_and_data() == [404] * 3


def promise(connection, size, tenant="a", path="/v2/models/echo/infer"):
    """Send only the headers of a request of this size."""
    connection.putrequest("POST", path)
    connection.putheader("authorization", f"Bearer {key_of(tenant)}")
    connection.putheader("content-length", size)
    connection.endheaders()


def test_the_bytes_in_flight_are_limited_together(trio, pinned):
    promise(pinned[0], 30 * MIB)
    wait_until(lambda: Metrics(trio).total("bytes_in_flight") == 30 * MIB)
    promise(pinned[1], 10 * MIB)
    code, body = pinned[1].finish()
    assert (code, "max_bytes_in_flight" in body["error"]) == (429, True)
    promise(pinned[2], 10 * MIB, "b")
    wait_until(lambda: Metrics(trio).total("bytes_in_flight") == 40 * MIB)
    for connection in pinned:
        connection.close()
    wait_until(lambda: Metrics(trio).total("bytes_in_flight") == 0)


@pytest.mark.parametrize("path", ["/v2/models/echo/infer", "/v1/tensors"])
def test_huge_names_are_refused_before_they_reach_the_engine(trio, path):
    reply = trio.http("POST", path, {"inputs": [ONE["inputs"][0] | {"name": "x" * 9 * MIB}]})
    assert reply.code == 413


@pytest.mark.slow
def test_a_death_costs_only_its_own_connections(tmp_path):
    array = floats(MIB)
    with start(tmp_path) as server, ExitStack() as stack, server.tenant("a", "http") as pier:
        victim, doomed, kept = server.frontends()[0], *(pinned := pin_all(server, stack))[:2]
        residents = [pier.put(array), pier.infer("echo", {"x": array}, keep=True)["y"]]
        reserving = stack.enter_context(closing(Pinned(server, victim)))
        promise(reserving, 30 * MIB)
        doomed.begin("POST", "/v2/models/spin/infer", onnx_models.ENDLESS_SPIN)
        wait_until(lambda: Metrics(server).total("bytes_in_flight") == 30 * MIB and usage(pier)["requests"] == 2)
        kept.begin("POST", "/v2/models/echo/infer", ONE, "b")
        server.wait_for_queue(1)
        victim.kill()
        assert kept.finish()[0] == 200  # so the endless run has been cancelled
        with pytest.raises(ConnectionError):
            doomed.finish()
        assert pinned[2].call("POST", "/v2/models/echo/infer", ONE)[0] == 200
        wait_until_replaced(server, victim)
        metrics = Metrics(server)
        assert metrics.total("bytes_in_flight") == metrics.total("worker_restarts_total") == 0
        assert metrics.total("faults_total", kind="frontend_death") == 1
        assert metrics.total("cancelled_requests_total", target="spin") == 1
        for frontend in (everyone := server.frontends()):
            frontend.kill()
        wait_until_replaced(server, *everyone)
        for resident in residents:
            assert_same_bits(resident.numpy(), array)


@pytest.mark.slow
def test_a_dead_one_leaves_no_memory_or_descriptor(tmp_path):
    with start(tmp_path, max_bytes_in_flight="1GiB", lease_seconds=1) as server:
        engine, counts = psutil.Process(server.process.pid), []
        for _ in range(3):
            with server.tenant("a", "http", shared_memory=False) as pier:
                for size in (MIB, 20 * MIB):  # the second is over a front end's first block
                    assert_same_bits(pier.infer("echo", {"x": (array := floats(size))})["y"], array)
            for frontend in (everyone := server.frontends()):
                frontend.kill()
            wait_until_replaced(server, *everyone)
            wait_until(lambda: arena_bytes(server) == 0)
            counts.append(engine.num_fds())
        assert counts[0] == counts[-1]


@pytest.mark.slow
def test_sigterm_to_one_lets_it_finish_its_requests(tmp_path):
    with start(tmp_path) as server, ExitStack() as stack:
        leaving, (waiting, holder, _) = server.frontends()[0], pin_all(server, stack)
        holder.begin("POST", "/v2/models/spin/infer", onnx_models.ENDLESS_SPIN)
        wait_until(lambda: usage(server.tenant("a"))["requests"] == 1)
        waiting.begin("POST", "/v2/models/echo/infer", ONE)
        server.wait_for_queue(1)
        leaving.terminate()
        wait_until(lambda: not any(each.status == psutil.CONN_LISTEN for each in leaving.connections()))
        holder.close()
        assert waiting.finish()[0] == 200
        wait_until_replaced(server, leaving)


@pytest.mark.slow
def test_sigterm_to_all_of_them_and_the_engine_is_one_drain(tmp_path):
    with start(tmp_path, drain_delay_seconds=2) as server, ExitStack() as stack:
        pinned = pin_all(server, stack)
        for process in (*server.frontends(), server.process):
            process.terminate()
        wait_until(lambda: pinned[0].call("GET", "/v2/health/ready")[0] == 503)
        assert [connection.call("POST", "/v2/models/echo/infer", ONE)[0] for connection in pinned] == [200] * 3
        assert server.process.wait(30) == 0
        assert "starting another" not in server.log()


@pytest.mark.slow
def test_one_that_is_killed_while_the_server_starts_is_replaced():
    def frontends():
        return [child for child in psutil.Process(process.pid).children() if MODULE in child.cmdline()]

    options = {"env": USERS_ENVIRONMENT | FREE_PORTS, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--frontends", "2"], **options) as process:
        try:
            wait_until(frontends)[0].terminate()
            assert any("curl" in line for line in process.stdout)
        finally:
            process.terminate()
        assert process.wait(30) == 0


@pytest.mark.slow
def test_an_engine_without_address_space_fails_the_request_and_not_its_front_end(tmp_path):
    array, unlimited = floats(MIB), resource.getrlimit(resource.RLIMIT_AS)
    with start(tmp_path) as server, server.tenant("a", "http", shared_memory=False, retries=0) as pier:
        (engine := psutil.Process(server.process.pid)).rlimit(
            resource.RLIMIT_AS, (engine.memory_info().vms + 100 * MIB, unlimited[1])
        )
        assert "cannot map" in refusal(OdlaStatus.RECOVERABLE_ERR, pier.infer, "echo", {"x": array})
        engine.rlimit(resource.RLIMIT_AS, unlimited)
        assert_same_bits(pier.infer("echo", {"x": array})["y"], array)
        assert Metrics(server).total("frontend_restarts_total") == 0


def test_one_without_descriptors_fails_the_request_and_serves_on(trio, pinned):
    frontend, connection, path = trio.frontends()[0], pinned[0], "/v2/systemsharedmemory/region/s"
    window = {"shared_memory_region": "s", "shared_memory_byte_size": 4}
    from_region = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "parameters": window}]}
    requests = {"echo": from_region, "fill": onnx_models.fill_request(10_000)}

    def codes():
        return [connection.call("POST", f"/v2/models/{model}/infer", body)[0] for model, body in requests.items()]

    with SharedObject(4) as memory:
        assert connection.call("POST", f"{path}/register", {"key": memory.key, "byte_size": 4})[0] == 200
    limits = frontend.rlimit(resource.RLIMIT_NOFILE)
    frontend.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert codes() == [429, 429]
    finally:
        frontend.rlimit(resource.RLIMIT_NOFILE, limits)
    assert codes() == [200, 200]


@pytest.mark.slow
def test_large_requests_pass_under_a_limit_on_the_size_of_files(tmp_path):
    onnx_models.save(onnx_models.identity(), tmp_path / "echo.onnx")
    limited, array = ("prlimit", f"--fsize={8 * GIB}", *COMMAND), floats(20 * MIB)  # over a front end's first block
    with Server("--models", tmp_path, "--frontends", 3, command=limited) as server:
        assert_same_bits(server.client("http", shared_memory=False).infer("echo", {"x": array})["y"], array)


@pytest.mark.slow
def test_a_burst_of_connections_over_the_limit_leaves_no_closed_one_behind():
    with Server("--frontends", 3, command=("prlimit", "--nofile=256", *COMMAND)) as server, ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.ports["http"])))
        assert server.http("GET", "/v2/health/ready").code == 200
        assert "ERROR" not in server.log()


@pytest.mark.slow
def test_one_that_hangs_holds_up_nobody_and_is_replaced(tmp_path):
    with start(tmp_path) as server:
        (stuck := server.frontends()[0]).suspend()
        assert Metrics(server).total("ready") == 1
        wait_until_replaced(server, stuck)
        assert f"front end {stuck.pid} does not answer" in server.log()


@pytest.mark.slow
def test_a_reload_reaches_all_before_it_is_announced_and_later_ones_too(tmp_path):
    def codes():
        with ExitStack() as stack:
            return [each.call("GET", "/v2", tenant=name)[0] for each in pin_all(server, stack) for name in "bc"]

    with start(tmp_path) as server:
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace('."b"]', '."c"]').replace(key_of("b"), key_of("c")))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "the config is reloaded" in server.log())
        assert codes() == [401, 200] * 3
        config.write_text("not read again")
        (victim := server.frontends()[0]).kill()
        wait_until_replaced(server, victim)
        assert codes() == [401, 200] * 3


@pytest.mark.slow
def test_a_put_whose_tenant_is_removed_while_it_arrives_is_refused_for_its_key(tmp_path):
    body, config = json.dumps(ONE).encode().ljust(MIB), tmp_path / "config.toml"
    with start(tmp_path) as server, closing(Pinned(server, server.frontends()[0])) as connection:
        promise(connection, MIB, "b", "/v1/tensors")
        wait_until(lambda: Metrics(server).total("bytes_in_flight") == MIB)
        config.write_text(config.read_text().replace('."b"]', '."c"]').replace(key_of("b"), key_of("c")))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "the config is reloaded" in server.log())
        connection.send(body)
        assert connection.finish()[0] == 401


@pytest.mark.slow
def test_a_replacement_serves_the_certificate_that_was_read(tmp_path):
    certificate, key = (authority := Authority(tmp_path)).server()
    with Server("--example", "--frontends", 3, "--tls-cert", certificate, "--tls-key", key) as server:
        key.unlink()
        for frontend in (everyone := server.frontends()):
            frontend.kill()
        wait_until_replaced(server, *everyone)
        assert is_served(server, "http", authority)
        assert is_served(server, "grpc", authority)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_they_end_with_the_engine(ending):
    with Server("--frontends", 3) as server:
        frontends = server.frontends()
        server.process.send_signal(ending)
        assert server.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
        wait_until(lambda: all(map(is_gone, frontends)))
        assert "starting another" not in server.log()
        wait_until(lambda: not any(map(is_listening, server.ports.values())))
