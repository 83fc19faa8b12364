"""A running server's list of devices, on both doors, and a server on a stand-in accelerator."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.ops import nn
from tests.devices.stand_ins import GIB, Machine
from tests.support.keyed_server import key_of, refusal
from tests.support.server import BIN, Server, wait_until

TENANTS = {"root": {"key": key_of("root"), "admin": True}, "guest": {"key": key_of("guest")}}
# torch's import ends only once the test has made this file.
WAIT_FOR_THE_GATE = """
import time
while not (pathlib.Path(__file__).parents[1] / "gate").exists():
    time.sleep(0.01)
"""


def keyed_server(machine):
    return Server("--device", "cpu", "--tenants", json.dumps(TENANTS), env=machine.env)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("machine")).torch(cuda=[("NVIDIA H200", 141 * GIB)])


@pytest.fixture(scope="module")
def listing_server(machine):
    with keyed_server(machine) as running:
        yield running


def listed(server, door, tenant):
    with server.client(door, key=key_of(tenant)) as pier:
        return pier.devices()


def test_both_doors_and_both_clients_give_what_the_command_does(machine, listing_server, door):
    async def asynchronously():
        async with tensorpier.AsyncClient(listing_server.url(door), key_of("root")) as pier:
            return await pier.devices()

    found = listed(listing_server, door, "root")
    assert json.loads(json.dumps(found)) == found == asyncio.run(asynchronously())
    assert [(device["name"], device["ready"]) for device in found.pop("in_use")] == [("cpu", True)]
    assert found == json.loads(machine.run(BIN / "tensorpier-server", "devices", "--json").stdout)


def test_it_holds_the_memory_and_the_cpus_hardware_info(listing_server):
    found, info = listed(listing_server, "http", "guest"), cpu_info()
    memories = {device["name"]: device["memory_bytes"] for device in found["devices"]}
    assert memories == {"cpu": host_memory(), "torch-cpu": host_memory(), "nvidia:0": 141 * GIB}
    assert [absent["number"] for absent in found["absent"]] == list(range(2, 11))
    cpu = found["cpu"]
    assert (tuple(cpu["instruction_sets"]), cpu["simd_width"]) == (info.instruction_sets, info.simd_width)
    assert (cpu["caches"], cpu["blocking"]) == ([cache._asdict() for cache in info.caches], info.blocking._asdict())
    assert {op for op, kernel in cpu["kernels"].items() if kernel} == {op.name for op in nn.DEFINITIONS}


def test_it_needs_a_key_and_only_admins_see_the_use(listing_server, door):
    with listing_server.client(door) as stranger:
        refusal(OdlaStatus.FAILURE, stranger.devices)
    with listing_server.client(door, key=key_of("root")) as pier, pier.put(np.zeros(2**18, np.float32)):
        (for_admins,), (for_others,) = pier.devices()["in_use"], listed(listing_server, door, "guest")["in_use"]
    assert for_admins["memory_used"] >= 2**20
    assert for_admins["device_seconds"] is not None
    assert for_others == {**for_admins, "memory_used": None, "device_seconds": None}


def test_the_sdks_command_prints_it(machine, listing_server):
    command = [BIN / "tensorpier", "devices", "--url", listing_server.url("grpc"), "--key", key_of("guest")]
    lines = [" ".join(line.split()) for line in machine.run(*command).stdout.splitlines()]
    assert lines[1].startswith("cpu ready")
    assert {"nvidia:0 141 GiB cuda:0 NVIDIA H200", "ascend the plug-in torch_npu is not installed"} <= set(lines)
    assert json.loads(machine.run(*command, "--json").stdout) == listed(listing_server, "http", "guest")


def test_a_slow_probe_runs_once_and_holds_up_nothing(tmp_path, threads):
    machine = Machine(tmp_path).torch(cuda=[("Tesla T4", GIB)], then=WAIT_FOR_THE_GATE)
    with keyed_server(machine) as server, server.client("grpc", key=key_of("guest")) as pier:
        assert not machine.importers_of_torch()
        refusal(OdlaStatus.TIMEOUT, pier.devices, timeout=0.2)
        callers = [threads.submit(listed, server, door, "guest") for door in ("http", "grpc") * 8]
        wait_until(machine.importers_of_torch)
        assert pier.status()["ready"]
        assert not any(caller.done() for caller in callers)
        (tmp_path / "gate").touch()
        assert {caller.result()["devices"][-1]["name"] for caller in callers} == {"nvidia:0"}
        pier.devices()
        (prober,) = machine.importers_of_torch()
        assert prober not in (server.process.pid, server.worker().pid)


@pytest.mark.slow
def test_a_server_runs_an_op_through_a_plugin_though_another_is_broken(tmp_path):
    machine = Machine(tmp_path).module("torch_npu", Path(__file__).with_name("npu_on_the_cpu.py").read_text())
    # Installed as the real ones are, so that torch would load it on import.
    installed = tmp_path / "torch_mlu-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: torch_mlu\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[torch.backends]\ntorch_mlu = torch_mlu:load\n")
    machine.module("torch_mlu", "raise OSError('no cnrt')")
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    with Server("--device", "npu:1", env=machine.env) as server, server.client("http") as pier:
        assert pier.status()["device"] == "ascend:1"
        with pier.put(a.T) as resident:
            np.testing.assert_array_equal(pier.run_op("gemm", [a, resident])[0], a @ a.T)
        assert "a tensor on npu:1" in server.log()
