"""Tensors to and from the engine: small ones inside the messages, and large ones in shared memory."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier_server.ipc.instance_messages import Load, Packed

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array

_SEGMENT_BYTES = 256 * 1024 * 1024
# Fresh pages cost more than filling them does, so this many free bytes keep theirs.
_WARM_BYTES = 64 * 1024 * 1024
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class StatusError(Exception):
    """A failure whose `Cause` is known."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        if name.startswith(("bfloat", "float8")):
            kind: type = getattr(importlib.import_module("ml_dtypes"), name)
            return np.dtype(kind)
        return np.dtype(name)
    except ImportError:
        raise StatusError("BAD_DTYPE", f"{name} needs the package ml_dtypes in the model's interpreter") from None
    except TypeError:
        raise StatusError("BAD_DTYPE", "Python models take only numpy's types and those of ml_dtypes") from None


def as_bytes(array: Array) -> list[bytes]:
    """As in Triton, an element that is not bytes is sent as its text."""
    return [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in array.ravel().tolist()]


class _OutputFile:
    """The file in which the engine reads large tensors. Its blocks are powers of two, each within one segment."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._end = self._file_size = self._warm_bytes = 0
        self._lent: dict[int, int] = {}  # sizes by offset
        self._warm: defaultdict[int, list[int]] = defaultdict(list)  # offsets by size
        self._cold: defaultdict[int, list[int]] = defaultdict(list)

    def write(self, array: Array) -> tuple[int, int, int]:
        size = 1 << (array.nbytes - 1).bit_length()
        segment_size = max(size, _SEGMENT_BYTES)
        with self._lock:
            offset = self._take(size, segment_size)
            self._lent[offset] = size
        data, done = _bytes_of(np.ascontiguousarray(array)), 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)
        return offset - offset % segment_size, segment_size, offset % segment_size

    def release(self, offsets: Iterable[int]) -> None:
        with self._lock:
            for offset in offsets:
                size = self._lent.pop(offset)
                if self._warm_bytes + size <= _WARM_BYTES:
                    self._warm_bytes += size
                    self._warm[size].append(offset)
                else:
                    ctypes.CDLL(None).fallocate(self._descriptor, _PUNCH_HOLE, *map(ctypes.c_int64, (offset, size)))
                    self._cold[size].append(offset)

    def _take(self, size: int, segment_size: int) -> int:
        if self._warm[size]:
            self._warm_bytes -= size
            return self._warm[size].pop()
        if self._cold[size]:
            return self._cold[size].pop()
        offset = self._end + -self._end % size
        if offset + size > self._file_size:
            os.ftruncate(self._descriptor, offset + segment_size - offset % segment_size)
            self._file_size = os.fstat(self._descriptor).st_size
        self._end = offset + size
        return offset


class Codec:
    """Packs and unpacks tensors. What it unpacks is a copy, which a model may change and keep."""

    def __init__(self, load: Load, inputs: int, outputs: int) -> None:
        self._load = load
        self._inputs = inputs
        self._outputs = _OutputFile(outputs)
        self.release = self._outputs.release
        self._dtypes: dict[int, np.dtype[Any]] = {}
        self._codes: dict[np.dtype[Any], int] = {}

    def unpack(self, tensor: Packed) -> Array:
        if (dtype := self._dtypes.get(tensor.dtype)) is None:
            dtype = self._dtypes[tensor.dtype] = dtype_named(self._load.dtypes[tensor.dtype])
        if tensor.place is not None:
            array, done = np.empty(tensor.shape, dtype), 0
            while done < array.nbytes:
                done += os.preadv(self._inputs, [_bytes_of(array)[done:]], tensor.place[0] + tensor.place[2] + done)
            return array
        if not dtype.hasobject:
            return np.ndarray(tensor.shape, dtype, bytearray(tensor.data))
        strings = tensor.strings or []
        if tensor.laid_out is not None:
            offsets, encoded = map(self.unpack, tensor.laid_out)
            bounds, joined = (offsets - offsets[0]).tolist(), encoded.tobytes()
            strings = [joined[bounds[at] : bounds[at + 1]] for at in range(len(bounds) - 1)]
        array = np.empty(len(strings), object)
        array[:] = strings
        return array.reshape(tensor.shape)

    def pack(self, tensors: Iterable[tuple[str, Array]]) -> list[Packed]:
        """All are checked before any takes shared memory."""
        checked, size = [], 0
        for name, array in tensors:
            strings = as_bytes(array) if array.dtype.kind in "OSUT" else None
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder("="))
            own_size = array.nbytes if strings is None else 8 * len(strings) + sum(map(len, strings))
            code = self._code_of(name, array.dtype if strings is None else np.dtype(object))
            checked.append((str(name), code, array, strings, own_size))
            size += own_size
        if size > (limit := self._load.max_result_bytes):
            raise StatusError("TOO_LARGE", f"the result is {size} bytes, over the limit of {limit} (max_response)")
        return [self._pack(*each) for each in checked]

    def _pack(self, name: str, code: int, array: Array, strings: list[bytes] | None, size: int) -> Packed:
        if size < self._load.shared_bytes:
            return Packed(name, code, array.shape, array.tobytes() if strings is None else b"", None, strings)
        if strings is None:
            return Packed(name, code, array.shape, place=self._outputs.write(array))
        parts = np.cumsum([0, *map(len, strings)], dtype=np.int64), np.frombuffer(b"".join(strings), np.uint8)
        laid_out = [self._pack("", self._code_of(name, part.dtype), part, None, part.nbytes) for part in parts]
        return Packed(name, code, array.shape, laid_out=laid_out)

    def _code_of(self, name: str, dtype: np.dtype[Any]) -> int:
        if (code := self._codes.get(dtype)) is None:
            if dtype.name not in self._load.dtypes or dtype.name.startswith("void"):
                raise StatusError("LIBRARY_FAILED", f"no tensor datatype holds {name!r}, which is numpy's {dtype}")
            code = self._codes[dtype] = self._load.dtypes.index(dtype.name)
        return code


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
