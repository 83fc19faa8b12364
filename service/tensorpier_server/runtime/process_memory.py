"""What a process holds of the host's memory."""

import ctypes
import mmap
from pathlib import Path


def private_bytes(pid: int) -> int:
    """Its resident memory, without files and shared memory. A process that has ended holds none."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (resident - shared) * mmap.PAGESIZE


def return_free_pages() -> None:
    """glibc keeps what was freed, unless it is asked."""
    ctypes.CDLL(None).malloc_trim(0)
