"""Starts tensorpier and its peers on free loopback ports, and stops them again."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TRITON_VENV = Path(os.environ.get("TRITON_VENV") or Path(__file__).parents[1] / ".venv-triton")
TRITON_PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": TRITON_VENV}))
TRITON_LIBRARIES = TRITON_PACKAGES / "nvidia_pytriton.libs"
PERF_ANALYZER = TRITON_VENV / "bin/perf_analyzer"
_MLSERVER = Path(__file__).parents[1] / ".venv-mlserver/bin/mlserver"
_LLAMA_SERVER = Path(__file__).parents[1] / ".venv-llama/bin/llama-server"
_TEXT_PEERS = Path(__file__).parents[1] / ".venv-text-peers"
_MOST_SECONDS_TO_READY = 600  # a large decoder is compiled as it loads


class Running(NamedTuple):
    """A server's process, once it is ready."""

    pid: int
    addresses: dict[str, str]  # by protocol: http and grpc
    seconds_to_ready: float
    log: Path


def _free_ports(*doors):
    with contextlib.ExitStack() as held:
        return {door: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for door in doors}


def _is_ready(address, path):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def _running(command, env, ports, ready_path):
    addresses = {door: f"127.0.0.1:{port}" for door, port in ports.items()}
    began = time.perf_counter()
    with tempfile.NamedTemporaryFile("a") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
        try:
            while not _is_ready(addresses["http"], ready_path):
                if process.poll() is not None or time.perf_counter() > began + _MOST_SECONDS_TO_READY:
                    raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield Running(process.pid, addresses, time.perf_counter() - began, Path(log.name))
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(command, env=None):
    ports = _free_ports("http", "grpc")
    flags = [f"--{door}-port={port}" for door, port in ports.items()]
    with (
        tempfile.TemporaryDirectory() as state,
        _running(
            [*command, *flags], {**(env or os.environ), "XDG_STATE_HOME": state}, ports, "/v2/health/ready"
        ) as server,
    ):
        yield server


def tensorpier(*arguments):
    return serving([sys.executable, "-P", "-m", "tensorpier_server", *arguments])


def floor(*arguments):
    return serving([sys.executable, "-m", "benchmarks.floor_server", *arguments])


def triton(models, *arguments):
    home = TRITON_PACKAGES / "pytriton/tritonserver"
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    if not (home / "backends/python" / stub.name).exists():
        shutil.copy(stub, home / "backends/python")
    # The inherited path may be where a GPU's driver is.
    libraries = [f"{sys.base_prefix}/lib", str(TRITON_LIBRARIES), os.environ.get("LD_LIBRARY_PATH")]
    env = {**os.environ, "PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    # Its Python models get the packages of the first python3 on the path. With numpy 2 they return empty tensors.
    env["PATH"] = f"{TRITON_VENV / 'bin'}:{os.environ['PATH']}"
    options = ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--allow-metrics=false"]
    folders = [f"--model-repository={models}", f"--backend-directory={home / 'backends'}"]
    return serving([home / "bin/tritonserver", *folders, *options, *arguments], env)


def mlserver(models, model_name):
    ports = _free_ports("http", "grpc", "metrics")
    settings = {
        "host": "127.0.0.1",  # of all three ports
        **{f"{door}_port": port for door, port in ports.items()},
        "grpc_max_message_length": 2**30,
        "debug": False,  # or it logs every request
        "metrics_dir": models / ".metrics",
        "environments_dir": models / ".envs",
    }
    env = {**os.environ, **{f"MLSERVER_{name.upper()}": str(value) for name, value in settings.items()}}
    # The server says that it is ready before it has found its models.
    return _running([_MLSERVER, "start", models], env, ports, f"/v2/models/{model_name}/ready")


def with_text_peers():
    """This environment, with the packages that only the peers of text models need."""
    return {**os.environ, "PYTHONPATH": ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(_TEXT_PEERS)]))}


def _http_only(*command, env=None):
    ports = _free_ports("http")
    return _running([*command, "--host", "127.0.0.1", "--port", str(ports["http"])], env, ports, "/health")


def transformers_serve(*arguments):
    return _http_only(Path(sys.executable).with_name("transformers"), "serve", *arguments, env=with_text_peers())


def llama_cpp(*arguments):
    return _http_only(_LLAMA_SERVER, *arguments)


def fastapi_embedder():
    return _http_only(sys.executable, "-m", "uvicorn", "benchmarks.fastapi_embedder:app", "--no-access-log")
