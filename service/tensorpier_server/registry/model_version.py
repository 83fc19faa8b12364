"""A version that workers run: its snapshot, its loads, and its evictions."""

import asyncio
import contextlib
import itertools
import logging
import time

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.budget import TURN_SECONDS, EvictionPriority
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.snapshots import DoesNotFitError, Original, Snapshot
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.registry.version import ModelLoadContext, Version
from tensorpier_server.spec.backends import Backend
from tensorpier_server.spec.load_specs import ModelSpec

_serials = itertools.count()

log = logging.getLogger(__name__)


class ModelVersion(Version):
    """A model's version. Each load after its first reads the same snapshot, so it always gives the same answers."""

    def __init__(
        self, load_context: ModelLoadContext, name: str, number: str, source: Original | Snapshot, counters: Counters
    ) -> None:
        """An `Original` is the operator's, and is copied by its first load. A `Snapshot` is an upload's."""
        super().__init__(load_context.budget, EvictionPriority.MODEL, name, number, counters)
        self._load_context = load_context
        self._workers = load_context.devices
        self._source = source
        self._snapshot = source if isinstance(source, Snapshot) else None
        self._kv_cache_memory = 0  # the same at each load, as sequences keep their page numbers
        self._turn_ends = 0.0
        self._making_way: asyncio.Task[None] | None = None

    async def load(self, only_if_free: bool = False) -> None:
        self.pin()
        try:
            snapshot = await self._measure(only_if_free)
            if snapshot and await self._enter(only_if_free):
                await self._load(snapshot, only_if_free)
        finally:
            if self.loaded is None:
                self.budget.leave(self)
                if only_if_free and self.known is None:
                    self._discard()
            self.unpin()

    def make_way(self) -> None:
        if self._making_way is None:
            self._making_way = asyncio.create_task(self._make_way_while_closing())

    async def _make_way_while_closing(self) -> None:
        """It may be closed again, for another model, before it is back from its turn away."""
        try:
            while self.closing and self.users:
                await self._leave_for_a_turn()
                await asyncio.sleep(TURN_SECONDS / 20)
        finally:
            self._making_way = None

    async def _leave_for_a_turn(self) -> None:
        """Leaves the device while its requests stay queued, so that another model need not wait for all of them."""
        queues = self._load_context.queues
        while self.closing and not self._has_had_its_turn():  # noqa: ASYNC110
            await asyncio.sleep(TURN_SECONDS / 20)
        if not self.closing or (model := self.loaded) is None:
            return
        try:
            await self._drain(model)
            if not (self._must_leave() and self.loaded):
                return
            self.budget.evict(self)
            # The other may also be waiting for tensors that these requests have pinned, so they cannot wait for it.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.budget.wait_while_closing(self), 2 * TURN_SECONDS)
            if self.users:
                with contextlib.suppress(OdlaError):  # its requests are then told that the worker lacks it
                    await self._pin_loaded()
                    self.unpin()
        finally:
            queues.resume(model.target)

    def _has_had_its_turn(self) -> bool:
        """An eviction empties a decoder's pages, so a turn that ends before they are refilled achieves nothing."""
        now, model = time.monotonic(), self.loaded
        if isinstance(model, TextModel) and (seconds := max((each() for each in model.recomputing), default=0.0)):
            self._turn_ends = max(self._turn_ends, now + max(TURN_SECONDS, seconds))
        return model is not None and now >= self._turn_ends

    async def _drain(self, model: Model) -> None:
        await self._load_context.queues.pause(model.target)

    def _must_leave(self) -> bool:
        return self.closing and self.users > 0

    async def _choose_budget(self, backend: Backend) -> None:
        if fallback := await self._load_context.fallback_for(backend):
            self.on_host, self._workers, self.budget = True, fallback.host, fallback.budget

    async def _measure(self, only_if_free: bool) -> Snapshot | None:
        """Finds its workers and its size, which must fit their budget. What is not to load yet is not copied."""
        source = self._source
        await self._choose_budget(source.backend if isinstance(source, Original) else source.file.backend)
        # A cleaner of temporary files may have removed the copy.
        if isinstance(source, Original) and not (self._snapshot and self._snapshot.file.path.exists()):
            self._discard()
            self.known = None
            try:
                self._snapshot = await source.take_snapshot(self.budget.free if only_if_free else self.budget.capacity)
            except DoesNotFitError as measured:
                self.size = measured.size
        if self._snapshot is not None and self.known is None:
            self.size = self._snapshot.file.size
        self._require_fit("its files are" if self.known is None else "it takes")
        return self._snapshot

    def _require_fit(self, what: str) -> None:
        self.budget.check_fits(what, self.size)
        if self._when_gone is None:
            self.budget.model_sizes[self] = self.size

    async def _enter(self, only_if_free: bool) -> bool:
        if self.budget.enter_if_free(self):
            return True
        if not only_if_free:
            await self._wait_for_room()
        return not only_if_free

    async def _start(self, key: str, snapshot: Snapshot) -> int:
        """Loads it, and sets `known`. Returns the bytes that it takes, or 0 if those are its files'."""
        load_context = self._load_context
        spec = spec_for(load_context, self.label, snapshot)
        if not spec.options.kv_cache_memory:
            self._kv_cache_memory = self._kv_cache_memory or _kv_cache_memory(self.budget.capacity, spec.file.size)
            spec = spec._replace(options=spec.options._replace(kv_cache_memory=self._kv_cache_memory))
        description = await self._workers.load(key, spec, self._lost, proven=self.known is not None)
        if self.known is None:
            parts = self.name, self.number, description, snapshot.config, self.counters, load_context.max_result_bytes
            self.known = Model(*parts) if description.text is None else await asyncio.to_thread(TextModel, *parts)
            self.known.target.uploaded = isinstance(self._source, Snapshot)
        return int(description.loaded_bytes)

    def _stop(self, key: str) -> None:
        self._workers.unload(key)

    async def _load(self, snapshot: Snapshot, only_if_free: bool) -> None:
        key, began = f"model {next(_serials)}", time.monotonic()
        try:
            if (loaded_bytes := await self._start(key, snapshot)) not in (0, self.size):
                self.budget.leave(self)
                self.size = loaded_bytes
                self._require_fit("once loaded, it takes")
                if not await self._enter(only_if_free):
                    self._stop(key)
                    return
                if self.known is None:
                    raise Cause.UNAVAILABLE.error("it was lost with the worker while it waited for room")
        except BaseException as failure:
            self._stop(key)
            if isinstance(failure, OdlaError):
                raise failure.cause.error(str(failure).replace(f"{snapshot.file.path.parent}/", "")) from None
            raise
        assert self.known is not None
        self.loaded, self.has_served = self.known, True
        self.loaded.target.key, self.loaded.target.on_host = key, self.on_host
        # Models that take turns spend at least as long serving as loading.
        self._turn_ends = (now := time.monotonic()) + max(TURN_SECONDS, now - began)

    def _unload(self) -> None:
        if self.loaded is not None:
            self._stop(self.loaded.target.key)
            self.loaded = None
        self.budget.leave(self)

    def _discard(self) -> None:
        if isinstance(self._source, Original) and self._snapshot is not None:
            self._snapshot.discard()
            self._snapshot = None

    def _lost(self, error: OdlaError) -> None:
        """Forgets a load that a restarted worker could not restore. The next use tries again."""
        log.error("%s was lost with the worker: %s", self.label, error, extra=fault("failed_load"))
        self._unload()
        self.known = None


def _kv_cache_memory(capacity: int, file_bytes: int) -> int:
    """A decoder's default leaves room for other models, and for weights that double as they load."""
    return max(1, min(capacity // 4, max(capacity - 2 * file_bytes, (capacity - file_bytes) // 8)))


def spec_for(load_context: ModelLoadContext, label: str, snapshot: Snapshot) -> ModelSpec:
    file, config = snapshot.file, snapshot.config
    return ModelSpec(label, file, config.options, config.listing, config.samples, load_context.max_run_seconds())
