import http.client
import socket
import time

import pytest

from tensorpier_server.api.http.pace import Pace
from tests.support.server import Server

HTTP_2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0" + b"\0\0\0\4\1\0\0\0\0"
GOAWAY = 7


def seconds_until_dropped(idle_seconds, is_receiving=False, is_sending=False):
    pace = Pace(idle_seconds)
    return next(at for at in range(1, 9999) if pace.check(1, 0, 0, is_receiving, False, is_sending))


def test_it_bounds_only_idle_connections():
    assert seconds_until_dropped(620) == 621
    assert seconds_until_dropped(620, is_sending=True) == 121
    assert seconds_until_dropped(620, is_receiving=True) < 30


@pytest.mark.slow
def test_both_ports_follow_the_setting():
    """By default, either would outlast the sockets' timeouts."""
    with Server("--idle-timeout-seconds", 2) as server:
        began = time.monotonic()
        (connection := http.client.HTTPConnection(server.address("http"), timeout=60)).request("GET", "/v2")
        assert connection.getresponse().read()
        with socket.create_connection(("127.0.0.1", server.ports["grpc"]), 60) as peer, peer.makefile("rb") as frames:
            peer.sendall(HTTP_2_GREETING)
            while (head := frames.read(9))[3] != GOAWAY:
                frames.read(int.from_bytes(head[:3]))
            assert time.monotonic() - began >= 2
        with connection.sock as idle:
            assert idle.recv(1) == b""
