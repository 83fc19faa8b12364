"""Compiled kernels on disk.

Each has a folder, named after all that its machine code depends on and renamed into place when it is whole. So
versions and machines can share a cache, a cache may be read-only, and any part of it may be deleted.
"""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tensorpier_server.ops.kernels.kernel import Kernel

_FORMAT = "v1"
_CHECKSUM = "sha256"
_CPU_FACTS = ("model name", "flags", "Features", "CPU part")
_NUMBA_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_OPT")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tensorpier" / "kernels"


class KernelCache(NamedTuple):
    folder: Path

    def holds(self, kernel: Kernel[..., Any]) -> bool:
        """Whole and unchanged: damaged machine code would crash whoever ran it."""
        entry = self._entry(kernel)
        try:
            return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
        except OSError:
            return False

    def can_grow(self) -> bool:
        try:
            self._new_folder().rmdir()
        except OSError:
            return False
        return True

    def load(self, kernel: Kernel[..., Any]) -> None:
        """Makes the kernel callable. One that the cache lacks is compiled, which takes seconds."""
        from tensorpier_server.ops.kernels import compiler

        entry = self._entry(kernel)
        if self.holds(kernel):
            kernel.compiled = compiler.build(kernel, entry)
            return
        unfinished = self._new_folder()
        try:
            kernel.compiled = compiler.build(kernel, unfinished)
            (unfinished / _CHECKSUM).write_bytes(_checksum(unfinished))
            unfinished.chmod(0o755)
            # Another process may have been quicker, or be so yet.
            if not self.holds(kernel):
                shutil.rmtree(entry, ignore_errors=True)
                with suppress(OSError):
                    unfinished.rename(entry)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _new_folder(self) -> Path:
        (self.folder / _FORMAT).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".", dir=self.folder / _FORMAT))

    def _entry(self, kernel: Kernel[..., Any]) -> Path:
        toolchain = _toolchain(*map(os.environ.get, _NUMBA_SETTINGS))
        digest = hashlib.sha256((toolchain + kernel.fingerprint).encode()).hexdigest()
        return self.folder / _FORMAT / f"{kernel.name}-{digest[:20]}"


def _checksum(entry: Path) -> bytes:
    contents = [file.read_bytes() for file in sorted(entry.iterdir()) if file.name != _CHECKSUM]
    return hashlib.sha256(b"".join(contents)).hexdigest().encode()


@cache
def _toolchain(*settings: str | None) -> str:
    cpu = [] if os.environ.get("NUMBA_CPU_NAME") else Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = [line for line in cpu if line.startswith(_CPU_FACTS)]
    versions = [sys.version_info[:2], *map(version, ("numba", "llvmlite", "numpy"))]
    return repr([[*settings], platform.machine(), facts, versions, Path(__file__).with_name("compiler.py").read_text()])
