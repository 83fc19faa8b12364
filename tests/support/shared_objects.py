"""POSIX shared-memory objects, as a client makes them."""

import os
import secrets
from pathlib import Path


def new_key():
    return f"/tensorpier-test-{secrets.token_hex(8)}"


def path_of(key):
    return Path("/dev/shm" + key)


class SharedObject:
    """It is never mapped here, so that a test can shrink it."""

    def __init__(self, size, key=None):
        self.key = key or new_key()
        self._descriptor = os.open(path_of(self.key), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.resize(size)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)
        path_of(self.key).unlink()  # which fails if the server has done it

    @property
    def size(self):
        return os.fstat(self._descriptor).st_size

    def resize(self, size):
        os.ftruncate(self._descriptor, size)

    def write(self, data, offset=0):
        os.pwrite(self._descriptor, bytes(data), offset)

    def read(self, offset=0, size=None):
        return os.pread(self._descriptor, self.size if size is None else size, offset)
