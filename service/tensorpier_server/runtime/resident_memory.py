"""Where large resident tensors lie: one anonymous file that outlasts every worker, and that workers read in place."""

import mmap
import os
import threading
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.memory.spares import Spares

# Each region costs a descriptor. A smaller tensor stays on the heap, and is copied to the worker for each run.
_SMALLEST_REGION_BYTES = 1024 * 1024
_REGIONS_KEPT_MAPPED = 256
_SPARE_SECONDS = 1.0

# A region's offset and size in the file, and a tensor's offset in the region.
Place: TypeAlias = tuple[int, int, int]


class _Region(mmap.mmap):
    offset: int
    address: int


class ResidentFile:
    """Once no array refers to a region, it waits briefly for another tensor of its size, and is then freed."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("tensorpier-resident")
        self._end = 0
        self._lock = threading.Lock()
        self._spares = Spares[_Region](lambda region: region.madvise(mmap.MADV_REMOVE))

    def copy_in(self, array: Array) -> Array:
        """A copy that shares no memory with the request that brought it. Any thread may call this."""
        if array.dtype.hasobject or array.nbytes < _SMALLEST_REGION_BYTES:
            return array.copy()
        size = array.nbytes + -array.nbytes % mmap.PAGESIZE
        region = self._spares.take(size) or self._new_region(size)
        copy = self._spares.array_on(region, array.shape, array.dtype)
        region.address = copy.ctypes.data
        np.copyto(copy, array)
        return copy

    def trim(self) -> None:
        self._spares.trim(_SPARE_SECONDS)

    def _new_region(self, size: int) -> _Region:
        with self._lock:
            offset, self._end = self._end, self._end + size
            os.ftruncate(self.descriptor, self._end)
        region = _Region(self.descriptor, size, offset=offset)
        region.offset = offset
        return region


def place_of(array: Array) -> Place | None:
    """Where an array lies, if it is a resident tensor or a run of its rows."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    region: object = owner.base
    if not isinstance(region, _Region) or not array.flags.c_contiguous:
        return None
    return region.offset, len(region), array.ctypes.data - region.address


class ResidentReader:
    def __init__(self, descriptor: int) -> None:
        @lru_cache(_REGIONS_KEPT_MAPPED)
        def region(offset: int, size: int) -> mmap.mmap:
            return mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=offset)

        self.region = region
