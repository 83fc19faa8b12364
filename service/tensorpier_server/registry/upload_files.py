"""The files of an upload: which may be in one, and their way to disk."""

import os
import posixpath
import re
from collections.abc import Container, Sequence, Sized
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.registry.config_syntax import FILE_NAME, LARGEST_CLIENTS_BYTES, parse_file, parse_json
from tensorpier_server.registry.model_config import ModelConfig, read_model_config
from tensorpier_server.spec.backends import BACKENDS, OTHER_SUFFIXES, Backend, backend_for

MAX_FILES = 4096
MAX_VERSIONS = 8  # each is tried in a worker of its own
_SEGMENT = r"[\w+@=,:-][\w+@=,:. ()-]{0,199}"
_PATH = re.compile(rf"({_SEGMENT}/){{0,3}}{_SEGMENT}", re.ASCII)
_MODEL_SUFFIXES = tuple(backend.suffix for backend in BACKENDS if backend.takes_uploads)
_MODEL_KINDS = " or ".join(backend.title for backend in BACKENDS if backend.takes_uploads)
_CODE_SUFFIXES = (
    *(".py", ".pyc", ".pth", ".pkl", ".pickle", ".so"),
    *(backend.suffix for backend in BACKENDS if backend.runs_code and backend.suffix),
    *OTHER_SUFFIXES,
)


class File(NamedTuple):
    """One file that an upload announces."""

    path: str
    size: int


class Layout(NamedTuple):
    """The files of one version of an upload."""

    model: str
    weights: frozenset[str]  # relative to the model
    size: int


def require_few(files: Sized) -> None:
    if len(files) > MAX_FILES:
        raise Cause.TOO_LARGE.error(f"the upload has over {MAX_FILES} files, which is the limit")


def check_files(files: Sequence[File], has_config: bool) -> set[Backend]:
    """Checks the names and sizes, before any data comes. Returns the backends of the models among them."""
    require_few(files)
    paths = {file.path for file in files}
    for path, size in files:
        if not _PATH.fullmatch(path):
            raise Cause.BAD_REQUEST.error(
                f"{quoted(path)} is not a plain relative path: it must stay inside the upload, be at most 4 levels "
                "deep, and be made of ASCII letters, digits and simple punctuation"
            )
        if path.lower().endswith(_CODE_SUFFIXES):
            raise Cause.BAD_REQUEST.error(
                f"{quoted(path)} cannot be uploaded: only {_MODEL_KINDS}, its config and labels can"
            )
        if path == FILE_NAME and size > LARGEST_CLIENTS_BYTES:
            raise Cause.TOO_LARGE.error(f"{FILE_NAME} is {size} bytes; the limit is {LARGEST_CLIENTS_BYTES}")
    if len(paths) < len(files) or any(str(parent) in paths for path in paths for parent in PurePosixPath(path).parents):
        raise Cause.BAD_REQUEST.error("the upload names a path twice")
    layouts = lay_out(files, named=paths if has_config or FILE_NAME in paths else ())
    return {backend_for(Path(layout.model)) for layout in layouts.values()}


def lay_out(files: Sequence[File], named: Container[str]) -> dict[int, Layout]:
    """Sorts an upload's files into versions. `named` are the files that the config names."""
    sizes = dict(files)
    models = sorted(path for path in sizes if path.lower().endswith(_MODEL_SUFFIXES))
    firsts = [posixpath.dirname(model).partition("/")[0] for model in models]
    numbers = [int(first) if first.isdecimal() else 1 for first in firsts]
    if len(models) != 1 and not (models and all(map(str.isdecimal, firsts)) and len(set(numbers)) == len(models)):
        raise Cause.BAD_REQUEST.error(
            f"an upload holds exactly one {' or '.join(_MODEL_SUFFIXES)} file, or one in each version's folder, "
            f"but this has {len(models)}"
        )
    if len(models) > MAX_VERSIONS:
        raise Cause.TOO_LARGE.error(f"the upload has {len(models)} versions; the limit is {MAX_VERSIONS}")
    left = {path for path in sizes if path not in named and not path.lower().endswith((*_MODEL_SUFFIXES, ".txt"))} - {
        FILE_NAME
    }
    layouts = {}
    for number, model in zip(numbers, models, strict=True):
        folder = model.removesuffix(posixpath.basename(model))
        weights = {path for path in left if path.startswith(folder)}
        left -= weights
        size = sum(map(sizes.__getitem__, [model, *weights]))
        layouts[number] = Layout(model, frozenset(path.removeprefix(folder) for path in weights), size)
    if left:
        raise Cause.BAD_REQUEST.error(f"{quoted(min(left))} is not a model, its weights, its config or named in that")
    return layouts


def read_config(folder: Path, json: str | None) -> ModelConfig:
    config = read_model_config(folder, parse_file(folder / FILE_NAME) if json is None else parse_json(json))
    if config.backend is not None and not config.backend.takes_uploads:
        raise Cause.NOT_OFFERED.error(
            f"its config asks for {config.backend.platform!r}, but only {_MODEL_KINDS} models can be uploaded"
        )
    # The folder's own config is the client's too.
    if config.options.op_libraries:
        raise Cause.NOT_PERMITTED.error("its config names an op library, which only the operator's models may")
    return config.for_an_upload()


def write_chunk(path: Path, offset: int, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)
    except OSError as failure:
        raise _cannot_store(failure) from None


def make_durable(folder: Path) -> None:
    """Writes a complete upload through to the disk, so that a power cut cannot leave its record without its data."""
    try:
        for path in (*folder.rglob("*"), folder, folder.parent, folder.parent.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as failure:
        raise _cannot_store(failure) from None


def _cannot_store(failure: OSError) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the server cannot store the upload: {failure.strerror}")
