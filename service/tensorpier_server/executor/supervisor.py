"""Keeps a worker alive, with every runner that was loaded into it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.memory_watch import watch_memory
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.bindings import Drop
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError, WorkerExit
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.load_specs import LoadSpec

# A worker can die for reasons of its own during a load, so one death proves nothing.
_DEATHS_TO_GIVE_UP = 3
# A kill from outside says little against something that has loaded before, so this many are not held against it.
_KILLS_EXCUSED = 20
# Service resumes after this long, even if some models are not back. Only their own requests wait for them.
_RESTORE_SECONDS = 1.0
# A load that saw a death starts late, so that a request that saw the same one is rerun without it.
_SUSPECT_DELAY_SECONDS = 0.5
# If they have been together at two crashes, every load that the request does not need waits for its rerun, up to this.
_HELD_BACK_SECONDS = 10.0
_HELD_BACK_POLL_SECONDS = 0.02
# A worker that crashes sooner, with nothing to do, has not really started.
_SETTLED_SECONDS = 10.0
_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10.0
_FAILED_STARTS_TO_GIVE_UP_WAITING = 5

log = logging.getLogger(__name__)


class WorkerScheduler(Protocol):
    """The scheduler that feeds a worker, as its supervisor sees it."""

    device_seconds: float

    def fail_waiting(self, cause: Cause, message: str, all_of_them: bool) -> None: ...

    def worker_ready(self, worker: WorkerProcess) -> None: ...

    def runner_restored(self) -> None:
        """A key has left the worker's `restoring`."""

    def holds_back(self, key: str, crashes: int) -> bool:
        """Whether a request that has seen this many crashes, and does not need this runner, is yet to be cleared."""

    def worker_lost(self, death: WorkerExit) -> bool:
        """Whether a request was found to be the cause."""


@dataclass(eq=False)
class _Wanted:
    """A runner that the worker should hold."""

    spec: LoadSpec
    on_lost: Callable[[OdlaError], None]
    first_load: asyncio.Future[Any]
    proven: bool
    urgent: bool
    deaths: int = 0
    kills: int = 0


