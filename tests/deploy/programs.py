"""Runs the programs of a deployment, each on a loopback address of its own, so that it can have its real ports."""

import contextlib
import http.client
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import tensorpier
from tests.support.server import ROOT, USERS_ENVIRONMENT, Server, wait_until

DEPLOY = ROOT / "deploy"
_HOSTS = itertools.count(1)


def new_host():
    return f"127.{1 + os.getpid() // 250 % 250}.{os.getpid() % 250}.{next(_HOSTS)}"


def run(*command, env=None, **options):
    environment = {**USERS_ENVIRONMENT, **(env or {})}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Program:
    """A process that listens on `host`."""

    key = None
    http, url, client = Server.http, Server.url, Server.client

    def __init__(self, command, host, http_port=8000, grpc_port=8001, env=None):
        self.host, self.ports = host, {"http": http_port, "grpc": grpc_port}
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self._state_home = tempfile.TemporaryDirectory()  # each stands for a machine of its own
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env={**USERS_ENVIRONMENT, "XDG_STATE_HOME": self._state_home.name, **(env or {})},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.log()[-5000:])  # pytest shows it after a failure

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def log(self):
        return Path(self._output.name).read_text()

    def address(self, door):
        return f"{self.host}:{self.ports[door]}"

    def answers(self, path):
        assert self.process.poll() is None, self.log()
        with contextlib.suppress(OSError, http.client.HTTPException):
            return self.http("GET", path).code == 200
        return False

    def wait_for(self, path="/v2/health/ready"):
        wait_until(lambda: self.answers(path), seconds=120)
        return self


def serves_a_model_and_an_op(program, key, model="colours"):
    for door in ("http", "grpc"):
        with tensorpier.Client(program.url(door), key) as pier:
            assert pier.infer(model, {"rgb": [[250, 150, 20]]})["name"].tolist() == [b"orange"]
            assert pier.run_op("topk", [[0.1, 0.9, 0.3]], {"k": 2})[1].tolist() == [1, 2]
