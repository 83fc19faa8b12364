"""The files of an upload: which may be in one, and their way to disk."""

import fcntl
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.models.description import ENSEMBLE, PYTORCH
from tensorpier_server.models.model_config import Declared, read_declared

MAX_FILES = 4096
_CONFIG = "config.pbtxt"
_LARGEST_CONFIG_BYTES = 64 * 1024
_SEGMENT = r"[\w+@=,:-][\w+@=,:. ()-]{0,199}"
_PATH = re.compile(rf"({_SEGMENT}/){{0,3}}{_SEGMENT}", re.ASCII)
_CODE_SUFFIXES = (".py", ".pyc", ".pt", ".pt2", ".pth", ".pkl", ".pickle", ".so", ".ort")
_STORE_PREFIX = "tensorpier-uploads-"


class File(NamedTuple):
    path: str
    size: int


class Layout(NamedTuple):
    model: str
    version: str
    weights: frozenset[str]  # relative to the model


def check_layout(files: Sequence[File]) -> Layout:
    if len(files) > MAX_FILES:
        raise Cause.TOO_LARGE.error(f"the upload has over {MAX_FILES} files, which is the limit")
    paths = {file.path for file in files}
    for path, size in files:
        if not _PATH.fullmatch(path):
            raise Cause.BAD_REQUEST.error(
                f"{quoted(path)} is not a plain relative path: it must stay inside the upload, be at most 4 levels "
                "deep, and be made of ASCII letters, digits and simple punctuation"
            )
        if path.lower().endswith(_CODE_SUFFIXES):
            raise Cause.BAD_REQUEST.error(f"{quoted(path)} cannot be uploaded: only ONNX, its config and labels can")
        if path == _CONFIG and size > _LARGEST_CONFIG_BYTES:
            raise Cause.TOO_LARGE.error(f"{_CONFIG} is {size} bytes; the limit is {_LARGEST_CONFIG_BYTES}")
    if len(paths) < len(files) or any(str(parent) in paths for path in paths for parent in PurePosixPath(path).parents):
        raise Cause.BAD_REQUEST.error("the upload names a path twice")
    models = sorted(path for path in paths if path.lower().endswith(".onnx"))
    if len(models) != 1:
        raise Cause.BAD_REQUEST.error(f"an upload holds exactly one .onnx file, but this has {len(models)}")
    (model,), folder = models, posixpath.dirname(models[0])
    first = folder.partition("/")[0]
    weights = [path for path in paths - {model, _CONFIG} if not path.lower().endswith(".txt")]
    if stray := [path for path in weights if not PurePosixPath(path).is_relative_to(folder)]:
        raise Cause.BAD_REQUEST.error(f"{quoted(min(stray))} is not a model, its config, its labels or its weights")
    relative = frozenset(str(PurePosixPath(path).relative_to(folder)) for path in weights)
    return Layout(model, str(int(first)) if first.isdecimal() else "1", relative)


def read_config(folder: Path) -> Declared:
    declared = read_declared(folder / _CONFIG)
    if declared.engine in (PYTORCH, ENSEMBLE):
        asked = "PyTorch" if declared.engine == PYTORCH else "an ensemble"
        raise Cause.NOT_OFFERED.error(f"{_CONFIG} asks for {asked}, but only ONNX models can be uploaded")
    if "/" in declared.file_name or declared.file_name == "..":
        raise Cause.BAD_REQUEST.error(f"default_model_filename {quoted(declared.file_name)} is outside the upload")
    return declared


def write_chunk(path: Path, offset: int, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)
    except OSError as failure:
        raise Cause.TOO_LARGE.error(f"the server cannot store the upload: {failure.strerror}") from None


class Store:
    """This server's folder of uploads, made at the first one. It is locked, so a dead server's can be told apart."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent or Path(tempfile.gettempdir())
        self._root: Path | None = None

    def new_folder(self) -> Path:
        try:
            if self._root is None or not self._root.exists():  # cleaners remove old temporary folders
                self._remove_orphans()
                self._root = Path(tempfile.mkdtemp(prefix=_STORE_PREFIX, dir=self._parent))
                fcntl.flock(os.open(self._root, os.O_RDONLY), fcntl.LOCK_EX)
            return Path(tempfile.mkdtemp(dir=self._root))
        except OSError as failure:
            raise Cause.OUT_OF_SERVICE.error(f"uploads cannot be stored: {failure.strerror} (upload_dir)") from None

    def close(self) -> None:
        if self._root is not None:
            shutil.rmtree(self._root, ignore_errors=True)

    def _remove_orphans(self) -> None:
        for root in self._parent.glob(f"{_STORE_PREFIX}*"):
            # An empty one may be another server's, which is about to lock it.
            if root.lstat().st_uid != os.getuid() or not root.is_dir() or not any(root.iterdir()):
                continue
            descriptor = os.open(root, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(root, ignore_errors=True)
            except BlockingIOError:
                continue
            finally:
                os.close(descriptor)
