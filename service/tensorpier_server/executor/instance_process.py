"""The server's handle on the process of one instance of a Python model."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.running_time import running_time
from tensorpier_server.ipc import exits
from tensorpier_server.ipc.arena import Arena, ArenaReader, Place, create_file
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.ipc.instance_messages import Failure, Finalize, Packed, Ready, Release
from tensorpier_server.ipc.messages import Channel
from tensorpier_server.ipc.tensors import Borrowed, PackedTensor, borrow, pack

SCRIPT = Path(__file__).parents[1] / "backends/python/main.py"
POLL_SECONDS = 0.1
_LONGEST_ERROR = 2000


class Interpreter(NamedTuple):
    """A Python, and the variables that it runs with."""

    path: str
    environment: Mapping[str, str]


class InstanceProcess:
    """One process, with its two sockets and its shared memory. `exited` ends once it and its children are killed."""

    on_message: Callable[[Any], None]

    def __init__(self, interpreter: Interpreter, arena: Arena) -> None:
        """`on_message` must be set before the loop's next turn."""
        self.arena = arena
        self.identity = object()  # for a sequence to keep, which would otherwise keep the shared memory too
        self._work, self._control = Channel(self._receive), Channel(self._receive)
        self.send, self.tell = self._work.send, self._control.send
        self._results = ArenaReader(results := create_file())
        self._released: deque[int] = deque()
        self._answers: asyncio.Queue[Ready | Failure] = asyncio.Queue()
        self._killed_for: tuple[ExitReason, str] | None = None
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        lifeline, held = os.pipe()
        self._close_lifeline = weakref.finalize(self, os.close, held)
        descriptors = [lifeline, *(end.fileno() for end in theirs), arena.descriptor, results]
        try:
            self._process = subprocess.Popen(
                [interpreter.path, "-u", SCRIPT, *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
                env=interpreter.environment,
            )
        except OSError as failure:
            for end in ours:
                end.close()
            raise Cause.NOT_FOUND.error(f"its interpreter {interpreter.path} cannot run: {failure.strerror}") from None
        finally:
            os.close(lifeline)
            for end in theirs:
                end.close()
        self.pid = self._process.pid
        self._attached = asyncio.Event()
        self.exited = asyncio.create_task(self._run(ours))

    async def ask(self, order: object, what: str, seconds: float) -> Ready:
        """Send a `Load` or a `WarmUp`. `what` names it in errors."""
        await self._attached.wait()
        self.send(order)
        answer, give_up_at = asyncio.create_task(self._answers.get()), running_time() + seconds
        try:
            while not answer.done():
                if self.exited.done():
                    raise Cause.LIBRARY_FAILED.error(
                        f"its process ended in {what} ({self.exited.result().description}); the log has its output"
                    )
                if running_time() > give_up_at:
                    raise Cause.TIMEOUT.error(f"{what} took over {seconds:g} seconds (max_run_seconds)")
                await asyncio.wait([answer, self.exited], timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
        if isinstance(ready := answer.result(), Failure):
            raise error_of(ready, f"{what} failed: ")
        return ready

    def pack(self, tensors: Iterable[tuple[str, Array]], in_use: list[Array]) -> list[Packed]:
        return list(map(_plain, pack(tensors, self.arena, in_use)))

    def unpack(self, tensors: list[Packed]) -> Borrowed:
        """Without a copy. The instance gets its memory back once the arrays are freed."""
        offsets = (part.place[0] + part.place[2] for each in tensors for part in each.laid_out or [each] if part.place)

        def release_once_freed(array: Array) -> None:
            weakref.finalize(array, self._released.append, next(offsets)).atexit = False

        return borrow(map(_typed, tensors), self._results, release_once_freed)

    def take_released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))] if self._released else []

    def kill(self, reason: ExitReason, description: str) -> None:
        self._killed_for = self._killed_for or (reason, description)
        if self._process.returncode is None:  # or its id may be another's by now
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            os.kill(self.pid, signal.SIGKILL)  # it may have left the group

    async def finalize(self, seconds: float) -> None:
        """Give the model this long to clean up, and then kill it."""
        try:
            await self._attached.wait()
            self.send(Finalize())
            await asyncio.wait([self.exited], timeout=seconds)
        finally:
            self.kill(ExitReason.KILLED, "it was unloaded")

    def _receive(self, message: object) -> None:
        if isinstance(message, (Ready, Failure)):
            self._answers.put_nowait(message)
        else:
            self.on_message(message)

    async def _run(self, ends: tuple[socket.socket, ...]) -> WorkerExit:
        for channel, end in zip((self._work, self._control), ends, strict=True):
            await channel.attach(end)
        self._attached.set()
        # A child that the model has forked may keep the socket open after the model's death.
        while not self._has_ended() and not await _within(POLL_SECONDS, self._work.closed):
            if released := self.take_released():
                self.tell(Release(released))
        for _ in range(10):  # it closes its socket a moment before it exits
            if self._has_ended():
                break
            await asyncio.sleep(POLL_SECONDS / 10)
        killed_for = self._killed_for
        self.kill(ExitReason.CRASHED, "")
        await _within(POLL_SECONDS, self._work.closed)  # after any answer that was already on its way
        self._work.abort()
        self._control.abort()
        self._close_lifeline()
        while (code := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS / 10)
        del self.on_message
        # A kill from outside counts as a crash, since a model can kill itself, and a request is blamed only for two.
        return WorkerExit(*(killed_for or (ExitReason.CRASHED, exits.describe(code))), during_load=False)

    def _has_ended(self) -> bool:
        """It is not reaped yet, so that its group can still be killed by its id."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def error_of(failure: Failure, prefix: str = "") -> OdlaError:
    return Cause[failure.cause].error(prefix + failure.message[:_LONGEST_ERROR].encode(errors="replace").decode())


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _plain(tensor: PackedTensor) -> Packed:
    place = None if (at := tensor.place) is None else (at.segment, at.segment_size, at.offset)
    parts = None if tensor.laid_out is None else list(map(_plain, tensor.laid_out))
    return Packed(tensor.name, tensor.dtype, tensor.shape, tensor.data, place, tensor.strings, parts)


def _typed(tensor: Packed) -> PackedTensor:
    name, dtype, shape, data, place, strings, laid_out = tensor
    parts = None if laid_out is None else list(map(_typed, laid_out))
    return PackedTensor(name, dtype, shape, data, None if place is None else Place(*place), strings, parts)
