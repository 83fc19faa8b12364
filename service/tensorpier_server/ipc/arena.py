"""Shared memory for tensors: one process allocates in an anonymous file (memfd), and another maps it.

The server has one arena for requests and resident tensors, which outlasts every worker. Each worker has one for its
results. A file has no name to guess, and goes when its last user does.
"""

import itertools
import math
import mmap
import os
import threading
import weakref
from bisect import bisect_left
from collections import deque
from typing import Any

import numpy as np
from msgspec import Struct

from tensorpier.protocol.tensors import Array, Shape

# Below this, a tensor is cheaper inside a message than in shared memory.
SHARED_BYTES = 16 * 1024
# A copy of less than this takes the event loop less time than handing it to a thread would.
COPIED_ON_LOOP_BYTES = 256 * 1024
# A file grows by segments, each of which is mapped whole. Workers on a GPU pin the first.
SEGMENT_BYTES = 256 * 1024 * 1024
# Fresh pages cost several times more than filling them does, so a smaller block keeps its own until the next `trim`.
_FREED_AT_ONCE_BYTES = 128 * 1024 * 1024


class Place(Struct, array_like=True, frozen=True, gc=False):
    """Where a tensor lies in an arena's file."""

    segment: int  # its offset in the file
    segment_size: int
    offset: int  # in the segment


def create_file() -> int:
    return os.memfd_create("tensorpier")


class _Segment:
    """One mapping, and a first-fit allocator on it. The lowest addresses go first, as they are the warmest."""

    def __init__(self, descriptor: int, offset: int, size: int, pinned: bool) -> None:
        self.mapping = mmap.mmap(descriptor, size, offset=offset)
        self.offset, self.size = offset, size
        self.address = np.frombuffer(self.mapping, np.uint8).ctypes.data
        # The device would go on reading the old pages of a pinned range, so those are never given back.
        self._pinned = pinned
        self._free = [(0, size)]  # starts and ends, in order
        self._released: deque[tuple[int, int]] = deque()
        self._used = (size, 0)  # the range that was allocated from since the last trim
        self._dirty = False

    def take(self, size: int) -> int | None:
        self._collect()
        for position, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[position : position + 1] = [(start + size, end)] if start + size < end else []
                self._used = min(self._used[0], start), max(self._used[1], start + size)
                return start
        return None

    def release(self, start: int, end: int) -> None:
        """It takes no lock, since a finalizer can run in the middle of any call."""
        if end - start >= _FREED_AT_ONCE_BYTES:
            self._discard(start, end)
        self._released.append((start, end))

    def trim(self) -> None:
        self._collect()
        (low, high), self._used = self._used, (self.size, 0)
        for start, end in self._free if self._dirty else ():
            self._discard(start, min(end, low))
            self._discard(max(start, low, high), end)
        self._dirty = low < high

    def _discard(self, start: int, end: int) -> None:
        if start < end and not self._pinned:
            self.mapping.madvise(mmap.MADV_REMOVE, start, end - start)

    def _collect(self) -> None:
        free = self._free
        while self._released:
            start, end = self._released.popleft()
            first = last = bisect_left(free, (start, end))
            if first and free[first - 1][1] == start:
                start = free[first := first - 1][0]
            if last < len(free) and free[last][0] == end:
                end, last = free[last][1], last + 1
            free[first:last] = [(start, end)]
            self._dirty = True


class Arena:
    """The allocating side. A block is free again once no array or view refers to it. Any thread may use it."""

    def __init__(self, descriptor: int, pinned: bool = False) -> None:
        """With `pinned`, a worker may pin the first segment."""
        self.descriptor = descriptor
        self._pinned = pinned
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()
        self._unclaimed: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()  # by address
        if pinned:
            self._grow(SEGMENT_BYTES)

    def empty(self, shape: Shape, dtype: np.dtype[Any], lasting: bool = False) -> Array:
        """An array that crosses without a copy. It may hold an earlier tensor, so all of it must be written.

        A `lasting` one stays out of the first segment, which is for tensors in transit.
        """
        size = math.prod(shape) * dtype.itemsize
        if size < SHARED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        size += -size % mmap.PAGESIZE
        with self._lock:
            for position in itertools.count(lasting):
                while position >= len(self._segments):
                    self._grow(size)
                if (start := (segment := self._segments[position]).take(size)) is not None:
                    break
        assert start is not None
        array: Array = np.ndarray(shape, dtype, segment.mapping, start)
        weakref.finalize(array, segment.release, start, start + size).atexit = False
        return array

    def stage(self, size: int, to_keep: bool = False) -> Array:
        """Room for the bytes of inputs that are arriving. What is staged `to_keep` is not copied again by `keep`."""
        room = self.empty((size,), np.dtype(np.uint8), to_keep)
        if to_keep and size >= SHARED_BYTES:
            self._unclaimed[room.ctypes.data] = room
        return room

    def copy(self, array: Array, lasting: bool = False) -> Array:
        copy = self.empty(array.shape, array.dtype, lasting)
        np.copyto(copy, array)
        return copy

    def keep(self, array: Array) -> Array:
        """The data of a resident tensor, which shares no memory with the request that brought it."""
        staged = self._unclaimed.pop(array.ctypes.data, None)
        is_whole = staged is not None and staged.nbytes == array.nbytes  # a part would keep the rest allocated
        return array if is_whole and array.flags.c_contiguous else self.copy(array, lasting=True)

    def segment_to_pin(self) -> mmap.mmap:
        return self._segments[0].mapping

    def place_of(self, array: Array) -> Place | None:
        """None unless the array is one contiguous run of this arena's bytes."""
        if array.flags.c_contiguous:
            address = array.ctypes.data
            for segment in self._segments:
                if 0 <= (offset := address - segment.address) < segment.size:
                    return Place(segment.offset, segment.size, offset)
        return None

    def needs_copy(self, array: Array) -> bool:
        """Whether sending it would copy it into this arena."""
        return array.nbytes >= SHARED_BYTES and not array.dtype.hasobject and self.place_of(array) is None

    def trim(self) -> None:
        """Gives back the free pages that have not been in use since the last call."""
        with self._lock:
            for segment in self._segments:
                segment.trim()

    def _grow(self, needed: int) -> None:
        offset = sum(segment.size for segment in self._segments)
        size = max(SEGMENT_BYTES, 1 << (needed - 1).bit_length()) if offset else SEGMENT_BYTES
        os.ftruncate(self.descriptor, offset + size)
        self._segments.append(_Segment(self.descriptor, offset, size, self._pinned and not offset))


class ArenaReader:
    """The other process's side of an arena. It owns its descriptor, and its arrays are read-only."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._segments: dict[int, mmap.mmap] = {}
        weakref.finalize(self, os.close, descriptor)

    def segment_to_pin(self) -> mmap.mmap:
        """Maps the first segment as writable, without which CUDA will not pin it."""
        self._segments[0] = mmap.mmap(self._descriptor, SEGMENT_BYTES)
        return self._segments[0]

    def array_at(self, place: Place, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if (mapping := self._segments.get(place.segment)) is None:
            mapping = mmap.mmap(self._descriptor, place.segment_size, prot=mmap.PROT_READ, offset=place.segment)
            mapping = self._segments.setdefault(place.segment, mapping)
        array: Array = np.ndarray(shape, dtype, mapping, place.offset)
        array.setflags(write=False)
        return array
