"""Turn the `device` setting into the device that the worker will drive."""

import os

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.targets import Device


def select_device(name: str, threads: int | None) -> Device:
    if name.lower() not in ("auto", "cpu"):
        raise Cause.UNSUPPORTED_DEVICE.error(f"device {quoted(name)} is not supported; the choices are auto and cpu")
    return Device("cpu", threads or len(os.sched_getaffinity(0)))


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
