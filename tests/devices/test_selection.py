"""From the names in `--device` to the devices that workers drive."""

import pytest

from tensorpier import OdlaError
from tensorpier_server.devices import discovery, survey
from tensorpier_server.devices.device_types import NVIDIA
from tests.devices.stand_ins import GIB, Machine

TWO_GPUS = [("NVIDIA A10", 24 * GIB), ("NVIDIA A100", 80 * GIB)]
BARRING_HOOK = """
import sys
class Bar:
    def find_spec(self, name, *_):
        if name.startswith("torch"):
            raise ImportError("barred")
sys.meta_path.insert(0, Bar())
"""


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def names(devices):
    return [device["name"] for device in devices]


def test_the_cpu_may_be_repeated_under_distinct_names(machine):
    expected = {
        "CPU": ["cpu"],
        "Torch_CPU": ["torch-cpu"],
        "cpu:1": ["cpu:1"],
        "torch-cpu cpu": ["torch-cpu", "cpu"],
        "cpu cpu torch-cpu": ["cpu:0", "cpu:1", "torch-cpu"],
        "torch-cpu torch-cpu:0 torch-cpu:0": ["torch-cpu:1", "torch-cpu:0", "torch-cpu:2"],
    }
    *chosen, _ = machine.torch().select(*expected)
    assert list(map(names, chosen)) == list(expected.values())
    assert [(device["kind"], device["torch_device"]) for device in chosen[3]] == [("cpu", "cpu"), ("cpu", None)]


