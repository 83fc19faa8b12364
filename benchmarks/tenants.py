"""The cost of a small request with many tenants active, against two, on as many connections."""

import contextlib
import itertools
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import raw_http, shared_server
from benchmarks.measuring import in_turns, print_header, print_row, ratio
from tests.support import onnx_models

_FEW, _MANY = 2, 200
_CONNECTIONS = _MANY
_INPUTS = {"x": np.ones((1, 16), np.float32)}
_TURN_FACTOR = 2  # the kernel counts CPU time in coarse ticks
_SETTLING_SECONDS = 0.3


def _cpu_seconds(processes):
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


async def _measure(server, names, seconds):
    """Requests a second, and CPU microseconds for each."""
    address, parent = server.addresses["http"], psutil.Process(server.pid)
    requests = [raw_http.infer_request(address, shared_server.key_of(name), "identity", _INPUTS) for name in names]
    async with raw_http.connect(address, itertools.islice(itertools.cycle(requests), _CONNECTIONS)) as repeat:
        await repeat(_SETTLING_SECONDS)
        processes = [parent, *parent.children()]
        cpu_before, began = _cpu_seconds(processes), time.perf_counter()
        answers = await repeat(seconds)
        return answers / (time.perf_counter() - began), 1e6 * (_cpu_seconds(processes) - cpu_before) / answers


def _turn(server, names, seconds):
    return uvloop.run(_measure(server, names, seconds))


def run(rounds, seconds):
    with contextlib.ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        onnx_models.save(onnx_models.identity(shape=["batch", "length"]), models / "identity.onnx")
        contenders = []
        # A server each, so that finding a key among many is part of the cost.
        for count in (_FEW, _MANY):
            names = [f"tenant{index}" for index in range(count)]
            server = stack.enter_context(shared_server.start(dict.fromkeys(names, 1), "--models", models))
            contenders.append(partial(_turn, server, names, _TURN_FACTOR * seconds))
        few, many = (zip(*turns, strict=True) for turns in in_turns(contenders, rounds))

    title = f"Identity model, {_INPUTS['x'].nbytes} B, {_CONNECTIONS} HTTP connections"
    print_header(title, "Figure", f"{_FEW} tenants", f"{_MANY} tenants", "Ratio")
    figures = ("Requests a second", "CPU microseconds a request, server and worker")
    for figure, with_few, with_many in zip(figures, few, many, strict=True):
        medians = [f"{statistics.median(turns):.0f}" for turns in (with_few, with_many)]
        print_row(figure, *medians, ratio(with_many, with_few))
