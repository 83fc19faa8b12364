"""An identity model on tensorpier and on Triton 2.51's Python backend, called by the same stock clients."""

import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import perf_analyzer, servers, stock_client
from benchmarks.measuring import in_turns, latencies, median_milliseconds, print_header, print_row, ratio

_SIZES = {"64 B": 16, "600 KB": 150_000, "16 MiB": 4 * 2**20}
_CLIENTS = perf_analyzer.CLIENTS
_DOORS = ("http", "grpc")
_CONFIG = """
max_batch_size: 64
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
    for server, config, file, content in (
        ("tensorpier", "", "model.onnx", perf_analyzer.identity_model()),
        ("triton", 'backend: "python"', "model.py", _PYTHON_MODEL.encode()),
        ("batching", 'backend: "python" dynamic_batching { }', "model.py", _PYTHON_MODEL.encode()),
    ):
        (folder / server / "identity/1").mkdir(parents=True)
        (folder / server / "identity/1" / file).write_bytes(content)
        (folder / server / "identity/config.pbtxt").write_text(config + _CONFIG)


@contextlib.contextmanager
def _stock_call(door, elements, server):
    sent = np.random.default_rng(0).random((1, elements), np.float32)
    tensors = stock_client.tensors(door, {"x": sent})
    with stock_client.connect(server, door) as infer:
        np.testing.assert_array_equal(infer("identity", tensors).as_numpy("y"), sent)
        yield lambda: infer("identity", tensors).as_numpy("y")


def latency(door, elements, seconds, server):
    with _stock_call(door, elements, server) as call:
        return median_milliseconds(call, seconds)


def _python_rate(door, seconds, server):
    def one_client(_):
        # Each thread makes its own client, which is tied to it.
        with _stock_call(door, _SIZES["64 B"], server) as call:
            taken = latencies(call, seconds)
        return len(taken) / sum(taken)

    with ThreadPoolExecutor(_CLIENTS) as threads:
        return sum(threads.map(one_client, range(_CLIENTS)))


def analyzer_rate(door, seconds, server, options=()):
    return perf_analyzer.rate(server, "identity", _SIZES["64 B"], seconds, door, *options)


def _compare(case, door, measure, contenders, rounds, is_rate):
    ours, *theirs = figures = in_turns([partial(measure, server) for server in contenders], rounds)
    medians = [f"{median:.0f}/s" if is_rate else f"{median:.2f} ms" for median in map(statistics.median, figures)]
    ratios = [ratio(ours, other) if is_rate else ratio(other, ours) for other in theirs]
    print_row(case, door, medians[0], medians[1], ratios[0], medians[2], ratios[1])


def run(rounds, seconds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_models(folder)
        ours = stack.enter_context(servers.tensorpier("--models", folder / "tensorpier"))
        tritons = [stack.enter_context(servers.triton(folder / name)) for name in ("triton", "batching")]
        empty = stack.enter_context(servers.empty_grpc_server())

        columns = ["Case", "Door", "tensorpier", "Triton", "Ratio", "Triton, batching", "Ratio"]
        print_header("Identity model; a ratio above 1 favours tensorpier", *columns)
        compare = partial(_compare, contenders=[ours, *tritons], rounds=rounds)
        for client, rate in (("perf_analyzer", analyzer_rate), ("tritonclient", _python_rate)):
            for door in _DOORS:
                compare(f"64 B, {_CLIENTS} of {client}", door, partial(rate, door, seconds), is_rate=True)
        streaming = partial(analyzer_rate, "grpc", seconds, options=["--streaming"])
        compare(f"64 B, {_CLIENTS} of perf_analyzer", "stream", streaming, is_rate=True)
        for size, elements in _SIZES.items():
            for door in _DOORS:
                compare(f"{size}, one tritonclient", door, partial(latency, door, elements, seconds), is_rate=False)

        print_header("grpc.aio with a handler that does nothing", *columns[:2], "grpc.aio", *columns[3:])
        measure = partial(analyzer_rate, "grpc", seconds)
        compare(f"64 B, {_CLIENTS} of perf_analyzer", "grpc", measure, contenders=[empty, *tritons], is_rate=True)
