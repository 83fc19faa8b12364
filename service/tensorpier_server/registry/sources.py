"""Where models are found: a folder, flat or in Triton's layout, and sources given by name."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry import foreign, hub
from tensorpier_server.registry.config_syntax import Parsed
from tensorpier_server.registry.model_config import ModelConfig, read_model_config
from tensorpier_server.spec.backends import BY_SUFFIX, ENSEMBLE, backend_for
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.spec.python_files import defines_a_model

_ONLY_VERSION = "1"
_LONGEST_PATH = 300


class Located(NamedTuple):
    """A model's files, and the config that they are served under."""

    files: dict[str, Path]  # by version
    config: ModelConfig
    folder: Path | None = None  # where its config is, unless it is a lone file


class Sources:
    """Finds the operator's models: those in the `models` folders, and those that a `model` setting gives a source."""

    def __init__(self, folders: Sequence[Path], tables: Mapping[str, ModelTable]) -> None:
        self._folders = list({folder.resolve(): folder for folder in folders}.values())
        self._tables = tables
        self._named = {name: table.source for name, table in tables.items() if table.source is not None}
        if orphans := tables.keys() - self._named.keys() - self._scan().keys():
            where = (
                f"{' or '.join(map(str, folders))} has no model of that name" if folders else "no models folder is set"
            )
            raise Cause.NOT_FOUND.error(f"model.{min(orphans)} has no source, and {where}")

    def names(self) -> list[str]:
        return sorted({*self._named, *(name for name, _ in self._listed())})

    def locate(self, name: str, refresh: bool, override: Parsed | None = None) -> Located:
        """Finds a model's files, downloading them if need be. `override` replaces the config on disk. This blocks."""
        located = self._locate(name, refresh, override)
        return located._replace(config=located.config.with_settings(self._tables.get(name, ModelTable())))

    def paths(self, name: str) -> list[Path]:
        """The files or folders that claim this name, whether or not they exist. None for the hub's. This blocks."""
        if (source := self._named.get(name)) is None:
            return self._scan(name).get(name, [])
        return [] if _is_on_hub(source) else self._within(Path(source).expanduser(), name)

    def _locate(self, name: str, refresh: bool, override: Parsed | None) -> Located:
        if _is_on_hub(source := self._named.get(name, "")):
            return Located({_ONLY_VERSION: hub.fetch(source, refresh)}, read_model_config(None, override))
        paths = self.paths(name)
        if not paths:
            raise Cause.NOT_FOUND.error("it is no longer in the model folder")
        if len(paths) > 1:
            first, second = (path.name if paths[0].parent == paths[1].parent else path for path in paths[:2])
            raise Cause.BAD_REQUEST.error(f"both {first} and {second} claim its name; rename one")
        try:
            if paths[0].is_dir():
                return _locate_versions(paths[0], read_model_config(paths[0], override))
        except OSError as failure:
            path = quoted(str(failure.filename), _LONGEST_PATH)
            raise Cause.NOT_FOUND.error(f"cannot read {path}: {failure.strerror}") from None
        return Located({_ONLY_VERSION: paths[0]}, read_model_config(None, override))

    @classmethod
    def _within(cls, source: Path, name: str) -> list[Path]:
        """The model that a named source means.

        KServe gives one folder, whatever it fetched: a model's folder, a file, or a folder of models.
        """
        with contextlib.suppress(OSError):
            found = cls([source], {})._scan()
            if not (source / "config.pbtxt").exists() and not any(key == "model" or key.isdecimal() for key in found):
                return next(iter(found.values())) if len(found) == 1 else found.get(name, [source])
        return [source]

    def _scan(self, prefix: str = "") -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for name, path in sorted(self._listed(prefix)):
            found.setdefault(name, []).append(Path(path))
        return found

    def _listed(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        for folder in filter(Path.is_dir, self._folders):
            yield from self._listed_in(folder, prefix)

    @staticmethod
    def _listed_in(folder: Path, prefix: str) -> Iterator[tuple[str, str]]:
        """The name and path of each model in the folder. It makes no `Path`s, as each index lists thousands."""
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if not name.startswith(prefix) or name.startswith((".", "__")) or not name.isprintable():
                    continue
                stem, _, suffix = name.rpartition(".")
                # A link's target can be missing or a loop, for which only `isdir` does not raise.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    yield name, entry.path
                elif stem and f".{suffix.lower()}" in BY_SUFFIX and (suffix != "py" or defines_a_model(Path(entry))):
                    yield stem, entry.path


def _is_on_hub(source: str) -> bool:
    return source.lower().startswith(hub.SCHEME)


def _locate_versions(folder: Path, config: ModelConfig) -> Located:
    numbered = sorted(path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir())
    # Triton skips a number with a leading zero, so people add one to set a version aside.
    plain = [path for path in numbered if path.name == str(int(path.name))]
    versions = {int(path.name): path for path in plain or numbered}
    if config.backend == ENSEMBLE:  # its version folders are empty, so git and some copies leave them out
        return Located({str(version): folder for version in config.serves(list(versions) or [1])}, config, folder)
    usual = [f"model{suffix}" for suffix, backend in BY_SUFFIX.items() if config.backend in (None, backend)]
    names = [config.file_name] if config.file_name else usual
    if not versions and _first_present(folder, names).exists():
        versions = {int(_ONLY_VERSION): folder}
    if not versions:
        foreign.refuse_contents(folder)
        raise Cause.NOT_FOUND.error(f"its folder holds no VERSION/{' or '.join(names)}")
    files = {}
    for version in config.serves(list(versions)):
        file = _first_present(versions.get(version, folder / str(version)), names)
        if file.is_dir():  # Triton's form for a model of many files
            file /= f"model{backend_for(file, config.backend).suffix}"
        files[str(version)] = file
    return Located(files, config, folder)


def _first_present(folder: Path, names: list[str]) -> Path:
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])
