"""Traces reach OpenTelemetry's own Collector, in the build of it that `otel-tui` is, and show on its screen."""

import contextlib
import fcntl
import os
import pty
import re
import socket
import struct
import subprocess
import termios
import threading

import pytest

from tensorpier_server import example
from tests.support.server import Server, free_port, wait_until

pytestmark = pytest.mark.deploy
ESCAPES = re.compile(rb"\x1b(\[[0-9;?]*[a-zA-Z]|\(B)")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def collector():
    """Its ports by protocol, and what gives the text that it has drawn, without spaces."""
    ports, drawn = {"grpc": free_port(), "http/protobuf": free_port()}, bytearray()
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 400, 0, 0))
    flags = "--host=127.0.0.1", f"--grpc={ports['grpc']}", f"--http={ports['http/protobuf']}"
    command = ["setsid", "--ctty", "otel-tui", "--disable-internal-metrics", *flags]

    def watch():
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
            while data := screen.read(2**16):
                drawn.extend(data)

    environment = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        threading.Thread(target=watch, daemon=True).start()
        try:
            wait_until(lambda: all(map(listens, ports.values())))
            yield ports, lambda: ESCAPES.sub(b"", bytes(drawn)).decode(errors="replace").replace(" ", "")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("protocol", "service", "path", "span"),
    [
        ("grpc", "XXXXXX", "/v2/models/colours/infer", "POST/v2/models/{name}/infer"),
        ("http/protobuf", "YYYYYY", "/v1/models/colours/infer", "POST/v1/models/{name}/infer"),
    ],
)
def test_it_receives_a_trace(collector, protocol, service, path, span):
    ports, text = collector
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": service,
    }
    with Server("--example", env=variables) as server:
        assert server.http("POST", path, example.REQUEST).code == 200
    wait_until(lambda: service in text() and span in text())
