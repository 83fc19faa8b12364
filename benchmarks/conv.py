"""conv2d on NNPACK's layers and others, with resident weights, beside onnxruntime, torch and NNPACK itself."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from itertools import product

import numpy as np

from benchmarks.bmcpu.timing import turn_of
from benchmarks.conv_layers import LAYERS, OTHER_LAYERS, on_onnxruntime, on_torch, ours
from benchmarks.measuring import in_turns, median_milliseconds, print_header, print_row, ratio
from tensorpier_server.common.process_tuning import tune_process
from tensorpier_server.common.spares import RecyclingAllocator
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
from tensorpier_server.ops.registry import builtin_ops
from tests.support.server import Server

_BATCHES = (1, 16)
_SETTLING_SECONDS, _SHORT_TURN_SECONDS = 0.06, 0.02
_JUDGED = ("auto", "onnxruntime", "torch", "served")
_ALGORITHMS = ("wt8x8", "ft8x8", "ft16x16", "implicit_gemm")
_COLUMNS = (*_JUDGED, "NNPACK", *_ALGORITHMS)


def run(rounds, seconds):
    tune_process()  # as a worker does; it spares the peers the same page faults
    op = builtin_ops().find("conv2d")
    op.load(KernelCache(default_folder()))
    print_header(
        f"conv2d with bias and ReLU, on {usable_cores()} threads: milliseconds, and how many times as long as auto the "
        "faster of onnxruntime and torch takes. Only served goes through a server, with every tensor resident",
        *("layer", "batch", "faster peer / auto", *_COLUMNS),
    )
    speeds = defaultdict(dict)
    with Server() as server, server.client("http") as pier:
        for batch, (name, layer) in product(_BATCHES, (LAYERS | OTHER_LAYERS).items()):
            turns = _measure(op, pier, layer, batch, rounds, seconds)
            peer = min(turns["onnxruntime"], turns["torch"], key=statistics.median)
            cells = [f"{statistics.median(turns[column]):.2f}" if column in turns else "" for column in _COLUMNS]
            print_row(name, str(batch), ratio(peer, turns["auto"]), *cells)
            group = "NNPACK's" if name in LAYERS else "the other"
            for label, theirs, mine in [
                ("the faster peer / auto", peer, turns["auto"]),
                ("the faster peer / served", peer, turns["served"]),
                ("NNPACK / auto", turns.get("NNPACK"), turns["auto"]),
            ]:
                if theirs:
                    speeds[f"{label}, on {group} layers"][f"{name} at batch {batch}"] = statistics.median(
                        np.divide(theirs, mine)
                    )
    print()
    for label, by_case in speeds.items():
        lowest, mean = min(by_case, key=by_case.get), statistics.geometric_mean(by_case.values())
        print(f"- Time of {label}: geometric mean {mean:.2f}; the lowest is {lowest}, at {by_case[lowest]:.2f}")


def _measure(op, pier, layer, batch, rounds, seconds):
    import torch

    operands, threads = layer.operands(batch), usable_cores()
    # Each call gets the last one's memory, as it does from onnxruntime's arena. The served column has no such help.
    allocate = cache(RecyclingAllocator().allocate)
    is_nnpacks = layer in LAYERS.values()
    named = [each for each in _ALGORITHMS if each != "wt8x8" or layer.kernel == 3] if is_nnpacks else ["implicit_gemm"]
    calls = {each: ours(op, operands, layer.params(each), threads, allocate) for each in ("auto", *named)}
    calls |= {"onnxruntime": on_onnxruntime(layer, operands, threads), "torch": on_torch(layer, operands, threads)}
    if is_nnpacks and torch._nnpack_available():
        calls["NNPACK"] = on_torch(layer, operands, threads, nnpack=True)
    expected = calls["torch"]()[-1]
    for name, call in calls.items():
        assert np.abs(call()[-1] - expected).max() < 1e-3, f"{name} gives another result"
    with ExitStack() as held:
        resident = [pier.put(operand) for operand in operands]
        for tensor in resident:
            held.callback(tensor.free)
        calls["served"] = lambda: pier.run_op("conv2d", resident, layer.params(), keep=True)[0].free()
        columns = [column for column in _COLUMNS if column in calls]
        turns = [
            turn_of(calls[each], seconds / 10) if each in _JUDGED else _short_turn(calls[each]) for each in columns
        ]
        return dict(zip(columns, in_turns(turns, rounds), strict=True))


def _short_turn(call):
    """For the columns that are only shown. A slow call is made once, where a full turn would make it twice."""

    def measure():
        time.sleep(_SETTLING_SECONDS)
        began = time.perf_counter()
        call()
        first = time.perf_counter() - began
        return 1e3 * first if first > _SHORT_TURN_SECONDS else median_milliseconds(call, _SHORT_TURN_SECONDS)

    return measure
