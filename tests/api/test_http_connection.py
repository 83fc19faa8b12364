"""HTTP/1.1 itself, as clients and proxies of every kind speak it."""

import contextlib
import json
import re
import signal
import socket
import subprocess

import pytest

from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.server import Server, wait_until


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
    too_large = head_of("Expect: 100-continue", length=10**9)
    assert replies_to(strict_server, too_large).startswith("HTTP/1.1 413")


def test_an_offer_of_http_2_is_passed_over(server):
    body = post(7).split(b"\r\n\r\n")[1]
    url = f"{server.url('http')}/v2/models/identity_int32/infer"
    assert b'"data":[7]' in subprocess.run(["curl", "--http2", "-d", body, url], capture_output=True).stdout


def test_a_connection_outlives_a_refused_body(strict_server):
    refused = b"POST /v2/models/rows/infer HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + bytes(2_000_000)
    replies = replies_to(strict_server, refused, post(7, "Connection: close"))
    assert re.findall(r"HTTP/1.1 (\d+)", replies) == ["413", "200"]
    assert replies_to(strict_server, refused.replace(b"1.1", b"1.0")).startswith("HTTP/1.1 413")


def head_of(*headers, length=None):
    return post(7, *headers, length=length).split(b"\r\n\r\n")[0] + b"\r\n\r\n"


def codes(replies):
    return re.findall(r"HTTP/1.1 (\d+) ", replies)


def test_a_refused_request_that_offers_http_2_gets_one_reply(strict_server):
    refused = head_of("Connection: Upgrade", "Upgrade: h2c", length=2_000_000) + bytes(2_000_000)
    assert codes(replies_to(strict_server, refused, post(7, "Connection: close"))) == ["413", "200"]


def test_a_refused_body_that_then_breaks_gets_one_reply(strict_server):
    head = b"POST /v2/models/rows/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert codes(replies_to(strict_server, head + b"200000\r\n" + bytes(0x200000) + b"\r\nno size\r\n")) == ["413"]


def test_a_refusal_that_ends_a_pipeline_is_sent(tmp_path):
    ask = "GET /v2/models/absent HTTP/1.1\r\nAuthorization: Bearer {}\r\n{}\r\n".format
    with KeyedServer(tmp_path, {"a": {}}) as server:
        replies = replies_to(server, (ask(key_of("a"), "") + ask("wrong", "Connection: close\r\n")).encode())
    assert codes(replies) == ["404", "401"]


def test_leave_to_send_follows_the_reply_before_it(server):
    head, body = post(8, "Expect: 100-continue", "Connection: close").split(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(post(7) + head + b"\r\n\r\n")
        replies = b""
        while b"100 Continue" not in replies and (more := connection.recv(4096)):
            replies += more
        connection.sendall(body)
        replies += connection.makefile("rb").read()
    assert codes(replies.decode()) == ["200", "100", "200"]


def test_a_hang_up_is_seen_behind_a_pipelined_request(tmp_path):
    onnx_models.save(onnx_models.spin(), tmp_path / "models/spin.onnx")
    body = json.dumps({"inputs": [{"name": "steps", "datatype": "INT64", "shape": [], "data": 10**12}]})
    head = f"POST /v2/models/spin/infer HTTP/1.1\r\nAuthorization: Bearer {key_of('a')}\r\nContent-Length: {len(body)}"
    with KeyedServer(tmp_path, {"a": {}}, models=tmp_path / "models") as server, connect(server) as connection:
        connection.sendall(2 * f"{head}\r\n\r\n{body}".encode())
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""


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


def test_a_chunked_body_may_hold_blank_lines_and_be_cut_anywhere(server):
    body = b"\r\n\r\n" + post(7).split(b"\r\n\r\n")[1] + b"\r\n\r\n"
    head = b"POST /v2/models/identity_int32/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"
    head += b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    requests = 2 * (b"%b%x\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (head, len(body), body)) + post(8, "Connection: close")
    for size in (1, 3, len(requests)):
        pieces = (requests[start : start + size] for start in range(0, len(requests), size))
        assert re.findall(r'"data":\[(\d+)\]', replies_to(server, *pieces)) == ["7", "7", "8"]


@pytest.mark.slow
def test_a_repeated_head_is_checked_again(tmp_path):
    ask = post(7, f"Authorization: Bearer {key_of('a')}")
    with KeyedServer(tmp_path, {"a": {}, "b": {}}) as server, connect(server) as connection:
        connection.sendall(ask)
        assert codes(connection.recv(4096).decode()) == ["404"]
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace(key_of("a"), key_of("c")))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in server.log())
        connection.sendall(ask)
        assert codes(connection.recv(4096).decode()) == ["401"]
        assert server.http("GET", "/v2", headers={"Host": "any.example"}, key=key_of("b")).code == 200


def test_a_length_may_have_any_number_of_leading_zeros(server):
    padded = post(7, "Connection: close").replace(b"Content-Length: ", b"Content-Length: " + b"0" * 5000)
    assert '"data":[7]' in replies_to(server, padded)


@pytest.mark.slow
def test_connections_spread_over_the_front_ends():
    with Server("--frontends", "2") as server, contextlib.ExitStack() as held:
        for _ in range(60):
            (connection := held.enter_context(connect(server))).sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
            assert connection.recv(4096)
        for frontend in server.frontends():
            assert sum(each.laddr.port == server.ports["http"] for each in frontend.connections()) > 10


def test_http_1_0_keeps_its_connection_if_it_asks(server):
    infer = post(7, "Connection: Keep-Alive").replace(b"HTTP/1.1", b"HTTP/1.0")
    get = b"GET %b HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"
    replies = replies_to(server, 2 * infer, get % b"/v2", get % b"/absent", b"GET /v2 HTTP/1.0\r\n\r\n")
    assert codes(replies) == ["200", "200", "200", "404", "200"]
    assert re.findall(r"connection: (\S+)", replies) == [*["keep-alive"] * 4, "close"]


def test_a_connection_keeps_nothing_of_the_requests_that_failed(server):
    def megabytes():
        return sum(process.memory_info().rss for process in server.serving()) >> 20

    before = megabytes()
    with connect(server) as connection:
        for _ in range(600):
            connection.sendall(b"GET /v2/models/absent HTTP/1.1\r\nCookie: %b\r\n\r\n" % (b"x" * 60_000))
            assert codes(connection.recv(65536).decode()) == ["404"]
        assert megabytes() - before < 16


@pytest.mark.parametrize("line", [b"CONNECT localhost:1", b"GET http://localhost"])
def test_a_target_without_a_path(server, line):
    assert "no valid path" in replies_to(server, line + b" HTTP/1.1\r\n\r\n")


def test_uvicorns_variables_have_no_effect():
    with Server(env={"WEB_CONCURRENCY": "auto"}) as server:
        assert replies_to(server, b"GET /v2/health/live HTTP/1.0\r\n\r\n").startswith("HTTP/1.1 200")
