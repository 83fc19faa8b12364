"""Tells whether the operator's files have changed, or are changing now. All of it blocks."""

import fcntl
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

# A file's inode, size and times of change, or None if it is missing. Tools can set the first time, but not the second.
Stamp: TypeAlias = tuple[int, int, int, int] | None
Stamps: TypeAlias = dict[Path, Stamp]

# A file counts as being written for this long after its last change, if a process has it open for writing...
_STALLED_WRITER_SECONDS = 60.0
# ...or for this long, where the kernel does not tell us that, as of another user's files.
_UNSEEN_WRITER_SECONDS = 1.0
# Far enough for MODEL/VERSION/model.onnx/FILE in a folder of models, and an end to loops of links.
_DEPTH = 4


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed_at(found: Stamp) -> float:
    return 0.0 if found is None else found[3] / 1e9


def stamps_under(paths: Iterable[Path]) -> Stamps:
    """Of these files and folders, and of all that the folders hold."""
    return {found: stamp(found) for path in paths for found in _tree(path, _DEPTH)}


def _tree(path: Path, depth: int) -> Iterator[Path]:
    yield path
    try:
        inside = list(path.iterdir()) if depth else []
    except (OSError, ValueError):
        return
    for each in inside:
        yield from _tree(each, depth - 1)


def is_being_written(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    age = time.time() - os.fstat(descriptor).st_ctime
    try:
        # The kernel refuses a read lease on a file that is open for writing. Its usual signal would end the server.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as refusal:
        return abs(age) < (_STALLED_WRITER_SECONDS if isinstance(refusal, BlockingIOError) else _UNSEEN_WRITER_SECONDS)
    finally:
        os.close(descriptor)
    return False
