"""One version of a model, as requests use it: pinned while they run, and loaded when they need it."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.budget import Allocation, Budgets, EvictionPriority
from tensorpier_server.executor.host_fallback import HostFallback
from tensorpier_server.executor.instance_group import InstanceGroup
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import Backend
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Target
from tensorpier_server.spec.load_specs import RunnerLoader

_TRANSIENT_CAUSES = (Cause.OVER_QUOTA, Cause.UNAVAILABLE)

log = logging.getLogger(__name__)


class TargetQueues(Protocol):
    """The scheduler, as a model that must leave the device for a while sees it."""

    async def pause(self, target: Target) -> None: ...

    def resume(self, target: Target) -> None: ...

    def pool_for(self, group: InstanceGroup) -> object: ...


class Host(NamedTuple):
    """What a Python model's processes need: the host with its budget, the engine's arena, and the devices."""

    device: Device
    budget: Budgets
    arena: Arena
    devices: Sequence[Device]


class ModelLoadContext(NamedTuple):
    """What a load needs of the rest of the server: the devices' workers, their memory budgets, and the limits."""

    devices: RunnerLoader
    budget: Budgets
    queues: TargetQueues
    max_result_bytes: int
    max_run_seconds: Callable[[], float]
    host_fallback: HostFallback | None = None
    host: Host | None = None

    def budget_for(self, backend: Backend) -> Budgets:
        """The devices', until the backend is known to fall back."""
        fallback = self.host_fallback
        return fallback.budget if fallback is not None and backend in fallback.reasons else self.budget

    async def fallback_for(self, backend: Backend) -> HostFallback | None:
        """None where the backend's models run on the devices."""
        fallback = self.host_fallback
        return fallback if fallback is not None and await fallback.applies_to(backend) else None


class Version(Allocation):
    """One version of a model or computation. It counts against a memory budget while loaded, and requests pin it."""

    budget: Budgets

    def __init__(self, budget: Budgets, rank: EvictionPriority, name: str, number: str, counters: Counters) -> None:
        super().__init__(budget, 0, rank)
        self.name = name
        self.number = number
        self.counters = counters
        self.loaded: Model | None = None
        self.known: Model | None = None  # as it was last loaded; this outlasts an eviction
        self.has_served = False
        self.on_failure: Callable[[Version, OdlaError], None] | None = None
        self.on_host = False  # it falls back to the host worker, or is a Python model; known from its first `load`
        self._loading: asyncio.Task[Model] | None = None
        self._wants_room = False
        self._when_gone: Callable[[], None] | None = None

    @property
    def label(self) -> str:
        return f"model {self.name!r} version {self.number}"

    @abstractmethod
    async def load(self, only_if_free: bool = False) -> None:
        """With `only_if_free`, the load waits for its first use if something would have to be evicted."""

    @abstractmethod
    def _unload(self) -> None: ...

    def _discard(self) -> None:
        """Called once it is retired and its last request is over."""

    def steps(self) -> "list[Version]":
        """The versions that a request for it would now call. Raises if one of them cannot serve."""
        return []

    async def acquire(self) -> Model:
        """Pins it, and loads it if need be. The caller must `unpin`."""
        await self.budget.wait_while_closing(self)
        return await self._pin_loaded()

    def evict(self) -> None:
        if self.loaded is not None and self._when_gone is None:
            log.info("%s is evicted (device_memory)", self.label)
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
            self._discard()
            when_gone, self._when_gone = self._when_gone, lambda: None
            when_gone()

    async def _pin_loaded(self) -> Model:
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

    async def _wait_for_room(self) -> None:
        self._wants_room = True
        try:
            await self.budget.enter(self)
        finally:
            self._wants_room = False

    async def _load_on_use(self) -> Model:
        try:
            await self.load()
        except Exception as failure:
            error = failed_to_load(self.label, failure)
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


def failed_to_load(label: str, failure: Exception) -> OdlaError:
    error = to_client_error(failure)
    return error.cause.error(f"{label} failed to load: {error}")


def as_refusal(load_failure: OdlaError) -> OdlaError:
    """The error that a request gets for a model that failed to load."""
    cause = load_failure.cause if load_failure.cause in (Cause.TOO_LARGE, Cause.UNAVAILABLE) else Cause.OUT_OF_SERVICE
    return cause.error(str(load_failure))
