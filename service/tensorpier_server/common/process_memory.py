"""Measures a process's use of host memory, and returns freed memory to the system."""

import ctypes
import mmap
import os

BUSY_SLACK_BYTES = 512 * 1024 * 1024
# Runs of ever different sizes leave idle regions in an arena, so a busy worker creeps up.
_CREEP_BYTES = 64 * 1024 * 1024
_SETTLING_SAMPLES = 5


class Growth:
    """Tracks a worker's memory since its last trim, to tell when to trim again.

    Growth in the first few samples is the working set of its current load, and is not counted as creep.
    """

    def __init__(self, held: int) -> None:
        self._floor = self._needed = held
        self._samples = 0

    def is_excessive(self, held: int) -> bool:
        self._floor = min(self._floor, held)
        self._samples += 1
        if self._samples <= _SETTLING_SAMPLES:
            self._needed = max(self._needed, held)
        return held > min(self._floor + BUSY_SLACK_BYTES, self._needed + _CREEP_BYTES)


def private_bytes(pid: int) -> int:
    """A process's resident memory, without mapped files and shared memory. 0 if it has ended."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as figures:  # noqa: PTH123, as this is polled
            _, resident, shared, *_ = map(int, figures.read().split())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (resident - shared) * mmap.PAGESIZE


class _Mallinfo2(ctypes.Structure):
    _fields_ = (("_", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("__", ctypes.c_size_t * 2),
                ("allocated", ctypes.c_size_t), ("___", ctypes.c_size_t * 2))  # fmt: skip


_mallinfo2 = getattr(ctypes.PyDLL(None), "mallinfo2", None)
if _mallinfo2 is not None:
    _mallinfo2.restype = _Mallinfo2


def heap_bytes() -> int:
    """What this process has taken with malloc and not freed. Before glibc 2.33, its private resident memory."""
    if _mallinfo2 is None:
        return private_bytes(os.getpid())
    figures = _mallinfo2()
    return int(figures.mapped + figures.allocated)


def return_free_pages() -> None:
    """Returns the heap's free pages to the system, which glibc does not do unless it is asked."""
    ctypes.CDLL(None).malloc_trim(0)
