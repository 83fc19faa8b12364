"""Send without waiting. `send(deadline, done)` calls `done` once, with whether the right answer came."""

import asyncio
import itertools
import json
import re
import resource
import struct

import tensorpier
from benchmarks.shared_server import key_of
from benchmarks.soak import models
from benchmarks.soak.judging import FORBIDDEN, RIGHT, UNANSWERED, WRONG, NoAnswerError, caused_by
from tensorpier.protocol.errors import Cause

_KIND = "overload"
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TIMED_OUT_OR_FULL = (b"504", b"429")
# Within the server's own limit on connections.
_MOST_CONNECTIONS = min(8000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 4)
_DRAIN_SECONDS = 60


class SdkSender:
    """A heavy model through the SDK, whose deadline is a gRPC deadline or a hang-up."""

    def __init__(self, model, door, server, tenants, judge, random):
        url = f"{door}://{server.addresses[door]}"
        self._clients = [tensorpier.AsyncClient(url, key_of(name), retries=0) for name in tenants]
        self._model, self._judge, self._random = model, judge, random
        self._calls = set()

    def send(self, deadline, done):
        self._calls.add(call := asyncio.create_task(self._call(deadline, done)))
        call.add_done_callback(self._calls.remove)

    async def _call(self, deadline, done):
        pier, x = (
            self._clients[self._random.integers(len(self._clients))],
            models.numbers(self._random, 1, models.WIDTH),
        )
        call = pier.infer(self._model, {"x": x}, timeout=deadline)
        try:
            await self._judge.answers(_KIND, call, models.rotate(x), caused_by(Cause.TIMEOUT, Cause.QUEUE_FULL))
        except NoAnswerError:
            done(False)
        else:
            done(True)

    async def drain(self):
        await asyncio.gather(*self._calls)

    async def close(self):
        await asyncio.gather(*(client.close() for client in self._clients))


class BareSender:
    """A tiny model on bare sockets, with the deadline as the parameter `timeout`. The SDK would be the limit."""

    def __init__(self, server, tenants, judge, random):
        self.judge, self.idle, self.busy = judge, [], 0
        self._address, self._keys = server.addresses["http"].split(":"), [key_of(name) for name in tenants]
        self._serials = itertools.count(int(random.integers(2**20)))
        self._heads, self._connecting = {}, set()

    def send(self, deadline, done):
        if self.busy >= _MOST_CONNECTIONS:
            done(False)
            return
        if deadline not in self._heads:
            self._heads[deadline] = [_head(key, deadline) for key in self._keys]
        serial = next(self._serials) % 2**22
        request = self._heads[deadline][serial % len(self._keys)] + struct.pack("f", serial)
        exchange = request, struct.pack("f", 3 * serial), done
        self.busy += 1
        if self.idle:
            self.idle.pop().begin(*exchange)
        else:
            self._connecting.add(connecting := asyncio.create_task(self._connect(exchange)))
            connecting.add_done_callback(self._connecting.remove)

    async def _connect(self, exchange):
        _, connection = await asyncio.get_running_loop().create_connection(lambda: _Connection(self), *self._address)
        connection.begin(*exchange)

    async def drain(self):
        for _ in range(10 * _DRAIN_SECONDS):
            if not self.busy:
                return
            await asyncio.sleep(0.1)
        self.judge.note(_KIND, UNANSWERED, f"{self.busy} requests, after {_DRAIN_SECONDS} s")

    async def close(self):
        for connection in list(self.idle):
            connection.transport.close()


def _head(key, deadline):
    """All of a request but its one number."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}
    parameters = {"binary_data_output": True, "timeout": round(1e6 * (deadline or 0))}
    document = json.dumps({"inputs": [tensor], "parameters": parameters})
    return (
        f"POST /v2/models/triple/infer HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        f"Inference-Header-Content-Length: {len(document)}\r\nContent-Length: {len(document) + 4}\r\n\r\n{document}"
    ).encode()


class _Connection(asyncio.Protocol):
    def __init__(self, sender):
        self._sender = sender

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self in self._sender.idle:
            self._sender.idle.remove(self)

    def begin(self, request, expected, done):
        self._reply, self._expected, self._done = b"", expected, done
        self.transport.write(request)

    def data_received(self, data):
        self._reply += data
        head, ended, body = self._reply.partition(b"\r\n\r\n")
        if not ended or len(body) < int(_CONTENT_LENGTH.search(head)[1]):
            return
        sender, code = self._sender, head[9:12]
        right = code == b"200" and body.endswith(self._expected)
        if right:
            sender.judge.note(_KIND, RIGHT)
        elif code not in _TIMED_OUT_OR_FULL:
            sender.judge.note(_KIND, WRONG if code == b"200" else FORBIDDEN, repr(self._reply))
        sender.busy -= 1
        sender.idle.append(self)
        self._done(right)
