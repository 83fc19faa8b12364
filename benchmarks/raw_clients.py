"""HTTP and gRPC clients that send prepared bytes, at a small fraction of the server's cost for each request.

A stock client costs as much as the server, so on the same cores it can neither flood nor overload it. Each `send` here
takes a function, and calls it once: with the response's body on success, and otherwise with None.
"""

import asyncio
import itertools
import struct
from collections import deque

import httptools

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = _INITIAL_WINDOW_SIZE = 4
_CANCEL = struct.pack(">I", 8)
_DEFAULT_WINDOW, _OUR_WINDOW, _FRAME_BYTES = 65535, 1 << 30, 16384
_FRAME_HEAD = struct.Struct(">IBI")  # length and type together, flags, stream
_MESSAGE_HEAD = struct.Struct(">?I")


async def connect(kind, address):
    host, port = address.split(":")
    return (await asyncio.get_running_loop().create_connection(kind, host, int(port)))[1]


def http_request(method, path, headers, body=b""):
    lines = [f"{method} {path} HTTP/1.1", "host: localhost", f"content-length: {len(body)}"]
    return "\r\n".join([*lines, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode() + body


class HttpConnection(asyncio.Protocol):
    """One request at a time. `status` is that of the latest response."""

    status = _done = None

    def connection_made(self, transport):
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def send(self, request, done):
        self._done, self._parts = done, []
        self.transport.write(request)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, part):
        self._parts.append(part)

    def on_message_complete(self):
        self.status = self._parser.get_status_code()
        self._finish(b"".join(self._parts) if self.status == 200 else None)

    def connection_lost(self, error):
        self.status = None
        self._finish(None)

    def _finish(self, body):
        done, self._done = self._done, None
        if done is not None:
            done(body)


def grpc_headers(path, metadata):
    """A call's headers, as HPACK literals of up to 126 bytes."""
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers"} | metadata
    return b"".join(b"\0%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())


def grpc_message(wire, compressed=False):
    return _MESSAGE_HEAD.pack(compressed, len(wire)) + wire


def _frame(kind, flags, stream, payload):
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class _Stream:
    __slots__ = ("credit", "received", "waiting")

    def __init__(self):
        self.credit = 0  # bytes that it may send beyond the initial window
        self.received = bytearray()
        self.waiting = deque()


class GrpcConnection(asyncio.Protocol):
    """As much of HTTP/2 as gRPC calls need. It reads no headers: a call with no or an empty response has failed."""

    def connection_made(self, transport):
        self.transport, self._loop = transport, asyncio.get_running_loop()
        self._streams, self._ids = {}, itertools.count(1, 2)
        self._window = self._stream_window = _DEFAULT_WINDOW
        self._unsent, self._frames, self._unread, self._consumed = deque(), [], b"", 0
        self._write(_PREFACE + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _OUR_WINDOW)))
        self._write(_frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _OUR_WINDOW)))

    def open(self, headers):
        self._streams[stream := next(self._ids)] = _Stream()
        self._write(_frame(_HEADERS, _END_HEADERS, stream, headers))
        return stream

    def send(self, stream, message, done, is_last=False):
        if stream not in self._streams:
            self._loop.call_soon(done, None)
            return
        self._streams[stream].waiting.append(done)
        self._unsent.append((stream, memoryview(message), is_last))
        self._send_data()

    def call(self, headers, message, done):
        self.send(stream := self.open(headers), message, done, is_last=True)
        return stream

    def cancel(self, stream):
        if stream in self._streams:
            self._write(_frame(_RST_STREAM, 0, stream, _CANCEL))
            self._end(stream)

    def data_received(self, data):
        data, at = self._unread + data, 0
        while at + _FRAME_HEAD.size <= len(data):
            length_and_kind, flags, stream = _FRAME_HEAD.unpack_from(data, at)
            if (end := at + _FRAME_HEAD.size + (length_and_kind >> 8)) > len(data):
                break
            self._on_frame(length_and_kind & 255, flags, stream, data[at + _FRAME_HEAD.size : end])
            at = end
        self._unread = data[at:]
        self._send_data()

    def connection_lost(self, error):
        for stream in list(self._streams):
            self._end(stream)

    def _on_frame(self, kind, flags, stream, payload):
        if kind == _DATA:
            self._on_data(stream, payload)
        elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
            self._end(stream)
        elif kind == _WINDOW_UPDATE and not stream:
            self._window += int.from_bytes(payload)
        elif kind == _WINDOW_UPDATE and stream in self._streams:
            self._streams[stream].credit += int.from_bytes(payload)
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._stream_window = settings.get(_INITIAL_WINDOW_SIZE, self._stream_window)
            self._write(_frame(_SETTINGS, _ACK, 0, b""))
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))

    def _on_data(self, stream, payload):
        self._consumed += len(payload)
        if self._consumed > _OUR_WINDOW // 2:
            for each in (0, *self._streams):
                self._write(_frame(_WINDOW_UPDATE, 0, each, struct.pack(">I", self._consumed // (4 if each else 1))))
            self._consumed = 0
        if (state := self._streams.get(stream)) is None:
            return
        state.received += payload
        while len(state.received) >= _MESSAGE_HEAD.size:
            if (end := _MESSAGE_HEAD.size + _MESSAGE_HEAD.unpack_from(state.received)[1]) > len(state.received):
                return
            message = bytes(state.received[_MESSAGE_HEAD.size : end])
            del state.received[:end]
            state.waiting.popleft()(message or None)

    def _end(self, stream):
        if (state := self._streams.pop(stream, None)) is not None:
            for done in state.waiting:
                done(None)

    def _send_data(self):
        while self._unsent:
            stream, data, is_last = self._unsent.popleft()
            if (state := self._streams.get(stream)) is None:
                continue
            size = max(0, min(len(data), _FRAME_BYTES, self._window, self._stream_window + state.credit))
            if size < len(data):
                self._unsent.appendleft((stream, data[size:], is_last))
            if not size:
                return
            self._window -= size
            state.credit -= size
            self._write(_frame(_DATA, is_last and size == len(data), stream, data[:size]))

    def _write(self, frame):
        if not self._frames:
            self._loop.call_soon(self._flush)
        self._frames.append(frame)

    def _flush(self):
        if not self.transport.is_closing():
            self.transport.write(b"".join(self._frames))
        self._frames.clear()
