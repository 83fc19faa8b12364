import argparse
import os
import platform
from importlib.metadata import version

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from benchmarks import (
    beside_triton,
    chain,
    conv,
    flood,
    minilm,
    perf_analyzer,
    recovery,
    resnet,
    sdk,
    startup,
    tenants,
    weights,
)
from benchmarks.bmcpu import in_process, served, tenfold

SECTIONS = {
    "startup": startup.run,
    "minilm": minilm.run,
    "resnet": resnet.run,
    "triton": beside_triton.run,
    "perf-analyzer": perf_analyzer.run,
    "sdk": sdk.run,
    "flood": flood.run,
    "weights": weights.run,
    "tenants": tenants.run,
    "recovery": recovery.run,
    "ops": in_process.run,
    "served-ops": served.run,
    "tenfold-ops": tenfold.run,
    "conv": conv.run,
    "chain": chain.run,
}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--rounds", type=int, default=7, help="how often each contender takes a turn")
parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
arguments = parser.parse_args()

cores = len(os.sched_getaffinity(0))
print(f"{cores} cores, Python {platform.python_version()}, onnxruntime {version('onnxruntime')}")
for name in arguments.sections or SECTIONS:
    SECTIONS[name](arguments.rounds, arguments.seconds)
