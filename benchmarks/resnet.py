"""ResNet-50 at 224 x 224: exported and served, against the same module in-process on the CPU."""

import contextlib
import json
import statistics
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np

import tensorpier
from benchmarks import servers
from benchmarks.measuring import calls_per_second, in_turns, print_header, print_row, ratio

_LOADS = [(1, 1), (1, 16), (16, 1)]  # clients, and the images in each request
_WARMING_CALLS = 4
_SPINNING_SECONDS = 0.1


def _images(rows):
    return np.random.default_rng(0).standard_normal((rows, 3, 224, 224), np.float32)


def _rate(calls, rows, seconds):
    """In images a second. The first calls are not timed, since a model that has idled has given its memory back."""
    began = time.perf_counter()
    for _ in range(_WARMING_CALLS):
        if time.perf_counter() < began + seconds / 4:
            calls[0]()
    rate = rows * calls_per_second(calls, seconds)
    time.sleep(_SPINNING_SECONDS)  # torch's threads spin on for a while, and would slow the next contender
    return rate


def _served(url, model, clients, rows, seconds):
    with contextlib.ExitStack() as stack:
        piers = [stack.enter_context(tensorpier.Client(url, name=f"client {index}")) for index in range(clients)]
        return _rate([partial(pier.infer, model, {"images": _images(rows)}) for pier in piers], rows, seconds)


def _counts(url, model):
    """The images and the batches so far."""
    with urllib.request.urlopen(f"{url}/v2/models/{model}/stats") as reply:
        (counts,) = json.load(reply)["model_stats"]
    return np.array([counts["inference_count"], counts["execution_count"]])


def run(rounds, seconds):
    # The other sections should not share their process with torch.
    import torch

    from examples.export_resnet import ResNet, export

    module = ResNet(50).eval()  # the time does not depend on the weights, and this needs no network

    @torch.inference_mode()
    def in_process(images):
        return module(torch.from_numpy(images))["logits"].numpy()

    with tempfile.TemporaryDirectory() as folder:
        export(module, Path(folder, "resnet.pt2"))
        columns = "Clients", "Images a request", "Images a served batch", "Served", "In-process", "Ratio"
        print_header("FP32 on `torch-cpu`, in images a second.", *columns)
        with servers.tensorpier("--device", "torch-cpu", "--models", folder) as server:
            url = f"http://{server.addresses['http']}"
            for clients, rows in _LOADS:
                # In-process has all clients' images in one batch.
                local = partial(_rate, [partial(in_process, _images(clients * rows))], clients * rows, seconds)
                before = _counts(url, "resnet")
                direct, served = in_turns([local, partial(_served, url, "resnet", clients, rows, seconds)], rounds)
                images, batches = _counts(url, "resnet") - before
                medians = [f"{statistics.median(figures):.1f}" for figures in (served, direct)]
                print_row(str(clients), str(rows), f"{images / batches:.1f}", *medians, ratio(served, direct))
