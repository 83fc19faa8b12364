"""Compares the replies of the two servers, and then their speed on a model that takes 1 ms."""

import json
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import perf_analyzer, servers, shared_server
from benchmarks.callers import Callers, Question, Traffic
from benchmarks.measuring import in_turns, print_header, print_row
from benchmarks.python_models import replies

_MODELS = {"millisecond": "1 ms a request", "batched": "1 ms a batch, with dynamic_batching"}
_PACE, _FLOOD = 50, 64


def _rate(server, model, clients, seconds, door):
    return float(perf_analyzer.measure(server, model, clients, seconds, door)["Inferences/Second"])


def _light_milliseconds(callers, traffic, seconds):
    with callers.sending(traffic) as calls:
        time.sleep(seconds)
    return [1e3 * call.span.seconds for call in calls]


def _print_flood(folder, seconds):
    title = (
        f"A light tenant calls {_PACE} times a second, while another floods the model on {_FLOOD} connections. In ms"
    )
    print_header(title, "Model", "p50 alone", "p50 flooded", "p99 flooded", "p99 / p50 alone", "Samples")
    questions = [Question({"x": np.zeros((1, 16), np.float32)})]
    with (
        shared_server.start({"light": 1, "flood": 1}, "--models", folder) as ours,
        Callers() as light,
        Callers() as flood,
    ):
        for model, name in _MODELS.items():
            paced = Traffic(ours, shared_server.key_of("light"), model, questions, pace=_PACE)
            alone = np.median(_light_milliseconds(light, paced, seconds))
            with flood.sending(Traffic(ours, shared_server.key_of("flood"), model, questions, _FLOOD)):
                time.sleep(1)
                flooded = _light_milliseconds(light, paced, 2 * seconds)
            median, tail = np.percentile(flooded, [50, 99])
            print_row(name, *(f"{each:.1f}" for each in (alone, median, tail, tail / alone)), str(len(flooded)))


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(replies.REPOSITORY, Path(scratch, "models"), ignore=shutil.ignore_patterns("__*"))
        with (shutil.copytree(folder / "millisecond", folder / "batched") / "config.pbtxt").open("a") as config:
            config.write("dynamic_batching { }")
        with servers.triton(folder) as triton, servers.tensorpier("--models", folder) as ours:
            expected, found = replies.collect(triton.addresses), replies.collect(ours.addresses)
            lines = [f"{json.dumps(kind)}: {json.dumps(each, sort_keys=True)}" for kind, each in expected.items()]
            replies.TRITONS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            if differing := [kind for kind in expected if found[kind] != expected[kind]]:
                raise RuntimeError(f"these replies are not Triton's: {', '.join(differing)}")
            count = sum(map(len, expected.values()))
            print(f"\nAll {count} replies of the plain, calling, decoupled and sequence models are the same on both.")
            print_header(
                "Answers a second, for perf_analyzer",
                "Model",
                "Clients",
                "Protocol",
                "tensorpier",
                "Triton",
                "Ratio",
            )
            for model, title in _MODELS.items():
                for clients in (1, 64):
                    for door in ("http", "grpc"):
                        runs = [partial(_rate, each, model, clients, seconds, door) for each in (ours, triton)]
                        mine, theirs = map(statistics.median, in_turns(runs, rounds))
                        print_row(title, str(clients), door, f"{mine:.0f}", f"{theirs:.0f}", f"{mine / theirs:.2f}x")
        _print_flood(folder, rounds * seconds)
