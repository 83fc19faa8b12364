"""Timing one op, and the vendor's recorded times carried over to this machine."""

import json
import statistics
import time
from pathlib import Path

from benchmarks.bmcpu import yardstick
from benchmarks.measuring import median_milliseconds

_BASELINE = json.loads(Path(__file__).with_name("baseline.json").read_text())
# Longer than the idle threads of torch and onnxruntime keep spinning.
_SETTLING_SECONDS = 0.06


def recorded_milliseconds(op):
    return _BASELINE["reference_ms"][op]


def vendor_milliseconds():
    """Estimates, by op: the recorded times, scaled by a fixed piece of work at its best."""
    measured = min(yardstick.milliseconds() for _ in range(3))
    print(f"\nThe yardstick takes {measured:.1f} ms here, and took {_BASELINE['yardstick_ms']} ms beside the vendor's.")
    return {op: recorded * measured / _BASELINE["yardstick_ms"] for op, recorded in _BASELINE["reference_ms"].items()}


def turn_of(call, seconds):
    def measure():
        time.sleep(_SETTLING_SECONDS)
        return median_milliseconds(call, seconds)

    return measure


def summary(ratios):
    slowest = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    return f"geometric mean {mean:.2f} over {len(ratios)} ops; the lowest is {slowest}, at {ratios[slowest]:.2f}"
