"""The operator's models, and their loading and unloading."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container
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
        self._only: Container[str] | None = None
        self._computed_version = partial(computed, self)
        self._sources = sources
        self._load_context = load_context
        self._snapshots = snapshots
        self._database = database
        self._attempts: dict[str, Attempt] = {}
        self._listings = SharedCalls[None]()
        self._load_slots = asyncio.Semaphore(_PARALLEL_LOADS)
        # Downloads are long, and must not take the threads that decode requests.
        self._finders = ThreadPoolExecutor(_PARALLEL_LOADS, "find-model")

    def load_all(self, only: Container[str] | None = None) -> asyncio.Future[list[BaseException | None]]:
        """Start loading as many models as fit. With `only`, others wait for an admin. Failures are logged."""
        self._only = only
        loads = [self._start_load(entry, None) for entry in self.entries.values() if not self.choice(entry).unloaded]
        if (fallback := self._load_context.host_fallback) is not None:
            loads.append(asyncio.create_task(fallback.decide()))  # for the banner, even without models
        return asyncio.gather(*loads, return_exceptions=True)

    async def load(self, entry: ModelEntry, config: str | None = None) -> None:
        """Loads or reloads a model, under this JSON config or the one on disk. A failed version's old one stays."""
        await asyncio.shield(self._start_load(entry, ModelChoice(config=config)))

    async def unload(self, entry: ModelEntry) -> None:
        await asyncio.shield(self._unload(entry))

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
        names = set(await asyncio.to_thread(self._sources.names))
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
        return ModelChoice(unloaded=self._only is not None and entry.name not in self._only)

    async def _save(self, entry: ModelEntry, choice: ModelChoice) -> None:
        if choice == self.choice(entry):
            return
        if choice == self._default_choice(entry):
            await self._database.forget_model_choice(entry.name)
            del self.choices[entry.name]
        else:
            await self._database.save_model_choice(entry.name, choice)
            self.choices[entry.name] = choice

    async def _unload(self, entry: ModelEntry) -> None:
        async with entry.lock:
            await self._save(entry, ModelChoice(unloaded=True))
            entry.replace({}, {})
            self._attempts.pop(entry.name, None)
        log.info("model %r is unloaded", entry.name)

    def _start_load(self, entry: ModelEntry, asked: ModelChoice | None) -> asyncio.Task[None]:
        """What an admin has `asked` for replaces every version. Any other load leaves alone those that are well."""

        def finished(task: asyncio.Task[None]) -> None:
            entry.changes.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("%s", task.exception(), extra=fault("failed_load"))

        task = asyncio.create_task(self._load(entry, asked))
        entry.changes.add(task)
        task.add_done_callback(finished)
        return task

    async def _load(self, entry: ModelEntry, asked: ModelChoice | None) -> None:
        async with entry.lock:
            earlier = None if asked else self._attempts.get(entry.name)
            owed = earlier.choice if earlier is not None and earlier.is_owed else asked
            if (choice := owed or self.choice(entry)).unloaded:
                return
            attempt = self._attempts[entry.name] = Attempt(entry, choice, asked is not None, owed is not None)
            replaces_all = owed or (earlier is not None and (earlier.error or earlier.is_outdated))
            try:
                located = await asyncio.get_running_loop().run_in_executor(
                    self._finders, self._stamp_and_locate, attempt, entry.name, choice, asked is not None
                )
            except Exception as failure:
                attempt.error = error = failed_to_load(f"model {entry.name!r}", failure)
                entry.failures = entry.failures if entry.serving else {"": error}
                raise error.cause.error(str(error)) from None
            kept = {} if replaces_all else {n: each for n, each in entry.serving.items() if n not in entry.failures}
            with entry.replacing():
                loaded, errors = await self._load_versions(entry, located, kept, attempt, choice, asked is not None)
                try:
                    if loaded:
                        await self._save(entry, choice)
                        attempt.is_owed = False
                except OdlaError:
                    for version in loaded.values():
                        version.retire()
                    raise
                staying = {number: each for number, each in entry.serving.items() if number in located.files}
                entry.replace((staying | loaded) if loaded or staying else entry.serving, errors)
        if loaded and (earlier or asked):
            self._retry_computations()
        if errors:
            raise next(iter(errors.values())).cause.error("; ".join(map(str, errors.values())))

    def _stamp_and_locate(self, attempt: Attempt, name: str, choice: ModelChoice, refresh: bool) -> Located:
        attempt.stamps = stamps_under(self._sources.paths(name)) or {at: stamp(at) for at in self._sources.folders}
        return self._locate(name, choice, refresh)

    def _locate(self, name: str, choice: ModelChoice, refresh: bool = False) -> Located:
        return self._sources.locate(name, refresh, None if choice.config is None else parse_json(choice.config))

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
                original = Original(self._snapshots, number, located, partial(self._locate, name, choice))
                attempt.originals.append(original)
                on_disk = None if choice.config is None else lambda: self._locate(name, ModelChoice()).config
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


def _is_computed(file: Path, config: ModelConfig) -> bool:
    """Whether it is a graph of other models, which no worker loads."""
    return not backend_for(file, config.backend).package
