"""What a process holds of the host's memory."""

import ctypes
import mmap

BUSY_SLACK_BYTES = 512 * 1024 * 1024
# Runs of ever different sizes leave idle regions in an arena, so a busy worker creeps up.
_CREEP_BYTES = 64 * 1024 * 1024
_SETTLING_SAMPLES = 5


class Growth:
    """Of a worker since it was last trimmed. What it takes back in the first few samples is what its load needs."""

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
    """Its resident memory, without files and shared memory. A process that has ended holds none."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as figures:  # noqa: PTH123, as this is polled
            _, resident, shared, *_ = map(int, figures.read().split())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (resident - shared) * mmap.PAGESIZE


def return_free_pages() -> None:
    """glibc keeps what was freed, unless it is asked."""
    ctypes.CDLL(None).malloc_trim(0)
