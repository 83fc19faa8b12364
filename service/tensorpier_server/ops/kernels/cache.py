"""Compiled kernels on disk.

Each has a folder, named after all that its machine code depends on and renamed into place when it is whole. So
versions and machines can share a cache, a cache may be read-only, and any part of it may be deleted. What
cannot be written to it, as on a full disk, goes to a spare folder among the temporary files or in shared memory.
"""

import hashlib
import logging
import os
import platform
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tensorpier_server.ops.kernels.kernel import Kernel

_FORMAT = "v1"
_CHECKSUM = "sha256"
_CPU_FACTS = ("model name", "flags", "Features", "CPU part")
_NUMBA_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_OPT")
_SHARED_MEMORY = "/dev/shm"

log = logging.getLogger(__name__)


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tensorpier" / "kernels"


class KernelCache(NamedTuple):
    """A folder of kernels, with its spares. Every process derives those from `folder`, so all find the same kernels."""

    folder: Path

    def holds(self, kernel: Kernel[..., Any]) -> bool:
        return self._find(kernel) is not None

    def load(self, kernel: Kernel[..., Any]) -> None:
        """Makes the kernel callable. One that the cache lacks is compiled, which takes seconds."""
        from tensorpier_server.ops.kernels import compiler

        if (entry := self._find(kernel)) is not None:
            kernel.compiled = compiler.build(kernel, entry)
            return
        try:
            _compile_into(self.folder, kernel)
            return
        except OSError as failure:
            _warn_once(self.folder, failure.strerror)
            first_failure = failure
        for spare in self._spares():
            try:
                spare.mkdir(mode=0o700, exist_ok=True)
                if _is_private(spare):
                    _compile_into(spare, kernel)
                    return
            except OSError as failure:
                _warn_once(spare, failure.strerror)
        raise first_failure

    def add(self, kernel: Kernel[..., Any]) -> None:
        """Compiles into `folder` itself, or raises an OSError."""
        if not self.keeps(kernel):
            _compile_into(self.folder, kernel)

    def keeps(self, kernel: Kernel[..., Any]) -> bool:
        """Whether it is in `folder` itself."""
        return _is_whole(_entry(self.folder, kernel))

    def remove_spares(self) -> None:
        for spare in filter(_is_private, self._spares()):
            shutil.rmtree(spare, ignore_errors=True)

    def _find(self, kernel: Kernel[..., Any]) -> Path | None:
        if _is_whole(entry := _entry(self.folder, kernel)):
            return entry
        return next(filter(_is_whole, (_entry(spare, kernel) for spare in self._spares() if _is_private(spare))), None)

    def _spares(self) -> Iterator[Path]:
        name = f"tensorpier-kernels-{os.geteuid()}-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"
        return (Path(parent, name) for parent in (os.environ.get("TMPDIR") or "/tmp", _SHARED_MEMORY))


def _compile_into(folder: Path, kernel: Kernel[..., Any]) -> None:
    from tensorpier_server.ops.kernels import compiler

    entry = _entry(folder, kernel)
    entry.parent.mkdir(parents=True, exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(prefix=".", dir=entry.parent))
    try:
        (unfinished / _CHECKSUM).write_bytes(b"none")  # a full disk shows now, and not after seconds of compiling
        compiled = compiler.build(kernel, unfinished)
        (unfinished / _CHECKSUM).write_bytes(_checksum(unfinished))
        unfinished.chmod(0o755)
        # Another process may have been quicker, or be so yet.
        if not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
            try:
                unfinished.rename(entry)
            except OSError:
                if not _is_whole(entry):
                    raise
        kernel.compiled = compiled
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _entry(folder: Path, kernel: Kernel[..., Any]) -> Path:
    toolchain = _toolchain(*map(os.environ.get, _NUMBA_SETTINGS))
    digest = hashlib.sha256((toolchain + kernel.fingerprint).encode()).hexdigest()
    return folder / _FORMAT / f"{kernel.name}-{digest[:20]}"


def _is_whole(entry: Path) -> bool:
    """Damaged machine code would crash whoever ran it."""
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _is_private(spare: Path) -> bool:
    """Its name can be guessed, and the worker runs what is in it, so one that another user made is not used."""
    try:
        status = spare.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700


@cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning(
        "the kernel cache %s cannot be written (%s), so kernels are compiled again at each start", folder, reason
    )


def _checksum(entry: Path) -> bytes:
    contents = [file.read_bytes() for file in sorted(entry.iterdir()) if file.name != _CHECKSUM]
    return hashlib.sha256(b"".join(contents)).hexdigest().encode()


@cache
def _toolchain(*settings: str | None) -> str:
    cpu = [] if os.environ.get("NUMBA_CPU_NAME") else Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = [line for line in cpu if line.startswith(_CPU_FACTS)]
    versions = [sys.version_info[:2], *map(version, ("numba", "llvmlite", "numpy"))]
    return repr([[*settings], platform.machine(), facts, versions, Path(__file__).with_name("compiler.py").read_text()])
