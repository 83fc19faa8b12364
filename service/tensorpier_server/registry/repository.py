"""The operator's models, and their loading and unloading."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.shared_calls import SharedCalls
from tensorpier_server.common.tracing import fault
from tensorpier_server.registry.attempts import Attempt
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.file_changes import stamp, stamps_under
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.python_version import version_for
from tensorpier_server.registry.snapshots import Original, Snapshots
from tensorpier_server.registry.sources import Located, Sources
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext, Version, failed_to_load
from tensorpier_server.spec.backends import backend_for
from tensorpier_server.store.database import Database, ModelChoice

_PARALLEL_LOADS = 8
_WATCH_SECONDS = 0.5
# A model that failed and has left its folder is looked for this long, as it may be on its way back.
_RETURN_SECONDS = 600

log = logging.getLogger(__name__)


class ComputedSource(NamedTuple):
    """Where one version of an ensemble or a saved computation comes from."""

    name: str
    number: str
    path: Path
    config: ModelConfig
    loads_steps: bool  # an admin asked for it, and so for the models that it calls


MakeComputed: TypeAlias = Callable[["Repository", ComputedSource, Counters], Version]


class Repository:
    """The operator's models by name. It loads and unloads them, and remembers across restarts what an admin chose."""

    def __init__(
        self,
        sources: Sources,
        load_context: ModelLoadContext,
        computed: MakeComputed,
        snapshots: Snapshots,
        database: Database,
    ) -> None:
        self.entries = {name: ModelEntry(name) for name in sources.known_names()}
        self.choices = database.model_choices()
        self._first_start = database.created()
        self.only: Container[str] | None = None  # the models that load unasked, if not all
        self._computed_version = partial(computed, self)
        self.sources = sources
        self._load_context = load_context
        self._snapshots = snapshots
        self._database = database
        self._attempts: dict[str, Attempt] = {}
        self._listings = SharedCalls[None]()
        self._load_slots = asyncio.Semaphore(_PARALLEL_LOADS)
        # Downloads are long, and must not take the threads that decode requests.
        self._finders = ThreadPoolExecutor(_PARALLEL_LOADS, "find-model")

    def load_all(self) -> asyncio.Future[list[BaseException | None]]:
        """Start loading as many models as fit. Failures are logged."""
        loads = [self._start_load(entry, None) for entry in self.entries.values() if not self.choice(entry).unloaded]
        if (fallback := self._load_context.host_fallback) is not None:
            loads.append(asyncio.create_task(fallback.decide()))  # for the banner, even without models
        return asyncio.gather(*loads, return_exceptions=True)

    async def load(self, entry: ModelEntry, config: str | None = None) -> None:
        """Loads or reloads a model, under this JSON config or the one on disk. A failed version's old one stays."""
        await asyncio.shield(self._start_load(entry, ModelChoice(config=config)))

    async def unload(self, entry: ModelEntry) -> None:
        await asyncio.shield(self._unload(entry))

    async def set_pin(self, entry: ModelEntry, version: str | None) -> None:
        """Serves only this version from now on or, for None, goes back to the version policy. All or nothing."""
        await asyncio.shield(self._start_change(entry, self._set_pin(entry, version)))

    async def unpin_if_gone(self, name: str) -> bool:
        """Drops the pin of a model that has left, which would otherwise bind the next one of its name."""
        choice = self.choice(entry := ModelEntry(name))
        if is_gone := choice.pinned is not None and name not in self.entries:
            await asyncio.shield(self._save(entry, choice._replace(pinned=None)))
        return is_gone

    def has_new_files(self, name: str) -> bool:
        """Whether its local files have changed since its latest load. This blocks."""
        attempt, paths = self._attempts.get(name), self.sources.local_paths(name)
        return attempt is not None and bool(paths) and stamps_under(paths) != attempt.stamps

    def refresh(self, entry: ModelEntry, is_outdated: bool) -> asyncio.Task[None] | None:
        """Loads, as the start would, all versions of an outdated model, or else those that are missing or failed."""
        attempt = self._attempts.get(entry.name)
        if is_outdated or attempt is None or attempt.failures:
            return self._start_change(entry, self._load(entry, None, is_outdated))
        return None

    async def withdraw(self, entry: ModelEntry, is_wanted: Callable[[], bool] = lambda: False) -> None:
        """Unloads a model that has left its repository or the settings. Unlike an admin's unload, it does not last."""
        async with entry.lock:
            if not is_wanted():  # a later reload may have brought it back
                if entry.serving:
                    log.info("model %r has left its repository, and is unloaded", entry.name)
                entry.replace({}, {})
                self._attempts.pop(entry.name, None)

    def retry_the_too_large(self) -> None:
        for entry in self.entries.values():
            if any(error.cause is Cause.TOO_LARGE for error in entry.failures.values()):
                self._start_load(entry, None)

    async def retry_failed_for_ever(self) -> None:
        """Repeats a load that caught its files half copied, once they have changed."""

        def look(attempts: list[Attempt]) -> list[Attempt]:
            return [each for each in attempts if not each.entry.changes and each.is_worth_repeating(self._first_start)]

        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for attempt in await asyncio.to_thread(look, list(self._attempts.values())):
                is_latest = self._attempts.get(name := attempt.entry.name) is attempt
                if is_latest and not (entry := self.entries.setdefault(name, attempt.entry)).changes:
                    self._start_load(entry, None)

    async def discover(self) -> None:
        """Brings the entries in line with the folder. Callers that wait for one listing share the next."""
        await self._listings.call(None, self._discover)

    async def _discover(self) -> None:
        names = set(await asyncio.to_thread(self.sources.names))
        for name in names - self.entries.keys():
            self.entries[name] = ModelEntry(name)
        for name in self.entries.keys() - names:
            if not self.entries[name].serving and not self.entries[name].changes:
                del self.entries[name]
        for name in self._attempts.keys() - self.entries.keys():
            if time.monotonic() - self._attempts[name].began > _RETURN_SECONDS:
                del self._attempts[name]

    def choice(self, entry: ModelEntry) -> ModelChoice:
        return self.choices.get(entry.name, self._default_choice(entry))

    def _default_choice(self, entry: ModelEntry) -> ModelChoice:
        return ModelChoice(unloaded=self.only is not None and entry.name not in self.only)

    async def _save(self, entry: ModelEntry, choice: ModelChoice) -> None:
        if choice == self.choice(entry):
            return
        if choice == self._default_choice(entry):
            await self._database.forget_model_choice(entry.name)
            self.choices.pop(entry.name, None)
        else:
            await self._database.save_model_choice(entry.name, choice)
            self.choices[entry.name] = choice

    async def _unload(self, entry: ModelEntry) -> None:
        async with entry.lock:
            await self._save(entry, ModelChoice(unloaded=True, pinned=self.choice(entry).pinned))
            entry.replace({}, {})
            self._attempts.pop(entry.name, None)
        log.info("model %r is unloaded", entry.name)

    async def _set_pin(self, entry: ModelEntry, version: str | None) -> None:
        async with entry.lock:
            before = self.choice(entry)
            choice = before._replace(unloaded=before.unloaded and version is None, pinned=version)
            if version is None and (before.unloaded or before.pinned is None):
                await self._save(entry, choice)
                return
            attempt = Attempt(entry, choice, was_asked_for=True, is_owed=False)
            located = await self._locate_for(attempt)
            kept = {number: each for number, each in entry.serving.items() if number in located.files}
            with entry.replacing():
                loaded, errors = await self._load_versions(entry, located, kept, attempt, choice, on_request=True)
                with _retiring_on_failure(loaded):
                    _raise_any(errors)
                    await self._save(entry, choice)
                entry.replace(kept | loaded, {})
            entry.is_pinned, self._attempts[entry.name] = version is not None, attempt
        log.info(
            "model %r is %s", entry.name, "no longer pinned" if version is None else f"pinned to version {version}"
        )
        self._retry_computations()

    def _start_load(self, entry: ModelEntry, asked: ModelChoice | None) -> asyncio.Task[None]:
        """What an admin has `asked` for replaces every version. Any other load leaves alone those that are well."""
        return self._start_change(entry, self._load(entry, asked))

    def _start_change(self, entry: ModelEntry, change: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            entry.changes.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("%s", task.exception(), extra=fault("failed_load"))

        task = asyncio.create_task(change)
        entry.changes.add(task)
        task.add_done_callback(finished)
        return task

    async def _load(self, entry: ModelEntry, asked: ModelChoice | None, is_outdated: bool = False) -> None:
        async with entry.lock:
            earlier = None if asked else self._attempts.get(entry.name)
            owed = earlier.choice if earlier is not None and earlier.is_owed else asked
            if (choice := (owed or self.choice(entry))._replace(pinned=self.choice(entry).pinned)).unloaded:
                return
            attempt = self._attempts[entry.name] = Attempt(entry, choice, asked is not None, owed is not None)
            replaces_all = owed or is_outdated or (earlier is not None and (earlier.error or earlier.is_outdated))
            try:
                located = await self._locate_for(attempt)
            except OdlaError as error:
                attempt.error = error
                entry.failures = entry.failures if entry.serving else {"": error}
                raise error.cause.error(str(error)) from None
            kept = {} if replaces_all else {n: each for n, each in entry.serving.items() if n not in entry.failures}
            with entry.replacing():
                loaded, errors = await self._load_versions(entry, located, kept, attempt, choice, asked is not None)
                if loaded:
                    with _retiring_on_failure(loaded):
                        await self._save(entry, choice)
                    attempt.is_owed, entry.is_pinned = False, choice.pinned is not None
                staying = {number: each for number, each in entry.serving.items() if number in located.files}
                entry.replace((staying | loaded) if loaded or staying else entry.serving, errors)
        if loaded and (earlier or asked):
            self._retry_computations()
        _raise_any(errors)

    async def _locate_for(self, attempt: Attempt) -> Located:
        name, sources = attempt.entry.name, self.sources

        def stamp_and_locate() -> Located:
            attempt.stamps = stamps_under(sources.paths(name)) or {at: stamp(at) for at in sources.folders}
            return _locate(sources, name, attempt.choice, attempt.was_asked_for)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._finders, stamp_and_locate)
        except Exception as failure:
            raise failed_to_load(f"model {name!r}", failure) from None

    async def _load_versions(
        self,
        entry: ModelEntry,
        located: Located,
        kept: dict[str, Version],
        attempt: Attempt,
        choice: ModelChoice,
        on_request: bool,
    ) -> tuple[dict[str, Version], dict[str, OdlaError]]:
        name, config = entry.name, located.config
        locate = partial(_locate, self.sources, name)  # a reload of the settings leaves a version its sources
        computed = {number for number, file in located.files.items() if _is_computed(file, config)}
        if computed == located.files.keys():
            config = config.for_a_computation()
        backends = [backend_for(file, config.backend) for file in located.files.values()]
        config.log_ignored(name, is_python=all(backend.own_processes for backend in backends))
        attempt.calls_models = bool(computed)
        loaded: dict[str, Version] = {}
        errors: dict[str, OdlaError] = {}
        for number in sorted(located.files.keys() - kept.keys(), key=int):
            if number in computed:
                source = ComputedSource(name, number, located.files[number], config, on_request)
                version = self._computed_version(source, entry.counters[number])
            else:
                original = Original(self._snapshots, number, located, partial(locate, choice))
                attempt.originals.append(original)
                on_disk = None if choice.config is None else lambda: locate(ModelChoice()).config
                version = version_for(self._load_context, name, number, original, entry.counters[number], on_disk)
            try:
                # A computation waits for its models, which need the slots.
                async with contextlib.nullcontext() if number in computed else self._load_slots:
                    # What replaces a serving version must first prove that it loads.
                    await version.load(only_if_free=not on_request and not entry.serving)
                loaded[number] = version
            except Exception as failure:
                version.retire()
                errors[number] = failed_to_load(version.label, failure)
        return loaded, errors

    def _retry_computations(self) -> None:
        """An ensemble or a saved computation may have failed only for want of a model that has just loaded."""
        for name, attempt in self._attempts.items():
            entry = attempt.entry
            if attempt.calls_models and self.entries.get(name) is entry and not (entry.serving or entry.changes):
                self._start_load(entry, None)


def _locate(sources: Sources, name: str, choice: ModelChoice, refresh: bool = False) -> Located:
    return sources.locate(name, refresh, None if choice.config is None else parse_json(choice.config), choice.pinned)


def _raise_any(errors: dict[str, OdlaError]) -> None:
    if errors:
        raise next(iter(errors.values())).cause.error("; ".join(map(str, errors.values())))


@contextlib.contextmanager
def _retiring_on_failure(loaded: dict[str, Version]) -> Iterator[None]:
    try:
        yield
    except OdlaError:
        for version in loaded.values():
            version.retire()
        raise


def _is_computed(file: Path, config: ModelConfig) -> bool:
    """Whether it is a graph of other models, which no worker loads."""
    return not backend_for(file, config.backend).package
