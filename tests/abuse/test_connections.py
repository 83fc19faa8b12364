"""Crowds of slow or idle connections, and of large messages. Another tenant is served, on new connections too."""

import contextlib
import http.client
import json
import queue
import resource
import select
import socket
import struct
import time

import numpy as np
import psutil
import pytest

from tensorpier import OdlaError
from tensorpier.protocol import inference_pb
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy
from tests.abuse.capped import HEALTH, INFER, MAX_REQUEST, ROOM, RUDE, CappedServer, head, infer_message, refusal_of
from tests.support import onnx_models
from tests.support.certificates import Authority
from tests.support.keyed_server import MIB, key_of
from tests.support.server import wait_until

CROWD = 1000
DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
slow = pytest.mark.slow


def frame(kind, payload=b"", flags=0, stream=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)


def half_a_call(method, metadata=(), size=1000):
    """It states the size of its message, and sends none of it."""
    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "test", "te": "trailers"}
    fields |= {"content-type": "application/grpc", **dict(metadata)}
    block = "".join(f"\0{chr(len(name))}{name}{chr(len(text))}{text}" for name, text in fields.items()).encode()
    return PREFACE + frame(HEADERS, block, 4, 1) + frame(DATA, struct.pack(">BI", 0, size), 0, 1)


def received_until(connection, phrase=None):
    """Or until it is closed."""
    received = b""
    with contextlib.suppress(ConnectionError):
        while (phrase is None or phrase not in received) and (more := connection.recv(MIB)):
            received += more
    return received


