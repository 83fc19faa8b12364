"""How soon three real models answer again after their worker is killed."""

import statistics
from importlib.util import find_spec

from benchmarks import restarts
from benchmarks.measuring import print_header, print_row

_TARGET_SECONDS = 2


def run(report, device, seconds):
    if not find_spec("transformers"):
        report.skip("recovery", "transformers")
        return
    kills = restarts.with_programs(device, "random" if report.on_gpu else "tiny")
    title = f"From killing the worker on {device} until requests sent after that are answered, over {len(kills)} kills"
    print_header(title, "Models", "First answer, median", "All, median", "All, worst", "Target")
    met = statistics.median(map(max, kills)) <= _TARGET_SECONDS
    print_row(restarts.PROGRAMS, *restarts.cells(kills), report.verdict(f"{_TARGET_SECONDS} s", met))
