"""A crash, a hang or a leak in a Python model costs only its own requests."""

import json
import os
import re
import signal
import sys
import tarfile
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tests.support.keyed_server import KeyedServer, refusal
from tests.support.python_models import BATCHED, DECOUPLED, DOUBLES, TENSORS, flat, row, write
from tests.support.server import Server, is_gone, wait_until

pytestmark = pytest.mark.slow

CRASH, LOOP, RAISE, KILL, SWELL, LEAK, WAIT = range(-7, 0)
_MISBEHAVES = f"""
def initialize(self, args):
    self.kept = []

def execute(self, requests):
    codes = [x_of(request).item() for request in requests]
    if {WAIT} in codes:
        print("waiting in", os.getpid())
        while not requests[0].is_cancelled():
            time.sleep(0.005)
    if {CRASH} in codes:
        os.abort()
    if {KILL} in codes:
        os.kill(os.getpid(), 9)
    while {LOOP} in codes:
        pass
    if {RAISE} in codes:
        raise ValueError(f"bad among {{codes}}")
    while {SWELL} in codes:
        self.kept.append(np.ones(2**20))
        time.sleep(0.01)
    if {LEAK} in codes:
        self.kept.append(np.ones(2**20))
    return [reply([[code, len(codes), os.getpid()]]) for code in codes]
"""
_RECURS = """
def execute(self, requests):
    depth = x_of(requests[0])
    return [call(CALLEE, depth - 1).exec() if depth[0] else reply([0])]
"""
_STARTS_A_CHILD = """
def execute(self, requests):
    return [reply([os.getpid(), subprocess.Popen(["sleep", "100"]).pid])]
"""
_RESPONDS_THEN = """
def execute(self, requests):
    requests[0].get_response_sender().send(reply([1]))
    if x_of(requests[0])[0]:
        os.abort()
"""
_HOLDS = """
def initialize(self, args):
    self.weights = np.ones(100 * 2**20, np.uint8)

def execute(self, requests):
    x = x_of(requests[0])
    return [call("second", x - 1).exec() if x[0] else reply([os.getpid()])]
"""
_TELLS_PYTHON = """
def execute(self, requests):
    import importlib.util
    return [note([sys.prefix, bool(importlib.util.find_spec("msgspec"))])]
"""


def _setting(key, value):
    return f'parameters {{key: "{key}" value {{string_value: "{value}"}}}}\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("faults")
    folder = home / "models"
    write(
        folder,
        "bad",
        _MISBEHAVES,
        BATCHED + _setting("batch_across_tenants", "true") + _setting("instance_memory", "64MiB"),
    )
    write(folder, "itself", _RECURS.replace("CALLEE", "'itself'"), TENSORS + "instance_group [{count: 2}]")
    write(folder, "stops", _RESPONDS_THEN, DECOUPLED)
    venv.create(environment := home / "environment", symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / package.name).symlink_to(package)
    write(folder, "named", _TELLS_PYTHON, TENSORS + _setting("interpreter", environment / "bin/python"))
    packed = write(
        folder, "packed", _TELLS_PYTHON, TENSORS + _setting("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    )
    with tarfile.open(packed.parent / "env.tar.gz", "w:gz") as archive:
        archive.add(environment, ".")
    tenants = {
        "admin": {"admin": True, "upload": True},
        "innocent": {},
        **{f"culprit{code}": {} for code in range(-7, 0)},
    }
    with KeyedServer(home, tenants, models=folder, max_run_seconds=1.5) as running:
        yield running


def _hold(server):
    """Keeps the instance busy until the connection is closed. Returns that and the process."""
    before = server.log().count("waiting in")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [WAIT]}]}
    connection = server.send_and_leave_open("bad", body)
    wait_until(lambda: server.log().count("waiting in") > before)
    return connection, int(re.findall(r"waiting in (\d+)", server.log())[-1])


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        (CRASH, OdlaStatus.PARTITION_RESET, "signal 6"),
        (KILL, OdlaStatus.PARTITION_RESET, "signal 9"),
        (LOOP, OdlaStatus.TIMEOUT, "max_run_seconds"),
        (RAISE, OdlaStatus.INVALID_PARAM, f"bad among [{RAISE}.0]"),
        (SWELL, OdlaStatus.MEM_ERROR, "instance_memory"),
    ],
)
def test_only_the_culprit_of_a_batch_fails(server, threads, code, status, text):
    with server.tenant("innocent", "http", retries=0) as innocent, server.tenant(f"culprit{code}", "http") as culprit:
        for _ in range(3):  # so that its cost is known
            innocent.infer("bad", row(0))
        with _hold(server)[0]:
            failure = threads.submit(refusal, status, culprit.infer, "bad", row(code))
            mates = [threads.submit(innocent.infer, "bad", row(number)) for number in range(4)]
            server.wait_for_queue(5)
        assert [mate.result()["y"][0, 0] for mate in mates] == [0, 1, 2, 3]
        assert text in failure.result()


def test_an_instance_that_is_killed_from_outside_fails_nobody(server, threads):
    with server.tenant("innocent", "http", retries=0) as innocent:
        held, process = _hold(server)
        with held:
            waiting = threads.submit(innocent.infer, "bad", row(1))
            server.wait_for_queue(1)
            os.kill(process, signal.SIGKILL)
        assert waiting.result()["y"][0, 2] != process


