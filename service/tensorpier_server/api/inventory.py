"""The machine's devices as one document, for the `devices` command and for both protocols."""

from tensorpier.protocol.documents import CpuDetails, DevicePresent, Inventory
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.devices.device_types import CPU, DeviceType
from tensorpier_server.devices.discovery import TORCH_CPU, host_memory
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.devices.survey import survey, torch_version
from tensorpier_server.ops import nn


def take_inventory() -> Inventory:
    """Lists the devices that are present, and why the others are absent.

    It waits for probes, so it can take seconds.
    """
    findings = survey()
    devices = [_present(CPU, CPU.name, cpu_info().model, host_memory(), "")]
    if torch_version():
        devices.append(_present(CPU, TORCH_CPU, cpu_info().model, host_memory(), CPU.torch_type))
    for card in (card for finding in findings for card in finding.cards):
        devices.append(_present(card.kind, card.name, card.model, card.memory, card.torch_device))
    return {
        "devices": devices,
        "absent": [
            {"type": finding.kind.name, "number": finding.kind.number.value, "reason": finding.reason}
            for finding in findings
            if not finding.cards
        ],
        "torch_version": torch_version(),
        "cpu": _cpu_details(),
    }


def _present(kind: DeviceType, name: str, model: str, memory: int, torch_device: str) -> DevicePresent:
    return {
        "name": name,
        "type": kind.name,
        "number": kind.number.value,
        "model": model,
        "memory_bytes": memory,
        "torch_device": torch_device,
    }


def _cpu_details() -> CpuDetails:
    cpu = cpu_info()
    l1, l2, l3, l4 = cpu.blocking
    return {
        "threads": usable_cores(),
        "instruction_sets": list(cpu.instruction_sets),
        "simd_width": cpu.simd_width,
        "caches": [
            {"level": level, "size": size, "associativity": ways, "threads": threads, "inclusive": inclusive}
            for level, size, ways, threads, inclusive in cpu.caches
        ],
        "caches_assumed": cpu.caches_assumed,
        "blocking": {"l1": l1, "l2": l2, "l3": l3, "l4": l4},
        "kernels": {definition.name: definition.cpu_kernel() for definition in nn.DEFINITIONS},
    }
