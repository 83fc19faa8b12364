"""Private copies of the operator's models, so that a loaded model is the same whatever happens to its files.

Workers map weights into memory, and read them again after each eviction and restart.
"""

import asyncio
import errno
import glob
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.registry import checkpoints, foreign
from tensorpier_server.registry.config_syntax import FILE_NAME
from tensorpier_server.registry.file_changes import Stamps, is_being_written, stamp
from tensorpier_server.registry.lfs import refuse_pointer
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.python_folders import layout_of
from tensorpier_server.registry.sources import Located
from tensorpier_server.spec.backends import DEFAULT_BACKEND, Backend, backend_for
from tensorpier_server.spec.load_specs import ModelFile, SampleInput

# The first place also holds the state, so a copy leaves it this much unless there is no other.
_SPARE_BYTES = 256 * 1024 * 1024
_WAIT_FOR_WRITERS_SECONDS = 2.0
_POLL_SECONDS = 0.1
_PARALLEL_COPIES = 4
_LOG_SUFFIXES = (".log", ".out", ".swp")


class Snapshot(NamedTuple):
    """One version's files and config, as they were at one moment."""

    file: ModelFile
    config: ModelConfig
    folder: Path | None = None  # the copy; an upload's files need none
    home: Path | None = None  # in the copy, a Python model's own folder

    def discard(self) -> None:
        if self.folder is not None:
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, self.folder, True)


class DoesNotFitError(Exception):
    """A model was measured and not copied, as it is larger than the memory that it was offered."""

    def __init__(self, size: int) -> None:
        self.size = size


class Snapshots:
    """Makes folders for copies, in the first of several places that has room."""

    def __init__(self, places: Sequence[Callable[[], Path]]) -> None:
        self._places = places
        # Copies are long, and must not take the threads that decode requests.
        self._threads = ThreadPoolExecutor(_PARALLEL_COPIES, "copy-model")

    async def fill(self, copy_into: Callable[[Path, int], Snapshot]) -> Snapshot:
        """`copy_into` gets an empty folder, and the bytes of its disk that must stay free."""
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._fill, copy_into)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            work.add_done_callback(lambda done: done.exception() or done.result().discard())
            raise

    def _fill(self, copy_into: Callable[[Path, int], Snapshot]) -> Snapshot:
        first, *others = self._places
        for place, spare in [(first, _SPARE_BYTES), *((other, 0) for other in others), (first, 0)]:
            try:
                folder = Path(tempfile.mkdtemp(dir=place()))
                try:
                    return copy_into(folder, spare)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
            except OSError as failure:
                reason = failure.strerror
        raise Cause.UNAVAILABLE.error(f"it cannot be copied to state_dir or the temporary folder: {reason}")


