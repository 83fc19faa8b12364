"""Turns what callers pass, array-like or DLPack, into arrays that can cross the wire."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array

_PYTHON_TYPES = (list, tuple, range, int, float, str, bytes)
_PLAIN_NUMBERS = "?bhilBHILefd"
_TORCH_TYPES_NOT_IN_NUMPY: dict[str, Any] = {
    "torch.bfloat16": ml_dtypes.bfloat16,
    "torch.float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "torch.float8_e5m2": ml_dtypes.float8_e5m2,
    "torch.complex32": ElementType.COMPLEX32.dtype,
}


def is_untyped(value: object) -> bool:
    """Whether this is made of Python's own values, which have no element type."""
    return isinstance(value, _PYTHON_TYPES) and not isinstance(value, np.generic)


def to_array(label: str, value: Any, wanted: ElementType | None = None) -> Array:
    """An array keeps its type. Python values take the `wanted` one or, failing that, FP32 for floats."""
    if type(value) is np.ndarray and value.dtype.isbuiltin and value.dtype.char in _PLAIN_NUMBERS:
        return value
    try:
        array = _from_python(label, value, wanted) if is_untyped(value) else _from_array_like(value)
    except (ValueError, TypeError, OverflowError, BufferError) as failure:
        raise Cause.BAD_REQUEST.error(f"{label} is not a tensor: {failure}") from failure
    element = ElementType.of(array.dtype)
    if not element.dtype.hasobject:
        return array.astype(element.dtype, copy=False)  # only swaps the byte order
    strings = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    if not all(isinstance(string, bytes) for string in strings):
        raise Cause.BAD_DTYPE.error(f"{label} is neither an array of numbers nor one of strings")
    return np.fromiter(strings, np.object_, len(strings)).reshape(array.shape)


def _from_array_like(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        dtype = _TORCH_TYPES_NOT_IN_NUMPY.get(str(value.dtype))
        if dtype is None:
            return np.asarray(value.numpy(force=True))
        bits = value.detach().contiguous().reshape(-1).view(torch.uint8)
        return np.frombuffer(bits.numpy(force=True), np.dtype(dtype)).reshape(tuple(value.shape))
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _from_python(label: str, value: Any, wanted: ElementType | None) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return np.array(value, np.object_)  # numpy's own strings drop trailing NULs
    if array.dtype.hasobject and None in array:
        raise ValueError("it holds None")
    if wanted is None:
        # An empty list says nothing of its type, and integers serve as indices and as numbers.
        inexact = ElementType.FP32 if array.size else ElementType.INT64
        wanted = inexact if array.dtype == np.float64 else ElementType.of(array.dtype)
    with np.errstate(all="ignore"):
        converted = np.array(value, wanted.dtype)
        if wanted.dtype.kind in "iub":
            changed = converted != array
        elif wanted is not ElementType.BYTES and array.dtype.kind in "iuf":
            changed = np.isfinite(converted) != np.isfinite(array)
        else:
            return converted
    if changed.any():
        raise Cause.BAD_DTYPE.error(f"{label} must be {wanted.name}, which cannot hold {array[changed].flat[0]}")
    return converted
