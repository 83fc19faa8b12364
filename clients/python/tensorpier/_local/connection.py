"""One connection to the server's Unix socket, and the buffer that goes with it. `protocol/local.py` has the rules."""

import mmap
import os
import secrets
import socket
import time
from array import array
from functools import partial
from typing import Any
from weakref import WeakSet

from tensorpier._calls import ConnectionLostError
from tensorpier._correlation import call_headers, with_request_id
from tensorpier._grpc import tensor_messages
from tensorpier._plans import Plan, Readable
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier._stops import hang_up
from tensorpier._work import Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.detached import STALL_SECONDS, Filler
from tensorpier.protocol.documents import LocalOffer
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.local import MARK, MAX_MESSAGE_BYTES, MAX_PACKET_BYTES, Kind, Packet, socket_address
from tensorpier.protocol.tensors import Buffer

_COPIED_ON_LOOP_BYTES = 2 * 1024 * 1024
# Well before the server would close it, so that the two do not cross.
_IDLE_SECONDS = STALL_SECONDS / 2
_NO_BUFFER = memoryview(b"")

_connections: "WeakSet[Connection]" = WeakSet()


def connect(offer: LocalOffer, attempts: Attempts) -> Plan["Connection"]:
    """Raises OSError unless the server that made the offer answers. Until then only the ticket has been sent."""
    connection = Connection()
    try:
        yield from connection.shake_hands(offer, attempts)
    except BaseException:
        connection.close()
        raise
    return connection


class Connection:
    """Carries one call at a time, with its tensors in the shared buffer."""

    def __init__(self) -> None:
        self.reusable = True
        self._peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._peer.setblocking(False)
        self._buffer = _NO_BUFFER
        self._used_at = time.monotonic()
        _connections.add(self)

    def shake_hands(self, offer: LocalOffer, attempts: Attempts) -> Plan[None]:
        self._peer.connect(socket_address(offer["socket"]))
        self._peer.send(offer["ticket"].encode(), socket.MSG_NOSIGNAL)
        yield Readable(self._peer, attempts)
        proof = self._peer.recv(MAX_PACKET_BYTES)
        if not proof or not secrets.compare_digest(proof, offer["proof"].encode()):
            raise ConnectionRefusedError("the socket is not the server's")

    def is_stale(self) -> bool:
        return time.monotonic() - self._used_at > _IDLE_SECONDS

    def is_open(self) -> bool:
        try:
            self._peer.recv(1)
        except OSError as failure:
            return isinstance(failure, BlockingIOError) and not self.is_stale()
        return False

    def close(self) -> None:
        hang_up(self._peer)
        self.forget()

    def forget(self) -> None:
        """Close our descriptor. The buffer is unmapped with its last view, which another thread may still hold."""
        self._peer.close()
        self._buffer = _NO_BUFFER

    def call(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any] | None]:
        """The call's outputs, or None if the server has not been given it, so that it may take the network."""
        call, parts = tensor_messages.detached_call(work)
        call.timeout_seconds = attempts.time_left() or 0
        call.headers.update(headers := call_headers())
        message = call.SerializeToString()
        if len(message) > MAX_MESSAGE_BYTES:
            return None
        packet = Packet(Kind.CALL, False, len(message), sum(map(len, parts)))
        self.reusable = False
        try:
            if not self._holds(packet.size):
                self._send(packet._replace(kind=Kind.RESERVE))
                yield from self._receive(packet.size, attempts)
            yield from _copy(Filler([self._buffer[len(MARK) :]]), [message, *parts])
            attempts.time_left()
            self._send(packet)
        except OSError:
            return None
        try:
            return (yield from self._read_reply(attempts))
        except OSError as failure:
            raise with_request_id(ConnectionLostError.at("its local socket", failure), headers) from None
        except OdlaError as error:
            with_request_id(error, headers)
            raise

    def _read_reply(self, attempts: Attempts) -> Plan[Outputs[Any]]:
        packet = yield from self._receive(0, attempts)
        shared = self._buffer[len(MARK) :][: packet.size]
        message = bytes(shared[: packet.message_bytes])
        self._require(packet.size)
        reply = tensor_messages.detached_outputs(pb.TensorsResponse.FromString(message))
        yield from _copy(reply.filler, [shared[packet.message_bytes :]])
        self._require(packet.size)
        self._end_call(packet)
        return reply.outputs()

    def _send(self, packet: Packet) -> None:
        self._peer.send(packet.encode(), socket.MSG_NOSIGNAL)

    def _receive(self, reserved: int, attempts: Attempts) -> Plan[Packet]:
        yield Readable(self._peer, attempts)
        descriptors = array("i")
        space = socket.CMSG_LEN(descriptors.itemsize)
        data, ancillary, _, _ = self._peer.recvmsg(MAX_PACKET_BYTES, space, socket.MSG_CMSG_CLOEXEC)
        for _, _, passed in ancillary:
            descriptors.frombytes(passed)
        for descriptor in descriptors:
            try:
                self._buffer = memoryview(mmap.mmap(descriptor, 0))
            finally:
                os.close(descriptor)
        packet = Packet.decode(data)
        if packet.kind == Kind.FAILED:
            self._end_call(packet)
            raise tensor_messages.error_in(pb.Failure.FromString(packet.failure))
        self._require(reserved)
        return packet

    def _end_call(self, packet: Packet) -> None:
        self.reusable, self._used_at = not packet.last, time.monotonic()

    def _holds(self, size: int) -> bool:
        return len(self._buffer) >= len(MARK) + size and self._buffer[: len(MARK)] == MARK

    def _require(self, size: int) -> None:
        if not self._holds(size):
            raise ConnectionResetError("the server has taken its shared memory back")


def _copy(filler: Filler, pieces: list[Buffer]) -> Plan[None]:
    if sum(map(len, pieces)) > _COPIED_ON_LOOP_BYTES:
        yield partial(filler.add, *pieces)
    else:
        filler.add(*pieces)


def _leave_to_the_parent() -> None:
    """Close a forked child's copies, which would mix up replies and hide its parent's death from the server."""
    for connection in _connections:
        connection.forget()


os.register_at_fork(after_in_child=_leave_to_the_parent)
