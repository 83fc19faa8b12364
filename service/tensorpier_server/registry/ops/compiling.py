"""Has missing kernels compiled while the server serves."""

import asyncio
import logging
import subprocess
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.precompile import command_for, uncompiled

_POLL_SECONDS = 0.02
_LOWEST_PRIORITY = 19
# Each takes about 200 MB. No one principal can take them all.
_MOST_AT_ONCE = 6
_MOST_FOR_A_PRINCIPAL = 3

log = logging.getLogger(__name__)


class _Compile(NamedTuple):
    started_by: Hashable
    succeeded: asyncio.Task[bool]


class Compiler:
    """Compiles the kernels that the cache lacks, in child processes: on demand for requests, and the rest in the
    background.
    """

    def __init__(self, cache: KernelCache) -> None:
        self.cache = cache
        self._running: dict[Op, _Compile] = {}

    async def compile(self, op: Op, principal: Hashable) -> None:
        """Compiles one op for a request, without waiting for the background compile to reach it.

        A compile that has started goes on if the request is cancelled. One that has not is forgotten.
        """
        while op not in self._running:
            if not uncompiled([op], self.cache):
                return
            principals = [each.started_by for each in self._running.values()]
            if len(principals) < _MOST_AT_ONCE and principals.count(principal) < _MOST_FOR_A_PRINCIPAL:
                self._running[op] = _Compile(principal, asyncio.create_task(self._run_for_requests(op)))
            else:
                tasks = [each.succeeded for each in self._running.values()]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not await asyncio.shield(self._running[op].succeeded):
            raise Cause.LIBRARY_FAILED.error(f"op {op.name} would not compile; the server's log has the reason")

    async def compile_in_background(self, ops: Iterable[Op]) -> None:
        missing = []
        for op in ops:
            missing += uncompiled([op], self.cache)
            await asyncio.sleep(0)
        if missing:
            log.info("compiling the kernels of %d ops into %s, in the background", len(missing), self.cache.folder)
            if await self._run(missing, _LOWEST_PRIORITY):
                log.info("every kernel is compiled")

    async def _run_for_requests(self, op: Op) -> bool:
        try:
            return await self._run([op], niceness=0)
        finally:
            del self._running[op]

    async def _run(self, ops: Iterable[Op], niceness: int) -> bool:
        command = command_for((op.name for op in ops), self.cache, niceness)
        try:
            # The loop's own spawn forks, which disturbs gRPC's threads.
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)  # noqa: ASYNC220
        except OSError as failure:
            log.error("the compiler would not start: %s", failure)
            return False
        with process:
            try:
                while process.poll() is None:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                process.kill()
        if process.returncode:
            log.error("the compiler ended with code %d", process.returncode)
        return not process.returncode
