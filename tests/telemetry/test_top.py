"""`tensorpier top`, into a pipe and on a terminal."""

import json
import os
import pty
import select
import signal
import subprocess

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.keyed_server import key_of
from tests.support.server import BIN, Server, wait_until
from tests.telemetry.names import MARKUP_MODEL

TOP = [BIN / "tensorpier", "top", "--url"]
OP_CALL = {"inputs": [{"datatype": "FP32", "shape": [2], "data": [1, 2]}]}


def test_a_pipe_gets_one_view(watched):
    with watched.tenant("search") as pier:
        pier.infer(MARKUP_MODEL, {"x": np.ones((1, 2), np.float32)})
    command = [*TOP, watched.url("grpc"), "--key", key_of("operator")]
    shown = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    for expected in ("is ready", "search", "<img src=x", MARKUP_MODEL, "of 3.0 MiB", "failed_load", "p99"):
        assert expected in shown
    assert "\x1b" not in shown
    assert json.loads(subprocess.check_output([*command, "--json"]))["viewer"] == "operator"


def test_a_run_under_way_comes_first_and_refused_keys_are_counted(watched):
    def busiest():
        callers = watched.http("GET", "/v1/overview").json()["callers"]
        return max(callers, key=lambda caller: caller["share"])

    assert watched.http("GET", "/v1/status", key="a wrong key").code == 401
    with watched.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, key=key_of("search")):
        wait_until(lambda: busiest()["running"] and busiest()["share"] > 0.1)
        shown = subprocess.check_output([*TOP, watched.url("http"), "--key", key_of("operator")], text=True)
    assert "refused for a bad key" in shown
    headings, first = (line.split() for line in shown.split("\n\n")[1].splitlines()[:2])
    share = next(at for at, cell in enumerate(first) if cell.endswith("%"))
    assert (first[0], first[share + headings.index("run") - headings.index("share")]) == ("search", "1")


@pytest.mark.slow
def test_a_terminal_gets_names_as_text_and_outlives_a_restart():
    screen, terminal = pty.openpty()
    seen = bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 65536))
        return text.encode() in seen

    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    with Server() as first:
        top = subprocess.Popen([*TOP, first.url("grpc"), "-n", "0.1"], stdout=terminal, stderr=terminal, env=env)
        try:
            first.http("POST", "/v1/ops/topk/run", OP_CALL, {"tensorpier-client": "[/bold]\x9b31m"})
            wait_until(lambda: shows("[/bold]\\x9b31m"))
            first.stop()
            wait_until(lambda: shows("no answer"))
            with Server("--example", "--grpc-port", first.ports["grpc"]):
                wait_until(lambda: shows("colours"))
            top.send_signal(signal.SIGINT)
            wait_until(lambda: shows("\x1b[?1049l"))  # it gave the screen back
            assert top.wait(30) == 0
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)
    assert "\x9b".encode() not in seen
