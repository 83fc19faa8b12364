"""`state_dir`: the folder that one server locks, with its database, its uploads and its models' snapshots."""

import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tensorpier_server.settings import Settings, SettingsError
from tensorpier_server.store.database import Database
from tensorpier_server.store.scratch import ScratchFolder, lock_folder

_DATABASE, _UPLOADS, _SNAPSHOTS = "state.sqlite", "uploads", "snapshots"

log = logging.getLogger(__name__)


class StateDir:
    """Where a server's state is. Without a `path`, the state is temporary and ends with the server."""

    def __init__(self, path: Path | None, upload_dir: Path | None, closers: ExitStack) -> None:
        self.path = path
        # Shared memory is the one place to write in a container that has a read-only root and no volume.
        self._temporary = [closers.enter_context(closing(ScratchFolder(at))).path for at in (None, Path("/dev/shm"))]
        self.uploads_folder: Callable[[], Path]
        self._upload_homes: list[Path] = []
        if path is None:
            self.database = closers.enter_context(closing(Database(None)))
            self.uploads_folder = closers.enter_context(closing(ScratchFolder(upload_dir))).path
            return
        path.mkdir(0o700, parents=True, exist_ok=True)
        closers.callback(os.close, lock_folder(path))
        if not (path / _DATABASE).exists() and (taken := {_UPLOADS, _SNAPSHOTS} & {*os.listdir(path)}):  # noqa: PTH208
            raise SettingsError(f"state_dir: {path} holds {min(taken)!r} but no {_DATABASE}; give it an empty folder")
        self.database = closers.enter_context(closing(Database(path / _DATABASE)))
        # Several servers may share an `upload_dir`.
        uploads = upload_dir.absolute() / f"tensorpier-{self.database.server_id()}" if upload_dir else path / _UPLOADS
        self.uploads_folder = lambda: _made(uploads)
        self._upload_homes = [uploads, path / _UPLOADS]
        # By name, as one folder has many spellings, and may have been moved.
        self._remove_all_but(uploads, {Path(each.folder).name for each in self.database.uploads().values()})
        self._remove_all_but(path / _SNAPSHOTS, ())
        closers.callback(self._remove_all_but, path / _SNAPSHOTS, ())

    def snapshot_folders(self) -> list[Callable[[], Path]]:
        """The folders to try, in order. Each call makes one if need be, or raises OSError."""
        if (path := self.path) is None:
            return self._temporary
        return [lambda: _made(path / _SNAPSHOTS), *self._temporary]

    def relative(self, folder: Path) -> str:
        return str(folder.relative_to(self.path) if self.path and folder.is_relative_to(self.path) else folder)

    def resolve(self, stored: str) -> Path:
        """Where an upload is: where uploads go now, if it has been moved along, or else where it was written."""
        written = Path(self.path or "", stored)
        return next(filter(os.path.isdir, (home / written.name for home in self._upload_homes)), written)

    @staticmethod
    def _remove_all_but(parent: Path, kept: Collection[str]) -> None:
        for folder in parent.glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)


def _made(folder: Path) -> Path:
    folder.mkdir(0o700, exist_ok=True)
    return folder


@contextmanager
def open_state_dir(settings: Settings) -> Iterator[StateDir]:
    """State that exists and cannot be used stops the start, since serving without it would give other answers."""
    path = settings.state_dir or _default_for(settings.http_port)
    with ExitStack() as closers:
        try:
            state = StateDir(path and path.absolute(), settings.upload_dir, closers)
        except BlockingIOError:
            raise SettingsError(
                f"state_dir: another server is using {path}; stop it, or give this one another http_port or state_dir"
            ) from None
        except (OSError, sqlite3.Error) as failure:
            reason = f"state_dir: {path} cannot be used: {getattr(failure, 'strerror', failure)}"
            if settings.state_dir or _holds_state(path):
                raise SettingsError(reason) from None
            log.warning("%s; uploads, loads and usage will end with this server", reason)
            state = StateDir(None, settings.upload_dir, closers)
        yield state


def _default_for(http_port: int) -> Path | None:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (it never raises)
    return Path(home, "tensorpier", str(http_port)) if http_port and Path(home).is_absolute() else None


def _holds_state(path: Path | None) -> bool:
    try:
        return path is not None and (path / _DATABASE).stat().st_size > 0
    except OSError:
        return False
