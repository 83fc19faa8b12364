"""The files on disk that make up a model to upload."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError

_WEIGHT_ENDINGS = ("_data", ".data")


class ModelFile(NamedTuple):
    """A file to upload: where it is on disk, and its path within the model's folder."""

    source: Path
    path: str  # within the model's folder on the server
    size: int

    def read(self, offset: int, limit: int) -> bytes:
        due = min(limit, self.size - offset)
        try:
            with self.source.open("rb") as file:
                file.seek(offset)
                chunk = file.read(due)
                size_now = os.fstat(file.fileno()).st_size
        except OSError as failure:
            raise _unreadable(self.source, failure) from None
        if size_now != self.size or len(chunk) != due:
            raise Cause.BAD_REQUEST.error(f"{self.source} changed size during the upload")
        return chunk


def find_model(given: str | os.PathLike[str]) -> tuple[str, list[ModelFile]]:
    """The default name of the model at this path, and its files."""
    # Links are not resolved: in the Hugging Face cache, only the link has the model's name and its weights beside it.
    path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            files = [_model_file(file, file.relative_to(path).as_posix()) for file in _visible_files(path)]
            if not files:
                raise Cause.BAD_REQUEST.error(f"{path} holds no files to upload")
            return path.name, files
        if path.suffix.lower() != ".onnx":
            raise Cause.BAD_REQUEST.error(f"{path} is neither an .onnx file nor a model's folder")
        weights = [path.with_name(path.name + ending) for ending in _WEIGHT_ENDINGS]
        files = [_model_file(path, "model.onnx"), *(_model_file(file, file.name) for file in weights if file.exists())]
        return path.stem, files
    except OSError as failure:
        raise _unreadable(failure.filename, failure) from None


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.suffix.lower() != ".md":
            yield from _visible_files(path) if path.is_dir() else [path]


def _model_file(source: Path, path: str) -> ModelFile:
    status = source.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Cause.BAD_REQUEST.error(f"{source} is not a regular file")
    if not path.isprintable():
        raise Cause.BAD_REQUEST.error(f"the file name {path!r} is not printable text")
    return ModelFile(source, path, status.st_size)


def _unreadable(path: object, failure: OSError) -> OdlaError:
    cause = Cause.NOT_FOUND if isinstance(failure, FileNotFoundError) else Cause.BAD_REQUEST
    return cause.error(f"cannot read {path}: {failure.strerror}")
