"""Unmodified perf_analyzer in each of its modes. One that does not complete stops the run."""

import csv
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import identity_models, servers
from benchmarks.measuring import in_turns, print_header, print_row

CLIENTS = 16
_SHARED = ("--shared-memory", "system", "--output-shared-memory-size", str(2**20))
_MODES = {
    "HTTP": ("http",),
    "HTTP, async": ("http", "--async"),
    "HTTP, shared memory": ("http", *_SHARED),
    "gRPC": ("grpc",),
    "gRPC, async": ("grpc", "--async"),
    "gRPC, shared memory": ("grpc", *_SHARED),
    "gRPC, streaming": ("grpc", "--streaming"),
    "gRPC, streaming, shared memory": ("grpc", "--streaming", *_SHARED),
}
# The model and its input's shape, which leaves out the batch dimension if the config has one.
_CASES = {
    "64 B, max_batch_size": ("batched", "16"),
    "64 B, no config": ("plain", "1,16"),
    "600 KB, max_batch_size": ("batched", "150000"),
}


def rate(server, model, shape, seconds, door, *options):
    """Inferences a second, with `CLIENTS` requests in flight."""
    return float(measure(server, model, CLIENTS, seconds, door, "--shape", f"x:{shape}", *options)["Inferences/Second"])


def measure(server, model, clients, seconds, door, *options, own_connections=False):
    """The row of perf_analyzer's report, by its column names. Six gRPC clients share a connection by default."""
    with tempfile.TemporaryDirectory() as folder:
        # It asks for two libraries that the Triton wheel holds under other names.
        for name, pattern in (("libcudart.so.12", "libcudart-*"), ("libb64.so.0d", "libb64-*")):
            Path(folder, name).symlink_to(next(servers.TRITON_LIBRARIES.glob(pattern)))
        report = Path(folder, "report.csv")
        command = [
            servers.PERF_ANALYZER,
            *("-m", model, "-i", door, "-u", server.addresses[door], *options),
            *("--concurrency-range", str(clients), "--max-threads", str(max(clients, 16)), "-f", report),
            # It reports the mean of three windows, however much they differ.
            *("--measurement-interval", str(round(1000 * seconds / 3)), "--stability-percentage", "999"),
        ]
        env = {**os.environ, "LD_LIBRARY_PATH": f"{folder}:{servers.TRITON_LIBRARIES}"}
        if own_connections:
            env["TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT"] = "1"
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        rows = list(csv.DictReader(report.read_text().splitlines())) if report.exists() else []
        if done.returncode or not rows or not float(rows[0]["Inferences/Second"]):
            raise RuntimeError(f"{' '.join(map(str, command))} did not complete:\n{done.stdout}{done.stderr}")
        return rows[0]


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("batched", "plain"):
            Path(folder, name, "1").mkdir(parents=True)
            Path(folder, name, "1/model.onnx").write_bytes(identity_models.as_onnx())
        Path(folder, "batched/config.pbtxt").write_text("max_batch_size: 64 dynamic_batching { }")
        with servers.tensorpier("--models", folder, "--system-shared-memory") as server:
            print_header(f"perf_analyzer on an identity model, {CLIENTS} requests in flight", "Mode", *_CASES)
            for mode, arguments in _MODES.items():
                runs = [partial(rate, server, *case, seconds, *arguments) for case in _CASES.values()]
                print_row(mode, *(f"{statistics.median(rates):.0f}/s" for rates in in_turns(runs, rounds)))
