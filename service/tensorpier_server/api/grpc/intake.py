"""Takes new calls from gRPC's library as they come, and gives them back to it in fair order.

The library keeps new calls in one queue, in order of arrival, and starting one costs it most of what a small call costs
in all. Left alone, it would keep a light tenant behind a flood, and under overload it would start every call too late.
It has no public way to reorder that queue, so this overrides the private method with which it takes the next call. So
pyproject.toml allows only the releases with which the tests have run.
"""

import asyncio
import math
import socket
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from tensorpier_server.api.grpc.connections import Connection
from tensorpier_server.tenants.tenant import Caller, Tenant
from tensorpier_server.tenants.turn_queue import TurnQueue
from tensorpier_server.tenants.turns import TURNS

_TAKERS = 512  # each waits for one call. It takes the library milliseconds to hand one over on a busy host.
# To start a call that will only wait again takes time from those that can go on. So the next call of a caller that has
# a backlog further on is held for a moment, and costs it as much as this many.
_HOLD_SECONDS, _HELD_COST = 0.001, 32
_BELL_BYTES = 4096
_MOST_WAITING = 16384  # of one tenant. The calls of a client that has hung up count against no other limit.

# Finds the sender of a new call in its context, and never raises.
Identify: TypeAlias = Callable[[Any], tuple[Caller, Connection]]


class _NewCall:
    """A call that has not been started. The library cancels it when the last reference to its `state` goes."""

    __slots__ = ("caller", "connection", "deadline", "rpc", "since", "state", "timeout")

    def __init__(self, state: Any, rpc: Any, caller: Caller, connection: Connection) -> None:
        self.state, self.rpc, self.caller, self.connection = state, rpc, caller, connection
        connection.unstarted += 1
        self.since = time.perf_counter()
        self.timeout: float | None = rpc.time_remaining()
        self.deadline = math.inf if self.timeout is None else self.since + self.timeout

    def __del__(self) -> None:
        self.connection.unstarted -= 1

    def is_wanted(self, now: float) -> bool:
        return now < self.deadline


class _Intake(cygrpc.AioServer):  # type: ignore[misc]
    """The library's server, with a `TurnQueue` of new calls before it."""

    def __init__(self, identify: Identify, has_backlog: Callable[[Caller], bool], *rest: Any) -> None:
        super().__init__(*rest)
        self._identify, self._has_backlog = identify, has_backlog
        self._waiting = TurnQueue[_NewCall]()
        self._counts = Counter[Tenant]()
        self._takers: list[asyncio.Task[None]] = []
        self._wanted: asyncio.Future[Any] | None = None  # what the library waits for while no call does
        self._failure: Exception | None = None
        TURNS.on_miss = self._missed

    async def _request_call(self) -> Any:
        if not self._takers:
            self._takers = [asyncio.create_task(self._take()) for _ in range(_TAKERS)]
        while self._counts:
            call = self._waiting.pop(now := time.perf_counter())
            self._counts[tenant := call.caller.tenant] -= 1
            if not self._counts[tenant]:
                del self._counts[tenant]
            if not call.is_wanted(now):  # its client has reported the deadline itself
                self._waiting.missed(call.caller, call.deadline - call.since)
                continue
            is_held = self._has_backlog(call.caller)
            self._waiting.charge(call.caller, _HELD_COST if is_held else 1)
            if is_held:
                await asyncio.sleep(_HOLD_SECONDS)
            call.rpc.set_details(repr(call.since))  # for `arrival_of`: a field that both we and its handler can reach
            return call.state
        if self._failure is not None:
            raise self._failure
        self._wanted = asyncio.get_running_loop().create_future()
        return await self._wanted

    async def _take(self) -> None:
        try:
            while self.is_running():
                self._add(await super()._request_call())
        except Exception as failure:  # which is how the library says that it is shutting down
            self._failure = failure
            if self._wanted is not None and not self._wanted.done():
                self._wanted.set_exception(failure)
        finally:
            self._waiting = TurnQueue()
            self._counts.clear()

    def _add(self, state: Any) -> None:
        rpc = cygrpc._ServicerContext(state, None, None, asyncio.get_running_loop())
        if (wanted := self._wanted) is not None and not wanted.done():
            if rpc.time_remaining() != 0:
                self._wanted = None
                wanted.set_result(state)
            return
        caller, connection = self._identify(rpc)
        call = _NewCall(state, rpc, caller, connection)
        if self._counts[caller.tenant] >= _MOST_WAITING:
            self._waiting.replace_oldest(caller, call)
            return
        self._counts[caller.tenant] += 1
        self._waiting.push(caller, call)

    def _missed(self, caller: Caller, timeout: float) -> None:
        if self._counts:
            self._waiting.missed(caller, timeout)


def fair_server(identify: Identify, has_backlog: Callable[[Caller], bool], **options: Any) -> grpc.aio.Server:
    """A `grpc.aio.server` whose calls start in fair order. It must be the first use of `grpc.aio` on this loop."""
    loop: Any = asyncio.get_running_loop()
    loop.add_reader = partial(_add_emptying_reader, loop.add_reader)
    plain, cygrpc.AioServer = cygrpc.AioServer, partial(_Intake, identify, has_backlog)
    try:
        return grpc.aio.server(**options)
    finally:
        cygrpc.AioServer = plain
        del loop.add_reader


def _add_emptying_reader(add_reader: Callable[..., None], bell: Any, handle: Callable[..., None], *rest: Any) -> None:
    """Watch the socket with which the library's thread wakes the loop, and read all that is in it each time.

    That thread writes a byte for each event, and the library reads one in each iteration. So a burst of a few hundred
    fills the socket, and from then on all calls together get one event an iteration.
    """

    def empty_and_handle() -> None:
        if (waiting := len(bell.recv(_BELL_BYTES, socket.MSG_PEEK))) > 1:
            bell.recv(waiting - 1)  # the library reads the last
        handle(*rest)

    add_reader(bell, empty_and_handle if isinstance(bell, socket.socket) else partial(handle, *rest))


def arrival_of(rpc: Any) -> float | None:
    """When a call came, if it had to wait. Its handler must ask, once."""
    if not (stamp := rpc.details()):
        return None
    rpc.set_details("")
    return float(stamp)
