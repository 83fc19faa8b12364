"""Tells model formats apart by a file's contents, without their libraries and without running or unpickling any."""

import enum
import zipfile
from pathlib import Path

_ORT_IDENTIFIER = b"ORTM"  # a flatbuffer has it after the offset of its root
_ZIP_MAGIC = b"PK\3\4"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


class Format(enum.Enum):
    """The formats that share a backend or a suffix with another."""

    ORT = enum.auto()
    TORCHSCRIPT = enum.auto()
    PICKLE = enum.auto()  # from `torch.save` or `pickle.dump`
    OTHER = enum.auto()


def format_of(path: Path) -> Format:
    """OTHER also stands for a file that cannot be read."""
    try:
        if not path.is_file():  # opening a pipe would block
            return Format.OTHER
        with path.open("rb") as file:
            start = file.read(8)
        if start[4:] == _ORT_IDENTIFIER:
            return Format.ORT
        if not start.startswith(_ZIP_MAGIC):
            return Format.PICKLE if start.startswith(_PICKLE_STARTS) else Format.OTHER
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return Format.OTHER
    if "constants.pkl" in members:
        return Format.TORCHSCRIPT
    return Format.PICKLE if "data.pkl" in members else Format.OTHER
