"""What a server keeps across restarts, on real servers."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.store.database import FORMAT
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.onnx_models import save, scale, weighty
from tests.support.server import COMMAND, FREE_PORTS, Server, wait_until

ONE = {"x": np.float32([[1]])}
TENANTS = {"root": {"admin": True}, "alice": {"upload": True}}
ROLL_BACK = {"parameters": {"config": json.dumps({"version_policy": {"specific": {"versions": [1]}}})}}


@pytest.fixture
def start(tmp_path):
    save(scale(1), tmp_path / "models/ranker/1/model.onnx")
    save(scale(2), tmp_path / "models/ranker/2/model.onnx")
    save(scale(3), tmp_path / "models/retired.onnx")
    with contextlib.ExitStack() as servers:

        def started(tenants=TENANTS, **settings):
            settings = {"models": tmp_path / "models", "state_dir": tmp_path / "state"} | settings
            return servers.enter_context(KeyedServer(tmp_path, tenants, **settings))

        yield started


def factor(server, tenant, name):
    with server.tenant(tenant, retries=0) as pier:
        return pier.infer(name, ONE)["y"].item()


def upload(server, folder, name, built):
    save(built, folder / f"{name}.onnx")
    with server.tenant("alice", retries=0) as pier:
        pier.upload(folder / f"{name}.onnx", progress=False)


def kill(server):
    server.process.kill()
    server.process.wait()


def refused_start(*flags):
    done = subprocess.run([*COMMAND, *flags], env=os.environ | FREE_PORTS, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    return done.stderr


def require_restored(server):
    assert (factor(server, "alice", "ranker"), factor(server, "root", "ranker")) == (100, 1)
    assert "not loaded" in refusal(OdlaStatus.FILE_NOT_EXIST, factor, server, "root", "retired")
    with server.tenant("alice") as pier:
        assert usage(pier)["uploads"] == ["ranker"]
        assert usage(pier)["memory_bytes"] > 0
        assert usage(pier)["requests"] == 4
    for line in ("restored uploads: ranker (alice)", "config of: ranker", "left unloaded: retired", "usage of 1 "):
        assert line in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_uploads_loads_and_usage_outlast_the_server(start, tmp_path, end):
    server = start()
    upload(server, tmp_path, "ranker", scale(50))
    upload(server, tmp_path, "ranker", scale(100))
    upload(server, tmp_path, "deleted", scale(5))
    with server.tenant("alice") as pier:
        pier.unload("deleted")
    assert [factor(server, "alice", "ranker") for _ in range(3)] == [100] * 3
    assert server.http("POST", "/v2/repository/models/ranker/load", ROLL_BACK).code == 200
    assert server.http("POST", "/v2/repository/models/retired/unload").code == 200
    assert "another server is using" in refused_start("--state-dir", tmp_path / "state")
    if end is signal.SIGKILL:
        with contextlib.closing(sqlite3.connect(tmp_path / "state/state.sqlite")) as database:
            wait_until(lambda: database.execute("SELECT sum(requests) FROM usage").fetchone() == (3,))
    server.process.send_signal(end)
    server.process.wait()

    server = start(state_dir=shutil.move(tmp_path / "state", tmp_path / "moved"))
    require_restored(server)
    assert len(list((tmp_path / "moved/uploads").iterdir())) == 1
    for name in ("ranker", "retired"):
        assert server.http("POST", f"/v2/repository/models/{name}/load").code == 200
    kill(server)
    server = start(state_dir=tmp_path / "moved")
    assert (factor(server, "root", "ranker"), factor(server, "root", "retired")) == (2, 3)


@pytest.mark.parametrize("number", [1, FORMAT])
def test_the_first_and_the_latest_format_open(start, tmp_path, number):
    shutil.copytree(Path(__file__).with_name(f"format-{number}"), tmp_path / "state")
    require_restored(start())


@pytest.mark.slow
def test_an_upload_waits_for_its_tenant_and_never_turns_into_the_operators_model(start, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "state")
    server = start({"root": {"admin": True}})
    assert "not configured: ranker (alice)" in server.log()
    with (tmp_path / "config.toml").open("a") as config:
        config.write('\n[tenants.alice]\nkey = "the-secret-key-of-alice"')
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "is reloaded" in server.log())
    assert factor(server, "alice", "ranker") == 100
    server.stop()

    (stored,) = (tmp_path / "state/uploads").glob("*/*.onnx")
    stored.write_bytes(stored.read_bytes()[:-1])
    server = start()
    assert "damaged" in refusal(OdlaStatus.UNRECOVERABLE_ERR, factor, server, "alice", "ranker")
    upload(server, tmp_path, "ranker", scale(7))
    assert factor(server, "alice", "ranker") == 7


@pytest.mark.slow
def test_a_kill_during_an_upload_leaves_the_old_model_or_the_new(start, tmp_path, threads):
    chance, server, known = random.Random(0), start(), 0
    began = time.monotonic()
    upload(server, tmp_path, "table", weighty(8, known))
    seconds = time.monotonic() - began
    for number in range(1, 5):
        uploading = threads.submit(upload, server, tmp_path, "table", weighty(8, number))
        time.sleep(chance.uniform(0.1, 1.3) * seconds)
        kill(server)
        allowed = (known, number) if uploading.exception() else (number,)
        server = start()
        with server.tenant("alice") as pier:
            (known,) = set(pier.infer("table", {"ids": np.array([0, 2**21 - 1])})["y"].tolist())
        assert known in allowed
        assert len(list((tmp_path / "state/uploads").iterdir())) == 1


@pytest.mark.slow
def test_a_full_disk_refuses_changes_and_loses_nothing(start, tmp_path, request):
    (state := tmp_path / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", state], capture_output=True).returncode:
        pytest.skip("it may not mount a small file system")
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", state], check=True))
    server = start()
    upload(server, tmp_path, "ranker", scale(100))
    upload(server, tmp_path, "spare", scale(5))
    assert "No space" in refusal(OdlaStatus.MEM_ERROR, upload, server, tmp_path, "ranker", weighty(4, 1))
    wait_until(lambda: len(list((state / "uploads").iterdir())) == 2)
    with contextlib.suppress(OSError):
        (state / "filling").write_bytes(bytes(2**21))
    with pytest.raises(OdlaError):
        upload(server, tmp_path, "ranker", scale(7))
    assert factor(server, "alice", "ranker") == 100
    kill(server)

    server = start()
    assert (factor(server, "alice", "ranker"), factor(server, "root", "ranker")) == (100, 2)
    with server.tenant("alice") as pier:
        pier.unload("spare")
    kill(server)
    with start().tenant("alice") as pier:
        assert usage(pier)["uploads"] == ["ranker"]


@pytest.mark.parametrize(
    ("harm", "phrase"), [("later", "a later release"), ("junk", "not a database"), ("lost", "no state")]
)
def test_state_that_cannot_be_read_stops_the_start_and_is_left_alone(tmp_path, harm, phrase):
    state = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "state")
    if harm == "later":
        with contextlib.closing(sqlite3.connect(state / "state.sqlite")) as database:
            database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    elif harm == "junk":
        (state / "state.sqlite").write_bytes(b"junk" * 1000)
    else:
        (state / "state.sqlite").unlink()
    assert phrase in refused_start("--state-dir", state)
    assert list(state.glob("uploads/*/*.onnx"))


@pytest.mark.slow
def test_the_default_folder_goes_by_the_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(f"--http-port={port}", env={"XDG_STATE_HOME": str(tmp_path)}) as server:
        assert f"state   {tmp_path}/tensorpier/{port}\n" in server.log()
    assert (tmp_path / f"tensorpier/{port}").stat().st_mode & 0o777 == 0o700
    with Server(f"--http-port={port}", "--example", env={"XDG_STATE_HOME": "/dev/null"}) as server:
        assert "state   temporary" in server.log()
        assert server.http("GET", "/v2/models/colours/ready").code == 200


def test_no_child_process_inherits_a_key_and_a_reload_still_has_them(tmp_path):
    (config := tmp_path / "config.toml").write_text('[tenants.a]\nkey_env = "KEY_OF_A"')
    with Server("--config", config, env={"TENSORPIER_KEY": "secret-1", "KEY_OF_A": "secret-2"}) as server:
        children = psutil.Process(server.process.pid).children()
        assert children
        assert not [each for each in children if "secret-" in str(each.environ())]
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is reloaded" in server.log())
        assert [server.http("GET", "/v1/usage", key=f"secret-{at}").code for at in (1, 2, 3)] == [200, 200, 401]
