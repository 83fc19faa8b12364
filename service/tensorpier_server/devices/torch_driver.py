"""The one backend for every device that torch or one of its plug-ins drives."""

import contextlib
import importlib
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.devices.torch_staging import Staging
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH
from tensorpier_server.spec.device import Device, FatalDeviceError
from tensorpier_server.spec.tensors import Allocate

_HIGH_PRIORITY = -1


class _CpuEvent:
    """torch's own cannot be timed. The CPU's work is done by the time that it is recorded."""

    _milliseconds = 0.0

    def record(self) -> None:
        self._milliseconds = time.perf_counter() * 1000

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_CpuEvent") -> float:
        return later._milliseconds - self._milliseconds


class TorchDriver:
    def __init__(self, device: Device) -> None:
        if device.plugin is not None:
            importlib.import_module(device.plugin)
        self.device = torch.device(str(device.torch_device))
        self.is_accelerator = self.device.type != "cpu"
        # torch.cuda, torch.npu, torch.cpu and so on, which all have the same calls.
        self.api: Any = torch.get_device_module(self.device.type)
        self.api.set_device(self.device)
        torch.set_num_threads(device.threads)
        # FP32 means FP32: by default cuDNN rounds the inputs of convolutions to TF32.
        torch.backends.cudnn.allow_tf32 = False
        # So do products under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which NVIDIA's images set.
        torch.set_float32_matmul_precision("highest")
        # Device ops sum in FP32. By default cuBLAS may add the parts of a split sum in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def stream(self, urgent: bool = False) -> "TorchStream":
        return TorchStream(self, self.api.Stream(priority=_HIGH_PRIORITY if urgent else 0))

    def event(self) -> Any:
        return self.api.Event(enable_timing=True) if self.is_accelerator else _CpuEvent()

    def trim(self) -> None:
        if self.is_accelerator:
            self.api.set_device(self.device)
            self.api.empty_cache()


class TorchStream:
    def __init__(self, driver: TorchDriver, stream: Any) -> None:
        self._driver = driver
        self._stream = stream
        self._began, self._ended = driver.event(), driver.event()

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self._driver.is_accelerator, self._driver.event)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        api = self._driver.api
        api.set_device(self._driver.device)  # each thread has its own
        with api.stream(self._stream):
            yield

    def for_another_thread(self) -> "TorchStream":
        return TorchStream(self._driver, self._stream)

    def upload(self, array: Array) -> torch.Tensor | Array:
        if array.dtype not in TO_TORCH:
            return array
        tensor = torch.empty(array.shape, dtype=TO_TORCH[array.dtype], device=self._driver.device)
        if array.size:
            self._staging.send(array, tensor)
        return tensor

    def download(self, tensor: torch.Tensor | Array, allocate: Allocate) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        array = allocate(tuple(tensor.shape), self.dtype_of(tensor))
        if array.size:
            self._staging.fetch(tensor.detach().resolve_conj().resolve_neg().contiguous(), array)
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

    def start_timing(self) -> None:
        self._began.record()

    def finish(self) -> float:
        self._ended.record()
        self._ended.synchronize()
        milliseconds: float = self._began.elapsed_time(self._ended)
        return milliseconds / 1000

    def to_client_error(self, failure: Exception) -> Exception:
        explained = device_fault(failure) or failure
        try:
            # A poisoned device fails every later call too, however its first error was worded.
            self.finish()
        except RuntimeError as again:
            return FatalDeviceError(str(again))
        return explained
