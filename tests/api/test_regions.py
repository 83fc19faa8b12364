"""Registering system shared memory: keys, names, tenants and limits."""

import os
import signal
import socket

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.server import wait_until
from tests.support.shared_objects import SharedObject, new_key, path_of
from tests.support.stock_client import StockClient

ONE = np.ones(1, np.float32)
STATUS, UNREGISTER = "get_system_shared_memory_status", "unregister_system_shared_memory"


def start(folder, **settings):
    onnx_models.save(onnx_models.identity(), folder / "echo.onnx")
    return KeyedServer(folder, {"ann": {}, "bob": {}}, models=folder, system_shared_memory=True, **settings)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with start(tmp_path_factory.mktemp("regions"), max_request="1MiB", max_bytes_in_flight="1MiB") as running:
        yield running


@pytest.fixture
def tenants(keyed, door):
    clients = [StockClient(keyed, door, f"Bearer {key_of(name)}") for name in ("ann", "bob")]
    yield clients
    for client in clients:
        client.call(UNREGISTER)


@pytest.fixture
def memory():
    with SharedObject(64) as made:
        yield made


def names(stock, **options):
    status = stock.call(STATUS, **options)
    return sorted(status.regions if stock.door == "grpc" else (region["name"] for region in status))


def holds_open(server, memory):
    processes = psutil.Process(server.process.pid), *server.frontends()
    return str(path_of(memory.key)) in [file.path for process in processes for file in process.open_files()]


def test_it_is_off_by_default(strict_server, door, memory):
    stock = StockClient(strict_server, door)
    with stock.refused(501, "system_shared_memory = true"):
        stock.region("r", memory)
    with stock.refused(501, "system_shared_memory = true"):
        stock.call("infer", "identity_fp32", [stock.tensor_in("r", "x", ONE)])
    stock.call(UNREGISTER)
    assert names(stock) == []
    assert "system_shared_memory" not in stock.document("get_server_metadata")["extensions"]


def test_a_regions_life(server, stock, memory):
    assert {"system_shared_memory", "classification"} <= set(stock.document("get_server_metadata")["extensions"])
    stock.region("a/b é", memory, offset=8, size=16)
    status = stock.document(STATUS, "a/b é")
    (region,) = status["regions"].values() if stock.door == "grpc" else status
    assert list(map(str, region.values())) == ["a/b é", memory.key, "8", "16"]
    with pytest.raises(InferenceServerException, match="already registered") as taken:
        stock.region("a/b é", memory)
    assert taken.value.status() == {"http": "400", "grpc": "StatusCode.ALREADY_EXISTS"}[stock.door]
    assert holds_open(server, memory)
    for _ in range(2):
        stock.call(UNREGISTER, "a/b é")
    with stock.refused(404, "'a/b é'"):
        stock.call(STATUS, "a/b é")
    assert not holds_open(server, memory)


def test_a_key_that_cannot_be_opened(stock):
    with stock.refused(400, "No such file", "share the host's IPC namespace"):
        stock.call("register_system_shared_memory", "r", new_key(), 8)


def test_a_region_must_lie_in_its_object(stock, memory):
    with stock.refused(400, "ends at byte 65", "only 64"):
        stock.region("r", memory, offset=1, size=64)
    with stock.refused(400, "only 64"):
        stock.region("r", memory, offset=2**63 - 1, size=1)
    with stock.refused(400, "above 0"):
        stock.region("r", memory, size=0)
    with stock.refused(429, "the limit is 68719476736"):
        stock.region("r", memory, size=2**40)


def test_keys_that_are_not_plain_names(stock, memory):
    for key in ("", "/", "/..", f"/../shm{memory.key}", f"/dev/shm{memory.key}", f"{memory.key}\0", "x" * 256):
        with stock.refused(400, "is not the name of a POSIX shared-memory object"):
            stock.call("register_system_shared_memory", "r", key, 8)
    stock.call("register_system_shared_memory", "r", memory.key.lstrip("/"), 8)
    stock.call(UNREGISTER)


