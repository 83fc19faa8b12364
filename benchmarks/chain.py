"""Twenty small ops as one computation, beside the same ops called one by one."""

import statistics
from functools import partial

import numpy as np

import tensorpier
from benchmarks import servers
from benchmarks.measuring import in_turns, median_milliseconds, print_header, print_row, ratio

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)
WEIGHTS = np.eye(16, dtype=np.float32)
CHAINS = {
    "`relu`": [("relu", [], {})] * 20,
    "`topk`": [("topk", [], {"k": 16})] * 20,
    "five kinds, two with constants": [
        ("fully_connected", [WEIGHTS], {}),
        ("relu", [], {}),
        ("softmax", [], {}),
        ("topk", [], {"k": 16}),
        ("gather", [np.arange(4)[::-1]], {"axis": 0}),
    ]
    * 4,
}


def _steps(chain, pier, x):
    for op, others, params in chain:
        x = pier.run_op(op, [x, *others], params)[0]
    return {"y": x}


def run(rounds, seconds):
    print_header("Twenty ops on 256 bytes", "Ops", "Protocol", "20 calls, ms", "One computation, ms", "Times as fast")
    with servers.tensorpier() as server:
        for name, chain in CHAINS.items():
            for door in ("grpc", "http"):
                with tensorpier.Client(f"{door}://{server.addresses[door]}") as pier:
                    _compare(name, chain, door, pier, rounds, seconds)


def _compare(name, chain, door, pier, rounds, seconds):
    computation = pier.computation(lambda graph: _steps(chain, graph, graph.argument("x", X.dtype, X.shape)))
    calls = [partial(_steps, chain, pier, X), partial(computation.run, {"x": X})]
    np.testing.assert_array_equal(*(call()["y"] for call in calls))
    apart, whole = in_turns([partial(median_milliseconds, call, seconds / 2) for call in calls], rounds)
    print_row(name, door, *(f"{statistics.median(times):.2f}" for times in (apart, whole)), ratio(apart, whole))
