"""Work of several steps, written once for both clients.

A plan is a generator. It yields each step and gets back its result, or has its failure raised at the yield.
"""

import asyncio
import select
import socket
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tensorpier._calls import Call, Result, timed_out
from tensorpier._retries import Attempts
from tensorpier._stops import hang_up, stopped_by

_LONGEST_POLL_SECONDS = 3600.0


class Send(NamedTuple):
    """A step: make this call, with retries."""

    call: Call[Any]
    attempts: Attempts


class Pause(NamedTuple):
    """A step: sleep."""

    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait(self) -> None:
        await asyncio.sleep(self.seconds)


class Readable(NamedTuple):
    """A step: wait until the socket has something to read, or has been closed."""

    peer: socket.socket
    attempts: Attempts

    def block(self) -> None:
        poller = select.poll()
        poller.register(self.peer, select.POLLIN)
        with stopped_by(self.attempts.stop, partial(hang_up, self.peer)):
            while not poller.poll(
                1000 * min(self.attempts.time_left() or _LONGEST_POLL_SECONDS, _LONGEST_POLL_SECONDS)
            ):
                pass

    async def wait(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.peer, readable.set)
        try:
            async with asyncio.timeout(self.attempts.time_left()):
                await readable.wait()
        except TimeoutError:
            raise timed_out() from None
        finally:
            loop.remove_reader(self.peer)


# A function stands for disk work or a long copy, which must not hold up an event loop.
Step: TypeAlias = Send | Pause | Readable | Callable[[], Any]
Plan: TypeAlias = Generator[Step, Any, Result]
