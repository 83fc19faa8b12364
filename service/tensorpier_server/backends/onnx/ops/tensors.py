"""Tensors that may be numpy's or torch's. A worker without torch never meets the latter."""

from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.spec.device import Device


def dtype_of(tensor: Any) -> np.dtype[Any]:
    if isinstance(tensor, np.ndarray):
        return np.dtype(tensor.dtype)
    from tensorpier_server.devices.torch_types import FROM_TORCH

    return FROM_TORCH[tensor.dtype]


def on_host(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    from tensorpier_server.backends.device_runs import to_numpy

    return to_numpy(tensor.cpu())


def on_device(tensor: Any, device: Device) -> Any:
    if not isinstance(tensor, np.ndarray):
        return tensor
    from tensorpier_server.backends.device_runs import to_torch

    return to_torch(tensor).to(str(device.torch_device))
