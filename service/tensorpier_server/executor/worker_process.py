"""The server's handle on one worker process, from its start to its death."""

import asyncio
import os
import socket
import subprocess
from typing import Any, Self

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.common.process_tuning import spawn
from tensorpier_server.executor.lane import Lane
from tensorpier_server.ipc import exits, messages
from tensorpier_server.ipc.arena import Arena, ArenaReader, create_file
from tensorpier_server.ipc.bindings import Drop
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError, WorkerExit
from tensorpier_server.ipc.messages import LANES
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import LoadSpec

WORKER_MODULE = "tensorpier_server.worker.main"
# A stuck driver does not fail, it never returns.
START_SECONDS = 60.0
# These libraries would count the machine's cores, whatever a container may use of them.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Once two of a worker's threads have run torch, GNU OpenMP sees more threads than cores, and by default sleeps at every
# barrier. That makes a small model 2.5 times as slow. These let it spin briefly, in any OpenMP, and no longer.
_OPENMP_WAITS = {"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


class WorkerProcess:
    """One worker, with its control socket and its lanes. `exited` ends when it does."""

    def __init__(self, process: subprocess.Popen[bytes], device: Device, arena: Arena, results: ArenaReader) -> None:
        self.device = device
        self._process = process
        self._control = messages.Channel(self._on_report)
        self._reports: dict[str | None, asyncio.Future[Any]] = {}
        self._killed_for: tuple[ExitReason, str] | None = None
        self.lanes = [Lane(number, self._control, arena, results) for number in LANES]
        self.restoring: set[str] = set()  # the runners that it is to hold, and does not yet
        self.exited = asyncio.create_task(self._wait_for_exit())

    @classmethod
    async def start(cls, setup: messages.Setup, arena: Arena) -> Self:
        ours, theirs = zip(*(socket.socketpair() for _ in range(1 + len(LANES))), strict=True)
        results = ArenaReader(results_file := create_file())
        descriptors = [arena.descriptor, results_file, *(end.fileno() for end in theirs)]
        waits = {} if "OMP_WAIT_POLICY" in os.environ else _OPENMP_WAITS
        environment = waits | dict(os.environ) | dict.fromkeys(_THREAD_COUNTS, str(setup.device.threads))
        try:
            process = spawn(WORKER_MODULE, descriptors, environment=environment)
        finally:
            for end in theirs:
                end.close()
        worker = cls(process, setup.device, arena, results)
        giving_up = asyncio.get_running_loop().call_later(
            START_SECONDS, worker.kill, ExitReason.HUNG, f"it was not up after {START_SECONDS:g} s"
        )
        try:
            for channel, end in zip([worker._control, *(lane.channel for lane in worker.lanes)], ours, strict=True):
                await channel.attach(end)
            await worker._ask(None, setup)
        except asyncio.CancelledError:
            process.kill()
            process.wait()
            worker.exited.cancel()
            raise
        finally:
            giving_up.cancel()
        return worker

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def loading(self) -> bool:
        return bool(self._reports)

    async def load(self, key: str, spec: LoadSpec) -> Any:
        description = await self._ask(key, messages.Load(key, spec))
        if isinstance(description, OdlaError):
            raise description
        return description

    def unload(self, key: str) -> None:
        self._control.send(messages.Unload(key))

    def drop(self, order: Drop) -> None:
        self._control.send(order)

    def kill(self, reason: ExitReason, description: str) -> None:
        self._killed_for = self._killed_for or (reason, description)
        self._process.kill()

    def release_lanes(self) -> None:
        """Free their shared memory. The traceback of a failed load can keep this handle for long after the death."""
        self.lanes.clear()

    async def _ask(self, key: str | None, order: object) -> Any:
        report = self._reports[key] = asyncio.get_running_loop().create_future()
        self._control.send(order)
        await asyncio.wait([report, self.exited], return_when=asyncio.FIRST_COMPLETED)
        if not report.done():
            raise WorkerDiedError(self.exited.result())
        return report.result()

    def _on_report(self, report: messages.Setup | messages.Loaded) -> None:
        key, value = report if isinstance(report, messages.Loaded) else (None, None)
        self._reports.pop(key).set_result(value)

    async def _wait_for_exit(self) -> WorkerExit:
        await self._control.closed.wait()
        during_load = self.loading
        for lane in self.lanes:
            await lane.channel.closed.wait()  # after any answer that was already on its way
        self._process.kill()
        code = await asyncio.to_thread(self._process.wait)
        during_load = during_load and code != exits.FATAL_RUN_EXIT_CODE
        return WorkerExit(*(self._killed_for or exits.interpret(code)), during_load)