def fill_request(size):
    body = json.dumps({**onnx_models.fill_request(size // 4), "parameters": {"binary_data_output": True}}).encode()
    return head(f"Content-Length: {len(body)}", path="/v2/models/fill/infer") + body


def fill_message(size):
    request = inference_pb.ModelInferRequest(model_name="fill", raw_input_contents=[np.int64(size // 4).tobytes()])
    request.inputs.add(name="shape", datatype="INT64", shape=[1])
    return request.SerializeToString()


def serves_a_newcomer(server, door):
    with server.tenant("polite", door) as pier:
        return pier.infer("double", {"x": np.float32([[4]])})["y"] == 8


def takes_a_newcomer(server):
    with contextlib.suppress(OdlaError):
        return serves_a_newcomer(server, "grpc")
    return False


@pytest.fixture
def keep():
    """Keeps a connection open until the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as connections:
        yield connections.enter_context
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """On TLS, with a limit of 1,024 descriptors that it cannot raise."""
    folder = tmp_path_factory.mktemp("tight")
    with CappedServer(folder, Authority(folder), descriptors="-n 1024") as running:
        yield running


def over_tls(server):
    return server.client_context.wrap_socket(server.connect("http"), server_hostname="localhost")


@slow
def test_stalled_requests_are_told_so_and_slow_ones_are_served(capped, keep):
    starts = [
        b"POST /v2",
        head(key=None)[:-2],
        head("Content-Length: 60000") + b"{",
        head("Transfer-Encoding: chunked"),
    ]
    stalled = [keep(capped.connect("http", starts[index % 4])) for index in range(CROWD)]
    calls = [half_a_call(HEALTH), b"", PREFACE[:10], PREFACE, half_a_call(INFER, RUDE)]
    on_grpc = [keep(capped.connect("grpc", calls[index % 5])) for index in range(CROWD)]
    assert serves_a_newcomer(capped, "http")
    assert serves_a_newcomer(capped, "grpc")

    body = json.dumps(onnx_models.fill_request(1)).encode().rjust(26 * 4096)
    steady = keep(capped.connect("http", head(f"Content-Length: {len(body)}", path="/v2/models/fill/infer")))
    trickling = keep(capped.connect("http", head(key=None)[:-2] + b"Cookie: "))
    for start in range(0, len(body), 4096):
        time.sleep(1)
        steady.sendall(body[start : start + 4096])
        with contextlib.suppress(ConnectionError):
            trickling.sendall(b"x")
    assert steady.recv(1000).startswith(b"HTTP/1.1 200")
    for connection in [trickling, *stalled]:
        assert b"the request stalled" in received_until(connection)
    for connection in on_grpc[0::5]:
        assert b"the request stalled" in received_until(connection, b"the request stalled")
    for connection in on_grpc[1::5] + on_grpc[2::5]:
        received_until(connection)  # it would time out if the server kept it open


@slow
def test_heads_of_many_tiny_fields(capped, keep):
    fields = b"".join(b"%x:\r\n" % index for index in range(8000))
    crowd = [keep(capped.connect("http", b"GET /v2 HTTP/1.1\r\n" + fields)) for _ in range(CROWD)]
    assert all(b"256 fields" in received_until(connection) for connection in crowd)


def test_a_long_pipeline_is_answered_whole(capped):
    requests = b"GET /v2 HTTP/1.1\r\n\r\n" * 500 + b"GET /v2/health/live HTTP/1.0\r\n\r\n"
    with capped.connect("http", requests) as connection:
        replies = received_until(connection)
    assert (replies.count(b"HTTP/1.1 401"), replies.endswith(b'{"live":true}')) == (500, True)


@slow
def test_pipelines_that_are_never_read(capped, keep):
    for _ in range(CROWD // 10):
        connection = keep(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", capped.ports["http"]))
        connection.setblocking(False)
        connection.send(b"GET /openapi.json HTTP/1.1\r\n\r\n" * 8000)
    assert serves_a_newcomer(capped, "http")


@slow
@pytest.mark.parametrize("name", ["shared_capped_server", "tight"])
def test_replies_that_are_never_read_stay_in_flight(request, keep, name):
    server, codes = request.getfixturevalue(name), []
    with server.serving_another():
        for _ in range(ROOM // (16 * MIB) + 5):
            connection = keep(over_tls(server) if server.authority else server.connect("http"))
            connection.sendall(fill_request(16 * MIB))
            codes.append((connection.recv(12)[9:], connection))
        assert [code for code, _ in codes[:2] + codes[6:]] == [b"200"] * 2 + [b"429"] * (len(codes) - 6)
        assert codes[0][1].makefile("rb").read(16 * MIB).endswith(bytes(15 * MIB))


@slow
def test_grpc_replies_that_are_never_read(capped, keep):
    message, refused = fill_message(16 * MIB), []
    for _ in range(ROOM // (16 * MIB) + 5):
        call = half_a_call(INFER, RUDE, len(message)) + frame(DATA, message, 1, 1)
        sender = Sender(keep(capped.connect("grpc", call)))
        sender.wait_for_reply()
        refused.append(b"max_bytes_in_flight" in sender.said)
    assert refused[:2] + refused[6:] == [False] * 2 + [True] * (len(refused) - 6)


@slow
def test_large_messages_that_together_are_larger_than_the_cap(capped, keep):
    """Each stops a byte short, so the library holds it and never hands it over."""
    opening = half_a_call(INFER, RUDE, MAX_REQUEST)
    senders = [Sender(keep(capped.connect("grpc", opening))) for _ in range(ROOM // MAX_REQUEST + 10)]
    for sender in senders:
        sender.send(MAX_REQUEST - 1)
    wait_until(lambda: any(b"max_bytes_in_flight" in sender.hear() for sender in senders))


@slow
def test_an_idle_stream_outlasts_another_tenants_large_messages(capped, keep):
    requests = queue.Queue()
    with capped.channel() as channel:
        method = channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))
        replies = method(iter(requests.get, None), metadata=[("authorization", f"Bearer {key_of('polite')}")])
        for _ in range(8):
            Sender(keep(capped.connect("grpc", half_a_call(INFER, RUDE, MAX_REQUEST)))).send(MAX_REQUEST - 1)
        requests.put(infer_message(4))
        requests.put(None)
        (reply,) = map(inference_pb.ModelStreamInferResponse.FromString, replies)
    assert reply.infer_response.raw_output_contents == [bytes(4)]


class Sender:
    """Sends on stream 1 as flow control allows, until the server ends the call."""

    def __init__(self, connection):
        self._connection = connection
        self._windows, self._initial = [65535 - 5, 65535 - 5], 65535
        self.said = b""

    def send(self, size):
        """Returns how much is unsent once the server has sent nothing for a while."""
        while size and b"grpc-status" not in self.said:
            if (room := min(size, 16384, *self._windows)) > 0:
                self._connection.sendall(frame(DATA, bytes(room), 0, 1))
                size, self._windows = size - room, [window - room for window in self._windows]
            elif select.select([self._connection], [], [], 0.2)[0]:
                self._read_frame()
            else:
                break
        return size

    def hear(self):
        """The headers that the server has sent so far."""
        while select.select([self._connection], [], [], 0)[0] and self._connection.recv(1, socket.MSG_PEEK):
            self._read_frame()
        return self.said

    def wait_for_reply(self):
        """For its status, or the start of a large message. It makes no room for more."""
        while b"grpc-status" not in self.said and len(self._read_frame()) < 10_000:
            pass

    def _read(self, size):
        data = b""
        while len(data) < size and (more := self._connection.recv(size - len(data))):
            data += more
        return data

    def _read_frame(self):
        size = int.from_bytes(self._read(3))
        kind, flags, stream = struct.unpack(">BBI", self._read(6))
        payload = self._read(size)
        if kind == HEADERS:
            self.said += payload
        elif kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind in (SETTINGS, PING) and not flags:
            self._connection.sendall(frame(kind, payload if kind == PING else b"", 1))
            if kind == SETTINGS and (initial := dict(struct.iter_unpack(">HI", payload)).get(4)) is not None:
                self._windows[1], self._initial = self._windows[1] + initial - self._initial, initial
        return payload


@slow
def test_of_too_many_health_watches_the_oldest_makes_way(capped):
    with capped.channel() as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        assert next(first := watch(b""))
        others = [watch(b"") for _ in range(1024)]
        assert all(map(next, others))
        assert refusal_of(first)[:2] == ("UNAVAILABLE", "ODLA_RECOVERABLE_ERR")


@slow
def test_crowds_cannot_take_the_last_descriptors(tight, keep):
    with tight.serving_another() as wait_for_answers:
        for door in ("http", "grpc"):
            for index in range(CROWD):
                with contextlib.suppress(ConnectionError):
                    keep(tight.connect(door, b"\x16\x03\x01\x02\x00" * (index % 2)))  # half of a TLS handshake
        assert serves_a_newcomer(tight, "http")
        wait_until(lambda: takes_a_newcomer(tight))  # until the crowd has left the listener's queue, it may be closed
        oldest, *_ = [keep(over_tls(tight)) for _ in range(CROWD // 2)]
        assert b"its limit of 384 HTTP connections" in received_until(oldest)
        assert serves_a_newcomer(tight, "http")
        (worker := tight.worker()).kill()
        wait_until(lambda: not worker.is_running())
        wait_for_answers()


@slow
def test_resident_tensors_take_no_descriptors(tight):
    with tight.tenant("rude", "http") as pier:
        process = psutil.Process(tight.process.pid)
        held, before = [pier.put(np.ones(MIB, np.uint8))], process.num_fds()
        held += [pier.put(np.ones(MIB, np.uint8)) for _ in range(50)]
        assert process.num_fds() < before + 10
        assert serves_a_newcomer(tight, "http")


@slow
def test_a_client_may_ping_often(capped):
    with capped.connect("grpc", PREFACE) as connection:
        for index in range(6):
            time.sleep(0.3)
            connection.sendall(frame(PING, payload := b"ping %3d" % index))
            assert payload in received_until(connection, payload)


def test_grpc_metadata_may_be_as_large_as_http_headers(capped):
    with capped.channel() as channel:
        assert channel.unary_unary(HEALTH)(b"", metadata=[("cookie", "x" * 60_000)])
    assert capped.grpc_refusal(HEALTH, b"", [("cookie", "x" * 70_000)])[0] == "RESOURCE_EXHAUSTED"


def test_without_a_key_headers_alone_reserve_nothing(server, keep):
    for index in range(200):
        connection = keep(contextlib.closing(http.client.HTTPConnection(server.address("http"))))
        size = 2 ** (28 - index // 20)
        connection.request("POST", "/v1/tensors", headers={"Content-Length": size, "tensorpier-client": index})
    with server.client("http", retries=0, shared_memory=False) as pier:
        assert pier.infer("identity_fp32", {"x": np.ones(MIB, np.float32)})["y"].all()


def test_callers_without_a_key_together_leave_room_for_those_with_one():
    ledger, anonymous = BytesInFlight(100 * MIB), Tenant("anonymous", TenantPolicy(1, 1), keyed=False)
    with pytest.raises(OdlaError, match="max_bytes_in_flight"):
        for name in range(100):
            ByteReservation(ledger, Caller(anonymous, str(name)), MIB)
    ByteReservation(ledger, Caller(Tenant("keyed", TenantPolicy(1, 1)), ""), 25 * MIB)
    assert ledger.total == 100 * MIB
