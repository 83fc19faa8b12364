"""Send requests for a tiny model without waiting, as `senders` does for heavy ones. The SDK would be the limit here.

The deadline is told to the server as a `PARAMETER` of the request, or in a `HEADER`, or, over gRPC, by a `HANG_UP`.
"""

import asyncio
import itertools
import json
import resource
import struct
import time
from collections import deque
from functools import cache, partial

from benchmarks.raw_clients import GrpcConnection, HttpConnection, connect, grpc_headers, grpc_message, http_request
from benchmarks.shared_server import key_of
from benchmarks.soak.judging import FORBIDDEN, RIGHT, UNANSWERED, WRONG
from tensorpier.protocol import headers, inference_pb

PARAMETER, HEADER, HANG_UP = "parameter", "header", "hang-up"
_KIND = "overload"
_TIMED_OUT_OR_FULL = (504, 429)
# Requests beyond these are lost unsent, as a pool of connections would lose them. It is within the server's limits.
_MOST_OPEN = min(8000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 4)
_DRAIN_SECONDS = 60


class _TinySender:
    def __init__(self, telling, server, tenants, judge, random):
        self._telling, self._addresses, self._judge = telling, server.addresses, judge
        self._keys = [key_of(name) for name in tenants]
        self._serials = itertools.count(int(random.integers(2**20)))
        self._open = {}  # by serial: how to hang up
        self._open_by_tenant = [0] * len(self._keys)
        self._hang_ups = deque()

    def send(self, deadline, done):
        now = time.perf_counter()
        while self._hang_ups and self._hang_ups[0][0] < now:
            if hang_up := self._open.get(self._hang_ups.popleft()[1]):
                hang_up()
        tenant = (serial := next(self._serials) % 2**22) % len(self._keys)
        if self._open_by_tenant[tenant] >= _MOST_OPEN // len(self._keys):
            done(False)
            return
        self._open_by_tenant[tenant] += 1
        if deadline and self._telling == HANG_UP:
            self._hang_ups.append((now + deadline, serial))
        microseconds = round(1e6 * (deadline or 0))
        timeouts = microseconds * (self._telling == PARAMETER), microseconds * (self._telling == HEADER)
        self._open[serial] = None
        self._start(serial, tenant, timeouts, partial(self._finish, serial, done))

    def _finish(self, serial, done, body):
        del self._open[serial]
        self._open_by_tenant[serial % len(self._keys)] -= 1
        if body is not None:
            right = struct.pack("f", 3 * serial) in body
            self._judge.note(_KIND, RIGHT if right else WRONG, body)
        done(body is not None and right)

    async def drain(self):
        for _ in range(10 * _DRAIN_SECONDS):
            if not self._open:
                return
            await asyncio.sleep(0.1)
        self._judge.note(_KIND, UNANSWERED, f"{len(self._open)} requests, after {_DRAIN_SECONDS} s")


class HttpSender(_TinySender):
    """Opens another connection whenever none is idle."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._idle, self._connecting = [[] for _ in self._keys], set()

    def _start(self, serial, tenant, timeouts, finish):
        request, idle = _http_head(self._keys[tenant], *timeouts) + struct.pack("f", serial), self._idle[tenant]

        def begin(connection):
            connection.send(request, partial(answered, connection))

        def answered(connection, body):
            if connection.status is not None:
                idle.append(connection)
            if body is None and connection.status not in _TIMED_OUT_OR_FULL:
                self._judge.note(_KIND, FORBIDDEN, f"HTTP status {connection.status}")
            finish(body)

        while idle:
            if not (connection := idle.pop()).transport.is_closing():
                begin(connection)
                return
        self._connecting.add(connecting := asyncio.create_task(connect(HttpConnection, self._addresses["http"])))
        connecting.add_done_callback(self._connecting.remove)
        connecting.add_done_callback(lambda task: begin(task.result()))

    async def close(self):
        for connection in itertools.chain(*self._idle):
            connection.transport.close()


class GrpcSender(_TinySender):
    """Unary calls, on a connection for each tenant."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        opening = (connect(GrpcConnection, self._addresses["grpc"]) for _ in self._keys)
        self._connections = [asyncio.get_event_loop().run_until_complete(each) for each in opening]

    def _start(self, serial, tenant, timeouts, finish):
        (head, message), connection = _grpc_head(self._keys[tenant], *timeouts), self._connections[tenant]
        stream = connection.call(head, message + struct.pack("f", serial), finish)
        self._open[serial] = partial(connection.cancel, stream)

    async def close(self):
        for connection in self._connections:
            connection.transport.close()


@cache
def _http_head(key, parameter, header):
    """All of a request but its one number."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}
    document = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True, "timeout": parameter}})
    fields = {"authorization": f"Bearer {key}", "inference-header-content-length": len(document)}
    fields |= {headers.TIMEOUT: header} if header else {}
    return http_request("POST", "/v2/models/triple/infer", fields, document.encode() + bytes(4))[:-4]


@cache
def _grpc_head(key, parameter, header):
    """A call's headers, and all of its message but its one number."""
    request = inference_pb.ModelInferRequest(
        model_name="triple",
        parameters={"timeout": {"int64_param": parameter}} if parameter else {},
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 1]}],
        raw_input_contents=[bytes(4)],
    )
    metadata = {"authorization": f"Bearer {key}"} | ({"grpc-timeout": f"{header}u"} if header else {})
    head = grpc_headers("/inference.GRPCInferenceService/ModelInfer", metadata)
    return head, grpc_message(request.SerializeToString())[:-4]
