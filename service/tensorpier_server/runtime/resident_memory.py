"""Where large resident tensors lie: one anonymous file that outlasts every worker, and that workers read in place."""

import mmap
import os
import threading
import time
import weakref
from collections import deque
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array

# Each region costs a descriptor. A smaller tensor stays on the heap, and is copied to the worker for each run.
_SMALLEST_REGION_BYTES = 1024 * 1024
_REGIONS_KEPT_MAPPED = 256
_UNUSED_BYTES_KEPT = 128 * 1024 * 1024
_UNUSED_SECONDS_KEPT = 1.0

# A region's offset and size in the file, and a tensor's offset in the region.
Place: TypeAlias = tuple[int, int, int]


class _Region(mmap.mmap):
    offset: int
    address: int
    unused_since: float


class ResidentFile:
    """Once no array refers to a region, its pages go back to the system.

    A few regions first wait for another tensor of their size, as a result's do in a loop: fresh pages cost several
    times more than the copy into them.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("tensorpier-resident")
        self._end = 0
        self._lock = threading.Lock()
        self._unused: deque[_Region] = deque()  # appended to by finalizers, which may run while the lock is held

    def copy_in(self, array: Array) -> Array:
        """A copy that shares no memory with the request that brought it. Any thread may call this."""
        if array.dtype.hasobject or array.nbytes < _SMALLEST_REGION_BYTES:
            return array.copy()
        region = self._take(array.nbytes + -array.nbytes % mmap.PAGESIZE)
        copy: Array = np.ndarray(array.shape, array.dtype, region)
        region.address = copy.ctypes.data
        weakref.finalize(copy, self._give_back, region).atexit = False
        np.copyto(copy, array)
        return copy

    def trim(self) -> None:
        """Frees the regions that have waited for a while."""
        with self._lock:
            while self._unused and self._unused[0].unused_since < time.monotonic() - _UNUSED_SECONDS_KEPT:
                self._unused.popleft().madvise(mmap.MADV_REMOVE)

    def _take(self, size: int) -> _Region:
        with self._lock:
            for region in reversed(self._unused.copy()):
                if len(region) == size:
                    self._unused.remove(region)
                    return region
            offset, self._end = self._end, self._end + size
            os.ftruncate(self.descriptor, self._end)
        region = _Region(self.descriptor, size, offset=offset)
        region.offset = offset
        return region

    def _give_back(self, region: _Region) -> None:
        if len(region) + sum(map(len, self._unused.copy())) > _UNUSED_BYTES_KEPT:
            region.madvise(mmap.MADV_REMOVE)
        else:
            region.unused_since = time.monotonic()
            self._unused.append(region)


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
