"""Shared memory for tensors: one process allocates in an anonymous file (memfd), and another maps it.

The engine has one arena for requests and resident tensors, which outlasts every worker. A front end in another process
allocates in a share of that one's file. Each worker has an arena for its results, kept ones included. A file has no
name to guess, and goes when its last user does.
"""

import ctypes
import itertools
import math
import mmap
import os
import resource
import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.common.memory_files import create_memory_file

# Below this, a tensor is cheaper inside a message than in shared memory.
SHARED_BYTES = 16 * 1024
# A copy of less than this takes the event loop less time than handing it to a thread would.
COPIED_ON_LOOP_BYTES = 1024 * 1024
# A file grows by segments, each of which is mapped whole. Workers on a GPU pin the first.
SEGMENT_BYTES = 256 * 1024 * 1024
# Fresh pages cost several times more than filling them does, so a smaller block keeps its own until the next `trim`.
_FREED_AT_ONCE_BYTES = 128 * 1024 * 1024
# The file is sparse, so it is divided into ranges that are larger than any memory, unless `ulimit -f` forbids it.
_LARGEST_FILE_BYTES, _LARGEST_RANGE_BYTES = 1 << 50, 1 << 40
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class Place(Struct, array_like=True, frozen=True, gc=False):
    """Where a tensor lies in an arena's file."""

    segment: int  # its offset in the file
    segment_size: int
    offset: int  # in the segment


def create_file() -> int:
    return create_memory_file("tensorpier")


def _largest_file() -> int:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return _LARGEST_FILE_BYTES if limit == resource.RLIM_INFINITY else min(limit, _LARGEST_FILE_BYTES)


