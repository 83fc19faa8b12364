"""Times each case, and prints the table. Run as a module, it tries the features that its arguments name."""

import statistics
import subprocess
import sys
import time
from functools import cache, partial

import numpy as np

from benchmarks.features.callers import COMMAND, INTERFACES, SDK, Many
from benchmarks.features.cases import FEATURES
from benchmarks.measuring import in_turns, latencies, print_header, print_row

_TURN_SECONDS = 0.2  # for each of --seconds
_SECONDS_UNTIL_IDLE = 0.12  # numpy's threads spin on for a tenth of a second, and would slow the next contender
_LOW = 0.8
# What a script must import to call each peer.
_LIBRARIES = {
    "Triton": "tritonclient.grpc",
    "FastAPI": "openai",
    "llama.cpp": "openai",
    "torch": "torch",
    "numpy": "numpy",
    "ONNX Runtime": "onnxruntime",
}


def _milliseconds(each, seconds):
    call, count = each if isinstance(each, Many) else (each, 1)
    time.sleep(_SECONDS_UNTIL_IDLE)
    return 1e3 * statistics.median(latencies(call, seconds, warm_up=lambda: None)) / count


def _warm_up(own, peer):
    ours, theirs = ((each.call if isinstance(each, Many) else each)() for each in (own, peer))
    if isinstance(theirs, np.ndarray | list):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def _times(case, interface, rounds, seconds):
    """Our milliseconds and the peer's, in each round."""
    pair = case.ours[interface], case.peers[interface]
    _warm_up(*pair)
    ours, theirs = np.array(in_turns([partial(_milliseconds, each, seconds) for each in pair], rounds))
    return ours, theirs + (_start_up(_LIBRARIES[case.peer_name]) if interface == COMMAND else 0)


@cache
def _start_up(library):
    return _milliseconds(partial(subprocess.run, [sys.executable, "-c", f"import {library}"], check=True), 1)


def run(rounds, seconds, features=tuple(FEATURES)):
    seconds *= _TURN_SECONDS
    imports = ", ".join(f"`{each}` {_start_up(each):.0f}" for each in dict.fromkeys(_LIBRARIES.values()))
    title = f"Our speed over the peer's, in bold under {_LOW}. Milliseconds to start Python and import: {imports}"
    print_header(title, "Feature", "Input", "Peer", "Peer, ms", "SDK, ms", *INTERFACES)
    for feature in features:
        for case in FEATURES[feature]():
            times = {each: _times(case, each, rounds, seconds) for each in INTERFACES if each in case.ours}
            ratios = {each: np.median(theirs / ours) for each, (ours, theirs) in times.items()}
            cells = {each: f"{ratio:.2f}" if ratio >= _LOW else f"**{ratio:.2f}**" for each, ratio in ratios.items()}
            medians = [f"{np.median(each):.3g}" for each in reversed(times[SDK])]
            print_row(feature, case.name, case.peer_name, *medians, *(cells.get(each, "") for each in INTERFACES))


if __name__ == "__main__":
    run(3, 1, sys.argv[1:])
