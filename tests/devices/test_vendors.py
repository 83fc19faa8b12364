"""`tensorpier-server devices`, on machines made of stand-in modules."""

import psutil
import pytest

from tensorpier.protocol import InfiniDevice
from tensorpier_server.devices.device_types import vendor_of_cuda_device
from tests.devices.stand_ins import GIB, Machine
from tests.support.server import BIN, is_gone, wait_until

ACCELERATORS = {kind.name.lower() for kind in InfiniDevice} - {"cpu"}
PLUGINS = {"cambricon": ("torch_mlu", "mlu"), "ascend": ("torch_npu", "npu"), "moore": ("torch_musa", "musa")}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("kind", "number", "version", "model", "marker"),
    [
        ("nvidia", 1, "2.9.0+cu128", "NVIDIA H100 80GB HBM3", ""),
        ("metax", 4, "2.6.0", "Device 4000", "version.maca = '3.0.0'"),
        ("iluvatar", 6, "2.7.1", "GPU", "corex = True"),
        ("hygon", 8, "2.9.0", "Device 6320", "version.hip = '6.3'; version.__hcu_version__ = '2.9.0+das.dtk2604'"),
        ("qy", 9, "2.9.1", "GPU", "version.dl = '24'"),
        ("ali", 10, "2.6.0", "PPU-ZW810E", ""),
    ],
)
def test_each_vendor_of_cuda_is_found_and_no_other(machine, kind, number, version, model, marker):
    present, absent = machine.torch(version, [(model, 64 * GIB), (model, 32 * GIB)], marker).devices()
    assert list(present) == ["cpu", "torch-cpu", f"{kind}:0", f"{kind}:1"]
    assert present[f"{kind}:1"] == {
        **{"name": f"{kind}:1", "type": kind, "number": number},
        **{"model": model, "memory_bytes": 32 * GIB, "torch_device": "cuda:1"},
    }
    assert absent.keys() == ACCELERATORS - {kind}
    assert f"{model} ({kind})" in absent["ali" if kind == "nvidia" else "nvidia"]


def test_each_plugin_is_found_beside_the_others(machine):
    machine.torch().plugin("torch_xmlir", "cuda", [("GPU", 96 * GIB)])
    for kind, (plugin, torch_type) in PLUGINS.items():
        machine.plugin(plugin, torch_type, [(f"a card from {kind}", 8 * GIB)])
    present, absent = machine.devices()
    assert [(name, found["number"], found["torch_device"]) for name, found in present.items()] == [
        *[("cpu", 0, ""), ("torch-cpu", 0, "cpu"), ("cambricon:0", 2, "mlu:0")],
        *[("ascend:0", 3, "npu:0"), ("moore:0", 5, "musa:0"), ("kunlun:0", 7, "cuda:0")],
    ]
    assert (present["moore:0"]["model"], present["kunlun:0"]["memory_bytes"]) == ("a card from moore", 96 * GIB)
    assert absent.keys() == ACCELERATORS - {*PLUGINS, "kunlun"}


@pytest.mark.parametrize(
    ("model", "version", "attributes", "vendor"),
    [
        *((model, "2.9.0+cu128", [], "nvidia") for model in ("Tesla T4", "A100-SXM4-40GB", "Quadro K1000M", "L40S")),
        ("GeForce MX150", "2.9.0", [], "nvidia"),
        ("MetaX C500", "2.9.0", [], "metax"),
        ("NVIDIA A100", "2.6.0+metax3.0.0.3", [], "metax"),
        ("Iluvatar BI-V150", "2.7.1", [], "iluvatar"),
        ("GPU", "2.4.1+corex.4.3.0", [], "iluvatar"),
        *((model, "2.9.0", ["version.hip"], "hygon") for model in ("K100_AI", "Z100L", "BW", "BW1000", "Hygon DCU")),
        ("GPU", "2.9.0+das.opt1.dtk2604", ["version.hip"], "hygon"),
        ("KS38", "2.9.0", [], "qy"),
        ("GPU", "2.9.1+dl24", [], "qy"),
        ("GPU", "2.6.0+ppu1.5", [], "ali"),
        ("AMD Instinct MI300X", "2.9.0+rocm6.4", ["version.hip"], None),
        ("NVIDIA H100", "2.9.0+rocm6.4", ["version.hip"], None),
        ("AMD Radeon RX 7900 XTX [ZLUDA]", "2.9.0+cu128", [], None),
        ("Biren166M", "2.9.0+cu128", [], None),
    ],
)
def test_the_vendors_of_cuda_are_told_apart(model, version, attributes, vendor):
    found = vendor_of_cuda_device(model, version, attributes)
    assert (found and found.name) == vendor


