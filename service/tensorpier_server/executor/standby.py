"""A spare worker, which has done the slow part of a start and of each load by the time that it is needed."""

import asyncio
import logging
from collections.abc import Mapping

from tensorpier_server.common.backoff import Backoff
from tensorpier_server.common.running_time import running_time
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.executor.loads import Registration
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.load_specs import BuiltinOpSpec, LoadSpec, ModelSpec

# It starts once the worker has had nothing to load for this long, so that it does not slow a start or a restart.
_QUIET_SECONDS = 1.5
_LONGEST_DELAY_SECONDS = 30.0
_POLL_SECONDS = 0.1
# At its low priority, a start on a busy host may take minutes.
_START_SECONDS = 900.0
# Each attempt costs seconds of CPU, and nobody is waiting for it.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 1.0, 300.0
_SETTLED_SECONDS = 60.0
# With less, the memory of a second torch could be what gets the worker killed.
_LEAST_HOST_BYTES = 2 * 1024**3

log = logging.getLogger(__name__)


class Standby:
    """Keeps one spare process for a device, prepared for the runners that the device's worker holds."""

    def __init__(
        self, setup: Setup, arena: Arena, registered: Mapping[str, Registration], enabled: bool | None
    ) -> None:
        """With `enabled` None, there is one only if the device or one of its models is slow to bring back."""
        self._setup, self._arena, self._registered = setup._replace(standby=True), arena, registered
        if enabled is None and host_memory() < _LEAST_HOST_BYTES:
            enabled = False
        self._enabled = True if enabled is None and setup.device.on_torch else enabled
        self._process: WorkerProcess | None = None
        self._prepared: set[str] = set()  # by this process
        self._unsafe: set[str] = set()  # a standby crashed as it prepared them
        self._changed = asyncio.Event()
        self._backoff = Backoff(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)

    def runner_loaded(self, spec: LoadSpec) -> None:
        if self._enabled is None and isinstance(spec, ModelSpec) and spec.file.backend.prepares:
            self._enabled = True
        self._changed.set()

    def runner_removed(self, key: str) -> None:
        self._unsafe.discard(key)
        if key in self._prepared and self._process is not None:
            self._prepared.remove(key)
            self._process.unload(key)

    async def stand_by(self, serving: WorkerProcess) -> None:
        """Until cancelled, which leaves the process for `take` or `close`."""
        while not self._enabled:
            await self._next_change()
        while True:
            await _until_quiet(serving)
            began = running_time()
            try:
                self._process, self._prepared = WorkerProcess.spawn(self._setup, self._arena), set()
            except OSError as failure:
                ending = f"a standby would not start ({failure})"
            else:
                death = await self._follow_loads(self._process)
                ending = f"standby {self._process.pid} ended ({death})"
                await self.close()
            if running_time() - began > _SETTLED_SECONDS:
                self._backoff.reset()
            seconds = self._backoff.after_failure()
            log.warning("%s on %s; starting another in %g s", ending, self._setup.device.name, seconds)
            await asyncio.sleep(seconds)

    async def take(self) -> WorkerProcess | None:
        """The spare as a worker that is up, however far it had come. None if there is none, or it fails."""
        if (process := self._process) is None:
            return None
        log.info("standby %d takes over on %s", process.pid, self._setup.device.name)
        try:
            await process.take_over()
        except WorkerDiedError as death:
            log.warning("standby %d could not take over (%s)", process.pid, death)
            await self.close()
            return None
        for key in self._prepared - self._registered.keys():
            process.unload(key)
        self._process = None
        self._backoff.reset()
        return process

    async def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill(ExitReason.KILLED, "it is not needed")
            await asyncio.shield(process.exited)
            process.release_lanes()

    async def _follow_loads(self, process: WorkerProcess) -> WorkerDiedError:
        process.exited.add_done_callback(lambda _: self._changed.set())
        try:
            await process.wait_until_up(_START_SECONDS)
            is_news = True
            while not process.exited.done():
                self._changed.clear()
                for key in [key for key in self._registered if self._is_due(key)]:
                    if self._is_due(key):
                        is_news |= isinstance(self._registered[key].spec, ModelSpec)
                        await self._prepare(process, key)
                if is_news and not any(map(self._is_due, self._registered)):
                    log.info("standby %d is ready on %s", process.pid, self._setup.device.name)
                    is_news = False
                await self._next_change()
        except WorkerDiedError as death:
            return death
        return WorkerDiedError(process.exited.result())

    def _is_due(self, key: str) -> bool:
        """Only what has loaded in the worker is prepared, and never a plug-in, whose import may do anything."""
        runner = self._registered.get(key)
        if runner is None or not runner.first_load.done() or key in self._prepared or key in self._unsafe:
            return False
        spec = runner.spec
        return spec.file.backend.prepares if isinstance(spec, ModelSpec) else isinstance(spec, BuiltinOpSpec)

    async def _prepare(self, process: WorkerProcess, key: str) -> None:
        self._prepared.add(key)
        try:
            await process.prepare(key, self._registered[key].spec)
        except WorkerDiedError as died:
            if died.death.reason is ExitReason.CRASHED and key in self._registered:
                self._unsafe.add(key)
            raise

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()


async def _until_quiet(worker: WorkerProcess) -> None:
    began = busy_at = running_time()
    while running_time() - busy_at < _QUIET_SECONDS and running_time() - began < _LONGEST_DELAY_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        if worker.restoring:
            busy_at = running_time()
