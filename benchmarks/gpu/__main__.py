import argparse
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from benchmarks.gpu import models, ops, recovery, small_calls, text
from benchmarks.gpu.report import Report

SECTIONS = {
    "small-calls": small_calls.run,
    "models": models.run,
    "text": text.run,
    "ops": ops.run,
    "recovery": recovery.run,
}

parser = argparse.ArgumentParser("python -m benchmarks.gpu")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--device", default="nvidia:0", help="nvidia:N, or torch-cpu to try the benchmark on tiny models")
parser.add_argument("--seconds", type=float, default=3.0, help="how long each rate is measured")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"there is no section {', '.join(unknown)}")

report = Report(on_gpu=arguments.device.startswith("nvidia"))
for name in arguments.sections or SECTIONS:
    with report.attempt(name):
        SECTIONS[name](report, arguments.device, arguments.seconds)
print(f"\n{report.summary()}")
sys.exit(bool(report.failed))
