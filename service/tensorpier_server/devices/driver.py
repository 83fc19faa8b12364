"""What a worker needs of its device, and the driver for the CPU without torch, whose tensors are numpy arrays."""

import contextlib
import mmap
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.tensors import Allocate


class Event(Protocol):
    """A point in a stream's work."""

    def synchronize(self) -> None:
        """Waits until the device has reached it."""

    def elapsed_time(self, later: Any, /) -> float:
        """In milliseconds, once both are reached."""


class Stream(Protocol):
    """A queue of work on the device. Types that the device lacks, strings among them, stay numpy arrays."""

    asynchronous: bool  # its calls return before the device has done their work

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Within this, the thread's work goes to this stream."""

    def upload(self, *parts: Array, pad_value: float = 0) -> Any:
        """One tensor of the parts' rows, with axis 1 padded to the longest. It may share a lone part's memory.

        The parts must stay unchanged until the stream has passed this point.
        """

    def download(self, tensor: Any, allocate: Allocate) -> Array:
        """The array has its values once the stream has passed this point."""

    def copy(self, tensor: Any) -> Any:
        """A contiguous, writable one that shares memory with nothing."""

    def dtype_of(self, tensor: Any) -> np.dtype[Any]: ...

    def record(self) -> Event:
        """Marks the end of the work that has been queued so far."""

    def to_client_error(self, failure: Exception) -> Exception:
        """An OdlaError or a FatalDeviceError, if the device is the cause; otherwise the same failure."""


class DeviceDriver(Protocol):
    """A worker's handle on its device."""

    def stream(self, urgent: bool = False) -> Stream:
        """A device has few of them. Call this on the thread that opened the driver."""

    def pin(self, memory: mmap.mmap) -> None:
        """Lets the device copy from and to this memory by itself. A failure costs only speed."""

    def trim(self) -> None:
        """Give back device memory that no tensor is using."""

    def used_bytes(self) -> int:
        """The device's own memory that is in use, by any library. 0 on the CPU."""


class HostEvent:
    """An event on the CPU, whose work is done by the time that it is recorded."""

    __slots__ = ("_seconds",)

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return (later._seconds - self._seconds) * 1000


def joined_shape(parts: Sequence[Array]) -> Shape:
    if len(parts) == 1:
        return parts[0].shape
    rows, shape = sum(map(len, parts)), parts[0].shape
    return (rows, max([part.shape[1] for part in parts]), *shape[2:]) if shape[1:] else (rows,)


def join(parts: Sequence[Array], pad_value: float, out: Array | None = None) -> Array:
    """The parts' rows in one array, with axis 1 padded at its end."""
    shape = joined_shape(parts)
    if out is None:
        out = np.empty(shape, parts[0].dtype)
    if len(parts) == 1:
        out[...] = parts[0]
    elif sum([part.size for part in parts]) == out.size:
        np.concatenate(parts, out=out)
    else:
        out[...], start = pad_value, 0
        for part in parts:
            out[start : (start := start + len(part)), : part.shape[1]] = part
    return out


class NumpyStream:
    """The CPU's `Stream`, on which everything happens at once."""

    asynchronous = False

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def upload(self, *parts: Array, pad_value: float = 0) -> Array:
        return parts[0] if len(parts) == 1 and parts[0].flags.aligned else join(parts, pad_value)

    def download(self, tensor: Array, allocate: Allocate) -> Array:
        return tensor

    def copy(self, tensor: Array) -> Array:
        return tensor.copy(order="C")

    def dtype_of(self, tensor: Array) -> np.dtype[Any]:
        return tensor.dtype

    def record(self) -> Event:
        return HostEvent()

    def to_client_error(self, failure: Exception) -> Exception:
        return failure


class NumpyDriver:
    """The `DeviceDriver` of the CPU without torch."""

    def stream(self, urgent: bool = False) -> Stream:
        return NumpyStream()

    def pin(self, memory: mmap.mmap) -> None:
        """The CPU reads any memory in place."""

    def trim(self) -> None:
        """Its memory is the process's own."""

    def used_bytes(self) -> int:
        return 0


def open_driver(device: Device) -> DeviceDriver:
    if not device.on_torch:
        return NumpyDriver()
    from tensorpier_server.devices.torch_driver import TorchDriver

    return TorchDriver(device)
