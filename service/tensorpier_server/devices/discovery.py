"""Turn the `device` setting into the device that the worker will drive."""

import os
from collections.abc import Sequence
from pathlib import Path

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.targets import Device

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def select_devices(names: Sequence[str], threads: int | None, run_memory: int | None) -> list[Device]:
    host = host_device(threads, run_memory)
    devices = []
    for index, name in enumerate(names):
        kind = name.lower().partition(":")[0].replace("auto", "cpu")
        if kind not in ("cpu", "torch-cpu"):
            raise Cause.UNSUPPORTED_DEVICE.error(f"device {quoted(name)} is not supported")
        devices.append(
            host._replace(
                name=f"{kind}:{index}" if len(names) > 1 else kind,
                threads=threads or max(1, host.threads // len(names)),
                memory=host.memory // len(names),
                torch_device="cpu" if kind == "torch-cpu" else None,
            )
        )
    return devices


def host_device(threads: int | None, run_memory: int | None) -> Device:
    """The whole CPU, without torch."""
    return Device("cpu", "cpu", threads or usable_cores(), host_memory(), run_memory or host_memory() // 4)


def host_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
