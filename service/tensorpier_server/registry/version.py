"""One version of a model, which is loaded on demand and evicted when its memory is needed."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.budget import Allocation, Budgets, EvictionPriority
from tensorpier_server.executor.host_fallback import HostFallback
from tensorpier_server.registry import foreign
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import DEFAULT_BACKEND, Backend, backend_for
from tensorpier_server.spec.description import fingerprint
from tensorpier_server.spec.load_specs import ModelFile, ModelSpec, RunnerLoader, SizeQuery

_TRANSIENT_CAUSES = (Cause.OVER_QUOTA, Cause.UNAVAILABLE)
_serials = itertools.count()

log = logging.getLogger(__name__)


class ModelLoadContext(NamedTuple):
    """What a load needs of the rest of the server: the devices' workers, their memory budgets, and the limits."""

    devices: RunnerLoader
    budget: Budgets
    max_result_bytes: int
    max_run_seconds: Callable[[], float]
    host_fallback: HostFallback | None = None

    def budget_for(self, backend: Backend) -> Budgets:
        """The devices', until the backend is known to fall back."""
        fallback = self.host_fallback
        return fallback.budget if fallback is not None and backend in fallback.reasons else self.budget

    async def fallback_for(self, backend: Backend) -> HostFallback | None:
        """None where the backend's models run on the devices."""
        fallback = self.host_fallback
        return fallback if fallback is not None and await fallback.applies_to(backend) else None


