"""tensorpier, Triton and MLServer in turns, called by the same stock clients with the same key."""

import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import numpy as np
import onnxruntime

from benchmarks import (
    identity_models,
    minilm,
    minilm_peers,
    page,
    perf_analyzer,
    ratio_chart,
    servers,
    shared_server,
    stock_client,
)
from benchmarks.measuring import in_turns, latencies, print_header, print_row, ratio

_KEY = shared_server.key_of("caller")
_MANY = perf_analyzer.CLIENTS
_SMALL, _MEDIUM, _LARGE = 16, 150_000, 4 * 2**20
_OURS, _TRITON, _BATCHING, _MLSERVER = _NAMES = "tensorpier", "Triton", "Triton, batching", "MLServer"
_COLUMNS = "Case", "Protocol", _OURS, _TRITON, "Ratio", _BATCHING, "Ratio", _MLSERVER


class _Question(NamedTuple):
    model: str
    inputs: dict
    output: str
    expected: np.ndarray


class _Case(NamedTuple):
    name: str
    door: str
    measure: object  # gives a server's calls a second
    as_latency: bool = False
    without: str = ""  # a peer that cannot take part


def _identity(elements):
    x = np.random.default_rng(0).random((1, elements), np.float32)
    return _Question("identity", {"x": x}, "y", x)


def _stock_rate(question, clients, door, seconds, name, server):
    """For one client, the inverse of its median latency."""
    binary = name != _MLSERVER or door == "grpc"
    tensors, ready = stock_client.tensors(door, question.inputs, binary), Barrier(clients, timeout=60)

    def one_client(_):
        # Each thread makes its own client, which is tied to it.
        with stock_client.connect(server, door, _KEY, binary=binary) as infer:

            def call():
                return infer(question.model, tensors).as_numpy(question.output)

            def warm_up():
                np.testing.assert_allclose(call(), question.expected, atol=1e-3)
                ready.wait()

            return latencies(call, seconds, warm_up)

    with ThreadPoolExecutor(clients) as threads:
        taken = list(threads.map(one_client, range(clients)))
    return 1 / statistics.median(taken[0]) if clients == 1 else sum(len(each) / sum(each) for each in taken)


def _analyzer_rate(options, door, seconds, name, server):
    return perf_analyzer.rate(server, "identity", _SMALL, seconds, door, "-H", f"authorization:Bearer {_KEY}", *options)


def _one_client(name, question, door, seconds, without=""):
    measure = partial(_stock_rate, question, 1, door, seconds)
    return _Case(f"{name}, one tritonclient", door, measure, as_latency=True, without=without)


def _many_clients(name, question, door, seconds):
    return _Case(f"{name}, {_MANY} of tritonclient", door, partial(_stock_rate, question, _MANY, door, seconds))


def _analyzer(door, seconds, *options):
    name, shown = f"64 B, {_MANY} of perf_analyzer", "stream" if options else door
    return _Case(name, shown, partial(_analyzer_rate, options, door, seconds), without=_MLSERVER)


def _identity_cases(seconds):
    for door in ("http", "grpc"):
        yield _one_client("64 B", _identity(_SMALL), door, seconds)
        yield _analyzer(door, seconds)
        yield _many_clients("64 B", _identity(_SMALL), door, seconds)
        yield _one_client("600 KB", _identity(_MEDIUM), door, seconds)
        yield _one_client("16 MiB", _identity(_LARGE), door, seconds, _MLSERVER if door == "http" else "")
    yield _analyzer("grpc", seconds, "--streaming")


def _minilm_cases(seconds):
    inputs = minilm.inputs(1)
    [states] = onnxruntime.InferenceSession(minilm.download()).run(None, inputs)
    question = _Question(shared_server.MINILM, inputs, "last_hidden_state", states)
    for door in ("http", "grpc"):
        yield _one_client("MiniLM", question, door, seconds)
        yield _many_clients("MiniLM", question, door, 2 * seconds)


def _take_turns(case, contenders, rounds):
    taking_part = {name: server for name, server in contenders.items() if name != case.without}
    turns = in_turns([partial(case.measure, *each) for each in taking_part.items()], rounds)
    return dict(zip(taking_part, turns, strict=True))


def _shown(case, rates):
    if rates is None:
        return ""
    return f"{1e3 / statistics.median(rates):.2f} ms" if case.as_latency else f"{statistics.median(rates):.0f}/s"


def _compare(case, contenders, rounds):
    """Returns the case's bar for the chart."""
    ours, triton, batching, mlserver = map(_take_turns(case, contenders, rounds).get, _NAMES)
    shown = partial(_shown, case)
    beside_batching = shown(batching), ratio(ours, batching)
    print_row(
        case.name,
        case.door,
        shown(ours),
        shown(triton),
        ratio(ours, triton),
        *beside_batching,
        shown(mlserver),
    )
    return f"{case.name}, {case.door}", statistics.median(np.divide(ours, batching))


@contextlib.contextmanager
def _running(*starts):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start) for start in starts]


def run(rounds, seconds):
    print_header("A ratio above 1 favours tensorpier.", *_COLUMNS)
    bars = []
    with tempfile.TemporaryDirectory() as name:
        identity_models.write(folder := Path(name))
        identities = (
            shared_server.start({"caller": 1}, "--models", folder / "tensorpier"),
            servers.triton(folder / "triton"),
            servers.triton(folder / "batching"),
            servers.mlserver(folder / "mlserver", "identity"),
        )
        minilms = (
            shared_server.start({"caller": 1}, minilm.FLAG),
            minilm_peers.triton(),
            minilm_peers.triton(batching=True),
            minilm_peers.mlserver(),
        )
        for starts, cases in ((identities, _identity_cases), (minilms, _minilm_cases)):
            with _running(*starts) as started:
                bars += [_compare(case, dict(zip(_NAMES, started, strict=True)), rounds) for case in cases(seconds)]
    page.RESULTS.with_name("peers.svg").write_text(ratio_chart.draw(bars))


def run_floor(rounds, seconds):
    names = _TRITON, "Empty", "Bare relay", _OURS
    print_header("Each one's speed over Triton's.", "Case", "Protocol", *names, "Ours over the relay's")
    small, medium = (_Question("identity", {"x": x}, "y", x) for x in map(_zeros, (_SMALL, _MEDIUM)))
    small_cases = [
        case
        for door in ("http", "grpc")
        for case in (
            _one_client("64 B", small, door, seconds),
            _analyzer(door, seconds),
            _many_clients("64 B", small, door, seconds),
        )
    ]
    with tempfile.TemporaryDirectory() as name:
        identity_models.write(folder := Path(name))
        for width, cases in ((_SMALL, small_cases), (_MEDIUM, [_one_client("600 KB", medium, "grpc", seconds)])):
            floors = (servers.floor(f"--width={width}", *flags) for flags in ([], ["--relay"]))
            ours = shared_server.start({"caller": 1}, "--models", folder / "tensorpier")
            with _running(servers.triton(folder / "triton"), *floors, ours) as started:
                for case in cases:
                    triton, *others = _take_turns(case, dict(zip(names, started, strict=True)), rounds).values()
                    ratios = *(ratio(each, triton) for each in others), ratio(others[-1], others[-2])
                    print_row(case.name, case.door, _shown(case, triton), *ratios)


def _zeros(width):
    return np.zeros((1, width), np.float32)
