"""What a worker needs of its device, and the backend for the CPU without torch, whose tensors are numpy arrays."""

import contextlib
import time
from typing import Any, Protocol

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.tensors import Allocate


class Stream(Protocol):
    """One thread's queue of work on the device. Types that the device lacks, strings among them, stay numpy arrays."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Within this, the thread's work goes to this stream."""

    def for_another_thread(self) -> "Stream":
        """The same queue of work, with timers of its own."""

    def upload(self, array: Array) -> Any:
        """It may share the array's memory."""

    def download(self, tensor: Any, allocate: Allocate) -> Array: ...

    def copy(self, tensor: Any) -> Any:
        """A contiguous, writable one that shares memory with nothing."""

    def dtype_of(self, tensor: Any) -> np.dtype[Any]: ...

    def start_timing(self) -> None: ...

    def finish(self) -> float:
        """Waits for the device. Returns its seconds since `start_timing`."""

    def to_client_error(self, failure: Exception) -> Exception:
        """An OdlaError or a FatalDeviceError, if the device is the cause; otherwise the same failure."""


class DeviceDriver(Protocol):
    def stream(self, urgent: bool = False) -> Stream:
        """A device has few of them. Call this on the thread that opened the backend."""

    def trim(self) -> None:
        """Give back device memory that no tensor is using."""


class NumpyStream:
    _began = 0.0

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def for_another_thread(self) -> Stream:
        return NumpyStream()

    def upload(self, array: Array) -> Array:
        return array

    def download(self, tensor: Array, allocate: Allocate) -> Array:
        return tensor

    def copy(self, tensor: Array) -> Array:
        return tensor.copy(order="C")

    def dtype_of(self, tensor: Array) -> np.dtype[Any]:
        return tensor.dtype

    def start_timing(self) -> None:
        self._began = time.perf_counter()

    def finish(self) -> float:
        return time.perf_counter() - self._began

    def to_client_error(self, failure: Exception) -> Exception:
        return failure


class NumpyDriver:
    def stream(self, urgent: bool = False) -> Stream:
        return NumpyStream()

    def trim(self) -> None:
        """Its memory is the process's own."""


def open_driver(device: Device) -> DeviceDriver:
    if not device.on_torch:
        return NumpyDriver()
    from tensorpier_server.devices.torch_driver import TorchDriver

    return TorchDriver(device)
