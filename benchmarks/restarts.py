"""Times a worker's replacement with real models, and with very many."""

import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tensorpier
from benchmarks import exports, repositories, servers
from benchmarks.exports import Export
from tests.support import onnx_models

KILLS, MANY = 5, 500
PROGRAMS = "ResNet-50, BERT-base and MiniLM as .pt2 files"
_TOLERANCE = 0.01  # of TF32, which reaches about 0.001
_PATIENCE_SECONDS = 240


def with_programs(device, weights="random"):
    """For each kill, the seconds until each of three models has answered."""
    models = {name: Export(name, weights=weights) for name in ("resnet", "bert", "minilm")}
    exports.prepare(models.values())
    samples = {name: export.samples()[0] for name, export in models.items()}
    with repositories.tensorpier({name: (export, "") for name, export in models.items()}, device) as server:
        return [_kill(server, device, samples, has_standby=True) for _ in range(KILLS)]


def with_many_models():
    """The same for the last of many small ONNX models, on a CPU worker that has no standby."""
    last = f"m{MANY - 1:03}"
    sample = {"x": np.zeros((1, 2), np.float32)}, np.full((1, 2), 0.5, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(MANY):
            onnx_models.save(onnx_models.softmax(1), Path(folder, f"m{number:03}.onnx"))
        with servers.tensorpier("--models", folder, "--device", "cpu") as server:
            return [_kill(server, "cpu", {last: sample}, has_standby=False) for _ in range(KILLS)]


def cells(kills):
    """The median until the first answer, and the median and the worst until every model has answered."""
    firsts, lasts = [min(each) for each in kills], [max(each) for each in kills]
    return [f"{seconds:.2f} s" for seconds in (statistics.median(firsts), statistics.median(lasts), max(lasts))]


def _kill(server, device, samples, has_standby):
    def answered_at(name):
        inputs, expected = samples[name]
        got, now = pier.infer(name, inputs)["y"], time.perf_counter()
        if not (error := np.linalg.norm(got - expected) / np.linalg.norm(expected)) <= _TOLERANCE:
            raise RuntimeError(f"{name} is off by {error:.2g}")
        return now

    url = f"http://{server.addresses['http']}"
    with tensorpier.Client(url, retries=0) as pier, ThreadPoolExecutor(len(samples)) as threads:
        list(threads.map(answered_at, samples))
        worker = _worker_at_rest(server, device, has_standby)
        killed = time.perf_counter()
        worker.kill()
        return [now - killed for now in threads.map(answered_at, samples)]


def _worker_at_rest(server, device, has_standby):
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < give_up_at:
        time.sleep(0.5)
        _, pid, since = re.split(rf"(?s).*worker (\d+) is up on {device}\n", server.log.read_text(), maxsplit=1)
        if not has_standby or f"is ready on {device}\n" in since:
            return psutil.Process(int(pid))
    raise TimeoutError(f"no standby became ready:\n{server.log.read_text()}")