class Mapping(mmap.mmap):
    """A segment as one process has mapped it, with what another needs to map it too."""

    descriptor: int
    inode: int
    offset: int
    address: int

    @classmethod
    def of(cls, descriptor: int, offset: int, size: int, writable: bool) -> Self:
        mapping = cls(descriptor, size, offset=offset, prot=mmap.PROT_READ | mmap.PROT_WRITE * writable)
        mapping.descriptor, mapping.inode, mapping.offset = os.dup(descriptor), os.fstat(descriptor).st_ino, offset
        mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return mapping

    def opener(self) -> Callable[[int], Self]:
        """What makes a read-only one in another process, from a copy of the descriptor."""
        return partial(self.of, offset=self.offset, size=len(self), writable=False)

    def array_at(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array: Array = np.ndarray(shape, dtype, self, offset)
        array.setflags(write=False)
        return array


def mapping_of(array: Array) -> Mapping | None:
    """The mapping of which the array is a contiguous view, if any."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Mapping) and array.flags.c_contiguous else None


def discard_once_freed(array: Array) -> None:
    """For an array in a dead process's arena, whose pages would otherwise stay as long as any other in that file."""
    if (mapping := mapping_of(array)) is not None:
        offset, size = mapping.offset + array.ctypes.data - mapping.address, array.nbytes
        weakref.finalize(array, lambda: _punch_hole(mapping.descriptor, offset, size)).atexit = False


def _punch_hole(descriptor: int, offset: int, size: int) -> None:
    ctypes.CDLL(None).fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


class Share(NamedTuple):
    """The parts of an arena's file in which another process may allocate: a block first, and then a range."""

    block: Place
    block_bytes: int
    block_is_pinned: bool
    range_start: int
    range_bytes: int


class _Segment:
    """One mapping, and a first-fit allocator on it. The lowest addresses go first, as they are the warmest."""

    def __init__(self, mapping: Mapping, pinned: bool, free: tuple[int, int]) -> None:
        self.mapping = mapping
        self.offset, self.size, self.address = mapping.offset, len(mapping), mapping.address
        # The device would go on reading the old pages of a pinned range, so those are never given back.
        self._pinned = pinned
        self._free = [free]  # starts and ends, in order
        self._released: deque[tuple[int, int]] = deque()
        self._used = (self.size, 0)  # the range that was allocated from since the last trim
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


class SharedMemory(Protocol):
    """Where a sender's large tensors lie: an `Arena`, or what stands for several."""

    def place_of(self, array: Array) -> Place | None: ...

    def needs_copy(self, array: Array) -> bool: ...

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array: ...

    def copy(self, array: Array) -> Array: ...


class Arena:
    """The allocating side. A block is free again once no array or view refers to it. Any thread may use it."""

    def __init__(self, descriptor: int, pinned: bool = False, share: Share | None = None) -> None:
        """With `pinned`, a worker may pin the first segment. With a `share`, the file is another arena's."""
        self.descriptor = descriptor
        self._inode = os.fstat(descriptor).st_ino
        self._end = 0 if share is None else share.range_start  # of its segments, in the file
        self._file_limit = _largest_file()
        self._limit = self._file_limit if share is None else share.range_start + share.range_bytes  # of its segments
        self._ranges_lent: set[int] = set()
        self._pinned = pinned
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()
        self._unclaimed: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()  # by address
        if share is not None:
            block = share.block
            mapping = Mapping.of(descriptor, block.segment, block.segment_size, writable=True)
            free = block.offset, block.offset + share.block_bytes
            self._segments.append(_Segment(mapping, share.block_is_pinned, free))
        elif pinned:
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

    def lend(self, sharers: int) -> tuple[Share, "ArenaReader"]:
        """A share for one of so many processes, and a reader of what that puts there. It lasts as long as the reader.

        The blocks divide the segment that a GPU's worker pins, and the ranges the second half of the file. Both leave
        a part over, as a dead process's share may still be read when its successor needs one.
        """
        block_bytes = SEGMENT_BYTES // (sharers + 1) // mmap.PAGESIZE * mmap.PAGESIZE
        half = max(1, self._file_limit // 2 // SEGMENT_BYTES)  # in segments
        range_bytes = min(max(1, half // (sharers + 1)) * SEGMENT_BYTES, _LARGEST_RANGE_BYTES)
        self._limit = max(half * SEGMENT_BYTES, self._end)
        block, reader = self.stage(block_bytes), ArenaReader(os.dup(self.descriptor))
        place = self.place_of(block)
        assert place is not None
        start = next(start for start in itertools.count(self._limit, range_bytes) if start not in self._ranges_lent)
        self._ranges_lent.add(start)
        share = Share(place, block_bytes, self._pinned and not place.segment, start, range_bytes)
        weakref.finalize(reader, self._take_back, share, block).atexit = False
        return share, reader

    def segment_to_pin(self) -> mmap.mmap:
        return self._segments[0].mapping

    def place_of(self, array: Array) -> Place | None:
        """None unless the array is one contiguous run of this arena's bytes, or of a share's."""
        if array.flags.c_contiguous:
            address = array.ctypes.data
            for segment in self._segments:
                if 0 <= (offset := address - segment.address) < segment.size:
                    return Place(segment.offset, segment.size, offset)
            if (mapping := mapping_of(array)) is not None and mapping.inode == self._inode:
                return Place(mapping.offset, len(mapping), address - mapping.address)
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
        offset = self._end
        size = max(SEGMENT_BYTES, 1 << (needed - 1).bit_length()) if offset else SEGMENT_BYTES
        if offset + size > min(self._limit, self._file_limit):
            raise MemoryError("shared memory is at the limit on a file's size (ulimit -f)")
        # Unlike a truncation, a write cannot shorten a file that another process has just made longer.
        os.pwrite(self.descriptor, b"\0", offset + size - 1)
        _punch_hole(self.descriptor, offset, size)
        mapping = Mapping.of(self.descriptor, offset, size, writable=True)
        self._segments.append(_Segment(mapping, self._pinned and not offset, (0, size)))
        self._end += size

    def _take_back(self, share: Share, _block: Array) -> None:
        if not share.block_is_pinned:
            _punch_hole(self.descriptor, share.block.segment + share.block.offset, share.block_bytes)
        _punch_hole(self.descriptor, share.range_start, share.range_bytes)
        self._ranges_lent.remove(share.range_start)


class ArenaReader:
    """The other process's side of an arena. It owns its descriptor, and its arrays are read-only."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # By offset and size, as a range that is lent again may be divided differently.
        self._segments: dict[tuple[int, int], Mapping] = {}
        weakref.finalize(self, os.close, descriptor)

    def segment_to_pin(self) -> mmap.mmap:
        """Maps the first segment as writable, without which CUDA will not pin it."""
        mapping = self._segments[0, SEGMENT_BYTES] = Mapping.of(self._descriptor, 0, SEGMENT_BYTES, writable=True)
        return mapping

    def array_at(self, place: Place, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if (mapping := self._segments.get(segment := (place.segment, place.segment_size))) is None:
            mapping = self._segments.setdefault(segment, Mapping.of(self._descriptor, *segment, writable=False))
        return mapping.array_at(place.offset, shape, dtype)
