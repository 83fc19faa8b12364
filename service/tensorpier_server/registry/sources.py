"""Where models are found: a folder or a bucket, flat or in Triton's layout, and sources given by name."""

import contextlib
import logging
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.common.store_urls import StoreUrl, is_store_url, parse_store_url
from tensorpier_server.registry import checkpoints, foreign, hub, hub_uri
from tensorpier_server.registry.client_configs import require_operators_choice
from tensorpier_server.registry.config_syntax import Parsed
from tensorpier_server.registry.lfs import refuse_pointer
from tensorpier_server.registry.model_config import ModelConfig, read_config_fields
from tensorpier_server.registry.model_names import model_name
from tensorpier_server.registry.stored_models import StoredModels
from tensorpier_server.spec.backends import (
    BY_SUFFIX,
    ENSEMBLE,
    ONNX_RUNTIME,
    OTHER_SUFFIXES,
    TRANSFORMERS,
    Backend,
    backend_for,
    is_model_file,
)
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.store.scratch import ScratchFolder

_ONLY_VERSION = "1"
_LONGEST_PATH = 300

log = logging.getLogger(__name__)


class Located(NamedTuple):
    """A model's files, and the config that they are served under."""

    files: dict[str, Path]  # by version
    config: ModelConfig
    folder: Path | None = None  # where its config is, unless it is a lone file
    immutable: bool = False  # its files are in the hub's cache, which only ever replaces them whole


