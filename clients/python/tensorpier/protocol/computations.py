"""A computation's id, and its file: a ZIP archive of its description and the bytes of each constant."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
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
    try:
        with zipfile.ZipFile(path) as archive:
            description = archive.read(_DESCRIPTION)
            if (stated := json.loads(description)["format"]) != FORMAT:
                raise unknown_format(stated)
            constants = {}
            for position, listed in enumerate(json.loads(archive.read(_CONSTANTS))):
                name, element = listed["name"], ElementType.named(listed["datatype"])
                raw = archive.read(f"constants/{position}")
                constants[name] = tensors.from_raw(f"constant {name!r}", element, listed["shape"], raw)
            return description, constants
    except OdlaError:
        raise
    except OSError as failure:
        raise Cause.NOT_FOUND.error(f"cannot read {Path(path).name}: {failure.strerror or failure}") from None
    except Exception as failure:  # a damaged archive can fail in many ways
        raise Cause.BAD_REQUEST.error(f"{Path(path).name} is not a saved computation: {failure}") from None
