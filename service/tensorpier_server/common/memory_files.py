"""Anonymous files in memory (memfd), through the C library.

The Pythons of conda and uv are built against older headers than they run on, and lack `os.memfd_create` and the seals.
"""

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def create_memory_file(name: str, sealable: bool = False) -> int:
    """Its descriptor, which children do not inherit. The name only labels it in /proc."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING * sealable)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def seal_size(descriptor: int) -> None:
    """No holder of the file can then shrink it, grow it, or add a seal that bars others from writing to it."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
