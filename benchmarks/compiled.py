"""Pretrained MiniLM and ResNet-50 with `compile` and `precision`, beside Triton running the same `.pt2` file."""

import statistics
import time
from functools import partial

from benchmarks import exports, repositories
from benchmarks.exports import Export
from benchmarks.load import Load
from benchmarks.measuring import in_turns, print_header, print_row, ratio

_DEVICE = "torch-cpu"
_MODELS = {
    "minilm": Export("minilm", weights="pretrained", tokens=32),
    "resnet": Export("resnet", weights="pretrained"),
}
_LABELS = {"minilm": "MiniLM, 32 tokens", "resnet": "ResNet-50"}
_CONFIG = repositories.BATCHING + repositories.parameters(compile="true", precision="bf16")
_TURN_BY_CLIENTS = {1: 2, 16: 4}  # in units of --seconds; a turn must hold several batches
_TOLERANCE = 0.05  # BF16 reaches about 0.015 on ResNet-50
_COMPILE_SECONDS = 1200
_SPINNING_SECONDS = 0.1


def _rate(load, server, model, clients, seconds):
    result = load.run(server.addresses["http"], model, _MODELS[model].samples(), clients, seconds, _TOLERANCE)
    time.sleep(_SPINNING_SECONDS)  # torch's threads spin on for a while, and would slow the next contender
    return result.per_second


def _wait_until_compiled(server):
    give_up = time.monotonic() + _COMPILE_SECONDS
    while (log := server.log.read_text()).count("runs compiled") < len(_MODELS):
        if "is not compiled" in log or time.monotonic() > give_up:
            raise RuntimeError(f"a model was not compiled:\n{log}")
        time.sleep(1)


def run(rounds, seconds):
    exports.prepare(_MODELS.values())
    with repositories.tensorpier({name: (export, _CONFIG) for name, export in _MODELS.items()}, _DEVICE) as ours:
        _wait_until_compiled(ours)
        with repositories.triton(_MODELS, _DEVICE) as triton, Load() as load:
            title = "Responses a second over HTTP, each checked against the module in FP32"
            print_header(title, "Model", "Clients", "tensorpier", "Triton, batching", "Ratio")
            for model, label in _LABELS.items():
                for clients, turn in _TURN_BY_CLIENTS.items():
                    contenders = [partial(_rate, load, server, model, clients) for server in (ours, triton)]
                    in_turns([partial(each, seconds * turn / 2) for each in contenders], rounds=1)
                    rates = in_turns([partial(each, seconds * turn) for each in contenders], rounds)
                    medians = [f"{statistics.median(each):.1f}" for each in rates]
                    print_row(label, str(clients), *medians, ratio(*rates))
