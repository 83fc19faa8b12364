"""Refuses a library that is too old. A vendor's plug-in or another package may hold it below what pip would choose."""

import re
from types import ModuleType

from tensorpier.protocol.errors import Cause


def release_of(library: ModuleType) -> tuple[int, ...]:
    """Its major and minor number, whatever follows them, as in `2.9.0a0+git1c57644`."""
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def require_release(library: ModuleType, oldest: tuple[int, int], purpose: str) -> None:
    if release_of(library) < oldest:
        name = library.__name__
        raise Cause.LIBRARY_FAILED.error(
            f"{purpose} needs {name} {oldest[0]}.{oldest[1]} or later, and {name} {library.__version__} is installed"
        )