class Sources:
    """Finds the operator's models: those in the `models` folders, and those that a `model` setting gives a source."""

    def __init__(
        self,
        folders: Sequence[Path | StoreUrl],
        tables: Mapping[str, ModelTable],
        downloads: Callable[[], Path] | None = None,
        earlier: StoredModels | None = None,
    ) -> None:
        """`downloads` gives the folder for copies from object storage, which is not contacted yet at the start."""
        self.named = {name: table.source for name, table in tables.items() if table.source is not None}
        self._given = folders
        self.folders = [folder for folder in folders if isinstance(folder, Path)]
        self._tables = tables
        self._downloads = downloads or ScratchFolder().path
        self._stored = StoredModels(
            [url for url in folders if isinstance(url, StoreUrl)],
            {name: parse_store_url(source) for name, source in self.named.items() if is_store_url(source)},
            self._downloads,
            earlier,
        )
        self._skipped: set[Path] = set()
        if not self.unreachable():
            self.require_tables_to_have_models()

    def changed_to(self, folders: Sequence[Path | StoreUrl], tables: Mapping[str, ModelTable]) -> "Sources":
        """The sources after a reload. This blocks.

        A new repository must be there already, or a slip in its name would unload every model of the old one.
        """
        if (folders, tables) == (self._given, self._tables):
            return self
        changed = Sources(folders, tables, self._downloads, self._stored)
        for added in (each for each in folders if each not in self._given):
            if isinstance(added, Path) and _identity(added) is None:
                raise Cause.NOT_FOUND.error(f"models: there is no folder {added}")
            if isinstance(added, StoreUrl) and added in changed._stored.failures:
                raise Cause.NOT_FOUND.error(f"models: {changed._stored.failures[added]}")
        return changed

    def differs_for(self, name: str, other: "Sources") -> bool:
        """Whether the other gives this model another source or other settings. This blocks."""
        if self._tables.get(name, ModelTable()) != other._tables.get(name, ModelTable()):
            return True
        return self._given != other._given and name not in self.named and self.paths(name) != other.paths(name)

    def local_paths(self, name: str) -> list[Path]:
        """Its `paths`, unless they are copies from object storage. This blocks."""
        return [] if self._stored.paths(name) else self.paths(name)

    def require_tables_to_have_models(self) -> None:
        if orphans := self._tables.keys() - self.known_names():
            folders = " or ".join(map(str, self._given))
            where = f"{folders} has no model of that name" if folders else "no models folder is set"
            raise Cause.NOT_FOUND.error(f"model.{min(orphans)} has no source, and {where}")

    def unreachable(self) -> list[str]:
        """Why some repositories cannot be listed now."""
        absent = [f"there is no folder {folder}" for folder in self.folders if _identity(folder) is None]
        return absent + list(self._stored.failures.values())

    def named_paths(self) -> list[Path]:
        return [Path(source).expanduser() for source in self.named.values() if "://" not in source]

    def names(self) -> list[str]:
        """This blocks, for as long as an object store takes to answer."""
        self._stored.list_again()
        return self.known_names()

    def known_names(self) -> list[str]:
        """Like `names`, but with the latest listing of each object store."""
        return sorted({*self.named, *self._stored.names(), *(name for name, _ in self._listed())})

    def fetch(self, name: str, refresh: bool) -> None:
        """Downloads a model that is in object storage. An earlier copy serves unless `refresh`. This blocks."""
        if name not in self.named or is_store_url(self.named[name]):
            self._stored.fetch(name, refresh)

    def locate(self, name: str, refresh: bool, override: Parsed | None = None, pinned: str | None = None) -> Located:
        """Finds a model's files, downloading them if need be. This blocks.

        `override` replaces the config on disk, and a `pinned` version the config's version policy.
        """

        def on_disk() -> tuple[Collection[Path], Backend | None]:
            own = self._locate(name, False, None)
            return own.files.values(), own.config.backend

        located = self._locate(name, refresh, override, pinned)
        if pinned is not None and pinned not in located.files:
            raise Cause.NOT_FOUND.error(
                f"it has no version {pinned} to be pinned to, but only {', '.join(located.files)}"
            )
        if override is not None:
            require_operators_choice(located.files.values(), located.config.backend, on_disk)
            if _trusts_code(located) and not _trusts_code(self._locate(name, False, None)):
                raise Cause.NOT_PERMITTED.error("only the server's own settings may set trust_remote_code")
        for file in located.files.values():
            if not backend_for(file).package:  # any other is checked as its snapshot is taken
                refuse_pointer(file)
            self._mention_checkpoint(name, file, located.config)
        return located

    def paths(self, name: str) -> list[Path]:
        """The files or folders that claim this name, whether or not they exist. None for the hub's. This blocks."""
        if (source := self.named.get(name)) is None:
            return _preferred(self._scan(name).get(name, []) + self._stored.paths(name))
        if _is_on_hub(source):
            return []
        path = self._stored.paths(name)[0] if is_store_url(source) else Path(source).expanduser()
        within = self._within(path, name)
        # A clone from the hub may hold an export, which serves unless a task is set. Its other folders are no models.
        is_export = all(
            each.is_file() or (each / "config.pbtxt").exists() or _holds_a_model_file(each) for each in within
        )
        return [path] if checkpoints.is_checkpoint(path) and (self._tables[name].task or not is_export) else within

    def _locate(self, name: str, refresh: bool, override: Parsed | None, pinned: str | None = None) -> Located:
        located = self._find(name, refresh, override, table := self._tables.get(name, ModelTable()), pinned)
        is_python = all(backend_for(file, located.config.backend).own_processes for file in located.files.values())
        located = located._replace(config=located.config.with_parameters_read(is_python, override).with_settings(table))
        return located._replace(config=located.config.for_a_checkpoint()) if all(_are_checkpoints(located)) else located

    def _find(
        self, name: str, refresh: bool, override: Parsed | None, table: ModelTable, pinned: str | None
    ) -> Located:
        def config(folder: Path | None) -> ModelConfig:
            return read_config_fields(folder, override).with_settings(table)

        if _is_on_hub(source := self.named.get(name, "")):
            file = hub.fetch(source, refresh, table.trust_remote_code)
            return Located({_ONLY_VERSION: file}, config(None), immutable=True)
        self.fetch(name, refresh)
        paths = self.paths(name)
        if not paths:
            raise Cause.NOT_FOUND.error("it is no longer in the model folder")
        if len(paths) > 1:
            first, second = (path.name if paths[0].parent == paths[1].parent else path for path in paths[:2])
            raise Cause.BAD_REQUEST.error(f"both {first} and {second} claim its name; rename one")
        try:
            if paths[0].is_dir():
                versions, own = self._version_folders(name, paths[0]), config(paths[0])
                if pinned is not None:  # if it is missing, the caller lists those that are there
                    own = own._replace(only_versions=tuple({int(pinned)} & versions.keys()), latest_versions=0)
                return _locate_versions(paths[0], versions, own)
        except OSError as failure:
            path = quoted(str(failure.filename), _LONGEST_PATH)
            raise Cause.NOT_FOUND.error(f"cannot read {path}: {failure.strerror}") from None
        return Located({_ONLY_VERSION: paths[0]}, config(None))

    def _mention_checkpoint(self, name: str, file: Path, config: ModelConfig) -> None:
        """Someone who has cloned a model from the hub may not expect to get its export."""
        if backend_for(file, config.backend) != ONNX_RUNTIME or config.message is not None or file in self._skipped:
            return
        if any(map(checkpoints.is_checkpoint, file.parents[:2])):
            self._skipped.add(file)
            log.warning("model %r is %s; to serve the Hugging Face model beside that, set `task`", name, file)

    @classmethod
    def _within(cls, source: Path, name: str) -> list[Path]:
        """The model that a named source means.

        KServe gives one folder, whatever it fetched: a model's folder, a file, or a folder of models.
        """
        with contextlib.suppress(OSError):
            listed = cls([source], {})._scan()
            found = {key: paths for key, paths in listed.items() if key.isdecimal() or _may_be_a_model(paths[0])} or {
                key: paths for key, paths in listed.items() if checkpoints.is_checkpoint(paths[0])
            }
            if not (source / "config.pbtxt").exists() and not any(key == "model" or key.isdecimal() for key in found):
                usual = _preferred([path for paths in found.values() for path in paths])
                if name not in found and len(others := [key for key in found if {*found[key]} & {*usual}]) == 1:
                    name = others[0]
                return _preferred(found.get(name, [source]))
        return [source]

    def _scan(self, prefix: str = "") -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for name, path in sorted(self._listed(prefix)):
            found.setdefault(name, []).append(Path(path))
        return found

    def _listed(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """The name and path of each model in the local folders."""
        for identity, folder in {_identity(folder): folder for folder in self.folders}.items():
            if identity is None:
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith(prefix):
                        # A link's target can be missing or a loop, for which only `isdir` does not raise.
                        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                        if name := model_name(entry.path, is_folder):
                            yield name, entry.path

    def _version_folders(self, name: str, folder: Path) -> dict[int, Path]:
        inside = sorted(path for path in folder.iterdir() if model_name(str(path), True) and os.path.isdir(path))  # noqa: PTH112
        numbered = [path for path in inside if path.name.isdecimal()]
        # Triton skips a number with a leading zero, so people add one to set a version aside.
        plain = [path for path in numbered if path.name == str(int(path.name))]
        versions = {int(path.name): path for path in plain or numbered}
        skipped = [path for path in inside if path not in versions.values() and path not in self._skipped]
        for path in skipped:
            if path in numbered or (not path.name.startswith("model.") and _holds_a_model_file(path)):
                self._skipped.add(path)
                log.warning("model %r: the folder %r is skipped, as a version is a plain number", name, path.name)
        return versions


def _preferred(paths: list[Path]) -> list[Path]:
    """A `.pt` or `.ort` file gives way to any other, as it is often what that was exported from, or to."""
    return [path for path in paths if path.suffix.lower() not in OTHER_SUFFIXES or path.is_dir()] or paths


def _identity(folder: Path) -> tuple[int, int] | None:
    """None unless it is a folder. Its resolved path would not do: that of /proc/PID/root/models is /models."""
    try:
        status = folder.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None


def _holds_a_model_file(folder: Path) -> bool:
    return any(os.path.exists(folder / f"model{suffix}") for suffix in BY_SUFFIX)  # noqa: PTH110 (it never raises)


def _may_be_a_model(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return not path.is_dir() or any(
            each.name == "config.pbtxt" or each.name.isdecimal() or each.stem == "model" for each in path.iterdir()
        )
    return False


def _is_on_hub(source: str) -> bool:
    return source.lower().startswith(hub_uri.SCHEME)


def _are_checkpoints(located: Located) -> list[bool]:
    return [backend_for(file, located.config.backend) == TRANSFORMERS for file in located.files.values()]


def _trusts_code(located: Located) -> bool:
    return any(_are_checkpoints(located)) and located.config.for_a_checkpoint().settings.trust_remote_code


def _locate_versions(folder: Path, versions: dict[int, Path], config: ModelConfig) -> Located:
    if config.backend == ENSEMBLE:  # its version folders are empty, so git and some copies leave them out
        return Located({str(version): folder for version in config.serves(list(versions) or [1])}, config, folder)
    usual = [f"model{suffix}" for suffix, backend in BY_SUFFIX.items() if config.backend in (None, backend)]
    names = [config.file_name] if config.file_name else usual or [checkpoints.CONFIG]
    if not versions and (_model_in(folder, names, config).exists() or _means_checkpoint(folder, config)):
        versions = {int(_ONLY_VERSION): folder}
    if not versions:
        foreign.refuse_contents(folder)
        raise Cause.NOT_FOUND.error(f"its folder holds no VERSION/{' or '.join(names)}")
    files = {}
    for version in config.serves(list(versions)):
        file = _model_in(versions.get(version, folder / str(version)), names, config)
        if file.is_dir():  # Triton's form for a model of many files
            backend = backend_for(file, config.backend)
            file /= backend.file_name or f"model{backend.suffix}"
        files[str(version)] = file
    return Located(files, config, folder)


def _model_in(folder: Path, names: list[str], config: ModelConfig) -> Path:
    """A model's file comes before the checkpoint beside it, which it often reads or was exported from."""
    file = next((folder / name for name in names if (folder / name).exists()), folder / names[0])
    if _means_checkpoint(folder, config) and (config.settings.task or not (file.exists() and is_model_file(file))):
        return folder / checkpoints.CONFIG
    return file


def _means_checkpoint(folder: Path, config: ModelConfig) -> bool:
    return config.backend in (None, TRANSFORMERS) and not config.file_name and checkpoints.is_checkpoint(folder)
