import argparse
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from benchmarks import (
    arrays,
    asgi,
    chain,
    chat_flood,
    compiled,
    control_flood,
    conv,
    detector,
    embeddings,
    engine_cpu,
    flood,
    frontend_flood,
    generation,
    minilm,
    page,
    peers,
    perf_analyzer,
    recovery,
    resnet,
    sdk,
    sdk_http,
    startup,
    tenants,
    tenfold,
    weights,
)
from benchmarks.bmcpu import in_process, served
from benchmarks.bmcpu import tenfold as tenfold_ops
from benchmarks.features import measure as features
from benchmarks.python_models import measure as python_models
from benchmarks.simulated import measure as simulated

SECTIONS = {
    "features": features.run,
    "peers": peers.run,
    "python-models": python_models.run,
    "floor": peers.run_floor,
    "engine-cpu": engine_cpu.run,
    "asgi": asgi.run,
    "simulated": simulated.run,
    "startup": startup.run,
    "minilm": minilm.run,
    "embeddings": embeddings.run,
    "generation": generation.run,
    "generation-bf16": generation.run_bf16,
    "resnet": resnet.run,
    "compiled": compiled.run,
    "perf-analyzer": perf_analyzer.run,
    "sdk": sdk.run,
    "sdk-http": sdk_http.run,
    "flood": flood.run,
    "chat-flood": chat_flood.run,
    "frontend-flood": frontend_flood.run,
    "control-flood": control_flood.run,
    "weights": weights.run,
    "tenants": tenants.run,
    "tenfold": tenfold.run,
    "recovery": recovery.run,
    "ops": in_process.run,
    "served-ops": served.run,
    "tenfold-ops": tenfold_ops.run,
    "conv": conv.run,
    "chain": chain.run,
    "detector": detector.run,
    "arrays": arrays.run,
}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--rounds", type=int, default=5, help="how often each contender takes a turn")
parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
arguments = parser.parse_args()

for name in arguments.sections or SECTIONS:
    with page.recording(
        name, f"`make bench ARGS='{name} --rounds {arguments.rounds} --seconds {arguments.seconds:g}'`"
    ):
        SECTIONS[name](arguments.rounds, arguments.seconds)
