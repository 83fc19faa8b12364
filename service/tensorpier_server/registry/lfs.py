"""Git LFS pointers, which a clone without git-lfs leaves in the place of large files."""

from pathlib import Path

from tensorpier.protocol.errors import Cause

_START = b"version https://git-lfs.github.com/spec/"
_LARGEST_BYTES = 1024


def is_pointer(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size < _LARGEST_BYTES and path.read_bytes().startswith(_START)
    except (OSError, ValueError):
        return False


def refuse_pointer(path: Path) -> None:
    if is_pointer(path):
        raise Cause.BAD_REQUEST.error(
            f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs install && git lfs pull` in its clone"
        )
