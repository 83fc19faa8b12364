"""What a process holds of the host's memory."""

import ctypes
import mmap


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
