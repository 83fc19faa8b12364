"""Measures a process's use of host memory, and returns freed memory to the system."""

import ctypes
import mmap
import os

BUSY_SLACK_BYTES = 512 * 1024 * 1024
# Runs of ever different sizes leave idle regions in an arena, so a busy worker creeps up.
_CREEP_BYTES = 64 * 1024 * 1024
_SETTLING_SAMPLES = 5
# Working memory is slow to get back, so a runner keeps it until no run has needed it for this long.
_UNNEEDED_SECONDS = 2.0
_COMPARABLE_PART = 1 / 4
# A long run may need little memory, so even a runner with long runs is trimmed this often if the worker has grown.
_LONGEST_KEPT_SECONDS = 30.0
_WORTH_A_TRIM_BYTES = 32 * 1024 * 1024


class Growth:
    """Tracks a worker's memory since its last trim, to tell when to trim again.

    Growth in the first few samples is the working set of its current load, and is not counted as creep.
    """

    def __init__(self, held: int, trimmed_at: int = 0) -> None:
        """It may come back to the level that it was `trimmed_at`, as its load then needs that much."""
        self._floor = self._needed = held
        self._trimmed_at = trimmed_at
        self._samples = 0

    def is_excessive(self, held: int) -> bool:
        self._floor = min(self._floor, held)
        self._samples += 1
        if self._samples <= _SETTLING_SAMPLES:
            self._needed = max(self._needed, held)
        most = max(self._floor + BUSY_SLACK_BYTES, self._trimmed_at + _CREEP_BYTES)
        return held > min(most, self._needed + _CREEP_BYTES)

    def after_a_trim(self, before: int, after: int) -> "Growth":
        """Never two allowances in a row, or they would add up without bound."""
        return Growth(after, 0 if self._trimmed_at else before)


class Peak:
    """One runner's runs since it was last trimmed, to tell when the working memory of its largest is no longer needed.

    No library says how much memory a run took, so its device time stands for that.
    """

    __slots__ = ("_began", "_longest", "_longest_at", "_ran_at", "floor")

    def __init__(self, now: float, floor: int) -> None:
        self.floor = floor  # the least that the worker has held, from just before the first of them
        self._began = self._ran_at = self._longest_at = now
        self._longest = 0.0

    def ran(self, now: float, seconds: float) -> None:
        self._ran_at = now
        if seconds >= self._longest * _COMPARABLE_PART:
            self._longest, self._longest_at = max(self._longest, seconds), now

    def is_idle(self, now: float) -> bool:
        return now - self._ran_at > _UNNEEDED_SECONDS

    def has_passed(self, now: float, held: int) -> bool:
        """Whether the worker has grown, and the runner's runs have been far shorter for a while."""
        self.floor = min(self.floor, held)
        is_due = now - self._longest_at > _UNNEEDED_SECONDS or now - self._began > _LONGEST_KEPT_SECONDS
        return is_due and held > self.floor + _WORTH_A_TRIM_BYTES

    def after_a_trim(self, now: float, held: int) -> "Peak":
        """While long runs go on, what the worker holds may include the memory of one in progress."""
        return Peak(now, held if now - self._longest_at > _UNNEEDED_SECONDS else self.floor)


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
