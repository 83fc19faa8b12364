"""One local client's connection. It carries one call at a time, and a hang-up cancels that call."""

import asyncio
import os
import socket

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import STALL_SECONDS, Filler
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.headers import REQUEST_ID
from tensorpier.protocol.local import MAX_MESSAGE_BYTES, MAX_PACKET_BYTES, Kind, Packet
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api.detached import DetachedCall, DetachedReply
from tensorpier_server.api.grpc.message_fields import parse_request
from tensorpier_server.api.local.buffers import KeptBytes, SharedBuffer, create_file
from tensorpier_server.api.local.passes import Pass
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.api.stalls import stall_timeout
from tensorpier_server.api.tensor_calls import TensorCalls, failure_of
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.tenants.offloading import off_loop_if

_SLOWEST_COPY_BYTES_A_SECOND = 64 * 1024 * 1024

_ROUTE = "TensorCall"


class LocalConnection:
    """Serves one client's calls over the Unix socket, with their tensors in a shared buffer."""

    def __init__(self, calls: TensorCalls, peer: socket.socket, granted: Pass, kept: KeptBytes) -> None:
        self.busy = False  # it owes a reply
        self.closing = False
        self._calls = calls
        self._peer = peer
        self._pass = granted
        self._kept = kept
        self._loop = asyncio.get_running_loop()
        self._buffer: SharedBuffer | None = None
        self._descriptor: int | None = None  # of a buffer that the client has yet to be given
        self._filled = self._kept_size = 0  # how much of the buffer has pages, and how much of that is counted

    async def serve(self) -> None:
        """Ends with an OSError when the client hangs up, stalls or breaks the protocol."""
        try:
            while not self.closing and await self._serve_call(await self._receive()):
                pass
        finally:
            self._kept.give_back(self._pass.caller.tenant, self._kept_size)
            self._forget_descriptor()
            if not self.closing:  # at a shutdown, the client may still be reading its reply
                await self._drop_buffer()

    async def _serve_call(self, packet: Packet) -> bool:
        """Returns whether the connection goes on."""
        self.busy = True
        with RequestScope(self._calls.engine, "local", _ROUTE) as scope:
            try:
                scope.admit(self._pass.authorization, self._pass.caller.client, packet.size)
                reply = await scope.run(self._respond(packet, scope))
                scope.end()
            except OSError:  # also for want of a descriptor or of memory, where the network may still serve
                raise
            except Exception as failure:
                reply = Packet(Kind.FAILED, failure=failure_of(scope.fail(failure), scope.context).SerializeToString())
            last = not self._keep_buffer()
            self._send(reply._replace(last=last))
            self.busy = False
            if last and not self.closing:
                await self._receive()  # the bytes stay reserved until the client has its copy
            return not last

    async def _respond(self, packet: Packet, scope: RequestScope) -> Packet:
        if packet.message_bytes > MAX_MESSAGE_BYTES:
            raise Cause.TOO_LARGE.error(f"the call is {packet.message_bytes} bytes; the limit is {MAX_MESSAGE_BYTES}")
        if packet.kind == Kind.RESERVE:
            await self._replace_buffer(packet.size)
            self._send(Packet(Kind.ROOM))
            self._filled, reserved, packet = packet.size, packet, await self._receive(packet.size)
            if packet != reserved._replace(kind=Kind.CALL):
                raise ConnectionAbortedError
        if packet.kind != Kind.CALL or self._buffer is None or packet.size > len(self._buffer.room):
            raise ConnectionAbortedError
        reply = await self._run(await self._copy_in(self._buffer.room[: packet.size], packet, scope))
        message = reply.message.SerializeToString()
        header = Packet(Kind.REPLY, False, len(message), sum(map(len, reply.parts)))
        buffer = self._buffer if header.size <= len(self._buffer.room) else await self._replace_buffer(header.size)
        await self._copy(Filler([buffer.room]), [message, *reply.parts])
        return header

    async def _copy_in(self, shared: memoryview, packet: Packet, scope: RequestScope) -> DetachedCall:
        """Copy the call out of the shared buffer before checking it, since the client can still write there."""
        message = await parse_request(pb.TensorCall, bytes(shared[: packet.message_bytes]), scope.context)
        scope.use_id(message.headers.get(REQUEST_ID, ""))
        scope.join_trace(_ROUTE, message.headers)
        call = DetachedCall(self._calls, message, scope.context)
        if call.size != packet.tensor_bytes:
            raise Cause.BAD_REQUEST.error(
                f"the inputs were declared as {call.size} bytes, but {packet.tensor_bytes} came"
            )
        await self._copy(call.make_room(), [shared[packet.message_bytes :]])
        return call

    async def _copy(self, filler: Filler, pieces: list[Buffer]) -> None:
        size = sum(map(len, pieces))
        self._filled = max(self._filled, size)
        await off_loop_if(size > COPIED_ON_LOOP_BYTES, self._pass.caller, filler.add, *pieces)

    async def _run(self, call: DetachedCall) -> DetachedReply:
        """Run the call, and cancel it at a hang-up. Copies are not cancelled, since their buffer is emptied next."""

        def hung_up() -> None:
            self._loop.remove_reader(self._peer)
            limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            self._loop.add_reader(self._peer, hung_up)
            try:
                return await call.run()
            finally:
                self._loop.remove_reader(self._peer)

    async def _receive(self, to_copy: int = 0) -> Packet:
        async with stall_timeout(STALL_SECONDS + (to_copy or self._filled) / _SLOWEST_COPY_BYTES_A_SECOND):
            return Packet.decode(await self._loop.sock_recv(self._peer, MAX_PACKET_BYTES))

    def _send(self, packet: Packet) -> None:
        """Send without waiting. The socket is full only if the client does not read its replies."""
        try:
            socket.send_fds(self._peer, [packet.encode()], [] if self._descriptor is None else [self._descriptor])
        except BlockingIOError:
            raise ConnectionAbortedError from None
        self._forget_descriptor()

    def _keep_buffer(self) -> bool:
        tenant = self._pass.caller.tenant
        if self._filled > self._kept_size:
            if not self._kept.take(tenant, self._filled - self._kept_size):
                return False
            self._kept_size = self._filled
        return True

    async def _replace_buffer(self, size: int) -> SharedBuffer:
        await self._drop_buffer()
        self._descriptor = create_file()
        self._buffer = SharedBuffer(self._descriptor, size)
        return self._buffer

    async def _drop_buffer(self) -> None:
        buffer, filled, self._buffer, self._filled = self._buffer, self._filled, None, 0
        if buffer is not None:
            await off_loop_if(filled > COPIED_ON_LOOP_BYTES, self._pass.caller, buffer.empty)

    def _forget_descriptor(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
