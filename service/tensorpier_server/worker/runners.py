"""The runners inside a worker, and the return of the memory that they no longer need."""

import os
import time

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.process_memory import Growth, private_bytes, return_free_pages
from tensorpier_server.common.spares import RecyclingAllocator
from tensorpier_server.devices.driver import DeviceDriver
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.bindings import READ
from tensorpier_server.spec.runners import Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors

_TIDY_SECONDS = 1.0
# Working memory is slow to get back, so a runner keeps it until it has been idle for a while, or the worker has grown.
_IDLE_SECONDS = 2.0


class _Reader:
    on_device = True

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        return inputs

    def trim(self) -> None:
        """It keeps nothing."""


class Runners:
    """A worker's loaded runners, by key. One thread gives back the working memory of those that are idle."""

    def __init__(self, driver: DeviceDriver, results: Arena) -> None:
        self._results = results
        self.kept_memory = RecyclingAllocator()
        self._driver = driver
        self._by_key: dict[str, Runner] = {READ: _Reader()}
        self._ran_at: dict[str, float] = {}  # since they were last trimmed

    def add(self, key: str, runner: Runner) -> None:
        self._by_key[key] = runner
        return_free_pages()

    def remove(self, key: str) -> None:
        self._by_key.pop(key, None)
        self.tidy_soon()
        return_free_pages()

    def find(self, key: str) -> Runner:
        runner = self._by_key.get(key)
        if runner is None:
            raise Cause.UNAVAILABLE.error("the worker is still starting, or lost the model when it restarted")
        return runner

    def ran(self, key: str) -> None:
        self._ran_at[key] = time.monotonic()

    def tidy_soon(self) -> None:
        """Giving device memory back waits for the device, which the caller must not."""
        self.ran(READ)

    def tidy_for_ever(self) -> None:
        growth = Growth(private_bytes(os.getpid()))
        while True:
            time.sleep(_TIDY_SECONDS)
            self._results.trim()
            grown = growth.is_excessive(private_bytes(os.getpid()))
            ran_before = time.monotonic() - (0.0 if grown else _IDLE_SECONDS)
            if keys := [key for key, ran_at in self._ran_at.copy().items() if ran_at < ran_before]:
                self._trim(keys)
            if grown:
                growth = Growth(private_bytes(os.getpid()))

    def _trim(self, keys: list[str]) -> None:
        for key in keys:
            del self._ran_at[key]
            if (runner := self._by_key.get(key)) is not None:
                runner.trim()
        self._driver.trim()
        self.kept_memory.spares.trim(0)
        return_free_pages()
