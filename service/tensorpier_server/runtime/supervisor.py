"""Keeps a worker alive, with every runner that was loaded into it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.runtime.messages import Setup
from tensorpier_server.runtime.worker_process import WorkerDiedError, WorkerProcess
from tensorpier_server.targets import Loadable

# A worker can die for reasons of its own during a load, so one death convicts nobody.
_DEATHS_TO_CONVICT = 3
_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10.0

log = logging.getLogger(__name__)


class WorkerListener(Protocol):
    def worker_ready(self, worker: WorkerProcess) -> None: ...

    def worker_lost(self) -> None: ...


@dataclass(eq=False)
class _Resident:
    """A runner that the worker should hold."""

    loadable: Loadable
    on_lost: Callable[[OdlaError], None]
    first_load: asyncio.Future[Any]
    deaths: int = 0


class Supervisor:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._residents: dict[str, _Resident] = {}
        self._worker: WorkerProcess | None = None
        self._loads: set[asyncio.Task[None]] = set()
        self._suspects_turn = asyncio.Lock()
        self.ready = False
        self.restarts = 0

    async def run(self, listener: WorkerListener) -> None:
        """Supervise until cancelled."""
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                self._worker = await WorkerProcess.start(self._setup)
            except (WorkerDiedError, OSError) as failure:
                log.error("the worker would not start (%s); trying again in %.1f s", failure, backoff)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
                continue
            backoff = _FIRST_BACKOFF_SECONDS
            await self._serve_with(self._worker, listener)
            self.restarts += 1

    async def load(self, key: str, loadable: Loadable, on_lost: Callable[[OdlaError], None]) -> Any:
        resident = self._residents[key] = _Resident(loadable, on_lost, asyncio.get_running_loop().create_future())
        if self.ready and self._worker is not None:
            self._load_in_background(self._worker, key, resident)
        return await asyncio.shield(resident.first_load)

    def unload(self, key: str) -> None:
        if self._residents.pop(key, None) is not None and self._worker is not None:
            self._worker.unload(key)

    async def _serve_with(self, worker: WorkerProcess, listener: WorkerListener) -> None:
        try:
            await self._restore(worker)
            if not worker.exited.done():
                log.info("worker %d is up", worker.pid)
                self.ready = True
                listener.worker_ready(worker)
            log.error("worker %d died (%s); starting another", worker.pid, await asyncio.shield(worker.exited))
        finally:
            if self.ready:
                self.ready = False
                listener.worker_lost()
            worker.kill()
            await worker.exited

    async def _restore(self, worker: WorkerProcess) -> None:
        """Bring back what earlier workers held. First loads go on in the background, and hold nothing up."""
        earlier = [item for item in self._residents.items() if item[1].first_load.done()]
        await asyncio.gather(*(self._load(worker, key, resident) for key, resident in earlier))
        for key, resident in self._residents.items():
            if not resident.first_load.done():
                self._load_in_background(worker, key, resident)

    def _load_in_background(self, worker: WorkerProcess, key: str, resident: _Resident) -> None:
        task = asyncio.create_task(self._load(worker, key, resident))
        self._loads.add(task)
        task.add_done_callback(self._loads.discard)

    async def _load(self, worker: WorkerProcess, key: str, resident: _Resident) -> None:
        try:
            # Those that were loading at a death go one at a time, so that the next death names its cause.
            async with self._suspects_turn if resident.deaths else contextlib.nullcontext():
                if worker.exited.done():
                    return
                description = await worker.load(key, resident.loadable)
        except WorkerDiedError as death:
            resident.deaths += 1
            if resident.deaths >= _DEATHS_TO_CONVICT:
                self._give_up(key, resident, Cause.BAD_REQUEST.error(f"loading it kills the worker ({death})"))
        except OdlaError as error:
            self._give_up(key, resident, error)
        else:
            resident.deaths = 0
            if key not in self._residents:  # unloaded while it was being restored
                worker.unload(key)
            if not resident.first_load.done():
                resident.first_load.set_result(description)

    def _give_up(self, key: str, resident: _Resident, error: OdlaError) -> None:
        if self._residents.pop(key, None) is None:
            return
        if resident.first_load.done():
            resident.on_lost(error)
        else:
            resident.first_load.set_exception(error)
