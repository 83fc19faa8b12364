"""A device as both the server and its worker know it, and the errors that are the device's own."""

from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import OdlaError


class Device(NamedTuple):
    """What a worker runs on."""

    name: str  # as in cpu, torch-cpu:1 or nvidia:0
    kind: str  # one of InfiniCore's types, in lower case
    threads: int
    memory: int  # all of it; on the CPU, this device's part of the host's
    run_memory: int  # the most bytes that one run may allocate
    torch_device: str | None = None  # as in cpu or cuda:0, unless it is the CPU without torch
    plugin: str | None = None  # the module that teaches torch about it
    exact_fp32: bool = False  # models may not round to TF32, as their frameworks do by default
    cache: Path | None = None  # the folder for compiled models

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def pins_memory(self) -> bool:
        """Whether its worker pins shared memory, so that the device can copy from and to it by itself."""
        return (self.torch_device or "").startswith("cuda")

    @property
    def on_torch(self) -> bool:
        return self.torch_device is not None


class FatalDeviceError(Exception):
    """The device is unusable until the worker's process is replaced."""


class CrowdedOutError(OdlaError):
    """A run was refused memory that it might have had, were it not for the run beside it."""
