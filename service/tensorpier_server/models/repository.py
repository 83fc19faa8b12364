"""The models that a server knows, and their loading and unloading."""

import asyncio
import itertools
import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tensorpier.protocol.documents import ModelState
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.diagnostics import explain
from tensorpier_server.models.model import Model
from tensorpier_server.models.model_config import Declared
from tensorpier_server.models.onnx_file import OnnxFile, fingerprint
from tensorpier_server.models.sources import Sources
from tensorpier_server.models.statistics import Counters, ModelStatistics
from tensorpier_server.targets import Host

_PARALLEL_LOADS = 8
_NAMES_LISTED = 20

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    name: str
    serving: dict[str, Model] = field(default_factory=dict)  # by version, in rising order
    failures: dict[str, str] = field(default_factory=dict)  # by version; "" where none was found
    counters: dict[str, Counters] = field(default_factory=lambda: defaultdict(Counters))
    changes: set[asyncio.Task[None]] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Repository:
    def __init__(self, sources: Sources, host: Host, memory_limit: int) -> None:
        self._sources = sources
        self._host = host
        self._memory_limit = memory_limit
        self._entries = {name: _Entry(name) for name in sources.names()}
        self._serials = itertools.count()
        self._load_slots = asyncio.Semaphore(_PARALLEL_LOADS)
        # Downloads are long, and must not take the threads that decode requests.
        self._finders = ThreadPoolExecutor(_PARALLEL_LOADS, "find-model")

    def load_all(self) -> asyncio.Future[list[BaseException | None]]:
        """Start loading every model. Failures are logged and listed in the index."""
        loads = [self._start_load(entry, refresh=False) for entry in self._entries.values()]
        return asyncio.gather(*loads, return_exceptions=True)

    async def load(self, name: str) -> None:
        """Load or reload a model. A version that fails to reload keeps serving as it was."""
        self._discover()
        await asyncio.shield(self._start_load(self._entry(name), refresh=True))

    async def unload(self, name: str) -> None:
        entry = self._entry(name)
        async with entry.lock:
            self._replace(entry, {})
            entry.failures = {}
        log.info("model %r is unloaded", name)

    def find(self, name: str, version: str = "") -> Model:
        """The named version, or the highest one that is serving."""
        entry = self._entry(name)
        if entry.serving and not version:
            return next(reversed(entry.serving.values()))
        if version in entry.serving:
            return entry.serving[version]
        if entry.changes:
            raise Cause.UNAVAILABLE.error(f"model {name!r} is still loading")
        if failure := entry.failures.get(version) or (not entry.serving and next(iter(entry.failures.values()), "")):
            raise Cause.OUT_OF_SERVICE.error(failure)
        if entry.serving:
            versions = ", ".join(entry.serving)
            raise Cause.NOT_FOUND.error(f"model {name!r} has no version {quoted(version)}; it has {versions}")
        raise Cause.NOT_FOUND.error(f"model {name!r} is not loaded; load it to use it")

    async def loaded(self, name: str) -> None:
        """Wait for the loads of this model that are under way."""
        entry = self._entry(name)
        if entry.changes:
            await asyncio.wait(entry.changes)

    def versions(self, name: str) -> list[str]:
        return list(self._entry(name).serving)

    def index(self, ready_only: bool = False) -> list[ModelState]:
        self._discover()
        states: list[ModelState] = []
        for name, entry in sorted(self._entries.items()):
            reasons = {**entry.failures, **dict.fromkeys(entry.serving, "")}
            if not reasons or (entry.changes and not entry.serving):
                reasons = dict.fromkeys(entry.counters or [""], "loading" if entry.changes else "unloaded")
            for version, reason in sorted(reasons.items(), key=lambda item: int(item[0] or 0)):
                state = "UNAVAILABLE" if reason else "READY"
                states.append({"name": name, "version": version, "state": state, "reason": reason})
        return [state for state in states if state["state"] == "READY"] if ready_only else states

    def statistics(self, name: str, version: str) -> list[ModelStatistics]:
        """For one version, for one model if `version` is empty, or for all if `name` is too."""
        if name:
            model = self.find(name, version)
            models = [model] if version else list(self._entry(name).serving.values())
        else:
            models = [model for entry in self._entries.values() for model in entry.serving.values()]
        return [model.counters.report(model.name, model.version) for model in models]

    def _discover(self) -> None:
        names = set(self._sources.names())
        for name in names - self._entries.keys():
            self._entries[name] = _Entry(name)
        for name in self._entries.keys() - names:
            if not self._entries[name].serving and not self._entries[name].changes:
                del self._entries[name]

    def _entry(self, name: str) -> _Entry:
        entry = self._entries.get(name)
        if entry is None:
            names = [repr(known) for known in itertools.islice(self._entries, _NAMES_LISTED)]
            listed = ", ".join(names) + (" and more" if len(self._entries) > len(names) else "")
            raise Cause.NOT_FOUND.error(f"unknown model {quoted(name)}; the models are: {listed or 'none'}")
        return entry

    def _start_load(self, entry: _Entry, refresh: bool) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            entry.changes.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("%s", task.exception())

        task = asyncio.create_task(self._load(entry, refresh))
        entry.changes.add(task)
        task.add_done_callback(finished)
        return task

    async def _load(self, entry: _Entry, refresh: bool) -> None:
        async with entry.lock, self._load_slots:
            loop = asyncio.get_running_loop()
            try:
                files, declared = await loop.run_in_executor(self._finders, self._sources.locate, entry.name, refresh)
            except Exception as failure:
                error = _failed_to_load(f"model {entry.name!r}", failure)
                entry.failures = {} if entry.serving else {"": str(error)}
                raise error from None
            serving: dict[str, Model] = {}
            errors: dict[str, OdlaError] = {}
            for version in sorted(files, key=int):
                try:
                    serving[version] = await self._load_version(entry, version, files[version], declared)
                except Exception as failure:
                    errors[version] = _failed_to_load(f"model {entry.name!r} version {version}", failure)
                    if version in entry.serving:
                        serving[version] = entry.serving[version]
            self._replace(entry, serving or entry.serving)
            entry.failures = {version: str(error) for version, error in errors.items()}
            if errors:
                raise next(iter(errors.values())).cause.error("; ".join(entry.failures.values()))

    async def _load_version(self, entry: _Entry, version: str, path: Path, declared: Declared) -> Model:
        key = f"model {next(self._serials)}"
        file = OnnxFile(path, fingerprint(path), self._memory_limit)
        description = await self._host.load(key, file, partial(self._lost, entry, version, key))
        try:
            return Model(entry.name, version, key, description, declared, entry.counters[version])
        except OdlaError:
            self._host.unload(key)
            raise

    def _replace(self, entry: _Entry, serving: dict[str, Model]) -> None:
        for version, model in entry.serving.items():
            if serving.get(version) is not model:
                model.retire(partial(self._host.unload, model.target.key))
        entry.serving = serving

    def _lost(self, entry: _Entry, version: str, key: str, error: OdlaError) -> None:
        """A restarted worker could not restore this version, so load whatever is on disk now."""
        if version in entry.serving and entry.serving[version].target.key == key:
            log.error("model %r version %s was lost with the worker: %s", entry.name, version, error)
            del entry.serving[version]
            self._start_load(entry, refresh=False)


def _failed_to_load(label: str, failure: Exception) -> OdlaError:
    error = explain(failure)
    return error.cause.error(f"{label} failed to load: {error}")
