"""Replies that are made as the client reads them: long JSON results, and a FastAPI route's stream."""

import contextlib
import gzip
import http.client
import json
import socket
import sys

import numpy as np
import pytest

from tensorpier.protocol.tensors import to_raw
from tests.support import onnx_models
from tests.support.server import Server, wait_until

LENGTH = "Inference-Header-Content-Length"
ZEROS = 1_200_000  # as "0.0," they are more than the server gathers before it replies
# The real server, with routes that stream.
WITH_STREAMS = """
from fastapi.responses import StreamingResponse
from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http import control_routes
from tensorpier_server.cli import main

def create_app(*arguments, original=control_routes.create_app):
    app, state = original(*arguments), {"made": 0, "open": 0}

    async def lines(count, size, fails):
        state["open"] += 1
        try:
            for index in range(count):
                state["made"] += 1
                yield b"%d\\n".rjust(size) % index
        finally:
            state["open"] -= 1
        if fails:
            raise Cause.UNAVAILABLE.error("no more lines")

    @app.get("/lines")
    async def stream(count: int, size: int = 0, fails: bool = False):
        return StreamingResponse(lines(count, size, fails))

    @app.get("/state")
    async def report():
        return state

    return app

control_routes.create_app = create_app
main()
"""


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    onnx_models.save(onnx_models.fill(), folder / "fill.onnx")
    flags = "--models", folder, "--frontends", "1", "--max-bytes-in-flight", "16MiB", "--max-request", "16MiB"
    with Server(*flags, command=(sys.executable, "-P", "-c", WITH_STREAMS)) as running:
        yield running


def reply_to(server, request):
    with socket.create_connection(("127.0.0.1", server.ports["http"]), 60) as connection:
        connection.sendall(request)
        return connection.makefile("rb").read().split(b"\r\n\r\n", 1)


def put(server, strings):
    raw = bytes(to_raw(strings))
    tensor = {"datatype": "BYTES", "shape": strings.shape, "parameters": {"binary_data_size": len(raw)}}
    text = json.dumps({"inputs": [tensor]}).encode()
    return server.http("POST", "/v1/tensors", text + raw, {LENGTH: len(text)}).json()["outputs"][0]["resident"]


def test_a_route_streams_and_reads_its_query(streaming):
    reply = streaming.http("GET", "/lines?count=3")
    assert reply.body == b"0\n1\n2\n"
    assert (reply.headers["transfer-encoding"], reply.headers["odla-status"]) == ("chunked", "ODLA_SUCCESS")
    assert reply_to(streaming, b"GET /lines?count=3 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")[1] == b"0\n1\n2\n"


def test_a_stream_that_fails_does_not_look_whole(streaming):
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        streaming.http("GET", "/lines?count=3&fails=1")


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_stream_lets_others_in_and_ends_at_a_hang_up(streaming, size):
    def state():
        return streaming.http("GET", "/state").json()

    before = state()["made"]
    with socket.create_connection(("127.0.0.1", streaming.ports["http"]), 60) as connection:
        connection.sendall(b"GET /lines?count=1000000000&size=%d HTTP/1.1\r\n\r\n" % size)
        wait_until(lambda: state()["open"] == 1)
        if size > 10:  # it stops once the sockets' buffers are full
            wait_until(lambda: state() == state())
            assert (state()["made"] - before) * size < 2**26
    wait_until(lambda: state()["open"] == 0)


@pytest.mark.parametrize("accepted", ["identity", "gzip"])
def test_a_long_json_result(streaming, accepted):
    reply = streaming.http(
        "POST", "/v2/models/fill/infer", onnx_models.fill_request(ZEROS), {"Accept-Encoding": accepted}
    )
    body = gzip.decompress(reply.body) if accepted == "gzip" else reply.body
    assert json.loads(body)["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [ZEROS], "data": [0] * ZEROS}]


def test_a_long_json_result_over_http_1_0(streaming):
    text = json.dumps(onnx_models.fill_request(ZEROS)).encode()
    head, body = reply_to(
        streaming, b"POST /v2/models/fill/infer HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)
    )
    assert b"chunked" not in head
    assert len(json.loads(body)["outputs"][0]["data"]) == ZEROS


def test_long_json_before_binary_data(server):
    rows = np.random.default_rng(0).random((100_000, 3), np.float32)
    inputs = [
        {"name": name, "datatype": "FP32", "shape": rows.shape, "parameters": {"binary_data_size": rows.nbytes}}
        for name in "ab"
    ]
    outputs = [{"name": "sum"}, {"name": "difference", "parameters": {"binary_data": True}}]
    text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
    reply = server.http(
        "POST", "/v2/models/pair/infer", text + (2 * rows).tobytes() + rows.tobytes(), {LENGTH: len(text)}
    )
    length = int(reply.headers[LENGTH])
    np.testing.assert_array_equal(np.float32(json.loads(reply.body[:length])["outputs"][0]["data"]), 3 * rows.ravel())
    assert reply.body[length:] == rows.tobytes()


def test_what_json_cannot_carry_is_found_before_the_status_line(streaming):
    strings = np.array([b"a" * 5_000_000, *[b"b"] * 5000, b"\xff"], object)
    held = put(streaming, strings)
    reply = streaming.http("POST", f"/v1/tensors/{held}/read")
    assert (reply.code, "not UTF-8" in reply.json()["error"]) == (400, True)
    reply = streaming.http("POST", f"/v1/tensors/{held}/read", {"parameters": {"binary_data_output": True}})
    assert reply.body[int(reply.headers[LENGTH]) :] == to_raw(strings)


def test_unread_json_counts_as_in_flight(streaming):
    """Each result is too small to count as a tensor, and its text is not."""
    held = put(streaming, np.array([b"\0" * 60_000], object))
    read = b"POST /v1/tensors/%b/read HTTP/1.1\r\n\r\n" % held.encode()
    with contextlib.ExitStack() as connections:

        def is_refused():
            connection = connections.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", streaming.ports["http"]))
            connection.sendall(20 * read)  # more than the sockets' buffers take
            return connection.recv(12) != b"HTTP/1.1 200"

        assert any(is_refused() for _ in range(200))


def test_json_inputs_are_limited_at_their_decoded_size(strict_server):
    tensor = {"name": "x", "datatype": "FP64", "shape": [200_000], "data": [0] * 200_000}
    reply = strict_server.http("POST", "/v2/models/identity_fp64/infer", {"inputs": [tensor]})
    assert (reply.code, "decoded to at least 1600000" in reply.json()["error"]) == (413, True)