class Version(Allocation):
    """One version of a model. It counts against a memory budget while it is loaded, and requests pin it."""

    def __init__(
        self,
        load_context: ModelLoadContext,
        name: str,
        number: str,
        file: Path | ModelFile,
        config: ModelConfig,
        counters: Counters,
    ) -> None:
        """A `Path` is the operator's file, which is measured again when it changes.

        A `ModelFile` is an upload's, which is fixed.
        """
        super().__init__(load_context.budget, 0, EvictionPriority.MODEL)
        self.name = name
        self.number = number
        self.counters = counters
        self.loaded: Model | None = None
        self.known: Model | None = None  # as it was last loaded; this outlasts an eviction
        self.on_failure: Callable[[Version, OdlaError], None] | None = None
        self.on_host = False  # it falls back to the host worker; known from its first `load`
        self._load_context = load_context
        self._workers = load_context.devices
        self._path = file if isinstance(file, Path) else file.path
        self._is_operators = isinstance(file, Path)
        self._file: ModelFile | None = None if isinstance(file, Path) else file
        self._config = config
        self._loading: asyncio.Task[Model] | None = None
        self._wants_room = False
        self._when_gone: Callable[[], None] | None = None

    async def acquire(self) -> Model:
        """Pins it, and loads it if need be. The caller must `unpin`."""
        await self.budget.wait_while_closing(self)
        self.pin()
        try:
            if self.loaded is not None:
                return self.loaded
            if self._loading is None:
                self._loading = asyncio.create_task(self._load_on_use())
                self._loading.add_done_callback(self._load_ended)
            return await asyncio.shield(self._loading)
        except BaseException:
            self.unpin()
            if self._loading is not None and self._wants_room and self.users == 1:  # only the load itself is left
                self._loading.cancel()
                self._loading = None
            raise

    async def load(self, only_if_free: bool = False, replacing: "Version | None" = None) -> None:
        """Loads it into the workers. With `only_if_free`, that waits for its first use if something would have to be
        evicted.

        The version that it is `replacing` is not counted meanwhile, and stays loaded if this fails.
        """
        self.pin()
        entered = False
        try:
            file = await self._measure()
            if replacing is not None:
                replacing.budget.leave(replacing)
            entered = self.budget.enter_if_free(self) or (not only_if_free and await self._wait_for_room())
            if entered:
                await self._load(file)
        except BaseException:
            if entered:
                self.budget.leave(self)
            if replacing is not None and replacing.loaded is not None:
                replacing.budget.add(replacing)
            raise
        finally:
            self.unpin()

    def evict(self) -> None:
        if self.loaded is not None and self._when_gone is None:
            log.info("model %r version %s is evicted (device_memory)", self.name, self.number)
        self._unload()

    def retire(self, when_gone: Callable[[], None] = lambda: None) -> None:
        """Unload it as soon as the requests that were already accepted have finished."""
        self._when_gone = when_gone
        self.budget.model_sizes.pop(self, None)
        self.pin()
        self.unpin()

    def unpin(self) -> None:
        super().unpin()
        if self._when_gone is not None and not self.users:
            self._unload()
            when_gone, self._when_gone = self._when_gone, lambda: None
            when_gone()

    async def _wait_for_room(self) -> bool:
        self._wants_room = True
        try:
            await self.budget.enter(self)
        finally:
            self._wants_room = False
        return True

    async def _load_on_use(self) -> Model:
        try:
            await self.load()
        except Exception as failure:
            error = failed_to_load(f"model {self.name!r} version {self.number}", failure)
            if error.cause in _TRANSIENT_CAUSES:
                raise error from None
            log.error("%s", error, extra=fault("failed_load"))
            if self.on_failure is not None:
                self.on_failure(self, error)
            raise as_refusal(error) from None
        assert self.known is not None
        return self.known

    def _load_ended(self, task: asyncio.Task[Model]) -> None:
        if self._loading is task:
            self._loading = None
        if not task.cancelled():
            task.exception()  # whoever waited for it may have left

    async def _measure(self) -> ModelFile:
        """Finds its backend, the workers that are to run it, and its size, which must fit their budget."""
        try:
            on_disk = fingerprint(self._path)
        except OdlaError:
            if self._path.parent.name.isdecimal():  # a version's folder
                await asyncio.to_thread(foreign.refuse_contents, self._path.parent)
            raise
        backend = backend_for(self._path, self._config.backend)
        if backend is DEFAULT_BACKEND:  # it would take any file, another server's format included
            foreign.refuse_file(self._path)
        if fallback := await self._load_context.fallback_for(backend):
            self.on_host, self._workers, self.budget = True, fallback.host, fallback.budget
        if self._file is None or (self._file.fingerprint != on_disk and self._is_operators):
            query = SizeQuery(backend, self._path)
            size = await self._workers.ask(query) if backend.weights_finder else on_disk[1]
            self._file = ModelFile(backend, self._path, on_disk, size)
            self.known = None
        self.size = self._file.size
        self.budget.check_fits("its files are", self.size)
        if self._when_gone is None:
            self.budget.model_sizes[self] = self.size
        return self._file

    async def _load(self, file: ModelFile) -> None:
        key, load_context = f"model {next(_serials)}", self._load_context
        spec = spec_for(load_context, f"model {self.name!r} version {self.number}", file, self._config)
        try:
            description = await self._workers.load(key, spec, self._lost, proven=self.known is not None)
            if self.known is None:
                self.known = Model(
                    self.name, self.number, description, self._config, self.counters, load_context.max_result_bytes
                )
                self.known.target.uploaded = not self._is_operators
        except BaseException:
            self._workers.unload(key)
            raise
        self.loaded = self.known
        self.loaded.target.key, self.loaded.target.on_host = key, self.on_host

    def _unload(self) -> None:
        if self.loaded is not None:
            self._workers.unload(self.loaded.target.key)
            self.loaded = None
        self.budget.leave(self)

    def _lost(self, error: OdlaError) -> None:
        """Forgets a load that a restarted worker could not restore. The next use loads whatever is on disk then."""
        log.error(
            "model %r version %s was lost with the worker: %s",
            self.name,
            self.number,
            error,
            extra=fault("failed_load"),
        )
        self._unload()
        self.known = None


def spec_for(load_context: ModelLoadContext, label: str, file: ModelFile, config: ModelConfig) -> ModelSpec:
    return ModelSpec(
        label,
        file,
        config.options,
        config.listing,
        config.samples,
        load_context.max_run_seconds(),
    )


def failed_to_load(label: str, failure: Exception) -> OdlaError:
    error = to_client_error(failure)
    return error.cause.error(f"{label} failed to load: {error}")


def as_refusal(load_failure: OdlaError) -> OdlaError:
    """The error that a request gets for a model that failed to load."""
    cause = Cause.TOO_LARGE if load_failure.cause is Cause.TOO_LARGE else Cause.OUT_OF_SERVICE
    return cause.error(str(load_failure))
