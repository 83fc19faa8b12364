"""Tensors that cross between the server and the worker.

Each direction of a lane has one anonymous file (memfd), which has no name to guess and goes when its last user does.
The writer cuts it into blocks and reuses them, because fresh pages cost more than the copy itself.
"""

import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ipc.resident_memory import Place, ResidentReader, place_of
from tensorpier_server.spec.tensors import Tensors

# Below this, a tensor is cheaper inside the message than in a block.
INLINE_BYTES = 64 * 1024
_SMALLEST_BLOCK = 256 * 1024
_ALIGNMENT = 64
_IDLE_BYTES_KEPT = 128 * 1024 * 1024

_DTYPES = [element.dtype for element in ElementType]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Block(NamedTuple):
    offset: int
    size: int


class _InBlock(NamedTuple):
    position: int  # among the message's blocks
    offset: int


# Name, dtype code, shape, and the data: its bytes, its strings, its place in a block or its resident place.
_Data: TypeAlias = bytes | list[bytes] | _InBlock | Place
Packed: TypeAlias = tuple[list[tuple[str, int, Shape, _Data]], list[Block]]


def create_file() -> int:
    return os.memfd_create("tensorpier")


class _Mapping:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._maps: dict[Block, mmap.mmap] = {}
        weakref.finalize(self, os.close, descriptor)

    def _map(self, block: Block) -> mmap.mmap:
        if block not in self._maps:
            self._maps[block] = mmap.mmap(self._descriptor, block.size, offset=block.offset)
        return self._maps[block]


class TensorWriter(_Mapping):
    """Packs tensors for the other process. A block stays taken until `release`."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._end = 0
        self._warm: dict[int, list[Block]] = defaultdict(list)
        self._cold: dict[int, list[Block]] = defaultdict(list)
        self._warm_bytes = 0
        self._lent: dict[int, Block] = {}  # by address

    def lend(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An array that `pack` need not copy. If it is not packed, `take_back` frees its block."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_BLOCK or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._take(size)
        array: Array = np.ndarray(shape, dtype, self._map(block))
        self._lent[array.ctypes.data] = block
        return array

    def take_back(self) -> None:
        while self._lent:
            self.release(self._lent.popitem()[1])

    def pack(self, tensors: Mapping[str, Array]) -> Packed:
        entries = []
        blocks: list[Block] = []
        copied: list[tuple[int, Array]] = []
        size = 0
        for name, array in tensors.items():
            data: _Data
            if array.dtype.hasobject:
                data = array.ravel().tolist()
            elif array.nbytes < INLINE_BYTES:
                data = array.tobytes()
            elif self._lent and array.flags.c_contiguous and array.ctypes.data in self._lent:
                data = _InBlock(len(blocks), 0)
                blocks.append(self._lent.pop(array.ctypes.data))
            elif place := place_of(array):
                data = place
            else:
                data = _InBlock(-1, size)
                copied.append((size, array))
                size += array.nbytes + -array.nbytes % _ALIGNMENT
            entries.append((name, _CODES[array.dtype], array.shape, data))
        if copied:
            blocks.append(self._take(size))
            for offset, array in copied:
                np.copyto(np.ndarray(array.shape, array.dtype, self._map(blocks[-1]), offset), array)
        return entries, blocks

    def release(self, block: Block) -> None:
        if self._warm_bytes + block.size <= _IDLE_BYTES_KEPT:
            self._warm_bytes += block.size
            self._warm[block.size].append(block)
        else:
            self._map(block).madvise(mmap.MADV_REMOVE)
            self._cold[block.size].append(block)

    def _take(self, needed: int) -> Block:
        size = max(_SMALLEST_BLOCK, 1 << (needed - 1).bit_length())
        if self._warm[size]:
            self._warm_bytes -= size
            return self._warm[size].pop()
        if self._cold[size]:
            return self._cold[size].pop()
        block = Block(self._end, size)
        self._end += size
        os.ftruncate(self._descriptor, self._end)
        return block


class TensorReader(_Mapping):
    """Opens what the other process packed, without copying what lies in a block."""

    def __init__(self, descriptor: int, residents: ResidentReader | None = None) -> None:
        super().__init__(descriptor)
        self._residents = residents

    def unpack(self, packed: Packed, when_unused: Callable[[Block], object] | None = None) -> Tensors:
        """`when_unused` is called, on any thread, once no array or view refers to a block."""
        entries, blocks = packed
        memories = []
        for block in blocks:
            memories.append(np.frombuffer(self._map(block), np.uint8))
            if when_unused is not None:
                weakref.finalize(memories[-1], when_unused, block).atexit = False
        tensors: Tensors = {}
        for name, code, shape, data in entries:
            if isinstance(data, bytes):
                tensors[name] = np.ndarray(shape, _DTYPES[code], data)
            elif isinstance(data, _InBlock):
                tensors[name] = np.ndarray(shape, _DTYPES[code], memories[data.position], data.offset)
            elif isinstance(data, tuple) and self._residents is not None:
                tensors[name] = np.ndarray(shape, _DTYPES[code], self._residents.region(*data[:2]), data[2])
            else:
                tensors[name] = np.fromiter(data, np.object_, len(data)).reshape(shape)
        return tensors