def test_an_instance_that_leaks_is_replaced_between_requests(server):
    with server.tenant("innocent", "http", retries=0) as pier:
        first = pier.infer("bad", row(LEAK))["y"][0, 2]
        for _ in range(10):
            pier.infer("bad", row(LEAK))
        wait_until(lambda: pier.infer("bad", row(0))["y"][0, 2] != first)
        wait_until(lambda: not psutil.pid_exists(int(first)))


def test_a_model_may_call_itself_while_an_instance_is_free(server):
    with server.tenant("innocent") as pier:
        assert pier.infer("itself", flat(1))["y"] == 0
        assert "in a cycle" in refusal(OdlaStatus.DL_ERROR, pier.infer, "itself", flat(2))
        assert pier.infer("itself", flat(1))["y"] == 0


@pytest.mark.parametrize(("code", "status"), [(1, OdlaStatus.PARTITION_RESET), (0, OdlaStatus.TIMEOUT)])
def test_a_stream_that_breaks_off_fails_without_repeating_itself(server, code, status):
    with server.tenant("innocent") as pier:
        responses = pier.stream("stops", flat(code))
        assert next(responses)["y"] == 1
        refusal(status, next, responses)


@pytest.mark.parametrize("model", ["named", "packed"])
def test_another_interpreter_does_not_see_the_servers_packages(server, model):
    with server.tenant("innocent") as pier:
        prefix, sees_ours = json.loads(pier.infer(model, flat(1))["note"][0])
    assert (Path(prefix).name, sees_ours) == ("environment", False)


@pytest.mark.parametrize("key", ["interpreter", "INTERPRETER", "EXECUTION_ENV_PATH"])
def test_a_clients_config_cannot_name_an_interpreter(server, key):
    config = json.dumps({"parameters": {key: {"string_value": sys.executable}}})
    reply = server.http("POST", "/v2/repository/models/named/load", {"parameters": {"config": config}})
    assert (reply.code, "only the operator" in reply.json()["error"]) == (403, True)


def test_an_upload_is_never_a_python_model(server, tmp_path):
    marker = tmp_path / "ran"
    home = write(tmp_path, "mine", f"open({str(marker)!r}, 'w')\n" + DOUBLES, TENSORS + 'backend: "python"')
    with server.tenant("admin") as pier:
        for path in (home.parent, home / "model.py"):
            with pytest.raises(tensorpier.OdlaError):
                pier.upload(path, name="mine", progress=False)
    assert not marker.exists()


def test_instances_and_their_children_die_with_the_server(tmp_path):
    write(tmp_path, "parent", _STARTS_A_CHILD)
    with Server("--models", tmp_path) as server, server.client("http") as pier:
        for victim in (lambda instance: instance, lambda _: server.process):
            instance, child = (psutil.Process(int(pid)) for pid in pier.infer("parent", flat(1))["y"])
            victim(instance).kill()
            wait_until(lambda: is_gone(instance) and is_gone(child))  # noqa: B023


def test_models_are_evicted_even_by_one_that_they_call(tmp_path):
    for name in ("first", "second"):
        write(tmp_path, name, _HOLDS)
    with Server("--models", tmp_path, "--device-memory=200MiB") as server, server.client("http") as pier:
        first = psutil.Process(int(pier.infer("first", flat(0))["y"][0]))
        pier.infer("second", flat(0))
        wait_until(lambda: is_gone(first))
        (tmp_path / "first/1/model.py").write_text("it comes back from its snapshot")
        assert pier.infer("first", flat(1))["y"][0] != first.pid
        wait_until(lambda: len(server.instances()) == 1)
        assert pier.infer("first", flat(0))["y"][0] != first.pid


def test_one_death_in_a_load_after_an_eviction_does_not_end_the_model(tmp_path):
    doomed = tmp_path / "doomed"
    dies_once = f"""
import os
if os.path.exists({str(doomed)!r}):
    os.remove({str(doomed)!r})
    os.kill(os.getpid(), 9)
"""
    for name in ("first", "second"):
        home = write(tmp_path / "models", name, _HOLDS)
        (home / "model.py").write_text(dies_once + (home / "model.py").read_text())
    with Server("--models", tmp_path / "models", "--device-memory=200MiB") as server, server.client("http") as pier:
        before = pier.infer("first", flat(0))["y"][0]
        pier.infer("second", flat(0))
        doomed.touch()
        assert pier.infer("first", flat(0))["y"][0] != before
        assert not doomed.exists()


def test_a_model_with_a_live_sequence_is_the_last_to_be_evicted(tmp_path):
    write(tmp_path, "stateful", _HOLDS, TENSORS + "sequence_batching {max_sequence_idle_microseconds: 600000000}")
    for name in ("first", "second"):
        write(tmp_path, name, _HOLDS)

    def use_the_others():
        for name in ("first", "second"):
            pier.infer(name, flat(0))

    with Server("--models", tmp_path, "--device-memory=330MiB") as server, server.client("http") as pier:
        with pier.sequence("stateful") as sequence:
            process = sequence.infer(flat(0))["y"][0]
            use_the_others()
            assert sequence.infer(flat(0))["y"][0] == process
        use_the_others()
        with pier.sequence("stateful") as sequence:
            assert sequence.infer(flat(0))["y"][0] != process


def test_an_endless_run_that_nobody_wants_is_ended_for_those_who_wait(tmp_path):
    write(tmp_path, "bad", _MISBEHAVES, BATCHED)
    with Server("--models", tmp_path, "--max-run-seconds=600") as server, server.client("http") as pier:
        refusal(OdlaStatus.TIMEOUT, pier.infer, "bad", row(LOOP), timeout=0.5)
        assert pier.infer("bad", row(1))["y"][0, 0] == 1
