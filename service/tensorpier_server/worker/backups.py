"""Copies the tensors that only an accelerator holds to host memory, so that they outlast their worker."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.driver import Stream
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.bindings import Backup
from tensorpier_server.worker.store import WorkerStore

# The promise is a second, and the rest of it is for the copy. Most results are freed or changed again sooner than this.
_UNCHANGED_SECONDS = 0.5
_POLL_SECONDS = 0.1
# Runs' results leave the device by the same link, and wait for one piece at most.
_PIECE_BYTES = 4 * 1024 * 1024


class Backups:
    """Backs up each tensor that has stopped changing. It has its own thread and stream, so it is in no run's time."""

    def __init__(self, store: WorkerStore, stream: Stream, results: Arena, report: Callable[[Backup], None]) -> None:
        self._store = store
        self._stream = stream
        self._results = results
        self._report = report

    def copy_for_ever(self) -> None:
        with self._stream.current():
            while True:
                time.sleep(_POLL_SECONDS)
                self.copy_those_unchanged_since(time.monotonic() - _UNCHANGED_SECONDS)

    def copy_those_unchanged_since(self, moment: float) -> None:
        """The smallest go first, as far as there is room."""
        store = self._store
        with store.lock:
            sizes = {key: store.entries[key].tensor.nbytes for key, at in store.unsaved.items() if at < moment}
            entries = list(store.entries.values()) if sizes else []
        room = store.backup_room - sum(backup.nbytes for entry in entries if (backup := entry.backup) is not None)
        del entries  # or they could not be freed during the copies
        for key in sorted(sizes, key=sizes.__getitem__):
            if sizes[key] > room:
                return
            room -= sizes[key] * self._back_up(key, moment)

    def _back_up(self, key: Hashable, moment: float) -> bool:
        store = self._store
        with store.lock:
            if store.unsaved.get(key, moment) >= moment or (entry := store.entries[key]).writers:
                return False
            version = entry.version

        def is_unchanged() -> bool:
            return key in store.unsaved and entry.version == version and not entry.writers

        try:
            array = self._download(entry.tensor, is_unchanged)
        except (RuntimeError, MemoryError, OSError):  # a lane ends the worker if the device is poisoned
            return False
        with store.lock:
            if not is_unchanged():
                return False
            del store.unsaved[key]
            entry.backup = array
            backup = entry.report(key, self._results)
        self._report(backup)
        return True

    def _download(self, tensor: Any, is_wanted: Callable[[], bool]) -> Array:
        """It stops early, with the array unfinished, once the copy is not wanted."""
        array = self._results.empty(tuple(tensor.shape), self._stream.dtype_of(tensor), lasting=True)
        source, flat, step = tensor.reshape(-1), array.reshape(-1), _PIECE_BYTES // array.itemsize
        for start in range(0, flat.size, step):
            if not is_wanted():
                break
            self._download_into(flat[start : start + step], source[start : start + step])
        return array

    def _download_into(self, room: Array, piece: Any) -> None:
        landed = self._stream.download(piece, lambda *_: room)
        self._stream.record().synchronize()
        if landed is not room:
            room[...] = landed
