"""A computation's id, and its file: a ZIP archive of its description and the bytes of each constant."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array

FORMAT = 1
SUFFIX = ".computation"
ID_PREFIX = "computation-"
is_computation_id = re.compile(rf"{ID_PREFIX}[0-9a-f]{{8}}-[0-9a-f]{{32}}").fullmatch

_DESCRIPTION, _CONSTANTS = "computation.json", "constants.json"


def unknown_format(stated: object) -> OdlaError:
    return Cause.NOT_OFFERED.error(f"the computation has format {stated!r:.40}, and this release reads format {FORMAT}")


def write_computation(path: str | os.PathLike[str], description: bytes, constants: Mapping[str, Array]) -> None:
    """A server that reads the folder meanwhile finds the old file or the new one."""
    listed = [
        {"name": name, "datatype": ElementType.of(array.dtype).name, "shape": array.shape}
        for name, array in constants.items()
    ]
    unfinished = Path(path).with_name(f".{Path(path).name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            archive.writestr(_DESCRIPTION, description)
            archive.writestr(_CONSTANTS, json.dumps(listed))
            for position, array in enumerate(constants.values()):
                archive.writestr(f"constants/{position}", tensors.to_raw(array))
        unfinished.replace(path)
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, os.fspath(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)


def read_computation(path: str | os.PathLike[str]) -> tuple[bytes, dict[str, Array]]:
    path = Path(path)
    try:
        file = path.open("rb")
    except OSError as failure:
        raise Cause.NOT_FOUND.error(f"cannot read {path.name}: {failure.strerror}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            description = archive.read(_DESCRIPTION)
            if (stated := json.loads(description.decode()).get("format", FORMAT)) != FORMAT:
                raise unknown_format(stated)
            return description, _read_constants(archive)
    except OdlaError:
        raise
    except Exception as failure:  # a damaged archive can fail in many ways
        reason = f"{type(failure).__name__}: {failure!s:.200}"
        raise Cause.BAD_REQUEST.error(f"{path.name} is not a saved computation ({reason})") from None


def _read_constants(archive: zipfile.ZipFile) -> dict[str, Array]:
    constants: dict[str, Array] = {}
    for position, listed in enumerate(json.loads(archive.read(_CONSTANTS).decode())):
        name, element = listed["name"], ElementType.named(listed["datatype"])
        if not name.isprintable() or name in constants:
            raise ValueError(f"constant {position} needs a printable name of its own")
        raw = archive.read(f"constants/{position}")
        constants[name] = tensors.from_raw(f"constant {quoted(name)}", element, listed["shape"], raw)
    return constants
