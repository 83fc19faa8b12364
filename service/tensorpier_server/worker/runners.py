"""The runners inside a worker, and the return of the memory that they no longer need."""

import os
import time
from collections.abc import Iterable

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.process_memory import Growth, Peak, private_bytes, return_free_pages
from tensorpier_server.devices.driver import DeviceDriver
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.bindings import READ
from tensorpier_server.spec.runners import Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors

_TIDY_SECONDS = 1.0


class _Reader:
    on_device = True

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        return inputs

    def trim(self) -> None:
        """It keeps nothing."""


class Runners:
    """A worker's loaded runners, by key. One thread gives back the working memory that their runs no longer need."""

    def __init__(self, driver: DeviceDriver, results: Arena) -> None:
        self._results = results
        self._driver = driver
        self._by_key: dict[str, Runner] = {READ: _Reader()}
        self._peaks: dict[str, Peak] = {}  # of those that have run since they were trimmed as idle
        self._held = self._measure()  # the least since the last load

    def add(self, key: str, runner: Runner) -> None:
        self._by_key[key] = runner
        return_free_pages()
        self._held = self._measure()

    def remove(self, key: str) -> None:
        self._by_key.pop(key, None)
        self.tidy_soon()
        return_free_pages()

    def find(self, key: str) -> Runner:
        runner = self._by_key.get(key)
        if runner is None:
            raise Cause.UNAVAILABLE.error("the worker is still starting, or lost the model when it restarted")
        return runner

    def ran(self, key: str, seconds: float = 0.0) -> None:
        now = time.monotonic()
        if (peak := self._peaks.get(key)) is None:
            peak = self._peaks[key] = Peak(now, self._held)
        peak.ran(now, seconds)

    def tidy_soon(self) -> None:
        """Giving device memory back waits for the device, which the caller must not."""
        self.ran(READ)

    def tidy_for_ever(self) -> None:
        growth = Growth(private_bytes(os.getpid()))
        while True:
            time.sleep(_TIDY_SECONDS)
            self._results.trim()
            private, peaks = private_bytes(os.getpid()), self._peaks.copy()
            if growth.is_excessive(private):
                self._trim(peaks)
                growth = growth.after_a_trim(private, private_bytes(os.getpid()))
            elif peaks:
                self._trim_unneeded(peaks)

    def _trim_unneeded(self, peaks: dict[str, Peak]) -> None:
        now, held = time.monotonic(), self._measure()
        idle = [key for key, peak in peaks.items() if peak.is_idle(now)]
        busy = [key for key, peak in peaks.items() if not peak.is_idle(now) and peak.has_passed(now, held)]
        for key in idle:
            del self._peaks[key]
        if idle or busy:
            self._trim(idle + busy)
            held = self._measure()
        self._held = min(self._held, held)
        for key in busy:
            self._peaks[key] = peaks[key].after_a_trim(now, held)

    def _trim(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (runner := self._by_key.get(key)) is not None:
                runner.trim()
        self._driver.trim()
        return_free_pages()

    def _measure(self) -> int:
        """On the host and on the device together."""
        return private_bytes(os.getpid()) + self._driver.used_bytes()