class Original:
    """The operator's files of one version, from which its snapshot is taken."""

    def __init__(self, snapshots: Snapshots, number: str, located: Located, locate: Callable[[], Located]) -> None:
        """`located` is what `locate` has last found."""
        self.stamps: Stamps = {}  # of the model's file and its weights, from before they were last read
        self._snapshots = snapshots
        self._number = number
        self._located = located
        self._locate = locate

    @property
    def path(self) -> Path:
        return self._located.files[self._number]

    @property
    def config(self) -> ModelConfig:
        return self._located.config

    @property
    def backend(self) -> Backend:
        return backend_for(self.path, self._located.config.backend)

    async def take_snapshot(self, most_bytes: int) -> Snapshot:
        """Raises DoesNotFitError for a model of over `most_bytes`, and UNAVAILABLE for one that is changing."""
        give_up_at = time.monotonic() + _WAIT_FOR_WRITERS_SECONDS
        while True:
            try:
                return await self._snapshots.fill(lambda folder, spare: self._copy(folder, spare, most_bytes))
            except _ChangingError as changing:
                if time.monotonic() > give_up_at:
                    raise Cause.UNAVAILABLE.error(f"{changing} is still being written") from None
                await asyncio.sleep(_POLL_SECONDS)

    def _copy(self, folder: Path, spare: int, most_bytes: int) -> Snapshot:
        path, backend, config = self.path, self.backend, self._located.config
        self.stamps = {}
        if stamp(path) is None and path.parent.name.isdecimal():  # a version's folder
            foreign.refuse_contents(path.parent)
        if backend.own_processes:
            return self._copy_folder(folder, spare)
        if backend.file_name:
            return self._copy_checkpoint(folder, spare, most_bytes)
        if (size := self._measure(path)) > most_bytes:
            raise DoesNotFitError(size)
        if (
            config.backend is None and backend is DEFAULT_BACKEND
        ):  # it would take any file, another server's format included
            foreign.refuse_file(path)
        _copy_file(path, model := folder / "model" / path.name, spare)
        self._require_settled([path])
        # The copy is parsed, as a mapped file that is cut short would end this process.
        weights = {path.parent / name: model.parent / name for name in map(_confined, backend.external_files(model))}
        if (size := size + sum(map(self._measure, weights))) > most_bytes:
            raise DoesNotFitError(size)
        samples = [given.file for sample in config.samples for given in sample.inputs if given.file]
        data = {file: folder / "warmup" / str(at) / file.name for at, file in enumerate(samples) if file.is_file()}
        for source, copy in (weights | data).items():
            _copy_file(source, copy, spare)
        # rsync and its kin write a new file under a name like `.NAME.a1b2`, and replace the model before its weights.
        arriving = [each for file in weights for each in file.parent.glob(f".{glob.escape(file.name)}.*")]
        beside = [] if (home := self._located.folder) is None else [home / FILE_NAME, *config.named_files(home)]
        self._require_settled([*self.stamps, *arriving, *beside])
        self._require_same_config()
        file = ModelFile(backend, model, size, None, str(path.absolute()), repr(list(self.stamps.values())))
        return Snapshot(file, _with_data(config, data), folder)

    def _copy_folder(self, folder: Path, spare: int) -> Snapshot:
        """A Python model may read any of its files, or none, so they say nothing of the memory that it will take."""
        path, config, root = self.path, self.config, folder / "files"
        self._measure(path)
        try:
            layout = layout_of(path, self._located.folder)
        except OSError as failure:
            raise _unreadable(Path(failure.filename or path), failure) from None
        for place in layout.folders:
            (root / place).mkdir(parents=True, exist_ok=True)
        for place, source in layout.copies.items():
            self.stamps[source] = stamp(source)
            _copy_file(source, root / place, spare)
            (root / place).chmod(source.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR)  # it may run one
        for place, target in layout.links.items():
            (root / place).symlink_to(target)
        # A log that something keeps open in the folder must not stop the load.
        self._require_settled([file for file in self.stamps if file.suffix not in _LOG_SUFFIXES])
        self._require_same_config()
        file = ModelFile(self.backend, root / layout.file, 0, None, str(path.absolute()))
        data = {source: root / place for place, source in layout.copies.items()}
        return Snapshot(file, _with_data(config, data), folder, root / layout.home)

    def _copy_checkpoint(self, folder: Path, spare: int, most_bytes: int) -> Snapshot:
        """Only the files that a Hugging Face model needs. Its size is that of its weights."""
        home, config, root = self.path.parent, self.config.for_a_checkpoint(), folder / "model"

        # The hub's files need no watching, and a new link to one would look like a change.
        is_linked = self._located.immutable

        def measure(name: str) -> int:
            return (home / name).stat().st_size if is_linked else self._measure(home / name)

        def settled(name: str) -> Path:
            measure(name)
            return home / name

        try:
            names = checkpoints.files_in(home)
            needed = checkpoints.needed_files(names, settled, config.settings.trust_remote_code)
            size = sum(measure(name) * checkpoints.is_weights(name) for name in needed)
        except OSError as failure:
            raise _unreadable(Path(failure.filename or home), failure) from None
        if size > most_bytes:
            raise DoesNotFitError(size)
        for name in needed:
            (_link_file if is_linked else _copy_file)(home / name, root / name, spare)
        self._require_settled(list(self.stamps))
        if not is_linked and set(checkpoints.files_in(home)) != set(names):
            raise _ChangingError("its folder")
        self._require_same_config()
        return Snapshot(
            ModelFile(self.backend, root / checkpoints.CONFIG, size, None, str(home.absolute())), config, folder
        )

    def _measure(self, file: Path) -> int:
        self.stamps[file] = stamp(file)
        self._require_settled([file])
        refuse_pointer(file)
        try:
            return file.stat().st_size
        except OSError as failure:
            raise _unreadable(file, failure) from None

    def _require_settled(self, files: Sequence[Path]) -> None:
        for file in files:
            if is_being_written(file) or (file in self.stamps and stamp(file) != self.stamps[file]):
                raise _ChangingError(file.name)

    def _require_same_config(self) -> None:
        """The config and labels were read before the copy, which for a model that loads on first use is long ago."""
        located = self._locate()
        if self._number not in located.files:
            raise Cause.NOT_FOUND.error("its folder or its config no longer has this version")
        before, self._located = (self.path, self._located.config), located
        if before != (self.path, located.config):
            raise _ChangingError("its config")


class _ChangingError(Exception):
    """The text names what has changed during the copy, or may yet."""


def _confined(name: str) -> Path:
    relative = Path(os.path.normpath(name))
    if Path(name).is_absolute() or ".." in Path(name).parts or not relative.name or "\0" in name:
        raise Cause.BAD_REQUEST.error(f"it names the external data {quoted(name)}, which is outside its folder")
    return relative


def _copy_file(source: Path, copy: Path, spare: int) -> None:
    """An OSError is the destination's fault."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        if shutil.disk_usage(copy.parent).free < source.stat().st_size + spare:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        shutil.copyfile(source, copy)
    except OSError as failure:
        if failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise _unreadable(source, failure) from None


def _link_file(source: Path, link: Path, spare: int) -> None:
    """Copies it where it is on another file system, or is another user's."""
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.hardlink_to(source.resolve())
    except OSError:
        _copy_file(source, link, spare)


def _unreadable(file: Path, failure: OSError) -> OdlaError:
    return Cause.NOT_FOUND.error(f"cannot read {file}: {failure.strerror or failure}")


def _with_data(config: ModelConfig, copies: dict[Path, Path]) -> ModelConfig:
    """The config, with its warm-up reading the copies of its data files."""

    def moved(given: SampleInput) -> SampleInput:
        return given._replace(file=copies[given.file]) if given.file in copies else given

    return config._replace(samples=[each._replace(inputs=list(map(moved, each.inputs))) for each in config.samples])
