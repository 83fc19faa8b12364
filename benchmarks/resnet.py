"""ResNet-50 at 224 x 224: exported and served, against the same module in-process on the same device."""

import argparse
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
_WITHOUT_GRAPHS = 'parameters { key: "cuda_graphs" value: { string_value: "false" } }'
_WARMING_CALLS = 4  # enough for a CUDA graph to be captured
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
    """The images and the runs so far."""
    with urllib.request.urlopen(f"{url}/v2/models/{model}/stats") as reply:
        (counts,) = json.load(reply)["model_stats"]
    return np.array([counts["inference_count"], counts["execution_count"]])


def run(rounds, seconds, device="torch-cpu"):
    # The other sections should not share their process with torch.
    import torch

    from examples.export_resnet import ResNet, export

    on_gpu = device.startswith("nvidia")
    torch_device = f"cuda:{device.partition(':')[2] or 0}" if on_gpu else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # as in the server
    module = ResNet(50).eval()  # the time does not depend on the weights, and this needs no network

    @torch.inference_mode()
    def in_process(images):
        return module(torch.from_numpy(images).to(torch_device))["logits"].cpu().numpy()

    with tempfile.TemporaryDirectory() as folder:
        export(module, Path(folder, "resnet.pt2"))
        module.to(torch_device)
        models = {"resnet": "on" if on_gpu else "none"}
        if on_gpu:
            models["eager"] = "off"
            Path(folder, "eager").mkdir()
            Path(folder, "eager/model.pt2").symlink_to("../resnet.pt2")
            Path(folder, "eager/config.pbtxt").write_text(_WITHOUT_GRAPHS)
        title = f"ResNet-50 in FP32 on {device}, from and to the host, in images a second"
        # In-process has all clients' images in one batch. The server bounds a merged run by its time and its bytes.
        columns = "CUDA graphs", "Images a served run", "Served", "In-process", "Ratio"
        print_header(title, "Clients", "Images a request", *columns)
        with servers.tensorpier("--device", device, "--models", folder) as server:
            url = f"http://{server.addresses['http']}"
            for clients, rows in _LOADS:
                contenders = [partial(_rate, [partial(in_process, _images(clients * rows))], clients * rows)]
                contenders += [partial(_served, url, model, clients, rows) for model in models]
                before = {model: _counts(url, model) for model in models}
                direct, *served = in_turns([partial(contender, seconds) for contender in contenders], rounds)
                for (model, graphs), rates in zip(models.items(), served, strict=True):
                    images, runs = _counts(url, model) - before[model]
                    medians = [f"{statistics.median(figures):.1f}" for figures in (rates, direct)]
                    print_row(str(clients), str(rows), graphs, f"{images / runs:.1f}", *medians, ratio(rates, direct))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.resnet")
    parser.add_argument("--device", default="torch-cpu", help="cpu, torch-cpu or nvidia:N")
    parser.add_argument("--rounds", type=int, default=7, help="how often each contender takes a turn")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    run(**vars(parser.parse_args()))
