"""HTTP/1.1 itself, as clients and proxies of every kind speak it."""

import json
import re
import socket
import subprocess

import pytest

from tests.support.server import wait_until


def post(value, *headers, length=None):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "INT32", "shape": [], "data": value}]})
    lines = [
        "POST /v2/models/identity_int32/infer?trace=1 HTTP/1.1",
        f"Content-Length: {length or len(body)}",
        *headers,
    ]
    return "\r\n".join([*lines, "", body]).encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=30)


def replies_to(server, *pieces):
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            connection.sendall(piece)
        return connection.makefile("rb").read().decode()


def test_pipelined_requests_are_answered_in_order(server):
    requests = b"".join(post(value) for value in range(50)) + post(50, "Connection: close")
    assert re.findall(r'"data":\[(\d+)\]', replies_to(server, requests)) == [str(value) for value in range(51)]


def test_a_request_may_arrive_a_byte_at_a_time(server):
    assert '"data":[7]' in replies_to(server, *(bytes([byte]) for byte in post(7, "Connection: close")))


def test_http_1_0_and_head(server):
    assert replies_to(server, b"GET /v2/health/live HTTP/1.0\r\n\r\n").endswith('\r\n\r\n{"live":true}')
    assert re.fullmatch(
        r"HTTP/1.1 200 .*\r\n\r\n", replies_to(server, b"HEAD /v2/health/live HTTP/1.0\r\n\r\n"), re.DOTALL
    )


def test_a_client_that_waits_for_leave_to_send(server, strict_server):
    head, body = post(7, "Expect: 100-continue", "Connection: close").split(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert b'"data":[7]' in connection.makefile("rb").read()
    too_large = post(7, "Expect: 100-continue", length=10**9).split(b"\r\n\r\n")[0]
    assert replies_to(strict_server, too_large + b"\r\n\r\n").startswith("HTTP/1.1 413")


def test_an_offer_of_http_2_is_passed_over(server):
    body = post(7).split(b"\r\n\r\n")[1]
    url = f"{server.url('http')}/v2/models/identity_int32/infer"
    assert b'"data":[7]' in subprocess.run(["curl", "--http2", "-d", body, url], capture_output=True).stdout


def test_a_connection_outlives_a_refused_body(strict_server):
    refused = b"POST /v2/models/rows/infer HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + bytes(2_000_000)
    replies = replies_to(strict_server, refused, post(7, "Connection: close"))
    assert re.findall(r"HTTP/1.1 (\d+)", replies) == ["413", "200"]
    assert replies_to(strict_server, refused.replace(b"1.1", b"1.0")).startswith("HTTP/1.1 413")


def test_endless_headers_are_cut_off(server):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /v2 HTTP/1.1\r\nCookie: ")
        for _ in range(1000):
            connection.sendall(b"x" * 100_000)


def test_closed_connections_leave_no_descriptors(server):
    process = server.worker().parent()
    before = process.num_fds()
    for index in range(100):
        with connect(server) as connection:
            connection.sendall(post(index)[: 2 * index])
    assert wait_until(lambda: server.status() and process.num_fds() <= before)