class Supervisor:
    """Starts one device's worker, starts another when it dies, and loads into that all that the last one held."""

    def __init__(self, setup: Setup, arena: Arena, listener: WorkerScheduler) -> None:
        self._setup = setup
        self.device = setup.device
        self._arena = arena
        self._listener = listener
        self._wanted: dict[str, _Wanted] = {}
        self._worker: WorkerProcess | None = None
        self._loads: set[asyncio.Task[None]] = set()
        self._suspects_turn = asyncio.Lock()
        self._serving = asyncio.Event()
        self._crashed_during_load = False  # the last worker did
        self._questions = itertools.count()
        self.restarts = 0
        self.outage = ""  # why the worker will not start, once waiting for it makes no more sense
        self.on_outage: Callable[[], None] = lambda: None
        self.on_death: Callable[[], None] = lambda: None

    @property
    def ready(self) -> bool:
        return self._serving.is_set()

    async def wait_until_ready(self) -> None:
        await self._serving.wait()

    def is_restoring(self, key: str) -> bool:
        return self._worker is not None and key in self._worker.restoring

    async def run(self) -> None:
        """Supervise until cancelled."""
        failed_starts = 0
        while True:
            try:
                worker = await WorkerProcess.start(self._setup, self._arena)
            except (WorkerDiedError, OSError) as failure:
                failed_starts += 1
                await self._back_off(failed_starts, str(failure))
                continue
            self.outage, started_at = "", time.monotonic()
            death = await self._serve_with(worker)
            self.restarts += 1
            crashed = death.reason is ExitReason.CRASHED
            self._crashed_during_load = crashed and death.during_load
            idle = not death.during_load and not any(lane.busy for lane in worker.lanes)
            worker.release_lanes()
            if crashed and idle and time.monotonic() - started_at < _SETTLED_SECONDS:
                failed_starts += 1
                await self._back_off(failed_starts, f"{death.description}, just after it was up")
            else:
                failed_starts = 0

    async def load(
        self,
        key: str,
        spec: LoadSpec,
        on_lost: Callable[[OdlaError], None],
        proven: bool = False,
        urgent: bool = True,
    ) -> Any:
        wanted = self._wanted[key] = _Wanted(spec, on_lost, asyncio.get_running_loop().create_future(), proven, urgent)
        if self._worker is not None:
            self._load_in_background(self._worker, key, wanted)
        return await asyncio.shield(wanted.first_load)

    def unload(self, key: str) -> None:
        if self._wanted.pop(key, None) is not None and self._worker is not None:
            self._worker.unload(key)

    def drop(self, order: Drop) -> None:
        if self._worker is not None:
            self._worker.drop(order)

    async def ask(self, question: LoadSpec) -> Any:
        key = f"question {next(self._questions)}"
        try:
            return await self.load(key, question, lambda _: None)
        finally:
            self._wanted.pop(key, None)

    async def _back_off(self, failed_starts: int, why: str) -> None:
        seconds = min(_FIRST_BACKOFF_SECONDS * 2 ** min(failed_starts - 1, 10), _LONGEST_BACKOFF_SECONDS)
        log.error(
            "the worker would not start (%s) on %s; trying again in %.1f s",
            why,
            self.device.name,
            seconds,
            extra=fault("failed_start"),
        )
        if failed_starts >= _FAILED_STARTS_TO_GIVE_UP_WAITING:
            self.outage = f"the worker of device {self.device.name} will not start ({why}); the server keeps trying"
            self.on_outage()
        await asyncio.sleep(seconds)

    async def _serve_with(self, worker: WorkerProcess) -> WorkerExit:
        self._worker = worker
        watching = asyncio.create_task(watch_memory(worker, self.device))
        try:
            await self._restore(worker)
            if not worker.exited.done():
                log.info("worker %d is up on %s", worker.pid, self.device.name)
                self._serving.set()
                self._listener.worker_ready(worker)
            death = await asyncio.shield(worker.exited)
            log.error(
                "worker %d died (%s) on %s; starting another",
                worker.pid,
                death.description,
                self.device.name,
                extra=fault("worker_death"),
            )
            self.on_death()
            if self.ready and self._listener.worker_lost(death):
                for wanted in self._wanted.values():
                    wanted.deaths = 0
            return death
        finally:
            self._serving.clear()
            self._worker = None
            watching.cancel()
            worker.kill(ExitReason.KILLED, "the server is stopping")
            await worker.exited

    async def _restore(self, worker: WorkerProcess) -> None:
        """Bring back what earlier workers held. First loads go on in the background, and hold nothing up."""
        loads = {key: self._load_in_background(worker, key, wanted) for key, wanted in self._wanted.items()}
        held_before = [key for key, wanted in self._wanted.items() if wanted.first_load.done()]
        if awaited := [loads[key] for key in held_before if self._wanted[key].urgent and self._wanted[key].deaths < 1]:
            await asyncio.wait(awaited, timeout=_RESTORE_SECONDS)

    def _load_in_background(self, worker: WorkerProcess, key: str, wanted: _Wanted) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._loads.discard(task)
            if key in worker.restoring and not worker.exited.done():
                worker.restoring.remove(key)
                self._listener.runner_restored()

        worker.restoring.add(key)
        task = asyncio.create_task(self._load(worker, key, wanted))
        self._loads.add(task)
        task.add_done_callback(finished)
        return task

    async def _load(self, worker: WorkerProcess, key: str, wanted: _Wanted) -> None:
        suspect = wanted.deaths >= 1
        try:
            if suspect or not wanted.urgent:
                await self._serving.wait()
            if suspect:
                await asyncio.sleep(_SUSPECT_DELAY_SECONDS)
            elif not wanted.urgent:  # or it would start together with the first rerun
                await self._give_way_to_reruns(worker, key, 1, _SUSPECT_DELAY_SECONDS)
            if self._crashed_during_load:
                await self._give_way_to_reruns(worker, key, 2, _HELD_BACK_SECONDS)
            # Suspects go one at a time, so that the next death names its cause.
            async with self._suspects_turn if suspect else contextlib.nullcontext():
                if worker.exited.done():
                    return
                description = await worker.load(key, wanted.spec)
        except WorkerDiedError as died:
            if died.death.during_load and died.death.reason in (ExitReason.CRASHED, ExitReason.KILLED):
                excusable = died.death.reason is ExitReason.KILLED and wanted.proven
                wanted.kills += excusable
                wanted.deaths += not excusable or wanted.kills > _KILLS_EXCUSED
            if wanted.deaths >= _DEATHS_TO_GIVE_UP:
                self._give_up(key, wanted, Cause.BAD_REQUEST.error(f"loading it kills the worker ({died})"))
        except OdlaError as error:
            self._give_up(key, wanted, error)
        else:
            wanted.deaths, wanted.kills, wanted.proven = 0, 0, True
            if key not in self._wanted:  # unloaded while it was being restored
                worker.unload(key)
            if not wanted.first_load.done():
                wanted.first_load.set_result(description)

    async def _give_way_to_reruns(self, worker: WorkerProcess, key: str, crashes: int, seconds: float) -> None:
        """A crash during both a run and a load can be put down to neither, so they are kept apart."""
        until = time.monotonic() + seconds
        while self._listener.holds_back(key, crashes):
            if worker.exited.done() or time.monotonic() > until:
                return
            await asyncio.sleep(_HELD_BACK_POLL_SECONDS)

    def _give_up(self, key: str, wanted: _Wanted, error: OdlaError) -> None:
        if self._wanted.pop(key, None) is None:
            return
        if wanted.first_load.done():
            wanted.on_lost(error)
        else:
            wanted.first_load.set_exception(error)
