"""The front ends' rate on 64 B calls, beside Triton with dynamic batching. It needs the host's cores, and no device."""

import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import identity_models, perf_analyzer, servers
from benchmarks.load import Load, Sample
from benchmarks.measuring import in_turns, print_header, print_row, ratio

_CLIENTS, _ELEMENTS, _ROUNDS = 64, 16, 3
# Our rate over Triton's, on 16 cores.
_TARGETS = {"http": 2.0, "grpc": 1.0}


def run(report, device, seconds):
    if not servers.PERF_ANALYZER.exists() or not (servers.TRITON_PACKAGES / "pytriton").exists():
        report.skip("small calls", f"Triton and perf_analyzer in {servers.TRITON_VENV}")
        return
    with tempfile.TemporaryDirectory() as name:
        identity_models.write(folder := Path(name))
        with (
            servers.tensorpier("--models", folder / "tensorpier", "--device", "cpu") as ours,
            servers.triton(folder / "batching") as triton,
        ):
            _warm_up([ours, triton], seconds / 3)
            cores = len(os.sched_getaffinity(0))
            title = f"An identity model on 64 B, for {_CLIENTS} connections of perf_analyzer, on {cores} cores"
            print_header(title, "Protocol", "tensorpier", "Triton, batching", "Ratio", "Target for 16 cores")
            for protocol, target in _TARGETS.items():
                with report.attempt(f"small calls over {protocol}"):
                    rates = in_turns([partial(_rate, each, protocol, seconds) for each in (ours, triton)], _ROUNDS)
                    verdict = report.verdict(f"{target:g}", statistics.median(np.divide(*rates)) >= target)
                    print_row(protocol, *(f"{statistics.median(own):.0f}/s" for own in rates), ratio(*rates), verdict)


def _warm_up(contenders, seconds):
    """It also checks the responses, which perf_analyzer does not."""
    samples = [Sample({"x": x}, x) for x in np.random.default_rng(0).random((_CLIENTS, 1, _ELEMENTS), np.float32)]
    with Load() as load:
        for server in contenders:
            load.run(server.addresses["http"], "identity", samples, _CLIENTS, seconds, 0)


def _rate(server, protocol, seconds):
    shape = "--shape", f"x:{_ELEMENTS}"
    row = perf_analyzer.measure(server, "identity", _CLIENTS, seconds, protocol, *shape, own_connections=True)
    return float(row["Inferences/Second"])
