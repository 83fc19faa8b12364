"""Compares the replies of the two servers, and then their speed on a model that takes 1 ms."""

import json
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import perf_analyzer, servers
from benchmarks.measuring import in_turns, print_header, print_row
from benchmarks.python_models import replies

_MODELS = {"millisecond": "1 ms a request", "batched": "1 ms a batch, with dynamic_batching"}


def _rate(server, model, clients, seconds, door):
    return float(perf_analyzer.measure(server, model, clients, seconds, door)["Inferences/Second"])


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