def test_repeats_split_the_cores_and_the_memory(monkeypatch):
    monkeypatch.setattr(discovery, "usable_cores", lambda: 5)
    memory = discovery.host_memory()
    whole, halves = discovery.host_device(None, None), discovery.select_devices(["cpu"] * 2, None, None)
    assert (whole.threads, whole.memory, whole.run_memory) == (5, memory, memory // 4)
    assert [(half.threads, half.memory, half.run_memory) for half in halves] == [
        (threads, memory // 2, memory // 8) for threads in (3, 2)
    ]
    assert [part.threads for part in discovery.select_devices(["cpu"] * 6, None, None)] == [1] * 6
    assert {(part.threads, part.run_memory) for part in discovery.select_devices(["cpu"] * 2, 7, 99)} == {(7, 99)}


def test_an_accelerator_is_named_by_its_type_or_as_torch_does(machine):
    machine.torch(cuda=TWO_GPUS).plugin("torch_npu", "npu", [("Ascend910B3", 64 * GIB)])
    mixed, *others, _ = machine.select("NVIDIA:1 npu cpu", "nvidia", "cuda", "cuda:1 Ascend:0")
    assert list(map(names, others)) == [["nvidia:0"], ["nvidia:0"], ["nvidia:1", "ascend:0"]]
    fields = ("kind", "memory", "run_memory", "torch_device", "plugin")
    assert [tuple(device[field] for field in fields) for device in mixed] == [
        ("nvidia", 80 * GIB, 20 * GIB, "cuda:1", None),
        ("ascend", 64 * GIB, 16 * GIB, "npu:0", "torch_npu"),
        ("cpu", discovery.host_memory(), discovery.host_memory() // 4, None, None),
    ]
    assert len(machine.importers_of_torch()) == 2


def test_refusals_give_the_reason(machine):
    expected = {
        "nvidia:2": "device 'nvidia:2' is not available: this machine has only nvidia:0, nvidia:1",
        "cpu metax": "device 'metax' is not available: torch's cuda devices are NVIDIA A10 (nvidia), NVIDIA A100",
        "ascend:0": "the plug-in torch_npu is not installed",
        "mlu": "torch_mlu would not import: OSError: no cnrt",
        "nvidia:1 cuda:1": "device 'nvidia:1' is given twice",
        "cuda:0": "ambiguous on this machine; give nvidia:0 or kunlun:0",
        "auto cpu": "cannot stand beside others",
        "auto auto": "cannot stand beside others",
    }
    machine.torch(cuda=TWO_GPUS).module("torch_mlu", "raise OSError('no cnrt')")
    *refusals, _ = machine.plugin("torch_xmlir", "cuda", [("GPU", GIB)]).select(*expected)
    for refusal, reason in zip(refusals, expected.values(), strict=True):
        assert reason in refusal


@pytest.mark.parametrize("name", ["", "gpu", "auto:0", "cpu:", "cpu:-1", "nvidia:x", "cuda:0:0", "cpu:" + "9" * 20])
def test_a_malformed_name_is_refused_with_the_names_that_exist(name):
    with pytest.raises(OdlaError, match=r"is not supported.*torch-cpu, nvidia, cambricon"):
        discovery.select_devices([name], None, None)


def test_an_absent_device_stops_the_start(machine):
    assert "'nvidia:0' is not available: torch 2.9.0+cu128 finds no cuda" in machine.torch().refusal_at_start(
        "nvidia:0"
    )


def test_torch_cpu_needs_a_torch_that_imports(machine):
    refusal = machine.torch("2.9.0+cpu", then="raise OSError('libtorch.so is missing')").refusal_at_start("torch-cpu")
    assert "'torch-cpu' is not available: torch would not import: OSError: libtorch.so is missing" in refusal


@pytest.mark.parametrize("hide", [Machine.without_torch, lambda machine: machine.module("sitecustomize", BARRING_HOOK)])
def test_without_torch_there_is_only_the_cpu(machine, hide):
    automatic, refusal, log = hide(machine).select("auto", "torch-cpu")
    assert names(automatic) == ["cpu"]
    assert "INFO device auto is cpu" in log
    assert "torch is not installed" in refusal


def test_auto_does_not_import_a_torch_that_is_built_for_the_cpu(machine):
    automatic, _, log = machine.torch("2.9.0+cpu").select("auto", "cpu")
    assert (names(automatic), machine.importers_of_torch()) == (["cpu"], [])
    assert "built for the CPU alone" in log


def test_auto_takes_the_first_accelerator(machine):
    automatic, log = machine.torch(cuda=TWO_GPUS).plugin("torch_npu", "npu", [("910B", GIB)]).select("AUTO")
    assert names(automatic) == ["nvidia:0"]
    assert "device auto is nvidia:0 (NVIDIA A10)" in log


def test_auto_passes_a_broken_plugin_with_a_warning(machine):
    machine.torch("2.9.0+cpu").module("torch_mlu", "raise OSError('no cnrt')")
    automatic, log = machine.plugin("torch_npu", "npu", [("910B", GIB)]).select("auto")
    assert names(automatic) == ["ascend:0"]
    assert "WARNING device auto passes over cambricon: torch_mlu would not import: OSError: no cnrt" in log


def test_auto_warns_of_a_device_that_it_cannot_place_and_a_plugin_without_one(machine):
    automatic, log = machine.torch(cuda=[("Biren166M", GIB)]).plugin("torch_npu", "npu", []).select("auto")
    assert names(automatic) == ["cpu"]
    warnings = "\n".join(line for line in log.splitlines() if "WARNING" in line)
    assert "Biren166M (an unknown vendor)" in warnings
    assert "ascend: torch_npu is installed, but finds no device" in warnings


def test_auto_does_not_warn_of_a_nameless_device_that_kunluns_plugin_claims(machine):
    automatic, log = machine.torch(cuda=[("GPU", GIB)]).module("torch_xmlir", "").select("auto")
    assert names(automatic) == ["kunlun:0"]
    assert "unknown vendor" not in log


def test_auto_warns_of_a_driver_that_torch_cannot_use(machine, monkeypatch, caplog):
    driver = machine.folder / "nvidiactl"
    monkeypatch.setattr(survey, "ACCELERATORS", [NVIDIA._replace(driver_file=str(driver))])
    monkeypatch.setattr(survey, "_torch_is_cpu_only", lambda: True)
    caplog.set_level("WARNING")
    discovery.select_devices(["auto"], None, None)
    assert "WARNING" not in caplog.text
    driver.touch()
    assert discovery.select_devices(["auto"], None, None)[0].name == "cpu"
    assert f"passes over nvidia: torch is built for the CPU alone, though {driver} exists" in caplog.text


def test_a_bad_time_limit_is_refused(machine):
    machine.torch().env["TENSORPIER_PROBE_SECONDS"] = "nan"
    assert "TENSORPIER_PROBE_SECONDS must be a number above 0" in machine.select("nvidia")[0]
