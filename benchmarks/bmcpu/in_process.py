"""Each op in-process, beside the vendor's recorded time and beside torch and onnxruntime in the same run."""

import statistics
from collections import defaultdict
from functools import partial

from benchmarks.bmcpu.timing import summary, turn_of, vendor_milliseconds
from benchmarks.bmcpu.workloads import WORKLOADS
from benchmarks.measuring import in_turns, print_header, print_row
from tensorpier_server import bmcpu

_PEER_NAMES = ("torch", "onnxruntime")
_BOTH_ALONE = "torch, both on one thread"


def _on_one_thread(turn):
    import torch

    def measure():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        milliseconds = turn()
        torch.set_num_threads(threads)
        return milliseconds

    return measure


def run(rounds, seconds):
    from benchmarks.bmcpu.peers import PEERS

    vendor = vendor_milliseconds()
    ratios = defaultdict(dict)
    columns = ("vendor", "vendor, ours on one thread", *_PEER_NAMES, _BOTH_ALONE)
    print_header("Ops in-process: our milliseconds, and how many times as long others take", "op", "ms", *columns)
    with bmcpu.init() as executor, bmcpu.init(threads=1) as one_thread:
        for op, workload in sorted(WORKLOADS.items()):
            params, inputs = workload()
            peers = PEERS[op](params, inputs) if op in PEERS else {}
            calls = [partial(each.process, op, inputs, params) for each in (executor, one_thread)] + [*peers.values()]
            turns = [turn_of(call, seconds / 20) for call in calls]
            if "torch" in peers:
                turns.append(_on_one_thread(turn_of(peers["torch"], seconds / 20)))
            ours, alone, *others = map(statistics.median, in_turns(turns, rounds))
            if "torch" in peers:
                ratios[_BOTH_ALONE][op] = others.pop() / alone
            if op in vendor:
                ratios[columns[0]][op], ratios[columns[1]][op] = vendor[op] / ours, vendor[op] / alone
            for peer, theirs in zip(peers, others, strict=True):
                ratios[peer][op] = theirs / ours
            print_row(op, f"{ours:.2f}", *(f"{ratios[each][op]:.1f}" if op in ratios[each] else "" for each in columns))
    print()
    for column in columns:
        print(f"- Against {column}: {summary(ratios[column])}")
