"""An identity model on tensorpier and on Triton 2.51's Python backend, called by the same stock clients."""

import csv
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from onnx import helper

from benchmarks import servers
from benchmarks.measuring import in_turns, median_milliseconds, print_header, print_row, ratio

_SIZES = {"64 B": 16, "600 KB": 150_000, "16 MiB": 4 * 2**20}
_CLIENTS = 16
_CONFIG = """
max_batch_size: 64
dynamic_batching { }
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
"""
# Triton's stub ignores PYTHONPATH.
_PYTHON_MODEL = f"""
import sys
sys.path.insert(0, {str(servers.TRITON_PACKAGES)!r})
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        tensors = (utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [utils.InferenceResponse([utils.Tensor("y", x)]) for x in tensors]
"""


def write_models(folder):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "length"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    for server, backend, file, content in (
        ("tensorpier", "onnxruntime", "model.onnx", model.SerializeToString()),
        ("triton", "python", "model.py", _PYTHON_MODEL.encode()),
    ):
        (folder / server / "identity/1").mkdir(parents=True)
        (folder / server / "identity/1" / file).write_bytes(content)
        (folder / server / "identity/config.pbtxt").write_text(f'backend: "{backend}"{_CONFIG}')


def _latency(door, elements, seconds, server):
    library = tritonclient.grpc if door == "grpc" else tritonclient.http
    sent = np.random.default_rng(0).random((1, elements), np.float32)
    tensor = library.InferInput("x", sent.shape, "FP32")
    tensor.set_data_from_numpy(sent)
    with library.InferenceServerClient(server.addresses[door]) as client:
        np.testing.assert_array_equal(client.infer("identity", [tensor]).as_numpy("y"), sent)
        return median_milliseconds(lambda: client.infer("identity", [tensor]).as_numpy("y"), seconds)


def _link_libraries(folder):
    """perf_analyzer asks for two libraries that the Triton wheel holds under other names."""
    for name, pattern in (("libcudart.so.12", "libcudart-*"), ("libb64.so.0d", "libb64-*")):
        (folder / name).symlink_to(next(servers.TRITON_LIBRARIES.glob(pattern)))


def _rate(folder, door, seconds, server):
    report = folder / "report.csv"
    command = [
        servers.PERF_ANALYZER,
        *("-m", "identity", "-i", door, "-u", server.addresses[door], "--shape", f"x:{_SIZES['64 B']}"),
        *("--concurrency-range", str(_CLIENTS), "-f", report),
        # It reports the mean of three windows, however much they differ.
        *("--measurement-interval", str(round(1000 * seconds / 3)), "--stability-percentage", "999"),
    ]
    env = {**os.environ, "LD_LIBRARY_PATH": f"{folder}:{servers.TRITON_LIBRARIES}"}
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL, timeout=120)
    return float(next(csv.DictReader(report.read_text().splitlines()))["Inferences/Second"])


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder)
        _link_libraries(folder)
        with servers.tensorpier("--models", folder / "tensorpier") as ours, servers.triton(folder / "triton") as theirs:

            def compare(measure):
                return in_turns([partial(measure, ours), partial(measure, theirs)], rounds)

            print_header(
                "Identity model; a ratio above 1 favours tensorpier", "Case", "Door", "tensorpier", "Triton", "Ratio"
            )
            for door in ("http", "grpc"):
                rates = compare(partial(_rate, folder, door, seconds))
                medians = [f"{statistics.median(figures):.0f}/s" for figures in rates]
                print_row(f"64 B, {_CLIENTS} clients", door, *medians, ratio(*rates))
            for size, elements in _SIZES.items():
                for door in ("http", "grpc"):
                    times = compare(partial(_latency, door, elements, seconds))
                    medians = [f"{statistics.median(figures):.2f} ms" for figures in times]
                    print_row(f"{size}, one client", door, *medians, ratio(*reversed(times)))
