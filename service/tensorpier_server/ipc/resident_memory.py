"""Where large resident tensors lie: one anonymous file that outlasts every worker, and that workers read in place."""

import mmap
import os
import threading
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.common.spares import Spares

# Each region costs a descriptor. A smaller tensor stays on the heap, and is copied to the worker for each run.
_SMALLEST_REGION_BYTES = 1024 * 1024
_REGIONS_KEPT_MAPPED = 256
_SPARE_SECONDS = 1.0
_SIZES_PER_DOUBLING = 8

# A region's offset and size in the file, and a tensor's offset in the region.
Place: TypeAlias = tuple[int, int, int]


class _Region(mmap.mmap):
    offset: int
    address: int
    unowned = False  # it was staged for a put, which may keep it as it is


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
        if (region := _region_of(array)) is not None and region.unowned:
            region.unowned = False
            return array
        copy = self._array(array.nbytes, array.shape, array.dtype, unowned=False)
        np.copyto(copy, array)
        return copy

    def stage(self, size: int, to_keep: bool) -> Array:
        """Room for the bytes of an input that is arriving. It may hold an earlier tensor, so all of it is written."""
        if size < _SMALLEST_REGION_BYTES:
            return np.empty(size, np.uint8)
        # Rounded up, so that inputs of about one size can use each other's pages.
        step = 1 if to_keep else (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING
        return self._array(size + -size % step, (size,), np.dtype(np.uint8), unowned=to_keep)

    def trim(self) -> None:
        self._spares.trim(_SPARE_SECONDS)

    def _array(self, size: int, shape: Shape, dtype: np.dtype[Any], unowned: bool) -> Array:
        size += -size % mmap.PAGESIZE
        region = self._spares.take(size) or self._new_region(size)
        array = self._spares.array_on(region, shape, dtype)
        region.address, region.unowned = array.ctypes.data, unowned
        return array

    def _new_region(self, size: int) -> _Region:
        with self._lock:
            offset, self._end = self._end, self._end + size
            os.ftruncate(self.descriptor, self._end)
        region = _Region(self.descriptor, size, offset=offset)
        region.offset = offset
        return region


def place_of(array: Array) -> Place | None:
    """Where an array lies, if it is a resident or staged tensor, or a run of its rows."""
    if (region := _region_of(array)) is None or not array.flags.c_contiguous:
        return None
    return region.offset, len(region), array.ctypes.data - region.address


def _region_of(array: Array) -> _Region | None:
    owner = array.base if isinstance(array.base, np.ndarray) else array
    region: object = owner.base
    return region if isinstance(region, _Region) else None


class ResidentReader:
    def __init__(self, descriptor: int) -> None:
        @lru_cache(_REGIONS_KEPT_MAPPED)
        def region(offset: int, size: int) -> mmap.mmap:
            return mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=offset)

        self.region = region
