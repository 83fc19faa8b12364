"""The one driver for every device that torch or one of its plug-ins drives."""

import contextlib
import importlib
import logging
import mmap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.devices.capture_mode import between_captures
from tensorpier_server.devices.driver import Event, HostEvent, NumpyStream, join, joined_shape
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH, bytes_of
from tensorpier_server.spec.device import Device, FatalDeviceError
from tensorpier_server.spec.tensors import Allocate

_HIGH_PRIORITY = -1
# Starting a copy to or from the device takes longer than copying this much on the host.
SMALL_BYTES = 16 * 1024

# Such arrays are only ever the source of a copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
log = logging.getLogger(__name__)


class TorchDriver:
    """The `DeviceDriver` of a torch device. Opening it sets torch's process-wide options."""

    def __init__(self, device: Device) -> None:
        if device.plugin is not None:
            importlib.import_module(device.plugin)
        self.device = torch.device(str(device.torch_device))
        self.is_accelerator = self.device.type != "cpu"
        # Copies on a stream of their own, from pinned memory, are known to be safe only on CUDA.
        self.is_cuda = self.device.type == "cuda"
        # torch.cuda, torch.npu, torch.cpu and so on, which all have the same calls.
        self.api: Any = torch.get_device_module(self.device.type)
        self.api.set_device(self.device)
        torch.set_num_threads(device.threads)
        torch.backends.cudnn.allow_tf32 = not device.exact_fp32
        # torch's default, which TORCH_ALLOW_TF32_CUBLAS_OVERRIDE changes in NVIDIA's images.
        torch.set_float32_matmul_precision("highest")
        # Device ops sum in FP32. By default cuBLAS may add the parts of a split sum in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        # cuDNN's attention plans each new shape, for 55 ms or more.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def stream(self, urgent: bool = False) -> "TorchStream":
        return TorchStream(self, _HIGH_PRIORITY if urgent else 0)

    def pin(self, memory: mmap.mmap) -> None:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        if error := int(self.api.cudart().cudaHostRegister(address, len(memory), 0)):
            log.warning("shared memory cannot be pinned (CUDA error %d), so large tensors will cross slowly", error)
            with contextlib.suppress(RuntimeError):  # the next launch reports the same error, and clears it
                torch.zeros(1, device=self.device).add_(1)

    def trim(self) -> None:
        if self.is_accelerator:
            self.api.set_device(self.device)
            with between_captures():
                self.api.empty_cache()

    def used_bytes(self) -> int:
        if not self.is_accelerator or not hasattr(self.api, "mem_get_info"):
            return 0
        free, total = self.api.mem_get_info(self.device)
        return int(total - free)


class TorchStream:
    """A torch device's `Stream`. On CUDA, large inputs cross on a second stream while earlier batches compute."""

    def __init__(self, driver: TorchDriver, priority: int) -> None:
        self.asynchronous = driver.is_accelerator
        self._driver = driver
        self._stream = driver.api.Stream(priority=priority)
        # Taken now: torch hands out 32 streams in rotation, and a later one could be the one that captures graphs.
        self._copy_stream: Any = driver.api.Stream(priority=priority) if driver.is_cuda else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        api = self._driver.api
        api.set_device(self._driver.device)  # each thread has its own
        with api.stream(self._stream):
            yield

    def upload(self, *parts: Array, pad_value: float = 0) -> torch.Tensor | Array:
        first, shape = parts[0], joined_shape(parts)
        if first.dtype not in TO_TORCH:
            return NumpyStream().upload(*parts, pad_value=pad_value)
        if all(part.nbytes >= SMALL_BYTES and part.shape[1:] == shape[1:] for part in parts):
            return self._gather_on_cuda(parts, shape) if self._driver.is_cuda else self._gather(parts, shape)
        tensor = self._empty(shape, first.dtype)
        if tensor.numel():
            # torch's cache of pinned memory reuses a buffer only once the copies from it are over.
            joined = self._host_bytes(tensor.nbytes)
            join(parts, pad_value, joined.numpy().view(first.dtype).reshape(shape))
            bytes_of(tensor).copy_(joined, non_blocking=self._driver.is_cuda)
        return tensor

    def download(self, tensor: torch.Tensor | Array, allocate: Allocate) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        shape, dtype = tuple(tensor.shape), self.dtype_of(tensor)
        if not tensor.numel():
            return np.empty(shape, dtype)
        if tensor.nbytes < SMALL_BYTES:
            array: Array = (landing := self._host_bytes(tensor.nbytes)).numpy().view(dtype).reshape(shape)
        else:
            landing = _as_bytes(array := allocate(shape, dtype))
        source = bytes_of(tensor.detach().resolve_conj().resolve_neg().contiguous())
        landing.copy_(source, non_blocking=self._driver.is_cuda)
        return array

    def copy(self, tensor: torch.Tensor | Array) -> torch.Tensor | Array:
        if isinstance(tensor, np.ndarray):
            return tensor.copy(order="C")
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def dtype_of(self, tensor: torch.Tensor | Array) -> np.dtype[Any]:
        if isinstance(tensor, np.ndarray):
            return tensor.dtype
        if tensor.dtype not in FROM_TORCH:
            raise Cause.BAD_DTYPE.error(f"the result holds {tensor.dtype}, which cannot cross the wire")
        return FROM_TORCH[tensor.dtype]

    def record(self) -> Event:
        if not self.asynchronous:  # torch's events for the CPU cannot be timed
            return HostEvent()
        event = self._driver.api.Event(enable_timing=True)
        event.record()
        return cast(Event, event)

    def to_client_error(self, failure: Exception) -> Exception:
        explained = device_fault(failure) or failure
        try:
            # A poisoned device fails every later call too, however its first error was worded.
            self.record().synchronize()
        except RuntimeError as again:
            return FatalDeviceError(str(again))
        return explained

    def _gather(self, parts: Sequence[Array], shape: Shape) -> torch.Tensor:
        """Copies each part to the device from where it lies."""
        tensor = self._empty(shape, parts[0].dtype)
        for piece, part in zip(bytes_of(tensor).split_with_sizes([part.nbytes for part in parts]), parts, strict=True):
            piece.copy_(_as_bytes(part), non_blocking=self._driver.is_cuda)
        return tensor

    def _gather_on_cuda(self, parts: Sequence[Array], shape: Shape) -> torch.Tensor:
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copy_stream):
            tensor = self._gather(parts, shape)
        computing.wait_stream(self._copy_stream)
        tensor.record_stream(computing)
        return tensor

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.empty(shape, dtype=TO_TORCH[dtype], device=self._driver.device)

    def _host_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._driver.is_cuda)


def _as_bytes(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))
