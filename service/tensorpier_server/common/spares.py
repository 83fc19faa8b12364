"""Mappings that wait to be used again, because fresh pages cost several times more than filling them does."""

import math
import mmap
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np

from tensorpier.protocol.tensors import Array, Shape

M = TypeVar("M", bound=mmap.mmap)

_MOST_BYTES = 128 * 1024 * 1024
_SMALLEST_RECYCLED_BYTES = 256 * 1024
_SIZES_PER_DOUBLING = 8


class Spares(Generic[M]):
    """It takes no lock, since a finalizer can run in the middle of any call. Whoever removes a spare owns it."""

    def __init__(self, discard: Callable[[M], object]) -> None:
        self._discard = discard
        self._most_bytes = _MOST_BYTES
        self._waiting: deque[tuple[float, M]] = deque()

    def take(self, size: int) -> M | None:
        for spare in reversed(self._waiting.copy()):
            if len(spare[1]) == size and self._remove(spare):
                return spare[1]
        return None

    def array_on(self, mapping: M, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """The mapping becomes a spare once neither this array nor any view of it is left."""
        array: Array = np.ndarray(shape, dtype, mapping)
        weakref.finalize(array, self._keep, mapping).atexit = False
        return array

    def trim(self, seconds: float) -> None:
        """Discards those that have waited for this long, and the oldest of too many."""
        kept_bytes, too_early = 0, time.monotonic() - seconds
        for spare in reversed(self._waiting.copy()):
            since, mapping = spare
            if since > too_early and kept_bytes + len(mapping) <= self._most_bytes:
                kept_bytes += len(mapping)
            elif self._remove(spare):
                self._discard(mapping)

    def close(self) -> None:
        self._most_bytes = 0
        self.trim(0)

    def _keep(self, mapping: M) -> None:
        self._waiting.append((time.monotonic(), mapping))
        self.trim(math.inf)

    def _remove(self, spare: tuple[float, M]) -> bool:
        try:
            self._waiting.remove(spare)
        except (ValueError, IndexError, RuntimeError):  # another thread was quicker, or changed the queue meanwhile
            return False
        return True


class RecyclingAllocator:
    """For results that stay in this process."""

    def __init__(self) -> None:
        self.spares = Spares[mmap.mmap](lambda _: None)

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        needed = math.prod(shape) * dtype.itemsize
        if needed < _SMALLEST_RECYCLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        size = needed + -needed % ((1 << needed.bit_length() - 1) // _SIZES_PER_DOUBLING)
        if (mapping := self.spares.take(size)) is None:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        return self.spares.array_on(mapping, shape, dtype)
