"""Keeps a worker alive, with every runner that was loaded into it."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import Any, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.backoff import Backoff
from tensorpier_server.common.running_time import running_time
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.loads import Demand, LoadQueue, Registration
from tensorpier_server.executor.memory_watch import watch_memory
from tensorpier_server.executor.standby import Standby
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.bindings import Backup, Drop
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError, WorkerExit
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.load_specs import LoadSpec

# A worker that crashes sooner, with nothing to do, has not really started.
_SETTLED_SECONDS = 10.0
_FAILED_STARTS_TO_GIVE_UP_WAITING = 5

log = logging.getLogger(__name__)


class WorkerScheduler(Demand, Protocol):
    """The scheduler that feeds a worker, as its supervisor sees it."""

    device_seconds: float

    def fail_waiting(self, cause: Cause, message: str, all_of_them: bool) -> None: ...

    def worker_ready(self, worker: WorkerProcess) -> None: ...

    def worker_lost(self, death: WorkerExit) -> bool:
        """Whether a request was found to be the cause."""


class Supervisor:
    """Starts one device's worker, replaces it when it dies, and loads into the next all that the last one held."""

    def __init__(self, setup: Setup, arena: Arena, listener: WorkerScheduler, standby: bool | None) -> None:
        """`standby` is the setting `standby_worker`."""
        self._setup = setup
        self.device = setup.device
        self._arena = arena
        self._listener = listener
        self._registered: dict[str, Registration] = {}
        self._standby = Standby(setup, arena, self._registered, standby)
        self._worker: WorkerProcess | None = None
        self._loads: LoadQueue | None = None
        self._serving = asyncio.Event()
        self._backoff = Backoff()
        self._crashed_during_load = False  # the last worker did
        self._questions = itertools.count()
        self.restarts = 0
        self.outage = ""  # why the worker will not start, once waiting for it makes no more sense
        self.on_outage: Callable[[], None] = lambda: None
        self.on_death: Callable[[], None] = lambda: None
        self.on_backup: Callable[[Backup], None] = lambda _: None

    @property
    def ready(self) -> bool:
        return self._serving.is_set()

    async def wait_until_ready(self) -> None:
        await self._serving.wait()

    def is_restoring(self, key: str) -> bool:
        return self._worker is not None and key in self._worker.restoring

    async def run(self) -> None:
        """Supervise until cancelled."""
        try:
            while True:
                await self._run_one_worker()
        finally:
            await self._standby.close()

    async def load(
        self,
        key: str,
        spec: LoadSpec,
        on_lost: Callable[[OdlaError], None],
        proven: bool = False,
        urgent: bool = True,
    ) -> Any:
        loaded = asyncio.get_running_loop().create_future()
        self._standby.runner_removed(key)
        self._registered[key] = Registration(spec, on_lost, loaded, proven, urgent)
        if self._loads is not None:
            self._loads.add(key)
        description = await asyncio.shield(loaded)
        self._standby.runner_loaded(spec)
        return description

    def unload(self, key: str) -> None:
        self._standby.runner_removed(key)
        if self._forget(key) and self._worker is not None:
            self._worker.unload(key)

    def drop(self, order: Drop) -> None:
        if self._worker is not None:
            self._worker.drop(order)

    async def ask(self, question: LoadSpec) -> Any:
        key = f"question {next(self._questions)}"
        try:
            return await self.load(key, question, lambda _: None)
        finally:
            self._forget(key)

    def _forget(self, key: str) -> bool:
        if self._loads is not None:
            self._loads.remove(key)
        return self._registered.pop(key, None) is not None

    async def _run_one_worker(self) -> None:
        try:
            worker = await self._standby.take() or await WorkerProcess.start(self._setup, self._arena)
        except (WorkerDiedError, OSError) as failure:
            await self._back_off(str(failure))
            return
        self.outage, started_at = "", running_time()
        death = await self._serve_with(worker)
        self.restarts += 1
        crashed = death.reason is ExitReason.CRASHED
        self._crashed_during_load = crashed and death.during_load
        idle = not death.during_load and not any(lane.busy for lane in worker.lanes)
        worker.release_lanes()
        if crashed and idle and running_time() - started_at < _SETTLED_SECONDS:
            await self._back_off(f"{death.description}, just after it was up")
        else:
            self._backoff.reset()

    async def _back_off(self, why: str) -> None:
        seconds = self._backoff.after_failure()
        log.error(
            "the worker would not start (%s) on %s; trying again in %.1f s",
            why,
            self.device.name,
            seconds,
            extra=fault("failed_start"),
        )
        if self._backoff.failures >= _FAILED_STARTS_TO_GIVE_UP_WAITING:
            self.outage = f"the worker of device {self.device.name} will not start ({why}); the server keeps trying"
            self.on_outage()
        await asyncio.sleep(seconds)

    async def _serve_with(self, worker: WorkerProcess) -> WorkerExit:
        self._worker, worker.on_backup = worker, self.on_backup
        self._loads = loads = LoadQueue(worker, self._registered, self._listener, self._crashed_during_load)
        beside = [asyncio.create_task(job) for job in (watch_memory(worker, self.device), self._resume(worker, loads))]
        try:
            death = await asyncio.shield(worker.exited)
            log.error(
                "worker %d died (%s) on %s; starting another",
                worker.pid,
                death.description,
                self.device.name,
                extra=fault("worker_death"),
            )
            self.on_death()
            loads.note_death(death, explained=self.ready and self._listener.worker_lost(death))
            return death
        finally:
            self._serving.clear()
            self._worker = self._loads = None
            for task in beside:
                task.cancel()
            worker.kill(ExitReason.KILLED, "the server is stopping")
            await worker.exited

    async def _resume(self, worker: WorkerProcess, loads: LoadQueue) -> None:
        await loads.may_serve.wait()
        if worker.exited.done():
            return
        log.info("worker %d is up on %s", worker.pid, self.device.name)
        self._serving.set()
        self._listener.worker_ready(worker)
        await self._standby.stand_by(worker)