@pytest.mark.parametrize("kind", ["fifo", "folder", "symlink", "hard link"])
def test_keys_of_other_things(stock, memory, kind):
    key = new_key()
    path, target = path_of(key), path_of(memory.key)
    makers = {"fifo": os.mkfifo, "folder": os.mkdir, "symlink": os.symlink, "hard link": os.link}
    makers[kind](*([target] if "link" in kind else []), path)
    try:
        with stock.refused(400, "not a shared-memory object"):
            stock.call("register_system_shared_memory", "r", key, 8)
    finally:
        (os.rmdir if kind == "folder" else os.unlink)(path)


def test_callers_without_keys_do_not_clear_each_other(stock, memory):
    first, second = ({"headers": {"tensorpier-client": name}} for name in ("first", "second"))
    stock.region("r", memory, **first)
    stock.region("r", memory, **second)
    stock.call(UNREGISTER, **second)
    assert (names(stock, **first), names(stock, **second)) == (["r"], [])
    stock.call(UNREGISTER, **first)


def test_tenants_have_their_own_names_and_objects(tenants, memory):
    ann, bob = tenants

    def read(stock):
        return stock.call("infer", "echo", [stock.tensor_in("r", "x", ONE)]).as_numpy("y").item()

    memory.write(ONE)
    ann.region("r", memory)
    with bob.refused(404, "tenant 'bob'"):
        read(bob)
    with bob.refused(403, "another tenant"):
        bob.region("r", memory)
    with SharedObject(4) as own:
        bob.region("r", own)
        assert (read(ann), read(bob)) == (1, 0)
    bob.call(UNREGISTER)
    assert (names(ann), names(bob), read(ann)) == (["r"], [], 1)
    ann.call(UNREGISTER)
    bob.region("r", memory)


def test_its_bytes_count_as_the_requests(keyed, tenants):
    ann, _ = tenants
    large = np.empty(2**18, np.float32)
    with SharedObject(large.nbytes) as memory:
        ann.region("r", memory)
        with ann.refused(413, "1048576", "max_request"):
            ann.call("infer", "echo", [ann.tensor_in("r", "x", large)])
        # A request whose body never comes holds most of what may be in flight.
        with socket.create_connection(("127.0.0.1", keyed.ports["http"])) as stalled:
            head = f"POST /v2/models/echo/infer HTTP/1.1\r\nAuthorization: Bearer {key_of('bob')}\r\n"
            stalled.sendall(f"{head}Content-Length: 900000\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in stalled.recv(100)
            with ann.refused(429, "max_bytes_in_flight"):
                ann.call("infer", "echo", [ann.tensor_in("r", "x", large[:50_000])])


@pytest.mark.slow
def test_the_count_is_limited(keyed, memory):
    headers = {"authorization": f"Bearer {key_of('ann')}"}
    with tritonclient.grpc.InferenceServerClient(keyed.address("grpc")) as client:
        for number in range(1024):
            client.register_system_shared_memory(str(number), memory.key, 8, headers=headers)
        with pytest.raises(InferenceServerException, match="the limit is 1024"):
            client.register_system_shared_memory("more", memory.key, 8, headers=headers)
        client.unregister_system_shared_memory(headers=headers)
    assert not holds_open(keyed, memory)


@pytest.mark.slow
def test_a_reload_ends_regions(tmp_path, memory):
    with start(tmp_path) as server, SharedObject(8) as bobs:

        def reload(old, new):
            config = tmp_path / "config.toml"
            config.write_text(config.read_text().replace(old, new))
            server.process.send_signal(signal.SIGHUP)

        ann, bob = (StockClient(server, "http", f"Bearer {key_of(name)}") for name in ("ann", "bob"))
        ann.region("r", memory)
        bob.region("r", bobs)
        reload('tenants."bob"', "tenants.another")
        wait_until(lambda: not holds_open(server, bobs))
        assert names(ann) == ["r"]
        reload("system_shared_memory = true", "")
        wait_until(lambda: not holds_open(server, memory))
        with ann.refused(501, "system_shared_memory"):
            ann.region("r", memory)
