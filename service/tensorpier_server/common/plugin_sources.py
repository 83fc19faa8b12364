"""Where a user op comes from: a Python file, `module`, `module:object`, or the name of an entry point."""

import importlib.util
import pkgutil
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "tensorpier.ops"


def is_file(source: str) -> bool:
    return source.endswith(".py")


def name_of(source: str) -> str:
    """The op's name, derived from its source without an import, so that a failed import can be reported by name."""
    return (Path(source).stem if is_file(source) else re.split("[.:/]", source)[-1]).lower()


def read_source(source: str) -> bytes | None:
    """A file's code as it is now. None for another kind of source, or a file that its import will find unreadable."""
    try:
        return Path(source).expanduser().read_bytes() if is_file(source) else None
    except OSError:
        return None


def import_source(source: str, code: bytes | None = None) -> object:
    if not is_file(source):
        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=source):
            return entry_point.load()
        return pkgutil.resolve_name(source)
    path = Path(source).expanduser().absolute()
    # For the modules beside it. At the end, they cannot hide an installed one.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"tensorpier_user_op_{name_of(source)}", path)
    assert spec is not None  # as it is for any name that ends in .py
    # Dataclasses look their module up while it is being run.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes() if code is None else code, path, "exec", dont_inherit=True), vars(module))
    return module
