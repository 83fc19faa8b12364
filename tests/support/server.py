"""A real server process on free loopback ports."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import tensorpier
from tests.support import onnx_models

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# `make test-gpu` can borrow an interpreter in which the project is not installed.
COMMAND = (sys.executable, "-P", "-m", "tensorpier_server")
FREE_PORTS = {"TENSORPIER_HTTP_PORT": "0", "TENSORPIER_GRPC_PORT": "0"}
# The same on every machine, where `auto` would go by its cores.
FRONTENDS = int(os.environ.setdefault("TENSORPIER_FRONTENDS", "1"))
USERS_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "NUMBA_BOUNDSCHECK"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def python_path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class HttpReply(NamedTuple):
    code: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server:
    key = None  # what the helpers below call it with

    def __init__(self, *arguments, env=None, command=COMMAND, cwd=None):
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self._state_home = tempfile.TemporaryDirectory()  # or servers on one port would pass their state on
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env={**USERS_ENVIRONMENT, **FREE_PORTS, "XDG_STATE_HOME": self._state_home.name, **(env or {})},
            cwd=cwd,
        )
        try:
            wait_until(lambda: "  curl " in self.log() or self.process.poll() is not None, seconds=280)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.stop()
            raise
        banner = self.log().replace("\\n", "\n")  # in a JSON log it is one line
        ports = re.findall(r"^  (HTTP|gRPC) +\w+://\S+:(\d+)", banner, re.MULTILINE)
        self.ports = {door.lower(): int(port) for door, port in ports}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.log(), self.log()

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def log(self):
        return Path(self._output.name).read_text()

    def address(self, door):
        return f"127.0.0.1:{self.ports[door]}"

    def url(self, door):
        return f"{door}://{self.address(door)}"

    def client(self, door, **options):
        return tensorpier.Client(self.url(door), **options)

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if f"tensorpier_server.{module}" in child.cmdline():
                    found.append(child)
        return found

    def frontends(self):
        """Those in processes of their own."""
        return self.children("api.processes.main")

    def instances(self):
        """Of Python models."""
        children = psutil.Process(self.process.pid).children()
        up = re.findall(r"is up as process (\d+)", self.log())
        return [child for child in children if str(child.pid) in up]

    def serving(self):
        """The processes that hold its connections."""
        return self.frontends() or [psutil.Process(self.process.pid)]

    def worker(self, device=None):
        """The latest that came up on this device. Without one, the oldest, as a standby or a trial starts later."""
        if device is not None:
            return psutil.Process(int(re.findall(rf"worker (\d+) is up on {device}$", self.log(), re.MULTILINE)[-1]))
        return min(self.children("worker.main"), key=psutil.Process.create_time)

    def standby(self, device, unless=None):
        """Waits for one that is ready, and is neither the worker nor the process `unless`."""

        def ready():
            pids = re.findall(rf"standby (\d+) is ready on {device}$", self.log(), re.MULTILINE)
            gone = re.findall(r"standby (\d+) (?:takes over|ended)", self.log())
            return [int(pid) for pid in pids if pid not in gone and (unless is None or int(pid) != unless.pid)]

        return psutil.Process(wait_until(ready, seconds=280)[-1])

    def kill_worker(self, device=None):
        """Returns once the server has noticed."""
        restarts = self.status()["worker_restarts"]
        self.worker(device).kill()
        wait_until(lambda: self.status()["worker_restarts"] > restarts)

    def worker_megabytes(self, device=None):
        memory = self.worker(device).memory_info()
        return (memory.rss - memory.shared) / 2**20

    def http(self, method, path, body=None, headers=None, key=...):
        key = self.key if key is ... else key
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        if isinstance(body, dict | list):
            body = json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection(self.address("http"), timeout=60)) as connection:
            connection.request(method, path, body.encode() if isinstance(body, str) else body, headers)
            reply = connection.getresponse()
            return HttpReply(reply.status, reply.headers, reply.read())

    def status(self):
        return self.http("GET", "/v1/status").json()

    def statistics(self, model):
        return self.http("GET", f"/v2/models/{model}/stats").json()["model_stats"][-1]

    def wait_for_queue(self, length):
        wait_until(lambda: self.status()["queued"] == length)

    def send_and_leave_open(self, model, body, client="someone", key=None):
        """An infer request whose reply nobody reads yet. Closing the socket hangs up on it."""
        encoded = json.dumps(body).encode()
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: test\r\ntensorpier-client: {client}\r\n"
        if key := key or self.key:
            head += f"Authorization: Bearer {key}\r\n"
        connection = socket.create_connection(("127.0.0.1", self.ports["http"]))
        connection.sendall(f"{head}Content-Length: {len(encoded)}\r\n\r\n".encode() + encoded)
        return connection

    @contextlib.contextmanager
    def device_held(self):
        """Keep the device busy with an endless run of `spin`, so that whatever is sent meanwhile waits."""
        with self.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, "holder") as holder:
            self.status()
            # Only once the first request runs does a second one stay alone in the queue.
            with self.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, "holder"):
                self.wait_for_queue(1)
            self.wait_for_queue(0)
            yield holder