def test_rocm_is_not_passed_off_as_another_type(machine):
    present, absent = machine.torch("2.9.0+rocm6.4", [("AMD Instinct MI300X", GIB)], "version.hip = '6.4'").devices()
    assert list(present) == ["cpu", "torch-cpu"]
    assert "MI300X (AMD ROCm" in absent["nvidia"]


def test_kunluns_plugin_does_not_claim_an_nvidia_device(machine):
    present, absent = machine.torch(cuda=[("Tesla T4", GIB)]).module("torch_xmlir", "").devices()
    assert list(present)[2:] == ["nvidia:0"]
    assert absent["kunlun"] == "torch_xmlir is installed, but finds no device of this type"


def test_plugins_that_raise_crash_or_hang_hide_no_other_type(machine):
    machine.env["TENSORPIER_PROBE_SECONDS"] = "3"
    machine.torch(cuda=[("Tesla T4", GIB)])
    machine.module("torch_npu", "raise ImportError('libhccl.so: cannot open\\nshared object file')")
    machine.module("torch_mlu", "import os; print('no cnrt'); os.abort()")
    machine.module("torch_xmlir", "raise SystemExit(0)")
    child = machine.folder / "child"
    machine.module(
        "torch_musa",
        f"import subprocess; child = subprocess.Popen(['sleep', '50'])\n"
        f"print(child.pid, file=open({str(child)!r}, 'w'), flush=True); child.wait()",
    )
    present, absent = machine.devices()
    assert list(present)[2:] == ["nvidia:0"]
    assert absent["ascend"] == "torch_npu would not import: ImportError: libhccl.so: cannot open shared object file"
    assert absent["cambricon"] == "torch_mlu crashed (Aborted); it last printed 'no cnrt'"
    assert absent["kunlun"] == "torch_xmlir exited with code 0"
    assert absent["moore"].startswith("torch_musa timed out after 3 s")
    started = [*machine.importers_of_torch(), int(child.read_text())]
    wait_until(lambda: all(is_gone(process) for process in psutil.process_iter() if process.pid in started), seconds=5)


def test_plugins_that_print_linger_or_fail_late(machine):
    old_driver = "import warnings; cuda.is_available = lambda: warnings.warn('the driver is too old')"
    machine.torch(then=old_driver)
    noisy = "import threading, time; print('{' * 2**20); threading.Thread(target=time.sleep, args=[50]).start()"
    machine.plugin("torch_mlu", "mlu", [("MLU590", GIB)], noisy)
    needs_a_device = "torch.npu.get_device_properties = lambda _: torch.Api([('910B', 1)]).get_device_properties"
    machine.plugin("torch_npu", "npu", [("", 0)], needs_a_device + "(torch.npu.current)")
    machine.plugin("torch_musa", "musa", [("MTT S4000", GIB)], "torch.musa.device_count = lambda: 1 // 0")
    present, absent = machine.devices()
    assert list(present)[2:] == ["cambricon:0", "ascend:0"]
    assert absent["moore"].startswith("torch.musa failed: ZeroDivisionError")
    assert absent["nvidia"] == "torch.cuda failed: RuntimeError: the driver is too old"


def test_without_torch_the_table_says_so(machine):
    table = machine.without_torch().run(BIN / "tensorpier-server", "devices").stdout
    rows = dict(line.split(maxsplit=1) for line in table.splitlines() if line)
    assert rows.keys() >= {"cpu", "instruction", "SIMD", "L1", "blocking", *ACCELERATORS}
    assert "torch-cpu" not in rows
    assert rows["nvidia"].startswith("torch is not installed")
    assert rows["ascend"] == "the plug-in torch_npu is not installed"
