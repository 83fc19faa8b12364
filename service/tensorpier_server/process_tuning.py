"""Settings of the server process that suit many connections and large tensors."""

import ctypes
import resource
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1024 * 1024


def tune_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # Threads that decode large requests must hand the GIL back to the event loop promptly.
    sys.setswitchinterval(0.001)

    # Otherwise glibc takes fresh pages for each large buffer, and their faults cost more than the copy into them.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 * _MIB)
