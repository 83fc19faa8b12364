"""Runs on torch tensors, as backends hand them to CUDA graphs and to the self-check."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch

from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.self_check import HostRun
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH, bytes_of
from tensorpier_server.spec.tensors import Tensors

# It queues a whole run of a model on the current stream, and returns every output by name.
DeviceRun: TypeAlias = Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]

# The name of an extra output that a run may have: flags, each set if some index was out of range. It has no rows.
INDEX_FLAGS = "<index flags>"

# Runners copy whatever a model writes to.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def to_torch(array: Array) -> torch.Tensor:
    """It shares the array's memory where it can."""
    dtype = TO_TORCH[array.dtype]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    flat = np.require(array, requirements=["C", "ALIGNED"]).reshape(-1)
    return torch.from_numpy(flat.view(np.uint8)).view(dtype).reshape(array.shape)


def to_numpy(tensor: torch.Tensor) -> Array:
    """For a tensor on the host."""
    dtype = FROM_TORCH[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return bytes_of(tensor.resolve_conj().resolve_neg().contiguous()).numpy().view(dtype).reshape(tensor.shape)


def require_in_range(outputs: Mapping[str, torch.Tensor]) -> None:
    """Waits for the device, so it is for probes only."""
    if INDEX_FLAGS in outputs and outputs[INDEX_FLAGS].any():
        raise IndexError("an index is out of range on the probe inputs")


def from_host(run: DeviceRun, device: torch.device) -> HostRun:
    """The same run from and to numpy arrays, for the self-check."""

    def on_probe(inputs: Tensors) -> Tensors:
        outputs = run({name: to_torch(array).to(device) for name, array in inputs.items()})
        require_in_range(outputs)
        return {name: to_numpy(tensor.cpu()) for name, tensor in outputs.items() if name != INDEX_FLAGS}

    return on_probe


@contextlib.contextmanager
def on_background_stream(device: torch.device) -> Iterator[None]:
    """For jobs on the background thread, whose work must stay off the lanes' streams."""
    api: Any = torch.get_device_module(device.type)
    api.set_device(device)
    with api.stream(background_stream(device)), torch.inference_mode():
        yield


@cache
def background_stream(device: torch.device) -> Any:
    """Made once and early: torch hands out 32 streams in rotation, so a late one could be a lane's."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.get_device_module(device.type).Stream()  # type: ignore[no-untyped-call]
