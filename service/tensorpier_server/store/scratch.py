"""Temporary folders that do not pile up when servers are killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
from pathlib import Path

_PREFIX = "tensorpier-scratch-"


def lock_folder(folder: Path) -> int:
    """The descriptor that holds the lock until it is closed or the process ends. Raises BlockingIOError if held."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class ScratchFolder:
    """A private folder that is made on first use, and ends with the server.

    It is locked, so that the next server can tell a dead one's folder apart, and remove it.
    """

    def __init__(self, parent: Path | None = None) -> None:
        """Without a `parent` it is in the temporary folder, which is not looked up yet, as there may be none."""
        self._parent = parent
        self._path: Path | None = None
        self._making = threading.Lock()

    def path(self) -> Path:
        with self._making:
            if self._path is None or not self._path.exists():  # cleaners remove old temporary folders
                parent = self._parent or Path(tempfile.gettempdir())
                _remove_orphans(parent)
                path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
                lock_folder(path)
                self._path = path
            return self._path

    def close(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)


def _remove_orphans(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is locked, or another server has just removed it
            # An empty one may be another server's, which is about to lock it.
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                descriptor = lock_folder(folder)
                shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)
