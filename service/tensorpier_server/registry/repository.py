"""The operator's models, and their loading and unloading."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.shared_calls import SharedCalls
from tensorpier_server.common.tracing import fault
from tensorpier_server.registry.config_syntax import Parsed
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.sources import Sources
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext, Version, failed_to_load
from tensorpier_server.spec.backends import backend_for

_PARALLEL_LOADS = 8

log = logging.getLogger(__name__)


# Makes a version of an ensemble or a saved computation from its repository, name, number, file, config and counters.
MakeComputed = Callable[["Repository", str, str, Path, ModelConfig, Counters], Version]


class Repository:
    """The operator's models by name. It loads, reloads and unloads them, and follows changes to the model folder."""

    def __init__(self, sources: Sources, load_context: ModelLoadContext, computed: MakeComputed) -> None:
        self._computed_version = partial(computed, self)
        self.entries = {name: ModelEntry(name) for name in sources.names()}
        self._sources = sources
        self._load_context = load_context
        self._listings = SharedCalls[None]()
        self._load_slots = asyncio.Semaphore(_PARALLEL_LOADS)
        # Downloads are long, and must not take the threads that decode requests.
        self._finders = ThreadPoolExecutor(_PARALLEL_LOADS, "find-model")

    def load_all(self) -> asyncio.Future[list[BaseException | None]]:
        """Start loading as many models as fit. Failures are logged and listed in the index."""
        loads = [self._start_load(entry, on_request=False) for entry in self.entries.values()]
        if (fallback := self._load_context.host_fallback) is not None:
            loads.append(asyncio.create_task(fallback.decide()))  # for the banner, even without models
        return asyncio.gather(*loads, return_exceptions=True)

    async def load(self, entry: ModelEntry, override: Parsed | None = None) -> None:
        """Loads or reloads a model, under `override` or its config on disk.

        If a version fails, its old one keeps serving.
        """
        await asyncio.shield(self._start_load(entry, on_request=True, override=override))

    async def unload(self, entry: ModelEntry) -> None:
        async with entry.lock:
            entry.replace({})
            entry.failures = {}
        log.info("model %r is unloaded", entry.name)

    def retry_the_too_large(self) -> None:
        for entry in self.entries.values():
            if any(error.cause is Cause.TOO_LARGE for error in entry.failures.values()):
                self._start_load(entry, on_request=False)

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

    def _start_load(self, entry: ModelEntry, on_request: bool, override: Parsed | None = None) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            entry.changes.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("%s", task.exception(), extra=fault("failed_load"))

        task = asyncio.create_task(self._load(entry, on_request, override))
        entry.changes.add(task)
        task.add_done_callback(finished)
        return task

    async def _load(self, entry: ModelEntry, on_request: bool, override: Parsed | None) -> None:
        async with entry.lock:
            loop, name = asyncio.get_running_loop(), entry.name
            try:
                files, config = await loop.run_in_executor(
                    self._finders, self._sources.locate, name, on_request, override
                )
            except Exception as failure:
                error = failed_to_load(f"model {name!r}", failure)
                entry.failures = {} if entry.serving else {"": error}
                raise error.cause.error(str(error)) from None
            if all(_is_computed(file, config) for file in files.values()):
                config = config.for_a_computation()
            config.log_ignored(name)
            serving: dict[str, Version] = {}
            errors: dict[str, OdlaError] = {}
            for number in sorted(files, key=int):
                file = files[number]
                computed = _is_computed(file, config)
                make = self._computed_version if computed else partial(Version, self._load_context)
                version = make(name, number, file, config, entry.counters[number])
                try:
                    # A computation waits for its models, which need the slots.
                    async with contextlib.nullcontext() if computed else self._load_slots:
                        await version.load(only_if_free=not on_request, replacing=entry.serving.get(number))
                    serving[number] = version
                except Exception as failure:
                    version.retire()
                    errors[number] = failed_to_load(f"model {name!r} version {number}", failure)
                    if number in entry.serving:
                        serving[number] = entry.serving[number]
            entry.replace(serving or entry.serving)
            entry.failures = errors
            if errors:
                raise next(iter(errors.values())).cause.error("; ".join(map(str, errors.values())))


def _is_computed(file: Path, config: ModelConfig) -> bool:
    """Whether it is a graph of other models, which no worker loads."""
    return not all(backend.package for backend in (backend_for(file), config.backend) if backend is not None)
