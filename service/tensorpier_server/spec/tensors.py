"""Named tensors, their sizes, and the meta tensors that stand for them in checks."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape

Tensors: TypeAlias = dict[str, Array]
# In a worker: numpy arrays, or the torch backend's tensors.
DeviceTensors: TypeAlias = dict[str, Any]
# Gives memory from which a result can be sent without a copy. It may hold an earlier result, so all of it is written.
Allocate: TypeAlias = Callable[[Shape, np.dtype[Any]], Array]


class Strings(np.ndarray[Any, Any]):
    """A tensor of strings that knows where each would begin if they were laid end to end, and so its size.

    Its values must not change. A range of its rows knows the same; any other array that is made from it does not.
    """

    offsets: Array | None = None  # one for each string in row-major order, and one for the end
    encoded: Array | None = None  # the bytes from the first offset to the last, if they have been laid out

    @staticmethod
    def of(array: Array, offsets: Array, encoded: Array | None = None) -> "Strings":
        strings = np.asarray(array).view(Strings)
        strings.offsets, strings.encoded = offsets, encoded
        return strings

    def __getitem__(self, key: Any) -> Any:
        part = np.asarray(self)[key]
        if self.offsets is None or not isinstance(key, slice) or key.step is not None:
            return part
        start = key.indices(len(self))[0] * math.prod(self.shape[1:])
        offsets, base = self.offsets[start : start + part.size + 1], self.offsets[0]
        encoded = None if self.encoded is None else self.encoded[offsets[0] - base : offsets[-1] - base]
        return Strings.of(part, offsets, encoded)


def string_array(values: Sequence[bytes]) -> Array:
    return np.fromiter(values, np.object_, len(values))


def size_of(tensors: DeviceTensors) -> int:
    size = 0
    for tensor in tensors.values():
        size += tensor.nbytes
        if isinstance(tensor, np.ndarray) and tensor.dtype.hasobject:
            offsets = tensor.offsets if isinstance(tensor, Strings) else None
            size += sum(map(len, tensor.flat)) if offsets is None else int(offsets[-1] - offsets[0])
    return size


def row_shapes_of(tensors: Tensors, by_rows: bool = True) -> Hashable:
    """The names and shapes, without the number of rows if they go `by_rows`."""
    return tuple([(name, array.shape[by_rows:]) for name, array in tensors.items()])


def result_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the result is {size} bytes, over the limit of {limit} (max_response)")


def meta_tensor(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    """Stands for a tensor in checks of its shape and type, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)
