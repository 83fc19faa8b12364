"""How soon a server is ready, and how much memory it holds."""

import statistics

import psutil

from benchmarks import servers
from benchmarks.measuring import print_header, print_row
from benchmarks.minilm import FLAG, download


def _start(*arguments):
    with servers.tensorpier(*arguments) as server:
        parent = psutil.Process(server.pid)
        resident = sum(process.memory_info().rss for process in [parent, *parent.children()])
        return server.seconds_to_ready, resident / 1e6


def run(rounds, seconds):
    download()
    print_header("From launch to ready", "Models", "Seconds (slowest)", "Resident MB, both processes")
    for name, arguments in (("none", []), ("MiniLM, already downloaded", [FLAG])):
        times, sizes = zip(*(_start(*arguments) for _ in range(rounds)), strict=True)
        print_row(name, f"{statistics.median(times):.2f} ({max(times):.2f})", f"{statistics.median(sizes):.0f}")
