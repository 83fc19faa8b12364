"""The names of an output's classes, from the file that its config names with `label_filename`."""

import os
from pathlib import Path

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry.lfs import refuse_pointer

# Limits on all of a model's label files together, as they are kept in the engine's process.
_MOST_BYTES = 4 * 1024 * 1024
_MOST_LINES = 2**18  # a short one takes many times its bytes
_LONGEST_NAME_BYTES = 255


def read_labels(folder: Path | None, config: inference_pb.ModelConfig) -> dict[str, tuple[str, ...]]:
    """The class names of each output. Line n of a file, counted from 0, names class n. This blocks."""
    by_file: dict[str, tuple[str, ...]] = {}
    size = lines = 0
    for name in dict.fromkeys(output.label_filename for output in config.output if output.label_filename):
        path = inside(folder, "label_filename", name)
        refuse_pointer(path)
        try:
            size += path.stat().st_size
            if size > _MOST_BYTES:
                raise Cause.TOO_LARGE.error(f"its labels are {size} bytes; the limit is {_MOST_BYTES}")
            text = path.read_text("utf-8-sig")
            if "\0" in text:  # UTF-16 without its mark can pass for UTF-8
                raise UnicodeError
        except UnicodeError:
            raise Cause.BAD_REQUEST.error(f"label_filename {quoted(name)} is not UTF-8; save it as that") from None
        except OSError as failure:
            raise Cause.BAD_REQUEST.error(f"label_filename {quoted(name)} cannot be read: {failure.strerror}") from None
        text = text.removesuffix("\n")
        if (lines := lines + text.count("\n") + 1) > _MOST_LINES:
            raise Cause.TOO_LARGE.error(f"its labels are {lines} lines; the limit is {_MOST_LINES}")
        by_file[name] = tuple(text.split("\n"))
    return {output.name: by_file[output.label_filename] for output in config.output if output.label_filename}


def inside(folder: Path | None, field: str, name: str, subfolder: str = "") -> Path:
    """The path of a file that a config names, which must lie inside the model's folder.

    Symbolic links are followed, as only the operator can make one.
    """
    if folder is None:
        raise Cause.BAD_REQUEST.error(f"{field} names {quoted(name)}, but the model is a lone file, with no folder")
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise Cause.BAD_REQUEST.error(f"{field} {quoted(name)} is over {_LONGEST_NAME_BYTES} bytes long")
    relative = Path(os.path.normpath(Path(subfolder, name)))
    if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
        raise Cause.BAD_REQUEST.error(f"{field} {quoted(name)} is outside the model's folder")
    return folder / relative
