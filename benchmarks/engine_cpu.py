"""The CPU time that the engine's process spends on a small request that comes through another process.

Front ends multiply and the engine does not, so this is what bounds a machine with many cores.
"""

import json
import statistics
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

from benchmarks import identity_models, perf_analyzer, shared_server
from benchmarks.measuring import in_turns, print_header, print_row

_AUTHORIZATION = f"Bearer {shared_server.key_of('caller')}"
_CALLERS = (16, 64, 256)


def _counters(server):
    """The CPU seconds of all the engine's threads, and the model's requests and batches."""
    url = f"http://{server.addresses['http']}/v2/models/identity/stats"
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": _AUTHORIZATION})) as reply:
        [counted] = json.load(reply)["model_stats"]
    nanoseconds = sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{server.pid}/task").glob("*/schedstat"))
    return nanoseconds / 1e9, counted["inference_count"], counted["execution_count"]


def measure(server, protocol, callers, seconds):
    """Microseconds for each request, requests in each batch, and requests a second."""
    before = _counters(server)
    options = "--shape", "x:16", "-H", f"authorization:{_AUTHORIZATION}"
    report = perf_analyzer.measure(server, "identity", callers, seconds, protocol, *options)
    spent, requests, batches = (now - then for now, then in zip(_counters(server), before, strict=True))
    return 1e6 * spent / requests, requests / batches, float(report["Inferences/Second"])


def run(rounds, seconds):
    title = "perf_analyzer on a 64 B identity model, with `frontends = 2`"
    print_header(title, "Protocol", "Callers", "The engine's CPU time for a request", "Mean batch", "Rate")
    cases = [(protocol, callers) for protocol in ("http", "grpc") for callers in _CALLERS]
    with tempfile.TemporaryDirectory() as name:
        identity_models.write(folder := Path(name))
        with shared_server.start({"caller": 1}, "--models", folder / "tensorpier", "--frontends", "2") as server:
            measure(server, *cases[0], seconds)  # meanwhile the engine finishes starting
            figures = in_turns([partial(measure, server, *case, seconds) for case in cases], rounds)
    for (protocol, callers), turns in zip(cases, figures, strict=True):
        spent, batch, rate = map(statistics.median, zip(*turns, strict=True))
        print_row(protocol, str(callers), f"{spent:.1f} µs", f"{batch:.1f}", f"{rate:.0f}/s")
