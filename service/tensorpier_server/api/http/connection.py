"""One HTTP/1.1 connection: its pace, and the order of its replies.

An ASGI server adds about a third to the cost of a small request, and tells of a hang-up only to a second task that
waits for it.
"""

import asyncio
import time
from collections import deque
from http import HTTPStatus
from typing import cast

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api.connection_limits import IDLE_SECONDS
from tensorpier_server.api.http.exchange import Reply, error_reply
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.api.http.request_reader import Received, RequestReader
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.scope import RequestScope
from tensorpier_server.tenants.tenant import Caller

_SLOWEST_BYTES_A_SECOND = 1024
# The parser cannot be paused, and one read can hold 10,000 requests or 50,000 headers. So it is fed in chunks.
_CHUNK_BYTES = 4096
_TLS_CHUNK_BYTES = 256 * 1024
_STAGED_READ_BYTES = 1024 * 1024  # so that a fast sender cannot keep the loop in one system call
# All connections read into this, but for staged bodies. Each read is parsed or copied before the next begins.
_READ_BUFFER = memoryview(bytearray(256 * 1024))
_HEAD_BUFFER = _READ_BUFFER[: 16 * 1024]
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Connection(asyncio.BufferedProtocol):
    """One client's connection, whose requests are served one at a time, in order.

    A hang-up cancels the one in progress.
    """

    def __init__(self, handler: HttpHandler, limit: int, others: set["Connection"]) -> None:
        self.busy = False  # a request waits for its reply
        self.active_at = time.monotonic()  # roughly
        self._seconds_behind = 0.0  # by which the client lags the slowest rate that is allowed
        self._handler = handler
        self._limit = limit
        self._open_connections = others
        self._pending: deque[Received] = deque()
        self._serving: asyncio.Task[None] | None = None
        self._wake: asyncio.Future[None] | None = None  # what that task waits for between requests
        self._writable = asyncio.Event()
        self._closing = self._paused = self._broken = False
        self._has_last = False  # no request follows those that wait
        self._owes_continue = False
        self._unread = memoryview(b"")  # what came behind requests that still wait
        self._serving_scope: RequestScope | None = None  # from its turn until its reply has left
        self._replies_sent = self._tls_bytes = 0
        self._checked = (0, False), 0, 0  # at the last check: the stage, the body's size, and how much had left

    @property
    def caller(self) -> Caller | None:
        return self._reader.caller

    def close_when_done(self) -> None:
        self._closing = True
        if not self.busy and not self._reader.is_mid_request:
            self._transport.close()

    def check_pace(self, elapsed: float) -> None:
        """Drop a client that keeps us waiting. It is sampled, so that no request has to read the clock."""
        unsent = self._transport.get_write_buffer_size()
        receiving, size = self._reader.is_mid_request, self._reader.body_bytes
        stage, (stage_before, size_before, sent_before) = (self._replies_sent, receiving), self._checked
        self._checked = stage, size, (sent := self._tls_bytes - unsent)
        if stage != stage_before or (self.busy and not unsent):
            self._seconds_behind, self.active_at = 0.0, time.monotonic()
            return
        moved = max(0, size - size_before) + max(0, sent - sent_before)
        self._seconds_behind = max(0.0, self._seconds_behind + elapsed - moved / _SLOWEST_BYTES_A_SECOND)
        if self._seconds_behind > (STALL_SECONDS if receiving and not unsent else IDLE_SECONDS):
            pace = f"{STALL_SECONDS:g} s behind {_SLOWEST_BYTES_A_SECOND} bytes a second"
            self.drop(Cause.TIMEOUT.error(f"the request stalled: it fell {pace}"))

    def drop(self, reason: OdlaError) -> None:
        """Abort the connection. The reason is sent only if it cannot be taken for another request's reply."""
        is_owed_a_reply = not self._reader.is_refused if self._reader.is_mid_request else not self._replies_sent
        if is_owed_a_reply and not self.busy and not self._transport.is_closing():
            reply = error_reply(reason)
            (scope := self._reader.take_scope()).end(reason)
            scope.close()
            id_line = self._handler.id_line(scope.context, reason)
            self._transport.writelines([_head(reply, id_line, sum(map(len, reply.parts)), False), *reply.parts])
        self._open_connections.discard(self)
        self._transport.abort()

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer = (transport.get_extra_info("peername") or ("",))[0]
        self._reader = RequestReader(self._handler, self._limit, peer, self)
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._writable.set()
        self._open_connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._broken = True
        if self._serving is not None:
            self._serving.cancel()
        while self._pending:
            request, _, scope, _ = self._pending.popleft()
            if isinstance(request, OdlaError):
                scope.end(request)
            scope.close()
        if self._serving_scope is not None:
            self._serving_scope.close()
        self._reader.close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        if self._serving_scope is not None and not self.busy:
            self._serving_scope.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        if (unfilled := self._reader.unfilled) is not None and not self._paused:
            return unfilled[:_STAGED_READ_BYTES]
        # A head is read in a small piece, as whatever comes with it of a staged body is copied again.
        return _HEAD_BUFFER if self._reader.body_bytes < len(_HEAD_BUFFER) else _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self._paused:
            self._unread = memoryview(b"".join([self._unread, _READ_BUFFER[:nbytes]]))
        elif self._reader.unfilled is not None:
            self._reader.filled(nbytes)
        elif nbytes <= _CHUNK_BYTES:
            self._reader.feed(_READ_BUFFER[:nbytes])
        else:
            self._feed_chunks(_READ_BUFFER[:nbytes])
            self._unread = memoryview(bytes(self._unread))
        if len(self._unread) > _CHUNK_BYTES:  # until then we read on, to see a hang-up
            self._transport.pause_reading()

    # What the reader calls

    def received(self, received: Received) -> None:
        self._pending.append(received)
        self._owes_continue = False
        if self.busy:
            self._paused = True  # a pipelining client must not pile up requests here
            return
        self.busy = True
        if self._wake is None:
            self._serving = asyncio.create_task(self._serve())
        else:
            self._wake.set_result(None)

    def body_expected(self) -> None:
        self._owes_continue = self.busy
        if not self.busy:
            self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def body_skipped(self, keep_alive: bool) -> None:
        if self._closing or not keep_alive:
            self._has_last = True
            if not self.busy:
                self._transport.close()

    def stream_broken(self) -> None:
        self._broken = self._paused = True
        self._transport.pause_reading()

    # Reading

    def _feed_chunks(self, data: memoryview) -> None:
        while data and not self._paused:
            size = _CHUNK_BYTES + self._reader.body_bytes_due
            self._reader.feed(data[:size])
            data = data[size:]
        self._unread = data or memoryview(b"")

    def _resume(self) -> None:
        self._paused = False
        self._feed_chunks(self._unread)
        if len(self._unread) <= _CHUNK_BYTES and not self._broken:
            self._transport.resume_reading()

    # Serving

    async def _serve(self) -> None:
        """The task that serves the requests. It lasts as long as the connection: a task for each costs more."""
        loop = asyncio.get_running_loop()
        while await self._serve_oldest():
            if self._paused and not self._pending and not self._broken:
                self._resume()
            if self._pending:
                await asyncio.sleep(0)  # a reply that waits for nothing would never let other connections in
            elif self._has_last:
                break
            else:
                self.busy, self._wake = False, loop.create_future()
                if self._owes_continue:
                    self.body_expected()
                await self._wake
        self._transport.close()

    async def _serve_oldest(self) -> bool:
        """Returns whether the connection goes on."""
        if not self._writable.is_set():
            await self._writable.wait()
        if self._serving_scope is not None:
            self._serving_scope.close()
        request, route, scope, keep_alive = self._pending.popleft()
        self._serving_scope, context = scope, scope.activate()
        if isinstance(request, OdlaError):
            reply, with_body = error_reply(request), True
        else:
            reply, with_body = await self._handler.respond(request, route), request.method != b"HEAD"
        is_last = self._closing or (self._has_last and not self._pending)
        keep_alive, size = keep_alive and not is_last, sum(map(len, reply.parts))
        if id_line := self._handler.id_line(context, reply.error):
            scope.end(reply.error)  # whoever has the id must find it in the log
        head = _head(reply, id_line, size, keep_alive)
        is_open, is_large = not self._transport.is_closing(), with_body and size > LOOP_BYTES
        if is_open and not is_large:
            self._transport.write(b"".join([head, *reply.parts]) if with_body else head)
        scope.end(reply.error)  # otherwise, a small reply need not wait for the counting
        if not is_open:
            return False
        if is_large and self._is_tls:
            await self._write_chunks([head, *reply.parts])
        elif is_large:
            self._transport.writelines([head, *reply.parts])
        self._replies_sent += 1
        if self._writable.is_set():
            scope.close()
            self._serving_scope = None
        return keep_alive

    async def _write_chunks(self, parts: list[Buffer]) -> None:
        """Write in chunks, since TLS encrypts all that it is given at once, into a buffer whose size it hides."""
        for part in parts:
            for start in range(0, len(part), _TLS_CHUNK_BYTES):
                await asyncio.sleep(0)
                await self._writable.wait()
                if self._transport.is_closing():
                    return
                self._transport.write(piece := memoryview(part)[start : start + _TLS_CHUNK_BYTES])
                self._tls_bytes += len(piece)


def _head(reply: Reply, id_line: bytes, size: int, keep_alive: bool) -> bytes:
    status, connection = _STATUS_LINES[reply.code], b"keep-alive" if keep_alive else b"close"
    return b"%b%b%bcontent-length: %d\r\nconnection: %b\r\n\r\n" % (status, reply.headers, id_line, size, connection)
