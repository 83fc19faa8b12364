"""Turn the `device` setting into the device that the worker will drive."""

import os
from pathlib import Path

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.targets import Device

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def select_device(name: str, threads: int | None, run_memory: int | None) -> Device:
    if name.lower() not in ("auto", "cpu"):
        raise Cause.UNSUPPORTED_DEVICE.error(f"device {quoted(name)} is not supported; the choices are auto and cpu")
    return Device("cpu", threads or len(os.sched_getaffinity(0)), run_memory or host_memory() // 4)


def host_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
