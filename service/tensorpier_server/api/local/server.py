"""Opens and closes the local socket."""

import asyncio
import contextlib
import logging
import secrets
import socket

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.local import MAX_PACKET_BYTES, socket_address
from tensorpier_server.api.connection_limits import most_local_connections
from tensorpier_server.api.local.buffers import KeptBytes
from tensorpier_server.api.local.connection import LocalConnection
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.stalls import stall_timeout
from tensorpier_server.api.tensor_calls import TensorCalls

# Any process on the host can connect. Of those that have shown no ticket yet, the oldest makes way.
_MOST_UNAUTHENTICATED = 128
_ACCEPT_PAUSE_SECONDS = 0.1

log = logging.getLogger(__name__)


class LocalServer:
    """The front end for SDK clients on this host: a Unix socket, with tensors in shared memory."""

    def __init__(self, calls: TensorCalls, passes: LocalPasses) -> None:
        self._calls = calls
        self._passes = passes
        self._loop = asyncio.get_running_loop()
        self._kept = KeptBytes(calls.engine.in_flight)
        self._tasks: dict[asyncio.Task[None], LocalConnection | None] = {}
        self._unauthenticated: dict[socket.socket, None] = {}  # in order of arrival

    async def open(self) -> None:
        if not self._calls.engine.settings.local_shared_memory:
            return
        name = secrets.token_hex(16)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.setblocking(False)
        try:
            listener.bind(socket_address(name))
            listener.listen(socket.SOMAXCONN)
        except OSError as failure:  # a sandbox may forbid it
            listener.close()
            log.warning("clients on this host will use the network (local_shared_memory): %s", failure.strerror)
            return
        self._tasks[asyncio.create_task(self._accept(listener))] = None
        self._passes.socket_name = name

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._passes.socket_name = ""
        for task, connection in self._tasks.items():
            if connection is not None:
                connection.closing = True
            if connection is None or not connection.busy:
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    peer, _ = await self._loop.sock_accept(listener)
                except OSError:  # out of descriptors
                    await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                    continue
                self._unauthenticated[peer] = None
                if len(self._unauthenticated) > min(_MOST_UNAUTHENTICATED, most_local_connections()):
                    del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
                    oldest.shutdown(socket.SHUT_RDWR)
                task = asyncio.create_task(self._serve(peer))
                self._tasks[task] = None
                task.add_done_callback(self._tasks.pop)

    async def _serve(self, peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            try:
                async with stall_timeout(STALL_SECONDS):
                    ticket = await self._loop.sock_recv(peer, MAX_PACKET_BYTES)
            finally:
                self._unauthenticated.pop(peer, None)
            if (granted := self._passes.redeem(ticket.decode("latin-1"))) is None:
                return
            try:
                peer.send(granted.proof.encode())
                connection = LocalConnection(self._calls, peer, granted, self._kept)
                if task := asyncio.current_task():
                    self._tasks[task] = connection
                await connection.serve()
            finally:
                self._passes.give_back(granted)
