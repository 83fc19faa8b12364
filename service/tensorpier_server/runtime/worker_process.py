"""The server's handle on one worker process, from its start to its death."""

import asyncio
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.runtime import messages, shared_memory
from tensorpier_server.runtime.shared_memory import Block, TensorReader, TensorWriter
from tensorpier_server.targets import Loadable, Tensors, Timing


class WorkerDiedError(Exception):
    """The process ended before it answered."""


class Run(NamedTuple):
    key: str
    inputs: Tensors
    outputs: tuple[str, ...]
    params: object


class Outcome(NamedTuple):
    answer: Tensors | OdlaError
    timing: Timing
    last: bool  # the rest of the batch, if any, is handed back without being started


class WorkerProcess:
    _on_outcome: Callable[[Outcome], None]

    def __init__(self, process: subprocess.Popen[bytes], inputs: int, outputs: int) -> None:
        self._process = process
        self._inputs = TensorWriter(inputs)
        self._outputs = TensorReader(outputs)
        self._control = messages.Channel(self._on_report)
        self._lane = messages.Channel(self._unpack)
        self._reports: dict[str | None, asyncio.Future[Any]] = {}
        self._serial = 0  # of the run that is to answer next
        self._input_blocks: list[Block] = []
        self._finished_blocks: deque[Block] = deque()
        self.exited = asyncio.create_task(self._wait_for_exit())

    @classmethod
    async def start(cls, setup: messages.Setup) -> Self:
        control, their_control = socket.socketpair()
        lane, their_lane = socket.socketpair()
        inputs, outputs = shared_memory.create_file(), shared_memory.create_file()
        descriptors = (their_control.fileno(), their_lane.fileno(), inputs, outputs)
        arguments = map(str, (os.getpid(), *descriptors))
        command = [sys.executable, "-P", "-m", "tensorpier_server.runtime.worker", *arguments]
        with their_control, their_lane:
            # The loop's own spawn forks, which disturbs gRPC's threads. In a process group of its own, the worker
            # does not get the Ctrl-C that starts a drain.
            process = subprocess.Popen(  # noqa: ASYNC220
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, process_group=0
            )
        worker = cls(process, inputs, outputs)
        loop = asyncio.get_running_loop()
        try:
            await loop.create_unix_connection(lambda: worker._control, sock=control)
            await loop.create_unix_connection(lambda: worker._lane, sock=lane)
            await worker._ask(None, setup)
        except asyncio.CancelledError:
            process.kill()
            process.wait()
            raise
        return worker

    @property
    def pid(self) -> int:
        return self._process.pid

    async def load(self, key: str, loadable: Loadable) -> Any:
        description = await self._ask(key, messages.Load(key, loadable))
        if isinstance(description, OdlaError):
            raise description
        return description

    def unload(self, key: str) -> None:
        self._control.send(messages.Unload(key))

    def run(self, runs: Sequence[Run], on_outcome: Callable[[Outcome], None]) -> None:
        """Start a batch. `on_outcome` is called as each run ends, in order, unless the process dies."""
        packed_runs: list[messages.PackedRun] = []
        for key, inputs, outputs, params in runs:
            packed = self._inputs.pack(inputs)
            packed_runs.append((key, packed, outputs, params))
            if packed[1] is not None:
                self._input_blocks.append(packed[1])
        finished = [self._finished_blocks.popleft() for _ in range(len(self._finished_blocks))]
        self._on_outcome = on_outcome
        self._lane.send((self._serial, packed_runs, finished))

    def interrupt(self) -> None:
        """Stop the run that is to answer next."""
        self._control.send(messages.Stop(self._serial))

    def kill(self) -> None:
        self._process.kill()

    def _unpack(self, packed: messages.PackedOutcome) -> None:
        result, timing, last = packed
        self._serial += 1
        while last and self._input_blocks:
            self._inputs.release(self._input_blocks.pop())
        answer = result if isinstance(result, OdlaError) else self._outputs.unpack(result, self._finished_blocks.append)
        self._on_outcome(Outcome(answer, Timing(*timing), last))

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

    async def _wait_for_exit(self) -> str:
        await self._control.closed.wait()
        await self._lane.closed.wait()  # after any answer that was already on its way
        self._process.kill()
        code = await asyncio.to_thread(self._process.wait)
        return f"signal {-code}" if code < 0 else f"exit code {code}"
