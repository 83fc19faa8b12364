"""The slower ops through a server, on resident tensors."""

import statistics
from functools import partial

from benchmarks.bmcpu.timing import recorded_milliseconds, summary, turn_of, vendor_milliseconds
from benchmarks.bmcpu.workloads import WORKLOADS
from benchmarks.measuring import in_turns, print_header, print_row
from tests.support.server import Server

_SLOW_MILLISECONDS = 8


def run(rounds, seconds):
    vendor = vendor_milliseconds()
    kept, fetched = {}, {}
    print_header(
        "Ops through the server, on resident inputs: milliseconds, and how many times as long the vendor's take",
        *("op", "results kept", "vendor", "results fetched", "vendor"),
    )
    with Server() as server, server.client("http") as pier:
        for op in sorted(op for op in vendor if recorded_milliseconds(op) >= _SLOW_MILLISECONDS):
            params, arrays = WORKLOADS[op]()
            inputs = [pier.put(array) for array in arrays]
            calls = [partial(_keep_and_free, pier, op, inputs, params), partial(pier.run_op, op, inputs, params)]
            keeping, fetching = map(
                statistics.median, in_turns([turn_of(call, seconds / 10) for call in calls], rounds)
            )
            kept[op], fetched[op] = vendor[op] / keeping, vendor[op] / fetching
            print_row(op, f"{keeping:.2f}", f"{kept[op]:.1f}", f"{fetching:.2f}", f"{fetched[op]:.1f}")
            for tensor in inputs:
                tensor.free()
    print(f"\n- Results kept, then freed: {summary(kept)}\n- Results fetched: {summary(fetched)}")


def _keep_and_free(pier, op, inputs, params):
    for result in pier.run_op(op, inputs, params, keep=True):
        result.free()
