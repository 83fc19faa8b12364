"""Named tensors, their sizes, and the meta tensors that stand for them in checks."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape

Tensors: TypeAlias = dict[str, Array]
# In a worker: numpy arrays, or the torch backend's tensors.
DeviceTensors: TypeAlias = dict[str, Any]
# Gives memory from which a result can be sent without a copy. It may hold an earlier result, so all of it is written.
Allocate: TypeAlias = Callable[[Shape, np.dtype[Any]], Array]


def size_of(tensors: DeviceTensors) -> int:
    size = 0
    for tensor in tensors.values():
        size += tensor.nbytes
        if isinstance(tensor, np.ndarray) and tensor.dtype.hasobject:
            size += sum(map(len, tensor.flat))
    return size


def row_shapes_of(tensors: Tensors, by_rows: bool = True) -> Hashable:
    """The names and shapes, without the number of rows if they go `by_rows`."""
    return tuple([(name, array.shape[by_rows:]) for name, array in tensors.items()])


def result_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the result is {size} bytes, over the limit of {limit} (max_response)")


def meta_tensor(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    """Stands for a tensor in checks of its shape and type, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)
