"""A part of a POSIX shared-memory object that a client made.

Its owner can shrink it at any moment, and touching a mapping past its end would kill this process. So only the kernel
ever copies to or from it, which reports an error instead.
"""

import errno
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.common.memory_files import create_memory_file

_FOLDER = b"/dev/shm/"
_LONGEST_KEY = 255
_CHUNK_BYTES = 256 * 1024


class _Relay(threading.local):
    """A small in-memory file for each thread, through which its writes to regions pass."""

    def __init__(self) -> None:
        self.descriptor = create_memory_file("tensorpier-relay")


_relay = _Relay()


class Region:
    """A range of a client's shared-memory object. It stays open for requests that outlast its registration."""

    def __init__(self, name: str, key: str, offset: int, size: int, opened: int | None = None) -> None:
        """`opened` is a descriptor of the object, if another process has found it by its key."""
        self.name, self.key, self.offset, self.size = name, key, offset, size
        self.descriptor = _open(key) if opened is None else os.dup(opened)
        weakref.finalize(self, os.close, self.descriptor)
        found = os.fstat(self.descriptor)
        self.identity = found.st_dev, found.st_ino
        if opened is not None:
            return
        _require_plain(key, found)
        if offset + size > found.st_size:
            raise Cause.BAD_REQUEST.error(
                f"the region ends at byte {offset + size}, but the object {quoted(key)} has only {found.st_size} bytes"
            )

    def opener(self) -> Callable[[int], "Region"]:
        """What makes the same region in another process, from a copy of the descriptor."""
        return partial(Region, self.name, self.key, self.offset, self.size)

    @cached_property
    def _mapping(self) -> memoryview:
        """Made at the first write, as only that needs it."""
        lead = self.offset % mmap.PAGESIZE
        try:
            return memoryview(mmap.mmap(self.descriptor, lead + self.size, offset=self.offset - lead))
        except ValueError:
            raise self._unusable() from None
        except OSError as failure:
            raise Cause.OVER_QUOTA.error(f"the server cannot map {quoted(self.key)}: {failure.strerror}") from None

    def read_into(self, buffer: memoryview, offset: int) -> memoryview:
        """Fill `buffer` and return it. Inputs are copied, or the client could change them after their checks."""
        done = 0
        while done < len(buffer):
            count = os.preadv(self.descriptor, [buffer[done:]], self.offset + offset + done)
            if not count:
                raise self._unusable()
            done += count
        return buffer

    def write(self, offset: int, data: memoryview) -> None:
        """Copy `data` in, by reading it from the relay into the mapping: a plain write would grow a shrunk object."""
        start, done = self.offset % mmap.PAGESIZE + offset, 0
        try:
            while done < data.nbytes:
                count = os.pwrite(_relay.descriptor, data[done : done + _CHUNK_BYTES], 0)
                done += os.preadv(_relay.descriptor, [self._mapping[start + done : start + done + count]], 0)
        except OSError as failure:
            if failure.errno == errno.EFAULT:
                raise self._unusable() from None
            raise
        # The rest of an object's last page takes a write, and loses it.
        if done and os.fstat(self.descriptor).st_size < self.offset + offset + done:
            raise self._unusable()

    def _unusable(self) -> OdlaError:
        size, needed = os.fstat(self.descriptor).st_size, self.offset + self.size
        why = f"has shrunk to {size} bytes of {needed}" if size < needed else "shrank meanwhile, or /dev/shm is full"
        return Cause.BAD_REQUEST.error(f"the object behind the shared-memory region {quoted(self.name)} {why}")


def _open(key: str) -> int:
    name = key.lstrip("/")
    # Semaphores lie in the same folder.
    plain = name.isprintable() and "/" not in name and name not in ("", ".", "..") and not name.startswith("sem.")
    if not plain or len(key.encode()) > _LONGEST_KEY:
        raise Cause.BAD_REQUEST.error(
            f"the key {quoted(key)} is not the name of a POSIX shared-memory object, such as '/frames': "
            f"it has at most {_LONGEST_KEY} bytes, and no '/' but at its start"
        )
    path = _FOLDER + name.encode()
    try:
        _require_plain(key, os.lstat(path))  # first, as even opening a FIFO wakes whoever waits on it
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as failure:
        raise Cause.BAD_REQUEST.error(
            f"the server cannot open the shared-memory key {quoted(key)}: {failure.strerror}. Client and server must "
            "share the host's IPC namespace (in Docker, --ipc=host), and the server's user must be allowed to read "
            "and write the object"
        ) from None


def _require_plain(key: str, found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
        raise Cause.BAD_REQUEST.error(
            f"the key {quoted(key)} names a link, a folder or a special file, not a shared-memory object"
        )
