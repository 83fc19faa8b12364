"""Each op in-process, beside the vendor's recorded time and beside torch and onnxruntime in the same run."""

import statistics
from collections import defaultdict
from functools import partial

from benchmarks.bmcpu.timing import summary, turn_of, vendor_milliseconds
from benchmarks.bmcpu.workloads import WORKLOADS
from benchmarks.measuring import in_turns, print_header, print_row
from tensorpier_server import bmcpu

_PEER_NAMES = ("torch", "onnxruntime")


def run(rounds, seconds):
    from benchmarks.bmcpu.peers import PEERS

    vendor = vendor_milliseconds()
    ratios = defaultdict(dict)
    columns = ("vendor", "vendor, ours on one thread", *_PEER_NAMES)
    print_header("Ops in-process: our milliseconds, and how many times as long others take", "op", "ms", *columns)
    with bmcpu.init() as executor, bmcpu.init(threads=1) as one_thread:
        for op, workload in sorted(WORKLOADS.items()):
            params, inputs = workload()
            peers = PEERS[op](params, inputs) if op in PEERS else {}
            calls = [partial(each.process, op, inputs, params) for each in (executor, one_thread)] + [*peers.values()]
            turns = in_turns([turn_of(call, seconds / 20) for call in calls], rounds)
            ours, alone, *others = map(statistics.median, turns)
            if op in vendor:
                ratios[columns[0]][op], ratios[columns[1]][op] = vendor[op] / ours, vendor[op] / alone
            for peer, theirs in zip(peers, others, strict=True):
                ratios[peer][op] = theirs / ours
            print_row(op, f"{ours:.2f}", *(f"{ratios[each][op]:.1f}" if op in ratios[each] else "" for each in columns))
    print()
    for column in columns:
        print(f"- Against {column}: {summary(ratios[column])}")
