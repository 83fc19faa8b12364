"""The server's handle on one worker process, from its start to its death."""

import asyncio
import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.common.freezes import is_frozen
from tensorpier_server.common.process_tuning import restore_priority, spawn
from tensorpier_server.common.running_time import running_time
from tensorpier_server.executor.lane import Lane
from tensorpier_server.ipc import exits, messages
from tensorpier_server.ipc.arena import Arena, ArenaReader, create_file
from tensorpier_server.ipc.bindings import Backup, Drop
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError, WorkerExit
from tensorpier_server.ipc.messages import LANES
from tensorpier_server.spec.load_specs import LoadSpec

WORKER_MODULE = "tensorpier_server.worker.main"
# A stuck driver does not fail, it never returns.
START_SECONDS = 60.0
# A standby that is up answers at once, unless it is stuck.
_TAKEOVER_SECONDS = 3.0
_POLL_SECONDS = 0.05
# The scheduler watches over runs. A worker that stays frozen for this long in a load is replaced too.
_FROZEN_SECONDS, _FREEZE_POLL_SECONDS = 5.0, 0.25
# These libraries would count the machine's cores, whatever a container may use of them.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Once two of a worker's threads have run torch, GNU OpenMP sees more threads than cores, and by default sleeps at every
# barrier. That makes a small model 2.5 times as slow. ACTIVE lets it spin briefly then. The count is its default for
# other times. A count like 10000 makes a decoder 4 times slower beside a busy process: threads that sleep between
# layers wake on one core, where each spins while the other waits.
_OPENMP_WAITS = {"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "1"}
# OpenBLAS's threads spin for 2 to the power of this many cycles. Its default, over 10 ms, takes the front end's core.
_BLAS_WAITS = {"OPENBLAS_THREAD_TIMEOUT": "17"}


class WorkerProcess:
    """One worker, with its control socket and its lanes. `exited` ends when it does."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        ends: Sequence[socket.socket],
        setup: messages.Setup,
        arena: Arena,
        results: ArenaReader,
    ) -> None:
        self.device = setup.device
        self._process = process
        self._control = messages.Channel(self._on_report)
        self._reports: dict[tuple[type, str | None], asyncio.Future[Any]] = {}  # by the report's class and key
        self._killed_for: tuple[ExitReason, str] | None = None
        self.lanes = [Lane(number, self._control, arena, results) for number in LANES]
        self.restoring: set[str] = set()  # the runners that it is to hold, and does not yet
        self.on_backup: Callable[[Backup], None] = lambda _: None
        self._up = self._expect(messages.Setup)
        self.exited = asyncio.create_task(self._run(ends, setup))

    @classmethod
    def spawn(cls, setup: messages.Setup, arena: Arena) -> Self:
        """A process that is not up yet. The caller must kill it in the end."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(1 + len(LANES))), strict=True)
        results = ArenaReader(results_file := create_file())
        descriptors = [arena.descriptor, results_file, *(end.fileno() for end in theirs)]
        waits = _BLAS_WAITS | ({} if "OMP_WAIT_POLICY" in os.environ else _OPENMP_WAITS)
        environment = waits | dict(os.environ) | dict.fromkeys(_THREAD_COUNTS, str(setup.device.threads))
        try:
            process = spawn(WORKER_MODULE, descriptors, environment=environment)
        finally:
            for end in theirs:
                end.close()
        return cls(process, ours, setup, arena, results)

    @classmethod
    async def start(cls, setup: messages.Setup, arena: Arena) -> Self:
        worker = cls.spawn(setup, arena)
        try:
            await worker.wait_until_up(START_SECONDS)
        except asyncio.CancelledError:
            worker._process.kill()
            worker._process.wait()
            worker.exited.cancel()
            raise
        return worker

    async def wait_until_up(self, seconds: float) -> None:
        await self._within(seconds, self._up, "it was not up")

    async def take_over(self) -> None:
        """Makes a standby the worker, once it has shown that it answers."""
        restore_priority(self.pid)
        await self.wait_until_up(START_SECONDS)
        self._control.send(messages.TakeOver())
        await self._within(_TAKEOVER_SECONDS, self._expect(messages.TakeOver), "it had not answered")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def loading(self) -> bool:
        return bool(self._reports)

    async def load(self, key: str, spec: LoadSpec) -> Any:
        self._control.send(messages.Load(key, spec))
        loaded = await self._answer(self._expect(messages.Loaded, key))
        if isinstance(loaded.description, OdlaError):
            raise loaded.description
        return loaded.description

    async def prepare(self, key: str, spec: LoadSpec) -> None:
        self._control.send(messages.Prepare(key, spec))
        await self._answer(self._expect(messages.Prepared, key))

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

    def _expect(self, kind: type, key: str | None = None) -> asyncio.Future[Any]:
        report = self._reports[kind, key] = asyncio.get_running_loop().create_future()
        return report

    async def _answer(self, report: asyncio.Future[Any]) -> Any:
        await asyncio.wait([report, self.exited], return_when=asyncio.FIRST_COMPLETED)
        if not report.done():
            raise WorkerDiedError(self.exited.result())
        return report.result()

    async def _within(self, seconds: float, report: asyncio.Future[Any], failure: str) -> None:
        give_up_at = running_time() + seconds
        while not report.done() and not self.exited.done():
            await asyncio.wait([report, self.exited], timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if running_time() > give_up_at and not report.done():
                self.kill(ExitReason.HUNG, f"{failure} after {seconds:g} s")
                raise WorkerDiedError(await asyncio.shield(self.exited))
        await self._answer(report)

    def _on_report(self, report: object) -> None:
        if isinstance(report, Backup):
            self.on_backup(self.lanes[0].opened(report))
        # A key that is unloaded and loaded again in the middle of a load is reported twice.
        elif (expected := self._reports.pop((type(report), getattr(report, "key", None)), None)) is not None:
            expected.set_result(report)

    async def _run(self, ends: Sequence[socket.socket], setup: messages.Setup) -> WorkerExit:
        channels = [self._control, *(lane.channel for lane in self.lanes)]
        for channel, end in zip(channels, ends, strict=True):
            await channel.attach(end)
        self._control.send(setup)
        if not await self._until_it_hangs_up():
            for channel in channels:
                channel.abort()
            threading.Thread(target=self._process.wait, daemon=True).start()
            assert self._killed_for is not None
            return WorkerExit(*self._killed_for, self.loading)
        during_load = self.loading
        for lane in self.lanes:
            await lane.channel.closed.wait()  # after any answer that was already on its way
        self._process.kill()
        code = await asyncio.to_thread(self._process.wait)
        during_load = during_load and code != exits.FATAL_RUN_EXIT_CODE
        return WorkerExit(*(self._killed_for or exits.interpret(code)), during_load)

    async def _until_it_hangs_up(self) -> bool:
        """False for one that was killed in a cgroup v1 freezer, which runs no more but dies only when it is thawed."""
        working_at = running_time()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FREEZE_POLL_SECONDS):
                    return await self._control.closed.wait()
            if not (self.loading or self._killed_for) or not is_frozen(self.pid):
                working_at = running_time()
            elif self._killed_for:
                return False
            elif running_time() - working_at > _FROZEN_SECONDS:
                self.kill(ExitReason.KILLED, f"it was frozen for {_FROZEN_SECONDS:g} s")
