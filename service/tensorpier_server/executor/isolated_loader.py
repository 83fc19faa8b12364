"""Loads an upload in a worker of its own first, where a crash, a hang or a blow-up costs nobody else anything."""

import asyncio
import os
from collections.abc import Sequence

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.process_memory import private_bytes
from tensorpier_server.common.running_time import running_time
from tensorpier_server.executor.memory_watch import POLL_SECONDS
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.arena import Arena, create_file
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.load_specs import LoadSpec

# A load holds the file's contents, the parsed weights and their packed form at once.
_COPIES_WHILE_LOADING = 3
# What any loaded model takes, however small.
_SESSION_BYTES = 32 * 1024 * 1024


class IsolatedLoader:
    """Tries what is not trusted in throwaway workers, one load at a time, within limits on time and memory."""

    def __init__(self, setups: Sequence[Setup], seconds: float) -> None:
        """The first setup is the CPU's, where memory can be measured. An accelerator's libraries can crash too."""
        self.seconds = seconds
        self._setups = setups
        self._turn = asyncio.Lock()  # a trial's time is outside the fair queue

    async def try_out(self, spec: LoadSpec, size: int, on_host: bool = False) -> int:
        setups = self._setups[:1] if on_host else self._setups
        async with self._turn:
            taken, *_ = [await self._try_on(setup, spec, size) for setup in setups]
        # Constants that are computed at load can make a small file large.
        return taken if taken > 2 * size + _SESSION_BYTES else size

    async def _try_on(self, setup: Setup, spec: LoadSpec, size: int) -> int:
        unused = Arena(create_file())
        try:
            worker = await WorkerProcess.start(setup, unused)
        except (WorkerDiedError, OSError) as failure:
            raise Cause.UNAVAILABLE.error(f"a worker to check it would not start ({failure})") from None
        finally:
            os.close(unused.descriptor)
        try:
            return await self._load_within_limits(worker, spec, size, setup.device.run_memory)
        finally:
            worker.kill(ExitReason.KILLED, "its trial is over")

    async def _load_within_limits(self, worker: WorkerProcess, spec: LoadSpec, size: int, limit: int) -> int:
        empty = private_bytes(worker.pid)
        give_up_at = running_time() + self.seconds
        loading = asyncio.create_task(worker.load("trial", spec))
        try:
            while not (await asyncio.wait([loading], timeout=POLL_SECONDS))[0]:
                if private_bytes(worker.pid) - empty > limit + _COPIES_WHILE_LOADING * size:
                    raise Cause.TOO_LARGE.error(f"loading it takes more than {limit} bytes (run_memory)")
                if running_time() > give_up_at:
                    raise Cause.TIMEOUT.error(f"loading it takes more than {self.seconds:g} seconds (max_run_seconds)")
            loading.result()
        except WorkerDiedError as death:
            raise Cause.BAD_REQUEST.error(f"loading it kills a worker ({death})") from None
        finally:
            loading.cancel()
        return private_bytes(worker.pid) - empty
