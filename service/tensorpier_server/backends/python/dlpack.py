"""DLPack, through numpy, or through the model's own torch or CuPy for GPU memory and for types that numpy lacks."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier_server.backends.python.tensors import dtype_named

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array

CPU_DEVICE = (1, 0)


class _Capsule:
    """Gives a bare capsule the interface that numpy asks for."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE


def to_array(source: Any) -> Array:
    """A tensor on a GPU is copied to the host."""
    if isinstance(source, np.ndarray):
        return source
    try:
        wrapped: Any = source if hasattr(source, "__dlpack__") else _Capsule(source)
        return np.from_dlpack(wrapped)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        if "torch" not in sys.modules and "cupy" in sys.modules:
            copy: Array = sys.modules["cupy"].from_dlpack(source).get()
            return copy
        if (torch := sys.modules.get("torch")) is None:
            raise
    tensor = (source if isinstance(source, torch.Tensor) else torch.utils.dlpack.from_dlpack(source)).detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(dtype_named("bfloat16"))
    return np.asarray(tensor.numpy())


def to_capsule(array: Array) -> Any:
    if array.dtype.name != "bfloat16" and hasattr(array, "__dlpack__"):
        return (array if array.flags.writeable else array.copy()).__dlpack__()
    torch = importlib.import_module("torch")
    is_bfloat16 = array.dtype.name == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    return torch.utils.dlpack.to_dlpack(tensor)
