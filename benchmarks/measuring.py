"""Taking turns, timing loops and printing tables."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Span(NamedTuple):
    """Read from `time.perf_counter`, which all processes share."""

    began: float
    ended: float

    @property
    def seconds(self):
        return self.ended - self.began


def wait(seconds):
    began = time.perf_counter()
    time.sleep(seconds)
    return Span(began, time.perf_counter())


def in_turns(contenders, rounds):
    """Each contender's figures, a round at a time, so that the machine's drift touches all alike."""
    figures = [[] for _ in contenders]
    for _ in range(rounds):
        for measure, own in zip(contenders, figures, strict=True):
            own.append(measure())
    return figures


def ratio(numerators, denominators):
    """The median of the rounds' ratios, then their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def latencies(call, seconds, warm_up=None):
    (warm_up or call)()
    taken = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        call()
        taken.append(time.perf_counter() - began)
    return taken


def median_milliseconds(call, seconds):
    return 1e3 * statistics.median(latencies(call, seconds))


def calls_per_second(calls, seconds):
    """The total rate of these callers, each on a thread and each sending again as soon as it is answered."""

    def count(call):
        done = 0
        while time.perf_counter() < began + seconds:
            call()
            done += 1
        return done

    with ThreadPoolExecutor(len(calls)) as threads:
        began = time.perf_counter()
        return sum(threads.map(count, calls)) / (time.perf_counter() - began)


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)
