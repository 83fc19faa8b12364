"""Under `device auto`, moves a backend's models to the host worker if its library was not built for the device."""

import asyncio
import logging

from tensorpier_server.executor.budget import Budgets
from tensorpier_server.spec.backends import BACKENDS, Backend
from tensorpier_server.spec.load_specs import DeviceSupportQuery, RunnerLoader

log = logging.getLogger(__name__)


class HostFallback:
    """The host worker as a place for models, with a memory budget apart from the device's."""

    def __init__(self, devices: RunnerLoader, host: RunnerLoader, budget: Budgets) -> None:
        self.host = host
        self.budget = budget
        self.reasons: dict[Backend, str] = {}  # for each backend that falls back, why
        self._devices = devices
        self._undecided = {backend for backend in BACKENDS if backend.built_per_device}
        self._asking = asyncio.Lock()

    async def applies_to(self, backend: Backend) -> bool:
        """The device's worker is asked once, as only workers import a backend's library."""
        if backend in self._undecided:
            await self.decide()
        return backend in self.reasons

    async def decide(self) -> None:
        async with self._asking:
            for backend in list(self._undecided):
                if reason := await self._devices.ask(DeviceSupportQuery(backend)):
                    self.reasons[backend] = reason
                    log.warning("%s models run on the host worker's CPU: %s", backend.title, reason)
                self._undecided.remove(backend)
